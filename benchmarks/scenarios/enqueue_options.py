"""What keys and limits cost `enqueue_many`, on both databases."""

import functools
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from benchmarks.bench import Bench
from benchmarks.measures import Bar, Measure
from benchmarks.systems import OARLOCK, OARLOCK_SQLITE, System
from benchmarks.workloads import MANY, NEVER_BINDS
from oarlock import App, Limit

BATCH = 1000
PLAIN = "plain"
GROUP_LIMIT = Limit("customer {customer}", concurrency=5)
HELD_TO_A_THIRD: dict[str, dict[str, Any]] = {
    "a key of its own": {"key": "order {n}"},
    "an idempotency key of its own": {"idempotency_key": "order {n}"},
    "one of 1,000 limits": {"limits": [GROUP_LIMIT]},
}
DECLARED = {
    PLAIN: {},
    **HELD_TO_A_THIRD,
    "key, group, group's limit and shared rate": {
        "key": "order {n}",
        "group": "customer {customer}",
        "limits": [GROUP_LIMIT, NEVER_BINDS],
    },
}


def run(bench: Bench) -> Iterator[Measure]:
    batches = bench.scaled(30)

    def trial(system: System, options: dict[str, Any]) -> float:
        with bench.database(system) as database, closing(App(database.url)) as app:
            job = app.task(name="job", **options)(lambda n, customer: None)

            def send(batch: int) -> None:
                app.enqueue_many([job.bind(n, n % MANY) for n in range(batch * BATCH, (batch + 1) * BATCH)])

            send(batches)
            began = time.perf_counter()
            for batch in range(batches):
                send(batch)
            return batches * BATCH / (time.perf_counter() - began)

    for system, name in zip(bench.chosen(OARLOCK, OARLOCK_SQLITE), ("PostgreSQL", "SQLite"), strict=False):
        yield Measure(
            f"Bulk enqueue, {BATCH:,} a call, {name}",
            "jobs/s",
            bench.interleave(
                {label: functools.partial(trial, system, each) for label, each in DECLARED.items()}
            ),
            [Bar(1 / 3, [PLAIN], label) for label in HELD_TO_A_THIRD],
            note="Building the calls is included. The options are templates on the task.",
        )
