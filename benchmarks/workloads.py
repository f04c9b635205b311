"""The jobs that people really run: each workload gives the options of its nth job."""

import dataclasses
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from typing import Any, NamedTuple

from benchmarks.bench import Bench
from benchmarks.databases import Database
from benchmarks.processes import start_worker
from benchmarks.systems import OARLOCK, OARLOCK_SQLITE, System
from oarlock import App, Limit

MANY = 1000
TASKS = 100
POSTGRESQL = dataclasses.replace(OARLOCK, driver="oarlock_workloads", options={"tasks": TASKS})
SQLITE = dataclasses.replace(OARLOCK_SQLITE, driver=POSTGRESQL.driver, options=POSTGRESQL.options)
NEVER_BINDS = Limit("all", rate=10_000_000, shared=True)


class Workload(NamedTuple):
    label: str
    options: Callable[[int], dict[str, Any]]
    share: float = 1.0
    """The least share of the plain drain rate that it is held to."""

    task: Callable[[int], str] = lambda n: "job0"
    in_job_set: bool = False


def combined(n: int) -> dict[str, Any]:
    group = f"customer {n % MANY}"
    return {"key": f"order {n}", "group": group, "limits": [Limit(group, concurrency=5), NEVER_BINDS]}


PLAIN = Workload("plain", lambda n: {})
COMBINED = Workload("key, group, group's limit and shared rate", combined, 0.25)
JOB_SET = Workload("membership of one job set", lambda n: {}, 0.5, in_job_set=True)
WORKLOADS = [
    PLAIN,
    Workload("a key of its own", lambda n: {"key": f"order {n}"}, 0.5),
    Workload("one of 1,000 priorities", lambda n: {"priority": n % MANY}, 0.7),
    Workload(
        "one of 100 tasks in 10 queues",
        lambda n: {"queue": f"queue{n % 10}"},
        0.7,
        lambda n: f"job{n % TASKS}",
    ),
    Workload("a label of its own", lambda n: {"labels": [f"user {n}"]}, 0.7),
    Workload("one of 1,000 groups", lambda n: {"group": f"customer {n % MANY}"}, 0.4),
    Workload(
        "one of 1,000 limits of concurrency 5",
        lambda n: {"limits": [Limit(str(n % MANY), concurrency=5)]},
        0.4,
    ),
    Workload("a concurrency limit of its own", lambda n: {"limits": [Limit(str(n), concurrency=1)]}, 0.15),
    Workload("one of 1,000 ordered limits", lambda n: {"limits": [Limit(str(n % MANY), ordered=True)]}, 0.15),
    Workload("a shared rate that never binds", lambda n: {"limits": [NEVER_BINDS]}, 0.4),
    JOB_SET,
    COMBINED,
]


def enqueue(app: App, workload: Workload, jobs: int, batch: int = 5000) -> None:
    job_set = app.job_sets.create() if workload.in_job_set else None
    shared = {"job_set": job_set.id} if job_set else {}
    for first in range(0, jobs, batch):
        numbers = range(first, min(first + batch, jobs))
        app.enqueue_many(
            app.bind(workload.task(n), {"n": n}, **workload.options(n), **shared) for n in numbers
        )
    if job_set:
        job_set.close()


def paused_backlog(bench: Bench, stack: ExitStack, system: System, workload: Workload, jobs: int) -> Database:
    """A template whose queues are paused, so that no job starts until every process is ready."""
    bench.status(f"enqueueing: {workload.label}")
    template = stack.enter_context(bench.database(system))
    with closing(App(template.url)) as app:
        enqueue(app, workload, jobs)
        for queue in app.queues.list():
            app.queues.pause(queue.name)
    template.settle()
    return template


def drain(
    system: System,
    template: Database,
    *flags: str,
    held: bool = False,
    processes: int = 1,
    starts: list[float] | None = None,
) -> float:
    """Jobs a second, from the first claim to the last completion by the database's clock."""
    database = template.copy()
    system = system.variant("", flags=[*flags, *(["--processes", str(processes)] if processes > 1 else [])])
    history = "oarlock.history" if system.engine == "postgresql" else "oarlock_history"
    with (
        closing(App(database.url)) as app,
        database.snapshot_held() if held else nullcontext(),
        start_worker(system, database) as worker,
        database.connect() as connection,
    ):
        for _ in worker.polling(0.1):
            if len(app.workers.list()) == processes:
                break
        time.sleep(0.3)
        for queue in app.queues.list():
            app.queues.resume(queue.name)
        for _ in worker.polling(0.5):  # seldom, because looking slows the worker
            if not connection.execute(system.unfinished).fetchall():
                break
        if starts is not None:
            starts += [at / 1e6 for _, at in worker.reports()]
        # A job set's own job counts for when it ends, and not for when it was made.
        began = "min(started_at) filter (where claim > 0)"
        [(rate,)] = connection.execute(f"select count(*) / (max(finished_at) - {began}) from {history}")
    database.drop()
    return float(rate)
