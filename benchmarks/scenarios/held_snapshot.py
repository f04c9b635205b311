"""How much an old snapshot, which keeps dead rows from being cleaned up, slows a long drain."""

from collections.abc import Iterator
from contextlib import nullcontext

from benchmarks.bench import Bench
from benchmarks.measures import Bar, Measure
from benchmarks.methods import drain_rate
from benchmarks.systems import OARLOCK, System

HEALTHY = OARLOCK.variant("healthy")
HELD = OARLOCK.variant("snapshot held")


def run(bench: Bench) -> Iterator[Measure]:
    jobs = bench.scaled(1_000_000)

    def trial(system: System) -> float:
        with (
            bench.database(system, jobs) as database,
            database.snapshot_held() if system is HELD else nullcontext(),
        ):
            return drain_rate(system, database, jobs)

    yield Measure(
        f"Drain {jobs:,} jobs under a REPEATABLE READ snapshot",
        "jobs/s",
        bench.compare([HEALTHY, HELD], trial),
        bars=[
            Bar(0.8, against=[HEALTHY.label], subject=HELD.label),
            Bar(0.95, against=[HEALTHY.label], subject=HELD.label, aim=True),
        ],
    )
