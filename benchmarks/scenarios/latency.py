"""How soon a job enqueued by another process starts on an idle PostgreSQL or Redis queue."""

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.measures import Bar, Measure
from benchmarks.methods import delay_measure, start_delays
from benchmarks.systems import GRAPHILE_WORKER, OARLOCK, PG_BOSS, PGQUEUER, PROCRASTINATE, REDIS_PEERS

TITLE = "Enqueue to start"

# Batching is for throughput, so graphile-worker also runs without, and the better of the two counts.
UNBATCHED = GRAPHILE_WORKER.variant("unbatched", unbatched=True)
SYSTEMS = (
    OARLOCK,
    GRAPHILE_WORKER,
    UNBATCHED,
    PG_BOSS,
    PGQUEUER.variant("", one_connection=True),
    PROCRASTINATE,
    *REDIS_PEERS,
)


def run(bench: Bench) -> Iterator[Measure]:
    jobs = bench.scaled(200)
    delays = bench.compare(SYSTEMS, lambda each: start_delays(bench, each, jobs=jobs, gap=0.015))
    rivals = [GRAPHILE_WORKER.label, UNBATCHED.label]
    bars = [Bar(1, against=rivals), Bar(0.5, against=rivals, aim=True)]
    yield delay_measure(TITLE, delays, 50, bars, note=f"{jobs} jobs a round, about 15 ms apart.")
    yield delay_measure(TITLE, delays, 99)
