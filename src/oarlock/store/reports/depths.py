"""Queue depths: counting unfinished and failed jobs, reading no more than a budget of rows.

Each state is counted in an index that its jobs are in anyway, so that counting adds no cost to a job's
writes.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from oarlock.model.records import State
from oarlock.store.database.operation import Op, Rows, now, query

STATES: tuple[State, ...] = ("ready", "scheduled", "blocked", "running", "failed")
# Budgets: how many jobs of one state are read for a page, and for metrics that alerts watch.
QUICK = 15_000
THOROUGH = 2_000_000
# Each queue and task with ready jobs is counted at least this far, even if the budget is spent.
MIN_COUNTED = 100
MAX_STREAMS = 10_000
PRIORITIES = 32


@dataclass
class Depths:
    at: float
    # By queue and state. Failed jobs that have been replayed are under "replayed".
    jobs: Counter[tuple[str, str]] = field(default_factory=Counter)
    # By queue: when its oldest ready job became due, and the tasks that have ready jobs.
    ready_since: dict[str, float] = field(default_factory=dict)
    ready_tasks: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    # By queue and task, the `run_at` of the oldest dead-letter copy. Copies count as ready, but are left out
    # of `ready_since` and `ready_tasks`, as most workers never take them.
    copies: defaultdict[str, dict[str, float]] = field(default_factory=lambda: defaultdict(dict))
    # The states whose counts are lower bounds in every queue, and the queues whose ready count is one.
    cut_short: set[State] = field(default_factory=set)
    deep_queues: set[str] = field(default_factory=set)

    @property
    def queues(self) -> set[str]:
        return {queue for queue, _ in self.jobs}

    def capped(self, queue: str) -> list[State]:
        deep = queue in self.deep_queues
        return [state for state in STATES if state in self.cut_short or (deep and state == "ready")]

    def add(self, sample: Rows) -> None:
        for queue, task, state, jobs, run_at in sample:
            if jobs and state == "copy":
                self.jobs[queue, "ready"] += jobs
                self.copies[queue][task] = min(run_at, self.copies[queue].get(task, run_at))
            elif jobs and state in (*STATES, "replayed"):
                self.jobs[queue, state] += jobs
                if state == "ready":
                    self.ready_tasks[queue].add(task)
                    self.saw_ready(queue, run_at)

    def add_unseen(self, sample: Rows) -> None:
        """Add a sample that may overlap earlier ones, keeping only queues and states not yet counted."""
        seen = {key for key in self.jobs if key[1] != "ready"}
        seen |= {(queue, "ready") for queue in self.ready_tasks} | {(queue, "copy") for queue in self.copies}
        self.add([row for row in sample if (row[0], row[2]) not in seen])

    def awaiting_workers(self, queue: str, *, with_copies: bool) -> tuple[float | None, set[str]]:
        """The `run_at` of the queue's oldest ready job, and the tasks that have ready jobs."""
        copies = self.copies.get(queue, {}) if with_copies else {}
        times = [since for since in (self.ready_since.get(queue), *copies.values()) if since is not None]
        return min(times, default=None), {*self.ready_tasks.get(queue, ()), *copies}

    def saw_ready(self, queue: str, run_at: float | None) -> None:
        if run_at is not None:
            self.ready_since[queue] = min(run_at, self.ready_since.get(queue, run_at))


def count(tenant: str | None, budget: int) -> Op[Depths]:
    """None counts every tenant's jobs, and "" those that have no tenant."""
    yield query("pin_plans")
    depths = Depths((yield from now()))
    if tenant is None:
        yield from _count_plain_ready(depths, budget)
        if (yield from _sample(depths, "sample_lanes", budget, ["ready", "blocked"])):
            depths.add_unseen((yield query("sample_open_lanes", most=MIN_COUNTED)))
        yield from _sample(depths, "sample_scheduled", budget, ["scheduled"])
        yield from _sample(depths, "sample_blocked", budget, ["blocked"])
        yield from _sample(depths, "sample_running", budget, ["running"])
        yield from _sample(depths, "sample_failed", budget, ["failed"])
    else:
        yield from _count_tenant(depths, tenant, budget)
    return depths


def _sample(depths: Depths, statement: str, most: int, states: Iterable[State], tenant: str = "") -> Op[bool]:
    """Add up to `most` jobs to `depths`, and return whether there may be more."""
    sample = yield query(statement, most=most, tenant=tenant)
    depths.add(sample)
    if more := _size(sample) >= most:
        depths.cut_short.update(states)
    return more


def _size(sample: Rows) -> int:
    return sum(row[3] for row in sample)


def _count_plain_ready(depths: Depths, budget: int) -> Op[None]:
    streams = [tuple(row) for row in (yield query("ready_streams", most=MAX_STREAMS)) if row[0] is not None]
    if len(streams) == MAX_STREAMS:
        depths.cut_short.add("ready")
    if not streams:
        return
    for queue, run_at in (yield query("oldest_ready", streams=streams, priorities=PRIORITIES)):
        depths.saw_ready(queue, run_at)
    # A first pass with a tenth of the budget finishes the short streams, so the long ones share the rest.
    counts: dict[tuple[str, str], int] = {}
    most = 0
    for share in (0.1, 1.0):
        if streams and (further := max(MIN_COUNTED, int(share * budget) // len(streams))) > most:
            most = further
            counts |= {(q, t): n for q, t, n in (yield query("count_ready", streams=streams, most=most))}
            budget -= sum(counts[stream] for stream in streams if counts[stream] < most)
            streams = [stream for stream in streams if counts[stream] >= most]
    depths.add([(queue, task, "ready", jobs, None) for (queue, task), jobs in counts.items()])
    depths.deep_queues = {queue for queue, _ in streams}


def _count_tenant(depths: Depths, tenant: str, budget: int) -> Op[None]:
    statement = "sample_tenant" if tenant else "sample_without_tenant"
    if (yield from _sample(depths, statement, budget, ["ready", "scheduled", "blocked"], tenant)):
        for key in [key for key in depths.jobs if key[1] == "running"]:
            del depths.jobs[key]
        yield from _sample_of_all(depths, "sample_running", "running", tenant, budget)
        if tenant:
            depths.add_unseen((yield query("sample_tenant_newest", tenant=tenant, most=budget // 10)))
    yield from _sample_of_all(depths, "sample_failed", "failed", tenant, budget)
    if tenant and "failed" in depths.cut_short:  # other tenants' failures may have filled the sample
        history = yield query("sample_tenant_history", tenant=tenant, most=budget)
        for queue, _, state, jobs, _ in history:
            if state in ("failed", "replayed"):
                depths.jobs[queue, state] = max(jobs, depths.jobs[queue, state])
        if _size(history) < budget:
            depths.cut_short.remove("failed")


def _sample_of_all(depths: Depths, statement: str, state: State, tenant: str, most: int) -> Op[None]:
    sample = yield query(statement, most=most)
    depths.add([row for row in sample if row[1] == tenant])
    if _size(sample) >= most:
        depths.cut_short.add(state)
