"""How much memory a worker holds over a million jobs. Runs once."""

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.measures import Bar, Measure
from benchmarks.processes import Worker, start_worker
from benchmarks.systems import OARLOCK

TENTHS = 10


def run(bench: Bench) -> Iterator[Measure]:
    if not bench.chosen(OARLOCK):
        return
    tenth = bench.scaled(100_000)
    jobs = tenth * TENTHS
    milestones = list(range(tenth, jobs + 1, tenth))
    readings: list[list[float]] = []
    bench.status(f"enqueueing {jobs:,} jobs")
    with (
        bench.database(OARLOCK, jobs) as database,
        start_worker(OARLOCK, database, milestones=milestones) as worker,
    ):
        for passed, milestone in enumerate(milestones, start=1):
            worker.wait_for_reports(passed)
            readings.append(_resident_megabytes(worker))
            bench.status(f"{milestone:,} jobs started", passed / TENTHS)

    largest = [max(reading) for reading in readings]
    early, late = f"after {tenth:,} jobs", f"after {jobs:,} jobs"
    yield Measure(
        f"Memory of a worker process over {jobs:,} jobs",
        "MB resident",
        {
            "highest": [max(largest)],
            early: [largest[0]],
            late: [largest[-1]],
            "all processes, highest": [max(map(sum, readings))],
        },
        bars=[
            Bar(100, subject="highest"),
            Bar(1.1, against=[early], subject=late),
            Bar(60, subject="highest", aim=True),
        ],
        note="One run, read at every tenth. The sum includes the supervisor and counts shared pages twice.",
        lower_is_better=True,
    )


def _resident_megabytes(worker: Worker) -> list[float]:
    return [process.memory_info().rss / 1e6 for process in worker.processes()]
