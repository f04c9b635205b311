"""How fast one connection enqueues a thousand jobs to a call."""

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.measures import Bar, Measure
from benchmarks.processes import run_driver
from benchmarks.systems import OARLOCK, POSTGRESQL_PEERS, REDIS_PEERS, System

BATCH = 1000


def run(bench: Bench) -> Iterator[Measure]:
    jobs = bench.scaled(20) * BATCH

    def trial(system: System) -> float:
        with bench.database(system) as database:
            return run_driver(system, database, "bulk", jobs=jobs, batch=BATCH, warm_up=2)

    yield Measure(
        f"Bulk enqueue, {BATCH:,} a call",
        "jobs/s",
        bench.compare([OARLOCK, *POSTGRESQL_PEERS, *REDIS_PEERS], trial),
        bars=[Bar(1.5, against=["graphile-worker"]), Bar(3, against=["graphile-worker"], aim=True)],
        note=f"{jobs:,} jobs, building the arguments included. No worker runs.",
    )
