"""Durable tasks beside DBOS, the cost of a wider fan-out, and what workflows cost plain jobs."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.bench import Bench
from benchmarks.measures import Bar, Measure
from benchmarks.methods import drain_rate
from benchmarks.processes import run_driver, start_worker
from benchmarks.systems import OARLOCK, System

DURABLE = replace(OARLOCK, driver="oarlock_workflows")
DBOS = System(
    "dbos",
    "select 1 from dbos.workflow_status where status in ('ENQUEUED', 'PENDING') limit 1",
    options={"threads": 4, "prefetch": 200},
)
TASKS = {"oarlock": 10_000, "dbos": 2000}
NARROW, WIDE = 1000, 10_000
PLAIN_JOBS = 200_000
UNINDEXED = OARLOCK.variant("no workflow indexes")


def run(bench: Bench) -> Iterator[Measure]:
    def trial(system: System) -> float:
        tasks = bench.scaled(TASKS[system.name])
        with bench.database(system, tasks) as database:
            return drain_rate(system, database, tasks)

    yield Measure(
        f"Run {bench.scaled(TASKS['oarlock']):,} durable tasks of three steps, PostgreSQL",
        "tasks/s",
        bench.compare([DURABLE, DBOS], trial),
        bars=[Bar(3, against=["dbos"])],
        note=f"To save time, DBOS runs {bench.scaled(TASKS['dbos']):,}. Each step commits before the next.",
    )
    if bench.chosen(OARLOCK):
        narrow, wide = (min(bench.scaled(width), WIDE) for width in (NARROW, WIDE))
        yield Measure(
            "Fan out and in, PostgreSQL",
            "µs a child",
            bench.interleave({f"{n:,} wide": functools.partial(_cost, bench, n) for n in (narrow, wide)}),
            bars=[Bar(1.5, against=[f"{narrow:,} wide"], subject=f"{wide:,} wide")],
            note="From the start of the step that makes the list to the start of the one that sums up.",
            lower_is_better=True,
        )
    yield Measure(
        f"Drain {bench.scaled(PLAIN_JOBS):,} plain jobs, PostgreSQL",
        "jobs/s",
        bench.compare([OARLOCK, UNINDEXED], functools.partial(_plain_rate, bench)),
        bars=[Bar(0.95, against=[UNINDEXED.label])],
        note="Workflows add no statement to a plain job's life, only the test for two partial indexes.",
    )


def _plain_rate(bench: Bench, system: System) -> float:
    jobs = bench.scaled(PLAIN_JOBS)
    with bench.database(system, jobs) as database:
        if system is UNINDEXED:
            with database.connect() as connection:
                connection.execute("drop index oarlock.job_workflows, oarlock.history_workflows")
        return drain_rate(system, database, jobs)


def _cost(bench: Bench, width: int) -> float:
    system = DURABLE.variant("fan-out", width=width)
    with bench.database(system) as database, start_worker(system, database, milestones=[2, 3, 4]) as worker:
        # The first workflow warms the worker up, which would otherwise flatter the wider one.
        for reports in (1, 3):
            run_driver(system, database, "bulk", jobs=1, batch=1)
            *_, (_, ended) = times = worker.wait_for_reports(reports)
    return 1e6 * (ended - times[1][1]) / width
