"""How fast one process enqueues one job to a commit, from 1, 32 and 100 connections."""

import functools
from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.measures import Bar, Measure
from benchmarks.processes import run_driver
from benchmarks.systems import OARLOCK, POSTGRESQL_PEERS, REDIS_PEERS, System

SECONDS = 1.5
QUIET = OARLOCK.variant("no wake-ups", notify=False)
ON_ASYNCPG = OARLOCK.variant("tx=asyncpg", asyncpg=True)


def run(bench: Bench) -> Iterator[Measure]:
    def trial(system: System, connections: int) -> float:
        with bench.database(system) as database:
            return run_driver(
                system,
                database,
                "singly",
                connections=connections,
                seconds=SECONDS * bench.scale,
                warm_up=320,
            )

    systems = [OARLOCK, QUIET, ON_ASYNCPG, *POSTGRESQL_PEERS, *REDIS_PEERS]
    for connections, source in ((1, "1 connection"), (32, "32 connections")):
        yield Measure(
            f"Single enqueues from {source}",
            "jobs/s",
            bench.compare(systems, functools.partial(trial, connections=connections)),
            bars=[
                Bar(1, against=["pgqueuer", "procrastinate"]),
                Bar(0.85, against=[QUIET.label]),
                Bar(1, against=[peer.label for peer in POSTGRESQL_PEERS], aim=True),
            ],
            note=f"For {SECONDS * bench.scale:g} s, through the async API if there is one. No worker runs.",
        )
    yield Measure(
        "Single enqueues from 100 connections",
        "jobs/s",
        bench.compare([OARLOCK, QUIET], functools.partial(trial, connections=100)),
        bars=[Bar(0.85, against=[QUIET.label])],
    )
