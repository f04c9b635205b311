"""Migrations, and the SQL function and view."""

import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime

import psycopg
import pytest

from oarlock import App, ConfigurationError, Retry, SchemaError
from oarlock.store.database import migrations
from tests.support.helpers import drain, eventually, sql

postgres_only = pytest.mark.parametrize("url", ["postgres"], indirect=True)


@pytest.fixture
def connection(url):
    if url.startswith("sqlite"):
        connection = sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None)
    else:
        connection = psycopg.connect(url, autocommit=True)
    with closing(connection):
        yield connection


@pytest.mark.slow
def test_many_processes_may_start_on_an_empty_database_at_once(project):
    project.write("""
        app._database
        note("set")
        gate("go")
        note("migrated", versions=app.migrate())
        app.enqueue("t")
    """)
    processes = [project.start(python=["tasks.py"]) for _ in range(6)]
    project.await_notes("set", 6)
    project.open_gate("go")
    assert [process.wait() for process in processes] == [0] * 6
    assert sorted(version for note in project.notes("migrated") for version in note["versions"]) == [1, 2]
    assert project.app.jobs.count() == 6


@postgres_only
def test_an_ordinary_start_runs_no_ddl(app, url, connection):
    app.migrate()
    connection.execute("""
        create function forbid() returns event_trigger language plpgsql as $$ begin raise 'DDL'; end $$;
        create event trigger forbid on ddl_command_start execute function forbid()
    """)
    again = App(url)
    job = again.task(name="t")(lambda: 1).enqueue()
    drain(again)
    assert job.result(0) == 1
    with pytest.raises(SchemaError, match="DDL"):
        App(url, schema="other").migrate()


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_an_ordinary_start_needs_no_write_lock(app, url, connection):
    app.migrate()
    connection.execute("begin immediate")
    assert App(url).jobs.count() == 0


def test_a_newer_schema_is_refused_only_if_it_says_so(app, url):
    sql(app, "insert into {migration} (version, oldest_reader) values (98, 1)")
    assert App(url).enqueue("t").created
    sql(app, "insert into {migration} (version, oldest_reader) values (99, 99)")
    with pytest.raises(SchemaError, match=r"version 99.*upgrade Oarlock"):
        App(url).enqueue("t")


def test_the_printed_sql_sets_up_an_app_that_may_not_migrate(project, url, connection):
    app = App(url, migrate=False)
    with pytest.raises(SchemaError, match="oarlock migrate"):
        app.enqueue("t")
    getattr(connection, "executescript", connection.execute)(project.cli("migrate", "--sql").stdout)
    job = app.task(name="t")(lambda: 1).enqueue()
    drain(app)
    assert job.result(0) == 1
    assert "is up to date" in project.cli("migrate").stdout


def test_a_migration_that_fails_leaves_nothing_behind(app):
    database = app._database
    script = database.dialect.expand("create table {half} (id integer);\n") + "not sql;\n"
    with pytest.raises(SchemaError, match="cannot migrate"):
        migrations.migrate(
            database, [*migrations.shipped(database.dialect), migrations.Migration(3, script)], timeout=30
        )
    with pytest.raises(Exception, match="half"):
        sql(app, "select * from {half}")
    assert app.enqueue("t").created


@pytest.mark.slow
@postgres_only
def test_an_upgrade_waits_for_an_open_transaction_without_holding_up_traffic(project, url, connection):
    project.write('app.task(name="t")(lambda: 1)')
    app, upgrader = project.app, App(url)._database
    project.worker()
    script = """
        alter table oarlock.job add column novelty text;
        insert into oarlock.migration (version, oldest_reader) values (3, 1);
    """
    upgrade = [*migrations.shipped(upgrader.dialect), migrations.Migration(3, script)]
    with ThreadPoolExecutor() as threads, psycopg.connect(url) as application:
        held = app.enqueue("t", tx=application)
        upgrading = threads.submit(migrations.migrate, upgrader, upgrade, timeout=60)
        waits = "select 1 from pg_locks where relation = 'oarlock.job'::regclass and not granted"
        eventually(lambda: connection.execute(waits).fetchall())
        project.worker()
        assert [app.enqueue("t").result(20) for _ in range(5)] == [1] * 5
        assert not upgrading.done()
    assert upgrading.result() == [3]
    assert (held.result(20), app.enqueue("t").result(20)) == (1, 1)


def test_schemas_keep_their_jobs_apart_and_one_can_be_removed(app, url):
    other = App(url, schema="oarlock_other")
    app.enqueue("mine"), other.enqueue("theirs")
    assert [job.task for job in other.jobs.list()] == ["theirs"]
    migrations.remove(other._database)
    assert [job.task for job in app.jobs.list()] == ["mine"]
    assert other.migrate() == [1, 2]
    with pytest.raises(ConfigurationError, match="schema name"):
        App(url, schema='x"; --').migrate()


def test_the_view_shows_every_job(app, connection):
    @app.task(name="t", retry=Retry(attempts=1))
    def task(fail: bool):
        if fail:
            raise ValueError("no")

    jobs = [task.enqueue(False), task.enqueue(True), task.using(delay=60, queue="later").enqueue(False)]
    drain(app)
    view = "oarlock_jobs" if isinstance(connection, sqlite3.Connection) else "oarlock.jobs"
    columns = "id, task, queue, state, cast(args as text), attempts, last_error, run_at"
    rows = connection.execute(f"select {columns} from {view} order by id").fetchall()
    assert [row[:-1] for row in rows] == [
        (jobs[0].id, "t", "default", "completed", '{"fail":false}', 1, None),
        (jobs[1].id, "t", "default", "failed", '{"fail":true}', 1, "ValueError: no"),
        (jobs[2].id, "t", "later", "scheduled", '{"fail":false}', 0, None),
    ]
    assert datetime.fromisoformat(str(rows[2][-1])) > datetime.fromisoformat(str(rows[0][-1]))


@postgres_only
def test_sql_enqueues_from_a_trigger_and_with_options(app, connection):
    app.task(name="welcome")(lambda user_id: user_id)
    app.migrate()
    connection.execute("""
        create table users (id integer);
        create function welcome() returns trigger language plpgsql as $$ begin
            perform oarlock.enqueue('welcome', jsonb_build_object('user_id', new.id)); return new;
        end $$;
        create trigger welcome after insert on users for each row execute function welcome();
    """)
    with connection.transaction(force_rollback=True):
        connection.execute("insert into users values (1)")
    connection.execute("insert into users values (2)")
    call = """select oarlock.enqueue('welcome', '{"user_id": 3}', priority => 5, key => 'k', queue => 'q',
                                     retry => '{"attempts": 2}', timeout => 9)"""
    [job_id] = {connection.execute(call).fetchone()[0] for _ in range(2)}
    drain(app)
    assert [job.result for job in app.jobs.list()] == [3, 2]
    info = app.job(job_id)
    assert (info.priority, info.queue, info.retry, info.timeout) == (5, "q", Retry(attempts=2), 9)


@postgres_only
def test_sql_refuses_what_python_refuses(app, connection):
    app.migrate()
    for arguments, cause in [
        ("null", "task must be"),
        ("'t', '[1]'", "JSON object"),
        ("'t', json_build_object('x', repeat('x', 1048576))", "limit of 1048576"),
        ("'t', queue => repeat('q', 256)", "queue must be"),
        ("'t', delay => 'NaN'", "delay must be"),
        ("'t', run_at => 'infinity'", "run_at"),
        ("'t', retry => '{\"atempts\": 1}'", "unknown field"),
        ("'t', retry => '{\"attempts\": 0}'", "attempts must be"),
        ("'t', on_conflict => 'replace'", "without key"),
    ]:
        with pytest.raises(psycopg.errors.InvalidParameterValue, match=cause):
            connection.execute(f"select oarlock.enqueue({arguments})")
    assert app.jobs.count() == 0


@postgres_only
def test_json_that_only_postgres_accepts_fails_its_own_job_and_can_be_listed(app, connection):
    good = app.task(name="t")(lambda x: x).enqueue(1)
    for value in ["1e999", '"\\ud800"', "[" * 5000 + "]" * 5000]:
        connection.execute("select oarlock.enqueue('t', %s::text)", [f'{{"x": {value}}}'])
    drain(app)
    assert good.result(0) == 1
    nested, *others = [job.reason for job in app.jobs.list(state="failed")]
    assert others == ["invalid_arguments"] * 2
    # Python 3.14 and later can decode this depth, so the task runs, and it is its result that is refused.
    assert nested in ("invalid_arguments", "invalid_result")


@pytest.mark.slow
@postgres_only
def test_one_slot_claims_one_job_whatever_the_statistics_say(app, connection):
    release = threading.Event()
    task = app.task(name="t")(lambda: release.wait(30))
    task.enqueue()
    connection.execute("analyze")
    app.enqueue_many([task.bind()] * 5000)
    with ThreadPoolExecutor() as threads:
        draining = threads.submit(drain, app, concurrency=1)
        try:
            assert eventually(lambda: app.jobs.count(state="running")) == 1
        finally:
            release.set()
    draining.result()
    assert app.jobs.count(state="completed") == 5001
