"""Durable tasks beside DBOS, the cost of a wider fan-out, and what workflows cost plain jobs."""

import functools
import math
import random
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace

from benchmarks.bench import Bench
from benchmarks.measures import Bar, Measure
from benchmarks.methods import drain_rate
from benchmarks.processes import run_driver, start_worker
from benchmarks.systems import OARLOCK, System
from oarlock import App
from oarlock.model.claims import Outcome, Scope
from oarlock.store.fetching.claimer import Claimer
from oarlock.store.jobs import leases
from oarlock.store.jobs import outcomes as settling

DURABLE = replace(OARLOCK, driver="oarlock_workflows")
DBOS = System(
    "dbos",
    "select 1 from dbos.workflow_status where status in ('ENQUEUED', 'PENDING') limit 1",
    options={"threads": 4, "prefetch": 200},
)
TASKS = {"oarlock": 10_000, "dbos": 2000}
NARROW, WIDE = 1000, 10_000
PLAIN_JOBS = 200_000
BATCH = 500
UNINDEXED = "oarlock, no workflow indexes"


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
    if bench.chosen(OARLOCK):
        rounds = [_plain_rates(bench) for _ in range(bench.rounds)]
        yield Measure(
            f"Claim and finish {bench.scaled(PLAIN_JOBS):,} plain jobs, PostgreSQL",
            "jobs/s",
            {label: [rates[label] for rates in rounds] for label in rounds[0]},
            bars=[Bar(0.95, against=[UNINDEXED])],
            note="Workflows add no statement to a plain job's life, only the test for two partial indexes.",
        )


def _plain_rates(bench: Bench) -> dict[str, float]:
    """The two databases take turns batch by batch: whole drains differ by far more than 5% by chance."""
    jobs = bench.scaled(PLAIN_JOBS)
    with ExitStack() as stack:
        sides = {}
        for label in (OARLOCK.label, UNINDEXED):
            database = stack.enter_context(bench.database(OARLOCK, jobs))
            if label == UNINDEXED:
                with database.connect() as connection:
                    connection.execute("drop index oarlock.job_workflows, oarlock.history_workflows")
            store = stack.enter_context(closing(App(database.url)))._database
            sides[label] = store, Claimer(store, Scope()), store.run(leases.open_lease("remote", 3600))
        seconds = dict.fromkeys(sides, 0.0)
        for _ in range(math.ceil(jobs / BATCH)):
            for label, (store, claimer, lease) in random.sample(list(sides.items()), len(sides)):
                began = time.perf_counter()
                outcomes = [Outcome(claim, "completed") for claim in claimer.claim(lease, BATCH)]
                store.run(settling.complete(outcomes), single=True)
                seconds[label] += time.perf_counter() - began
    return {label: jobs / spent for label, spent in seconds.items()}


def _cost(bench: Bench, width: int) -> float:
    system = DURABLE.variant("fan-out", width=width)
    with bench.database(system) as database, start_worker(system, database, milestones=[2, 3, 4]) as worker:
        # The first workflow warms the worker up, which would otherwise flatter the wider one.
        for reports in (1, 3):
            run_driver(system, database, "bulk", jobs=1, batch=1)
            *_, (_, ended) = times = worker.wait_for_reports(reports)
    return 1e6 * (ended - times[1][1]) / width
