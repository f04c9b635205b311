"""Through PgBouncer in transaction mode."""

from contextlib import ExitStack

import asyncpg
import psycopg
import pytest

from oarlock import App
from tests.hosting.tour import take_the_tour
from tests.support.helpers import eventually
from tests.support.pooler import FORGETFUL, Pooler

pytestmark = [pytest.mark.tools, pytest.mark.unpooled]

WARNING = "A connection pooler cannot"
FALLBACK = "polling takes over"
SESSION_STATE = """
    select name from pg_settings
    where source = 'session' and name not in ('application_name', 'client_encoding')
    union all select statement from pg_prepared_statements
    union all select pg_listening_channels()
    union all select locktype from pg_locks where locktype = 'advisory' and pid = pg_backend_pid()
"""


def test_everything_works_by_polling_and_leaves_nothing_on_the_servers_sessions(postgres_url, make_project):
    with Pooler(postgres_url, default_pool_size=2) as pooler, ExitStack() as stack:
        project = make_project(pooler.url(postgres_url))
        assert "Migrated" in project.cli("migrate").stdout
        log, problems = take_the_tour(project, each_child_logs=WARNING)
        assert log.count(WARNING) == log.count(FALLBACK) == log.count("is ready") == 2
        assert "wake-ups" in problems

        sessions = [stack.enter_context(psycopg.connect(project.url)) for _ in range(2)]
        assert [session.execute(SESSION_STATE).fetchall() for session in sessions] == [[], []]


def test_a_direct_url_brings_wake_ups_back_and_no_session_state_is_needed(postgres_url, make_project):
    with Pooler(postgres_url, prepared_statements=True, **FORGETFUL) as pooler:
        project = make_project(pooler.url(postgres_url))
        log, problems = take_the_tour(project, env={"OARLOCK_LISTEN_URL": postgres_url})
    assert FALLBACK not in log
    assert "wake-ups" not in problems


@pytest.mark.parametrize("prepared", [False, True], ids=["no prepared statements", "prepared statements"])
async def test_the_callers_transaction_may_go_through_the_pooler(postgres_url, prepared):
    with Pooler(postgres_url, prepared_statements=prepared) as pooler:
        url = pooler.url(postgres_url)
        app, kept = App(url), []
        other = await asyncpg.connect(url, statement_cache_size=100 if prepared else 0)
        with psycopg.connect(url, prepare_threshold=0 if prepared else None) as connection:
            for _ in range(10):
                # Both are open at once, so each client meets several of the server's sessions.
                async with other.transaction():
                    kept.append(await app.aenqueue("t", tx=other))
                    app.enqueue("rolled back", tx=connection)
                    connection.rollback()
                    kept.append(app.enqueue("t", tx=connection))
                connection.commit()
        await other.close()
        assert [job.id for job in reversed(app.jobs.list())] == [job.id for job in kept]
        app.close()


def test_a_worker_outlives_its_pooler(postgres_url, make_project):
    with Pooler(postgres_url) as pooler:
        project = make_project(postgres_url)
        project.write('app.task(name="held")(lambda: (note("start"), gate("finish"), note("end")) and 7)')
        worker = project.worker(url=pooler.url(postgres_url))
        job = project.app.enqueue("held")
        project.await_notes("start")
        pooler.kill()
        project.open_gate("finish")
        eventually(lambda: "is unavailable" in worker.log)
        pooler.start()
        assert (job.result(60), len(project.notes("start"))) == (7, 1)
        assert project.app.enqueue("held").result(60) == 7
