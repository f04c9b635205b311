"""Whether start delay creeps up during steady load under an old snapshot. Runs once."""

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.measures import Bar, Measure
from benchmarks.methods import idle_worker, percentile
from benchmarks.processes import PATIENCE_SECONDS, run_driver
from benchmarks.systems import OARLOCK

SECONDS = 100
WINDOWS = 10
RATE = 1000
BATCH = 10


def run(bench: Bench) -> Iterator[Measure]:
    if not bench.chosen(OARLOCK):
        return
    seconds = bench.scaled(SECONDS)
    jobs = seconds * RATE
    bench.status(f"{RATE:,} jobs/s for {seconds} s")
    with idle_worker(bench, OARLOCK) as (worker, database), database.snapshot_held():
        timetable = {"batches": jobs // BATCH, "batch": BATCH, "period": BATCH / RATE}
        rate = run_driver(OARLOCK, database, "stream", timeout=seconds + PATIENCE_SECONDS, **timetable)
        reports = worker.wait_for_reports(1 + jobs)

    delays = [delay / 1000 for _, delay in sorted(reports[1:])]
    size = jobs // WINDOWS
    p99s = {
        f"from {first / RATE:g} s": [percentile(delays[first : first + size], 99)]
        for first in range(0, jobs, size)
    }
    first, *_, last = p99s
    yield Measure(
        f"Start delay at {RATE:,} jobs/s for {seconds} s under a held snapshot, p99",
        "ms",
        p99s,
        bars=[Bar(2, against=[first], subject=last), Bar(1.1, against=[first], subject=last, aim=True)],
        note=f"One run. Jobs arrive {BATCH} to a commit.",
        lower_is_better=True,
    )
    # A producer that fell behind would have flattered the delays.
    yield Measure("Load sustained during the soak", "jobs/s", {"oarlock": [rate]}, bars=[Bar(0.99 * RATE)])
