"""How fast one worker process empties a backlog on SQLite."""

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.measures import Bar, Measure
from benchmarks.methods import drain_rate
from benchmarks.systems import HUEY, OARLOCK_SQLITE, System


def run(bench: Bench) -> Iterator[Measure]:
    jobs = {"oarlock": bench.scaled(200_000), "huey": bench.scaled(5000)}

    def trial(system: System) -> float:
        with bench.database(system, jobs[system.name]) as database:
            return drain_rate(system, database, jobs[system.name])

    yield Measure(
        f"Drain {jobs['oarlock']:,} jobs, SQLite",
        "jobs/s",
        bench.compare([OARLOCK_SQLITE, HUEY], trial),
        bars=[Bar(20, against=["huey"]), Bar(40, against=["huey"], aim=True)],
        note=f"To save time, huey drains {jobs['huey']:,}.",
    )
