"""How soon a free job starts behind blocked jobs, blocked keys or a huge group, on PostgreSQL."""

import dataclasses
import functools
import random
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from typing import Any

from benchmarks.bench import Bench
from benchmarks.databases import Database
from benchmarks.errors import BenchmarkError
from benchmarks.measures import Bar, Measure
from benchmarks.methods import delay_measure
from benchmarks.processes import Worker, start_worker
from benchmarks.systems import OARLOCK
from oarlock import App, Limit, Task

SYSTEM = dataclasses.replace(OARLOCK, driver="oarlock_flow")
PROBES = 30
WARM_UP = 10
GAP = 0.03
IDLE = "idle"
UNSETTLED = """
    select 1 from oarlock.lane where gate is null or gate = ''
    union all select 1 from oarlock.hint where at <= oarlock.now() limit 1
"""

Fill = Callable[[App, Task], object]
Options = Callable[[int], dict[str, Any]]
KINDS: dict[str, Options] = {
    "plain job": lambda n: {},
    "job with a free limit": lambda n: {"limits": [Limit(f"free {n}", concurrency=1)]},
}


def run(bench: Bench) -> Iterator[Measure]:
    if bench.chosen(OARLOCK):
        yield from _behind_blocked(bench)
        yield from _behind_a_group(bench)


def _behind_blocked(bench: Bench) -> Iterator[Measure]:
    jobs, keys = bench.scaled(500_000), bench.scaled(100_000)

    def one_limit(app: App, job: Task) -> None:
        app.enqueue_many([job.using(limits=[Limit("spent", rate=1, per=86400)]).bind(0)] * (jobs + 1))

    def many_keys(app: App, job: Task) -> None:
        lines = (job.using(limits=[Limit(str(k), ordered=True)]) for k in range(keys))
        app.enqueue_many(line.using(delay=delay).bind(0) for line in lines for delay in (86400, 0))

    fills: dict[str, Fill] = {
        IDLE: lambda app, job: None,
        f"behind {jobs:,} blocked jobs": one_limit,
        f"behind {keys:,} blocked keys": many_keys,
    }

    def trial(database: Database) -> dict[str, list[float]]:
        with start_worker(SYSTEM, database) as worker, database.connect() as connection:
            for _ in worker.polling(0.2):
                if not connection.execute(UNSETTLED).fetchall():
                    break
            return {kind: _probe(worker, database, options, PROBES) for kind, options in KINDS.items()}

    with ExitStack() as stack:
        databases = {label: stack.enter_context(bench.database(SYSTEM)) for label in fills}
        for label, database in databases.items():
            _fill(bench, database, fills[label])
        found = bench.interleave({label: functools.partial(trial, each) for label, each in databases.items()})
    bars = [Bar(3, [IDLE], label) for label in fills if label != IDLE]
    for kind in KINDS:
        delays = {label: [each[kind] for each in trials] for label, trials in found.items()}
        yield delay_measure(f"Enqueue to start of a {kind}", delays, 50, bars)
    plain, limited = KINDS
    idle = {kind: [each[kind] for each in found[IDLE]] for kind in KINDS}
    yield delay_measure("Enqueue to start on an idle worker", idle, 50, [Bar(1.5, [plain], limited)])


def _behind_a_group(bench: Bench) -> Iterator[Measure]:
    jobs = bench.scaled(1_000_000)
    label = f"behind a group of {jobs:,}"

    def trial(template: Database) -> list[float]:
        database = template.copy()
        with start_worker(SYSTEM, database) as worker, database.connect() as connection:
            delays = _probe(worker, database, lambda n: {"group": f"small {n}"}, WARM_UP)
            if not connection.execute(OARLOCK.unfinished + " offset 1").fetchall():
                raise BenchmarkError("The large group ran out before the last probe: use a larger --scale")
        database.drop()
        return delays

    with bench.database(SYSTEM) as template:
        _fill(bench, template, lambda app, job: app.enqueue_many([job.using(group="large").bind(0)] * jobs))
        delays = bench.interleave({label: functools.partial(trial, template)})
    note = "The worker is draining the large group at full speed."
    yield delay_measure("Enqueue to start of a group of one", delays, 50, [Bar(100, subject=label)], note)
    yield delay_measure("Enqueue to start of a group of one", delays, 100)


def _fill(bench: Bench, database: Database, fill: Fill) -> None:
    bench.status("enqueueing a backlog")
    with closing(App(database.url)) as app:
        fill(app, app.task(name="job")(lambda n: None))
    database.settle()


def _probe(worker: Worker, database: Database, options: Options, count: int) -> list[float]:
    """Milliseconds from enqueue to start, for one job at a time."""
    before = len(worker.reports())
    with closing(App(database.url)) as app:
        for n in range(1, WARM_UP + count + 1):
            app.enqueue("probe", {"n": time.monotonic_ns() // 1000}, **options(n))
            time.sleep(GAP * random.uniform(0.5, 1.5))
            reports = worker.wait_for_reports(before + n)
    return [delay / 1000 for _, delay in reports[-count:]]
