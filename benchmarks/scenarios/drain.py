"""How fast one worker process empties a backlog on PostgreSQL or Redis."""

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.measures import Bar, Measure
from benchmarks.methods import drain_rate
from benchmarks.systems import (
    BULLMQ,
    CELERY,
    DRAMATIQ,
    GRAPHILE_WORKER,
    OARLOCK,
    POSTGRESQL_PEERS,
    REDIS_PEERS,
    System,
)

JOBS = 200_000
# A few seconds' work for each.
FEWER_JOBS = {
    "pgqueuer": 50_000,
    "procrastinate": 1000,
    "bullmq": 100_000,
    "celery": 5000,
    "dramatiq": 15_000,
    "taskiq": 20_000,
}
OARLOCK_DEF = OARLOCK.variant("def tasks", def_task=True)
GRAPHILE_500 = GRAPHILE_WORKER.variant("local queue of 500", local_queue=500)
# Which setting is faster depends on the machine, so both run.
OTHER_SETTINGS = (
    GRAPHILE_500,
    BULLMQ.variant("removing finished jobs", forget=True),
    CELERY.variant("prefork", pool="prefork"),
    DRAMATIQ.variant("8 threads", threads=8),
)


def run(bench: Bench) -> Iterator[Measure]:
    def trial(system: System) -> float:
        jobs = bench.scaled(FEWER_JOBS.get(system.name, JOBS))
        with bench.database(system, jobs) as database:
            return drain_rate(system, database, jobs)

    fewer = ", ".join(f"{name} {bench.scaled(jobs):,}" for name, jobs in FEWER_JOBS.items())
    yield Measure(
        f"Drain {bench.scaled(JOBS):,} jobs",
        "jobs/s",
        bench.compare([OARLOCK, OARLOCK_DEF, *POSTGRESQL_PEERS, *REDIS_PEERS, *OTHER_SETTINGS], trial),
        bars=[
            Bar(1.5, against=["graphile-worker", "pg-boss"]),
            Bar(1.5, against=[GRAPHILE_500.label]),
            Bar(4, against=["pgqueuer"]),
            Bar(2, against=[peer.label for peer in POSTGRESQL_PEERS], aim=True),
            Bar(1.5, against=["pgqueuer"], subject=OARLOCK_DEF.label),
            Bar(1, against=["graphile-worker"], subject=OARLOCK_DEF.label, aim=True),
        ],
        note=f"To save time, some drain fewer: {fewer}.",
    )
