"""What counting costs a job, and what an enqueue pays while nothing traces it or subscribes."""

import random
import time
from collections.abc import Callable, Iterator

from benchmarks.bench import Bench
from benchmarks.measures import Bar, Measure
from benchmarks.systems import OARLOCK
from oarlock import App
from oarlock.model.claims import Claim, Outcome
from oarlock.store.jobs.outcomes import Verdict
from oarlock.telemetry.recording import Recorder
from oarlock.telemetry.tracing import sending

# About what a draining worker saves in one batch, and between two flushes.
BATCH = 1000
BATCHES = 80
ENQUEUES = 100_000
NOTE = "Processor time, measured apart: whole runs differ by more than this by chance."


def run(bench: Bench) -> Iterator[Measure]:
    if bench.chosen(OARLOCK):
        app = App("sqlite:///unopened.db")
        for title, unit, trial, target in [
            ("Count a completed job of about a millisecond", "µs a job", lambda: _counting(app), 0.5),
            ("Pass an enqueue by telemetry that is off", "µs a call", lambda: _enqueuing(app), 2),
        ]:
            samples = bench.interleave({OARLOCK.label: trial})
            yield Measure(title, unit, samples, bars=[Bar(target)], note=NOTE, lower_is_better=True)


def _counting(app: App) -> float:
    recorder, verdicts = Recorder(app._database, app._hooks.events), [Verdict("completed")] * BATCH
    batches = [
        [
            Outcome(
                Claim(n, 1, 1, 0, 0.0, 0, queue="q", claimed_at=turn),
                "completed",
                seconds=random.expovariate(1000),
            )
            for n in range(BATCH)
        ]
        for turn in map(float, range(BATCHES))
    ]

    def count() -> None:
        for outcomes in batches:
            recorder.saved(outcomes, verdicts)
        recorder.meter._sum_up()

    return _microseconds(count) / (BATCH * BATCHES)


def _enqueuing(app: App) -> float:
    pieces = [[app.bind("task")]]

    def enqueue() -> None:
        for _ in range(ENQUEUES):
            with sending(app._hooks.events, pieces) as sent:
                sent([])

    return _microseconds(enqueue) / ENQUEUES


def _microseconds(work: Callable[[], None]) -> float:
    began = time.process_time()
    work()
    return 1e6 * (time.process_time() - began)
