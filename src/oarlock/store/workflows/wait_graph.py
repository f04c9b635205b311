"""Which unfinished jobs wait for which, and the cycles among them.

A job that is not running waits for the head of its ordered line, for the job that has its key, for the jobs
that it gathers, and, if it is a workflow or a job set, for its children. Other limits are held only by
running jobs, and so are in no cycle unless a task blocks in `result()`.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from oarlock.model.checks import MAX_INTEGER
from oarlock.model.claims import Claim
from oarlock.model.errors import InvalidJob
from oarlock.model.limits import SEPARATOR, bounds_by_identity, line_of
from oarlock.store.database.operation import Op, query
from oarlock.store.jobs import keys

# A set may have millions of members. Its gatherers poll, so the rest are read once these have ended.
MAX_MEMBERS = 10_000
MAX_NAMED = 8

_WORDS = {
    "line": "is behind job {on} in the ordered limit {name!r}",
    "key": "waits for its key, which job {on} has",
    "gather": "gathers job {on}",
    "steps": "is a workflow that waits for its step, job {on}",
    "members": "is a job set that waits for its member, job {on}",
    "limit": "needs the limit {name!r}, which job {on} fills",
    "result": "waits for the result of job {on}",
}


class Wait(NamedTuple):
    """Job `job_id` cannot end before job `on`. `limit_id` is the limit that it waits in, if any."""

    job_id: int
    on: int
    kind: Literal["line", "key", "gather", "steps", "members", "limit", "result"]
    limit_id: str = ""

    def __str__(self) -> str:
        name = self.limit_id.rpartition(SEPARATOR)[2]
        return f"job {self.job_id} " + _WORDS[self.kind].format(on=self.on, name=name)


# Each wait is on the job of the next, and the last is on the job of the first.
Cycle = list[Wait]


def describe(cycle: Sequence[Wait]) -> str:
    more = [f"and {len(cycle) - MAX_NAMED:,} more"] if len(cycle) > MAX_NAMED else []
    return "; ".join([*map(str, cycle[:MAX_NAMED]), *more])


def cycles_behind(ids: Collection[int], most: int = MAX_INTEGER) -> Op[list[Cycle]]:
    """Cycles that these jobs are in, or wait for. No two have a job in common.

    At each level, no more than `most` gathered jobs, steps or members are read.
    They are read in several statements, so lock their jobs and check `still_holds` before acting on one.
    """
    return list(_cycles((yield from _explore(ids, None, most))))


def still_holds(cycle: Cycle) -> Op[bool]:
    return set(cycle) <= set((yield from _waits_of([wait.job_id for wait in cycle], None, MAX_INTEGER)))


def refuse_endless_wait(claim: Claim | None, awaited: int) -> Op[None]:
    if claim and (cycle := (yield from _cycle_if_blocking(claim, awaited))):
        raise InvalidJob(f"this wait could never end: {describe(cycle)}")


def _cycle_if_blocking(claim: Claim, awaited: int) -> Op[Cycle | None]:
    """The cycle that a running job would close, if it kept its key and limits until `awaited` had ended."""
    for flow, tenant in (yield query("flow_at_claim", id=claim.id, claim=claim.number)):
        blocker = _Blocker(claim.id, {i: bound.cost for i, bound in bounds_by_identity(flow, tenant).items()})
        graph = {claim.id: [Wait(claim.id, awaited, "result")]}
        graph |= {i: waits for i, waits in (yield from _explore([awaited], blocker)).items() if waits}
        return next((cycle for cycle in _cycles(graph) if any(w.kind == "result" for w in cycle)), None)
    return None


class _Blocker(NamedTuple):
    """A running job that is about to wait, and how much it holds of each limit."""

    id: int
    costs: dict[str, int]


def _explore(
    ids: Collection[int], blocker: _Blocker | None, most: int = MAX_INTEGER
) -> Op[dict[int, list[Wait]]]:
    graph: dict[int, list[Wait]] = {}
    while ids:
        graph |= {job_id: [] for job_id in ids}
        waits = yield from _waits_of(ids, blocker, most)
        for wait in waits:
            graph[wait.job_id].append(wait)
        ids = {wait.on for wait in waits if wait.on not in graph}
    return graph


def _waits_of(ids: Collection[int], blocker: _Blocker | None, most: int) -> Op[list[Wait]]:
    """Leaves out the gathered jobs and children that cannot be waiting for any job themselves."""
    waiting = yield query("waiting_among", ids=list(ids))
    by_obstacle, in_lines, successors = defaultdict(list), {}, {}
    for job_id, blocked_on, tenant, key, flow in waiting:
        by_obstacle["members" if blocked_on == "open" else blocked_on].append(job_id)
        if blocked_on == "key":
            successors[job_id] = tenant, key
        if line := line_of(flow, tenant):
            in_lines[job_id] = line

    waits = []
    if lines := [(line,) for line in set(in_lines.values())]:
        heads = {line: head for line, head in (yield query("first_in_lines", lines=lines)) if head}
        behind = {i: line for i, line in in_lines.items() if heads.get(line, i) < i}
        waits += [Wait(i, heads[line], "line", line) for i, line in behind.items()]
    holders = yield from keys.holders(set(successors.values()))
    for job_id, key in successors.items():
        ahead = [each.id for each in holders.get(key, ()) if each.id != job_id and not each.is_successor]
        waits += [Wait(job_id, holder, "key") for holder in ahead]
    which = {
        "blocker": blocker.id if blocker else 0,
        "pattern": '{"limits":%' if blocker and blocker.costs else '%"ordered":%',
    }
    if gatherers := by_obstacle["children"]:
        gathered = yield query("gathered_that_may_wait", ids=gatherers, count=most, **which)
        waits += [Wait(i, on, "gather") for i, on in gathered]
    if workflows := by_obstacle["steps"]:
        steps = yield query("steps_that_may_wait", ids=workflows, count=most, **which)
        waits += [Wait(i, on, "steps") for i, on in steps]
    for set_id in by_obstacle["members"]:
        members = yield query("members_that_may_wait", id=set_id, count=min(most, MAX_MEMBERS), **which)
        waits += [Wait(set_id, on, "members") for (on,) in members]
    if blocker and blocker.costs:
        waits += yield from _waits_for_room([(i, tenant, flow) for i, _, tenant, _, flow in waiting], blocker)
    return sorted(waits)


def _waits_for_room(jobs: list[tuple[int, str, str | None]], blocker: _Blocker) -> Op[list[Wait]]:
    overrides = dict((yield query("limit_overrides", ids=list(blocker.costs))))
    return [
        Wait(job_id, blocker.id, "limit", limit_id)
        for job_id, tenant, flow in jobs
        for limit_id, bound in bounds_by_identity(flow, tenant).items()
        if limit_id in blocker.costs
        and not bound.ordered
        and (most := bound.overridden(overrides.get(limit_id)).concurrency)
        and blocker.costs[limit_id] + bound.cost > max(most, bound.cost)
    ]


def _cycles(graph: Mapping[int, list[Wait]]) -> Iterator[Cycle]:
    """Depth first, and without recursion, as a chain of waits may be thousands long."""
    unexplored = {job_id: iter(waits) for job_id, waits in graph.items()}
    done: set[int] = set()
    for root in graph:
        # The wait that was followed from each job on the way to `job_id`.
        path: dict[int, Wait] = {}
        job_id = root
        while root not in done:
            wait = next(unexplored[job_id], None)
            if wait is None:
                done.add(job_id)
                job_id = path.popitem()[0] if path else root
            elif wait.on in path or wait.on == job_id:
                cycle = [wait]
                while cycle[-1].job_id != wait.on:
                    cycle.append(path.popitem()[1])
                yield cycle[::-1]
                done.update(each.job_id for each in cycle)
                job_id = path.popitem()[0] if path else root
            elif wait.on in graph and wait.on not in done:
                path[job_id], job_id = wait, wait.on
