"""How fast jobs with keys, groups and limits are drained, as a share of the plain job's rate."""

import bisect
import dataclasses
import functools
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, nullcontext

from benchmarks import workloads
from benchmarks.bench import Bench
from benchmarks.databases import Database
from benchmarks.measures import Bar, Measure
from benchmarks.processes import start_worker
from benchmarks.systems import OARLOCK, OARLOCK_SQLITE, System
from benchmarks.workloads import COMBINED, PLAIN, WORKLOADS, Workload
from oarlock import App, Limit

JOBS = 100_000
POSTGRESQL = dataclasses.replace(OARLOCK, driver="oarlock_workloads")
SQLITE = dataclasses.replace(OARLOCK_SQLITE, driver="oarlock_workloads")
HELD, FOUR = "snapshot held", "4 processes"
SLOTS, SLEEP = 500, 0.05
RATE = 2000


def run(bench: Bench) -> Iterator[Measure]:
    if bench.chosen(OARLOCK):
        yield from on_postgresql(bench)
        yield from on_sqlite(bench)
        yield from sleeping(bench)
        yield from binding_rate(bench)


def on_postgresql(bench: Bench, chosen: list[Workload] = WORKLOADS) -> Iterator[Measure]:
    jobs = bench.scaled(JOBS)
    with ExitStack() as stack:
        trials = {}
        for workload in chosen:
            trial = functools.partial(_drain, POSTGRESQL, _backlog(bench, stack, POSTGRESQL, workload, jobs))
            trials[workload.label] = trial
            trials[f"{workload.label}, {HELD}"] = functools.partial(trial, held=True)
            trials[f"{workload.label}, {FOUR}"] = functools.partial(trial, processes=4)
        rates = bench.interleave(trials)
    bars = [Bar(each.share, [PLAIN.label], each.label) for each in chosen if each is not PLAIN]
    bars += [Bar(0.8, [each.label], f"{each.label}, {how}") for each in chosen for how in (HELD, FOUR)]
    bars.append(Bar(0.5, [PLAIN.label], COMBINED.label, aim=True))
    yield Measure(f"Drain {jobs:,} jobs, PostgreSQL", "jobs/s", rates, bars)


def on_sqlite(bench: Bench, chosen: list[Workload] = WORKLOADS) -> Iterator[Measure]:
    jobs = bench.scaled(JOBS)
    with ExitStack() as stack:
        backlogs = {each.label: _backlog(bench, stack, SQLITE, each, jobs) for each in chosen}
        rates = bench.interleave(
            {label: functools.partial(_drain, SQLITE, each) for label, each in backlogs.items()}
        )
    yield Measure(f"Drain {jobs:,} jobs, SQLite", "jobs/s", rates, [Bar(0.2, [PLAIN.label], COMBINED.label)])


def sleeping(bench: Bench) -> Iterator[Measure]:
    jobs = bench.scaled(JOBS // 2)
    with ExitStack() as stack:
        trials = {}
        for workload in (PLAIN, COMBINED):
            backlog = _backlog(bench, stack, POSTGRESQL, workload._replace(task=lambda n: "sleep"), jobs)
            trials[workload.label] = functools.partial(
                _drain, POSTGRESQL, backlog, "--concurrency", str(SLOTS)
            )
        rates = bench.interleave(trials)
    yield Measure(
        f"Drain {jobs:,} jobs that sleep {1000 * SLEEP:g} ms in {SLOTS} slots, PostgreSQL",
        "jobs/s",
        rates,
        [Bar(0.6 * SLOTS / SLEEP, subject=COMBINED.label)],
        note=f"The ideal is {SLOTS / SLEEP:,.0f} a second.",
    )


def binding_rate(bench: Bench) -> Iterator[Measure]:
    jobs = bench.scaled(10) * RATE
    limited = Workload("", lambda n: {"limits": [Limit("api", rate=RATE)]}, task=lambda n: "timed")

    def trial() -> list[float]:
        starts: list[float] = []
        _drain(POSTGRESQL, backlog, processes=4, starts=starts)
        return sorted(starts)

    with ExitStack() as stack:
        backlog = _backlog(bench, stack, POSTGRESQL, limited, jobs)
        [rounds] = bench.interleave({"oarlock": trial}).values()
    # The first window's jobs start at once, so the rate is that at which each is followed by the next
    # windows'.
    used = [RATE / _mean_gap(starts, RATE) for starts in rounds]
    most = [max(bisect.bisect_left(starts, at + 1) - n for n, at in enumerate(starts)) for starts in rounds]
    title = f"A rate of {RATE:,} a second under a backlog, four workers"
    yield Measure(f"{title}: used", "jobs/s", {"oarlock": used}, [Bar(0.95 * RATE)])
    yield Measure(
        f"{title}: most starts in any second", "jobs", {"oarlock": most}, [Bar(RATE)], lower_is_better=True
    )


def _mean_gap(starts: list[float], apart: int) -> float:
    gaps = [later - earlier for earlier, later in zip(starts, starts[apart:], strict=False)]
    return sum(gaps) / len(gaps)


def _backlog(bench: Bench, stack: ExitStack, system: System, workload: Workload, jobs: int) -> Database:
    """A template whose queues are paused, so that no job starts until every process is ready."""
    bench.status(f"enqueueing: {workload.label}")
    template = stack.enter_context(bench.database(system))
    with closing(App(template.url)) as app:
        workloads.enqueue(app, workload, jobs)
        for queue in app.queues.list():
            app.queues.pause(queue.name)
    template.settle()
    return template


def _drain(
    system: System,
    template: Database,
    *flags: str,
    held: bool = False,
    processes: int = 1,
    starts: list[float] | None = None,
) -> float:
    """Jobs a second, from the first claim to the last completion by the database's clock."""
    database = template.copy()
    system = system.variant("", flags=[*flags, *(["--processes", str(processes)] if processes > 1 else [])])
    history = "oarlock.history" if system.engine == "postgresql" else "oarlock_history"
    with (
        closing(App(database.url)) as app,
        database.snapshot_held() if held else nullcontext(),
        start_worker(system, database) as worker,
        database.connect() as connection,
    ):
        for _ in worker.polling(0.1):
            if len(app.workers.list()) == processes:
                break
        time.sleep(0.3)
        for queue in app.queues.list():
            app.queues.resume(queue.name)
        for _ in worker.polling(0.5):  # seldom, because looking slows the worker
            if not connection.execute(system.unfinished).fetchall():
                break
        if starts is not None:
            starts += [at / 1e6 for _, at in worker.reports()]
        [(rate,)] = connection.execute(
            f"select count(*) / (max(finished_at) - min(started_at)) from {history}"
        )
    database.drop()
    return float(rate)
