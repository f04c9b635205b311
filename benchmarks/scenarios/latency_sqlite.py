"""How soon a job enqueued by another process starts on an idle SQLite queue."""

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.measures import Bar, Measure
from benchmarks.methods import delay_measure, start_delays
from benchmarks.systems import HUEY, OARLOCK_SQLITE

# Huey's delay is whatever its polling makes it, so a second pace shows what tuning buys.
EAGER_HUEY = HUEY.variant("10 ms polls", poll_seconds=0.01)


def run(bench: Bench) -> Iterator[Measure]:
    jobs = bench.scaled(40)
    delays = bench.compare(
        [OARLOCK_SQLITE, HUEY, EAGER_HUEY], lambda each: start_delays(bench, each, jobs=jobs, gap=0.06)
    )
    yield delay_measure(
        "Enqueue to start, SQLite",
        delays,
        50,
        bars=[Bar(1 / 3, against=["huey"]), Bar(0.1, against=["huey"], aim=True)],
        note=f"{jobs} jobs a round, about 60 ms apart. huey polls every 10 ms, or at its default 100 ms.",
    )
    # Oarlock looks less often once the file has been still for half a second.
    few = bench.scaled(12)
    delays = bench.compare([OARLOCK_SQLITE], lambda each: start_delays(bench, each, jobs=few, gap=0.7))
    yield delay_measure(
        "Enqueue to start after a lull, SQLite", delays, 50, note=f"{few} jobs, about 0.7 s apart."
    )
