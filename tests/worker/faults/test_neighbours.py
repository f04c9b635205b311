"""One job, one row or one open transaction holds up nothing else."""

import asyncio
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import asyncpg
import psycopg
import pytest

from oarlock import App, JobFailed, Retry
from oarlock.model.claims import Scope
from oarlock.store.fetching.claimer import Claimer
from oarlock.store.jobs import leases
from oarlock.worker.completer import Completer
from tests.support.helpers import advance_clock, aeventually, drain, sql


def claimer_and_lease(app):
    return Claimer(app._database, Scope()), app._database.run(leases.open_lease("remote", 3600))


@pytest.mark.slow
def test_a_timed_out_task_that_blocks_the_loop_loses_its_process(project):
    project.write("""
        @app.task(name="block")
        async def block():
            await asyncio.sleep(0.1)
            time.sleep(1000)

        @app.task(name="neighbour")
        async def neighbour():
            await asyncio.sleep(1)
            return "done"
    """)
    blocker = project.app.enqueue("block", timeout=0.8, retry=Retry(attempts=1))
    neighbour = project.app.enqueue("neighbour")
    project.worker()
    with pytest.raises(JobFailed, match="TimeoutError"):
        blocker.result(60)
    assert (neighbour.result(60), neighbour.info().attempts, neighbour.info().crashes) == ("done", 1, 0)


@pytest.mark.parametrize("locked", [1, 32])
def test_jobs_locked_by_an_open_replace_do_not_use_up_a_claim(postgres_url, locked):
    app = App(postgres_url)
    calls = [app.bind("a", key=f"k{n}", on_conflict="replace") for n in range(locked)]
    app.enqueue_many(calls)
    others = app.enqueue_many([app.bind("b")] * (locked + 1))
    claimer, lease = claimer_and_lease(app)
    with psycopg.connect(postgres_url) as open_transaction:
        app.enqueue_many(calls, tx=open_transaction)
        assert [claim.id for claim in claimer.claim(lease, locked)] == [job.id for job in others[:locked]]


async def test_calls_that_wait_for_a_key_leave_the_worker_its_connections(postgres_url):
    app = App(postgres_url)
    task = app.task(name="task")(lambda: "ran")
    async with app.worker():
        with ThreadPoolExecutor(4) as threads, psycopg.connect(postgres_url) as open_transaction:
            holder = app.enqueue("unknown", key="k", tx=open_transaction)
            waiting = [threads.submit(app.enqueue, "unknown", key="k") for _ in range(4)]
            with psycopg.connect(postgres_url, autocommit=True) as observer:
                blocked = "select count(*) from pg_stat_activity where wait_event = 'transactionid'"
                await aeventually(lambda: observer.execute(blocked).fetchone()[0])
            assert await (await task.aenqueue()).aresult(20) == "ran"
            assert not any(call.done() for call in waiting)
        assert {call.result().id for call in waiting} == {holder.id}


def test_a_paused_queues_priority_does_not_starve_a_group(app):
    app.queues.pause("paused")
    app.enqueue("task", queue="paused", priority=5)
    grouped = app.enqueue("task", group="g")
    app.enqueue_many([app.bind("task")] * 50)
    claimer, lease = claimer_and_lease(app)
    assert grouped.id in [claim.id for _ in range(4) for claim in claimer.claim(lease, 1)]


def test_arguments_that_are_not_utf_8_fail_their_own_job(sqlite_url):
    app = App(sqlite_url)
    task = app.task(name="task")(lambda text: text)
    good = task.enqueue("é")
    with closing(sqlite3.connect(app._database.path)) as connection, connection:
        latin = '{"text": "é"}'.encode("latin-1")
        connection.execute(
            "insert into oarlock_enqueue (task, args) values ('task', cast(? as text))", [latin]
        )
    drain(app)
    assert good.result() == "é"
    assert [job.reason for job in app.jobs.list(state="failed")] == ["invalid_arguments"]


async def test_a_cancelled_call_leaves_no_transaction_on_an_autocommit_connection(postgres_url):
    app = App(postgres_url)
    job = await app.aenqueue("task")
    connection = await asyncpg.connect(postgres_url)
    with psycopg.connect(postgres_url) as blocker:
        blocker.execute("lock table oarlock.hint")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(app.asignal(job.id, "go", tx=connection), 0.5)
    assert not connection.is_in_transaction()
    await connection.close()


def test_a_claim_in_doubt_is_audited_however_long_the_outage_was(app, monkeypatch):
    monkeypatch.setattr("oarlock.worker.completer.LATE_COMMIT_SECONDS", 0.01)
    job = app.enqueue("task")
    claimer, lease = claimer_and_lease(app)
    completer = Completer(app._database, lease, lambda *_: None, deploy_window=0)
    claimer.claim(lease, 1)  # and its answer never reaches the completer
    completer.note_unconfirmed_claim()
    time.sleep(0.05)
    completer.release_orphans()
    assert [(outcome.claim.id, outcome.kind) for outcome in completer.stop()] == [(job.id, "released")]
    assert sql(app, "select state from {job}") == [("running",)]


@pytest.mark.slow
def test_a_path_object_on_sys_path_does_not_strand_a_process_task(project):
    project.write("""
        import sys
        sys.path.append(HERE / "vendor")

        @app.task(name="task", executor="process")
        def task():
            return "ran"
    """)
    job = project.app.enqueue("task")
    project.worker()
    assert job.result(60) == "ran"


@pytest.mark.slow
def test_a_paused_tenants_backlog_is_set_aside_in_bulk(app):
    app.queues.pause("default", tenant="paused")
    app.enqueue_many([app.bind("task", tenant="paused")] * 2500)
    other = app.enqueue("task", tenant="other")
    claimer, lease = claimer_and_lease(app)
    assert [claim.id for _ in range(6) for claim in claimer.claim(lease, 1)] == [other.id]
    app.queues.resume("default", tenant="paused")
    app.task(name="task")(lambda: None)
    other.cancel()
    drain(app)
    assert app.jobs.count(state="completed", tenant="paused") == 2500


def test_a_replace_that_rolls_back_does_not_cost_a_job_its_priority(postgres_url):
    app = App(postgres_url)
    urgent = app.bind("task", group="g", priority=10, key="k", on_conflict="replace")
    [job, _] = app.enqueue_many([urgent, app.bind("task", group="g")])
    app.enqueue_many([app.bind("task", priority=5)] * 40)
    claimer, lease = claimer_and_lease(app)
    claimer.scanner.scan()
    with psycopg.connect(postgres_url) as open_transaction:
        app.enqueue_many([urgent], tx=open_transaction)
        claimer.claim(lease, 1)
        open_transaction.rollback()
    advance_clock(app, 1)
    claimer.scanner.scan()
    assert [claim.id for claim in claimer.claim(lease, 1)] == [job.id]
