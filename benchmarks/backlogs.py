"""Draining a backlog of one workload with a real worker."""

import dataclasses
import time
from contextlib import ExitStack, closing, nullcontext

from benchmarks.bench import Bench
from benchmarks.databases import Database
from benchmarks.processes import start_worker
from benchmarks.systems import OARLOCK, OARLOCK_SQLITE, System
from benchmarks.workloads import TASKS, Workload, enqueue
from oarlock import App
from oarlock.model.graphs import JOB_SET_TASK

POSTGRESQL = dataclasses.replace(OARLOCK, driver="oarlock_workloads", options={"tasks": TASKS})
SQLITE = dataclasses.replace(OARLOCK_SQLITE, driver=POSTGRESQL.driver, options=POSTGRESQL.options)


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
        began = f"min(started_at) filter (where task <> '{JOB_SET_TASK}')"
        [(rate,)] = connection.execute(f"select count(*) / (max(finished_at) - {began}) from {history}")
    database.drop()
    return float(rate)
