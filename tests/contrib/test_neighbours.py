"""Sentry, Alembic, SQLAlchemy's test sessions, psycopg2 and gevent."""

import json
import re
import urllib.request
from contextlib import closing

import psycopg2
import psycopg2.extras
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from oarlock import App, ConfigurationError, Retry
from oarlock.testing import Sandbox
from tests.support.cluster import free_port
from tests.test_docs import ROOT


def with_driver(url, postgres="psycopg", sqlite="pysqlite"):
    return url.replace("postgresql:", f"postgresql+{postgres}:").replace("sqlite:", f"sqlite+{sqlite}:")


@pytest.mark.slow
def test_sentry_gets_each_failure_once_in_its_own_scope_and_no_secret(make_project, sqlite_url):
    project = make_project(sqlite_url)
    project.write(
        """
        import logging, sentry_sdk
        from oarlock.contrib import sentry

        class ToNotes(sentry_sdk.Transport):
            def capture_envelope(self, envelope):
                if event := envelope.get_event():
                    note("sentry", body=event)

        sentry_sdk.init("http://key@127.0.0.1/1", transport=ToNotes)
        sentry.instrument(app)

        @app.task(name="charge", secret=["card"], retry=Retry(attempts=1))
        def charge(n: int, card: str):
            sentry_sdk.set_tag(f"seen{n}", "yes")
            sentry_sdk.add_breadcrumb(message=f"charging {card}")
            backwards = card[::-1]
            if n == 2:
                raise oarlock.Snooze(600)
            if n == 3:
                return object()
            raise ValueError(f"{card} was declined")
        """
    )
    for n in range(4):
        project.app.enqueue("charge", {"n": n, "card": "4242-1234"}, retry=Retry(attempts=1))
    assert project.worker("--drain", "--concurrency", 1, ready=False).wait() == 0
    events = [note["body"] for note in project.notes("sentry")]
    errors = [event["exception"]["values"][-1] for event in events]
    assert [error["type"] for error in errors] == ["ValueError", "ValueError", "InvalidResult"]
    assert errors[1]["value"] == "[secret] was declined"
    assert {name for name in events[1]["tags"] if "seen" in name} == {"seen1"}
    assert (events[1]["tags"]["oarlock.job_id"], events[1]["transaction"]) == ("2", "charge")
    assert not re.search("4242-1234|4321-2424", json.dumps(events))


def test_the_documented_filter_keeps_autogenerate_off_oarlocks_tables(sqlite_url):
    App(sqlite_url).migrate()
    documented = {}
    exec(
        re.search(r"def include_name.*?\n\n", (ROOT / "docs/integrations.md").read_text(), re.S)[0],
        documented,
    )
    with sa.create_engine(sqlite_url).connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), sa.MetaData())
        filtered = MigrationContext.configure(connection, opts={"include_name": documented["include_name"]})
        assert compare_metadata(filtered, sa.MetaData()) == []


@pytest.mark.slow
def test_migrations_can_be_printed_one_at_a_time_for_another_tools_transaction(make_project, postgres_url):
    project = make_project(postgres_url)
    with sa.create_engine(with_driver(postgres_url)).begin() as connection:
        for versions in (("--to", 1), ("--from", 1)):
            script = project.cli("migrate", "--sql", "--no-transaction", *versions).stdout
            assert not re.search(r"^(begin|commit);", script, re.M)
            connection.exec_driver_sql(script, execution_options={"no_parameters": True})
    assert project.app.migrate() == []


def test_a_sandbox_sees_the_jobs_of_a_session_that_is_rolled_back(url):
    app, engine = App(url), sa.create_engine(with_driver(url))
    double = app.task(name="double")(lambda n: 2 * n)
    with engine.connect() as connection, connection.begin() as outer:
        if engine.name == "sqlite":
            connection.exec_driver_sql("begin")
        session = Session(connection, join_transaction_mode="create_savepoint")
        with Sandbox(app, connection) as sandbox:
            job = double.using(tx=session).enqueue(2)
            session.commit()
            double.using(tx=session).enqueue(3)
            session.rollback()
            sandbox.assert_enqueued(double, {"n": 2})
            assert (sandbox.finish(job), sandbox.enqueued()) == (4, [])
        session.close()
        outer.rollback()
    assert not [
        name
        for name in sa.inspect(engine).get_schema_names() + sa.inspect(engine).get_table_names()
        if "oarlock" in name
    ]
    engine.dispose()


async def test_a_sandbox_sees_the_jobs_of_an_async_session(url):
    app, engine = App(url), create_async_engine(with_driver(url, "asyncpg", "aiosqlite"))
    double = app.task(name="double")(lambda n: 2 * n)
    async with AsyncSession(engine) as session, Sandbox(app, session) as sandbox:
        job = await double.using(tx=session).aenqueue(2)
        await sandbox.aassert_enqueued(double, {"n": 2})
        assert await sandbox.afinish(job) == 4
    await engine.dispose()


def test_psycopg2_can_be_the_transaction(postgres_url):
    app = App(postgres_url)
    with closing(psycopg2.connect(postgres_url, cursor_factory=psycopg2.extras.RealDictCursor)) as connection:
        app.enqueue("dropped", tx=connection)
        connection.rollback()
        app.enqueue_many(
            [app.bind("kept", {"text": "100%s"}, key="k"), app.bind("kept", {"text": ":x"})], tx=connection
        )
        assert app.jobs.count() == 0
        connection.commit()
    assert [job.args["text"] for job in app.jobs.list()] == [":x", "100%s"]


def test_parameters_of_other_clients_are_passed_over_and_misspelt_ones_are_not(postgres_url):
    joined = postgres_url + ("&" if "?" in postgres_url else "?")
    for parameters in (
        "pgbouncer=true&connection_limit=10",
        "schema=public&pool_timeout=5",
        "supa=base-pooler.x",
    ):
        with closing(App(joined + parameters)) as app:
            assert app.enqueue("job").created
    with pytest.raises(ConfigurationError, match="sslmod"):
        App(joined + "sslmod=require").enqueue("job")


@pytest.mark.slow
def test_a_result_arrives_under_gunicorn_with_gevent_and_an_enqueue_at_import(project):
    project.write(
        """
        @app.task(name="double")
        def double(n: int) -> int:
            time.sleep(0.2)
            return 2 * n

        double.enqueue(0)

        def site(environ, start_response):
            import gevent
            waits = [gevent.spawn(lambda n=n: double.enqueue(n).result(timeout=20)) for n in range(10)]
            start_response("200 OK", [])
            return [str(sum(wait.get() for wait in waits)).encode()]
        """
    )
    project.worker()
    address = f"127.0.0.1:{free_port()}"
    project.start(
        "--preload", "-k", "gevent", "-b", address, "tasks:site", python=["-m", "gunicorn"]
    ).await_log("Booting")
    assert urllib.request.urlopen(f"http://{address}", timeout=40).read() == b"90"
