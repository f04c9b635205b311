"""How fast jobs with keys, groups and limits are drained, as a share of the plain job's rate."""

import bisect
import functools
from collections.abc import Iterator
from contextlib import ExitStack

from benchmarks.backlogs import POSTGRESQL, SQLITE, drain, paused_backlog
from benchmarks.bench import Bench
from benchmarks.measures import Bar, Measure
from benchmarks.systems import OARLOCK
from benchmarks.workloads import COMBINED, PLAIN, WORKLOADS, Workload
from oarlock import Limit

JOBS = 100_000
HELD, FOUR = "snapshot held", "4 processes"
SLOTS, SLEEP = 500, 0.05
RATE = 2000


def run(bench: Bench) -> Iterator[Measure]:
    if bench.chosen(OARLOCK):
        yield from on_postgresql(bench)
        yield from on_sqlite(bench)
        yield from sleeping(bench)
        yield from binding_rate(bench)


def on_postgresql(bench: Bench) -> Iterator[Measure]:
    jobs = bench.scaled(JOBS)
    with ExitStack() as stack:
        trials = {}
        for workload in WORKLOADS:
            trial = functools.partial(
                drain, POSTGRESQL, paused_backlog(bench, stack, POSTGRESQL, workload, jobs)
            )
            trials[workload.label] = trial
            trials[f"{workload.label}, {HELD}"] = functools.partial(trial, held=True)
            trials[f"{workload.label}, {FOUR}"] = functools.partial(trial, processes=4)
        rates = bench.interleave(trials)
    bars = [Bar(each.share, [PLAIN.label], each.label) for each in WORKLOADS if each is not PLAIN]
    bars += [Bar(0.8, [each.label], f"{each.label}, {how}") for each in WORKLOADS for how in (HELD, FOUR)]
    bars.append(Bar(0.5, [PLAIN.label], COMBINED.label, aim=True))
    yield Measure(f"Drain {jobs:,} jobs, PostgreSQL", "jobs/s", rates, bars)


def on_sqlite(bench: Bench) -> Iterator[Measure]:
    jobs = bench.scaled(JOBS)
    with ExitStack() as stack:
        backlogs = {each.label: paused_backlog(bench, stack, SQLITE, each, jobs) for each in WORKLOADS}
        rates = bench.interleave(
            {label: functools.partial(drain, SQLITE, each) for label, each in backlogs.items()}
        )
    yield Measure(f"Drain {jobs:,} jobs, SQLite", "jobs/s", rates, [Bar(0.2, [PLAIN.label], COMBINED.label)])


def sleeping(bench: Bench) -> Iterator[Measure]:
    jobs = bench.scaled(JOBS)
    with ExitStack() as stack:
        trials = {}
        for workload in (PLAIN, COMBINED):
            backlog = paused_backlog(
                bench, stack, POSTGRESQL, workload._replace(task=lambda n: "sleep"), jobs
            )
            trials[workload.label] = functools.partial(
                drain, POSTGRESQL, backlog, "--concurrency", str(SLOTS)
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
        drain(POSTGRESQL, backlog, processes=4, starts=starts)
        return sorted(starts)

    with ExitStack() as stack:
        backlog = paused_backlog(bench, stack, POSTGRESQL, limited, jobs)
        [rounds] = bench.interleave({"oarlock": trial}).values()
    # The first window's jobs start at once, so each start is compared with the one a window later.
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
