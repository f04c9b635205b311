"""How quickly the dashboard's pages answer over millions of jobs, and what watching them costs a worker."""

import functools
import itertools
import os
import re
import secrets
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx

from benchmarks.bench import Bench
from benchmarks.databases import Database, PostgresDatabase
from benchmarks.errors import BenchmarkError
from benchmarks.measures import Bar, Measure
from benchmarks.methods import drain_rate
from benchmarks.systems import OARLOCK, OARLOCK_SQLITE, System
from oarlock import App, Limit, Workflow
from oarlock.store.database.operation import rows
from oarlock.store.reports import rollups
from tests.support.project import Process

FINISHED = 5_000_000
WAITING = 1_000_000
DRAINED = 200_000
PRUNABLE = 100_000
QUEUES = 20
MOST_MILLISECONDS = 300
# As often as six open tabs, and far more often than Prometheus.
PAGE_INTERVAL = 0.5
SCRAPE_INTERVAL = 2.0
ALONE, WATCHED, PRUNING = "alone", "watched", "watched, and pruning"

NUMBERS = "with recursive numbers (n) as (select 1 union all select n + 1 from numbers where n < :count)"
# In runs, as real traffic comes. One job in ten has a tenant, and one in fifty a key.
NAMES = f"""
    'queue-' || n / 7 % {QUEUES}, 'task-' || n / 7 % 60,
    case when n % 10 = 3 then 'tenant-' || n / 10 % 5 else '' end,
    case when n % 50 = 7 then 'key-' || n end, '{{"n":' || n || '}}'
"""
# Over the last six days. One in fifty has failed.
ADD_FINISHED = f"""
    insert into {{history}} (
        id, rank, claim, attempts, crashes, created_at, run_at, started_at, finished_at, delete_at, state,
        last_error, queue, task, tenant, key, args
    )
    {NUMBERS}
    select
        :first + n, 0, 1, 1, 0, at, at, at, at, case when n % 50 <> 13 then at + 604800 end,
        case when n % 50 = 13 then 'failed' else 'completed' end,
        case when n % 50 = 13 then 'Error' || n % 3 || ': it went wrong' end, {NAMES}
    from (select n, :now - 518400 + n * 518400.0 / :count as at from numbers) timed
"""
# Three in ten are scheduled, and a third of those have had an error. No worker has their tasks.
ADD_WAITING = f"""
    insert into {{job}} (
        id, rank, created_at, run_at, state, attempts, last_error, queue, task, tenant, key, args
    )
    {NUMBERS}
    select
        :first + n, 0, :now, :now + case when n % 10 < 3 then 86400 + n else 0 end,
        case when n % 10 < 3 then 'scheduled' else 'ready' end, case when n % 10 = 0 then 1 else 0 end,
        case when n % 10 = 0 then 'TimeoutError: it took too long' end, {NAMES}
    from numbers
"""
ADD_LIMITED = f"""
    insert into {{job}} (id, rank, created_at, run_at, state, queue, task, tenant, args, lane, flow)
    {NUMBERS}
    select :first + n, rank, created_at, run_at, state, queue, task, tenant, args, lane, flow
    from numbers, {{job}} where id = :like
"""


def run(bench: Bench) -> Iterator[Measure]:
    systems = bench.chosen(OARLOCK, OARLOCK_SQLITE)
    with ExitStack() as stack:
        databases = [stack.enter_context(bench.database(system)) for system in systems]
        bench.status(f"adding {bench.scaled(FINISHED):,} finished and {bench.scaled(WAITING):,} waiting jobs")
        with ThreadPoolExecutor(2) as pool:
            pages = list(pool.map(functools.partial(_fill, bench), databases))
        for each in zip(systems, databases, pages, strict=True):
            yield from _measure(bench, *each)


def _measure(
    bench: Bench, system: System, database: Database, pages: dict[str, list[str]]
) -> Iterator[Measure]:
    engine = "PostgreSQL" if system.engine == "postgresql" else "SQLite"
    # Each trial goes on where the last left off, so that all kinds of page get their turn.
    paths = itertools.cycle(itertools.chain(*itertools.zip_longest(*pages.values(), fillvalue="/ui/")))
    scrapes = itertools.repeat("/metrics")
    with closing(App(database.url)) as app, _served(database) as load:
        drain = functools.partial(_drain, bench, system, database, app)

        def watched(*beside: AbstractContextManager[None]) -> float:
            return drain(
                *beside, _polling(load, paths, PAGE_INTERVAL), _polling(load, scrapes, SCRAPE_INTERVAL)
            )

        rates = bench.interleave(
            {ALONE: drain, WATCHED: watched, PRUNING: lambda: watched(_pruning(app, bench.scaled(PRUNABLE)))}
        )
        times = bench.interleave(
            {label: lambda variants=variants: max(map(load, variants)) for label, variants in pages.items()}
        )
    yield Measure(
        f"Dashboard pages over {bench.scaled(FINISHED):,} finished jobs, {engine}",
        "ms",
        times,
        [Bar(MOST_MILLISECONDS, subject=label) for label in times],
        note=f"Beside {bench.scaled(FINISHED):,} finished and {bench.scaled(WAITING):,} waiting jobs. "
        "Each figure is the slowest of a page's variants, among them filters that match nothing.",
        lower_is_better=True,
    )
    yield Measure(
        f"Drain beside the dashboard, {engine}",
        "jobs/s",
        rates,
        [Bar(0.85, [ALONE], label) for label in (WATCHED, PRUNING)],
        note=f"A page every {PAGE_INTERVAL:g} s and /metrics every {SCRAPE_INTERVAL:g} s. When pruning, "
        f"{bench.scaled(PRUNABLE):,} jobs are past their retention. The server shares the worker's cores.",
    )


def _sql(app: App, statement: str, **parameters: object) -> list[tuple[int, ...]]:
    return app._database.run(rows(statement, **parameters), timeout=600)


def _fill(bench: Bench, database: Database) -> dict[str, list[str]]:
    """Gives the pages to load."""
    finished, waiting, now = bench.scaled(FINISHED), bench.scaled(WAITING), time.time()
    last = finished + waiting
    with closing(App(database.url)) as app:
        _sql(app, ADD_FINISHED, first=0, count=finished, now=now)
        _sql(app, ADD_WAITING, first=finished, count=waiting * 9 // 10, now=now)
        _skip_to(database, finished + waiting * 9 // 10)
        limited = app.enqueue("job", {"n": 0}, limits=[Limit("scarce", rate=1, per=86400)], labels=["slow"])
        _sql(app, ADD_LIMITED, first=limited.id, like=limited.id, count=waiting // 10)
        _skip_to(database, last + 1)
        flow = Workflow("wide")
        flow.add(
            "total", app.bind("total"), after=[flow.map("parts", app.bind("part"), over=list(range(200)))]
        )
        workflow = [app.start(flow) for _ in range(25)][-1]
        schedule = [app.schedules.create(f"daily-{n}", "0 3 * * *", app.bind("daily")) for n in range(60)][-1]
        figures = (900, 9, 0, 9, 900, 90, 1, 90, 1)
        slots = [
            (grid.span, tenant, grid.first_slot(now) + slot * grid.span, f"queue-{queue}", *figures)
            for grid in rollups.GRIDS.values()
            for tenant, slot, queue in itertools.product(["", "tenant-1"], range(grid.slots), range(QUEUES))
        ]
        _sql(app, "add_to_rollups", slots=slots)
    database.settle()
    if isinstance(database, PostgresDatabase):
        with database.connect() as connection:
            connection.execute("checkpoint")

    def day(ago: int) -> str:
        return f"{datetime.now(UTC) - timedelta(days=ago):%Y-%m-%dT%H:%M}"

    states = ("ready", "running", "scheduled", "retrying", "blocked", "completed", "failed", "cancelled")
    pages = {
        "overview": ["", "?period=day", "?period=week", "?tenant=tenant-1"],
        "jobs by state": ["jobs", *(f"jobs?state={state}" for state in states)],
        "jobs by name": [
            f"jobs?{filters}"
            for filters in (
                *("queue=queue-3", "queue=none", "task=none", "state=ready&queue=queue-3&task=task-3"),
                *(
                    "tenant=tenant-1",
                    "tenant=none",
                    "label=slow",
                    "label=none",
                    "key=key-57",
                    "state=failed&error=None",
                ),
            )
        ],
        "jobs by time": [f"jobs?since={day(4)}&until={day(3)}", f"jobs?until={day(5)}&task=none"],
        "a job": [f"jobs/{job_id}" for job_id in (13, finished + 5, limited.id + 1)],
        "failures": ["failures", "failures?tenant=tenant-1"],
        "confirmation": ["bulk?action=retry&state=failed", "bulk?action=cancel&state=ready&queue=queue-3"],
        "queues and limits": ["queues", "queue?name=queue-3&period=week", "limits", "limit?name=scarce"],
        "workflows": ["workflows", "workflows?status=completed", f"workflows/{workflow.id}"],
        "the rest": ["workers", "schedules", f"schedules/{schedule.id}", "schedules/new", "enqueue"],
    }
    return {label: [f"/ui/{path}" for path in paths] for label, paths in pages.items()}


def _skip_to(database: Database, job_id: int) -> None:
    if isinstance(database, PostgresDatabase):  # SQLite goes on from the highest id by itself
        with database.connect() as connection:
            connection.execute("select setval('oarlock.job_id', %s)", [job_id])


def _drain(
    bench: Bench, system: System, database: Database, app: App, *beside: AbstractContextManager[None]
) -> float:
    jobs = app.enqueue_many([app.bind("job", {"n": 0})] * bench.scaled(DRAINED))
    unfinished = app._database.dialect.expand(
        f"select 1 from {{job}} where id >= {jobs[0].id} order by id desc limit 1"
    )
    with ExitStack() as stack:
        for each in beside:
            stack.enter_context(each)
        return drain_rate(replace(system, unfinished=unfinished), database, len(jobs))


@contextmanager
def _served(database: Database) -> Iterator[Callable[[str], float]]:
    """Gives a function that loads a path, and says how many milliseconds that took."""
    token = secrets.token_hex()
    command = [sys.executable, "-m", "oarlock", "serve", "--database", database.url, "--port", "0"]
    with tempfile.TemporaryDirectory(prefix="oarlock-bench-") as directory:
        settings = {"OARLOCK_ADMIN_TOKEN": token, "PGOPTIONS": "-c statement_timeout=5s"}
        server = Process(command, Path(directory, "log"), env=os.environ | settings)
        try:
            server.await_log("Listening on")
            base = re.search(r"http://127\.0\.0\.1:\d+", server.log)[0]
            with httpx.Client(
                headers={"Authorization": f"Bearer {token}"}, timeout=60, trust_env=False
            ) as client:

                def load(path: str) -> float:
                    response = client.get(base + path)
                    if response.status_code != 200:
                        raise BenchmarkError(f"{path} answered {response.status_code}:\n{server.log[-3000:]}")
                    return 1000 * response.elapsed.total_seconds()

                yield load
        finally:
            server.close()


@contextmanager
def _polling(load: Callable[[str], float], paths: Iterator[str], interval: float) -> Iterator[None]:
    stop = threading.Event()

    def poll() -> None:
        for path in paths:
            load(path)
            if stop.wait(interval):
                return

    with ThreadPoolExecutor(1) as thread:
        polled = thread.submit(poll)
        try:
            yield
        finally:
            stop.set()
        polled.result()


@contextmanager
def _pruning(app: App, jobs: int) -> Iterator[None]:
    """For the length of the block, the oldest jobs are past their retention."""
    oldest = "select id from {history} where delete_at is not null order by delete_at limit :count"
    _sql(app, f"update {{history}} set delete_at = 1 where id {{among}}({oldest}){{once}}", count=jobs)
    yield
    left = _sql(app, "update {history} set delete_at = finished_at + 604800 where delete_at = 1 returning id")
    if len(left) == jobs:
        raise BenchmarkError("Nothing was pruned during the drain")
