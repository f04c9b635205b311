"""Connection strings, passwords, and one App among threads, loops and forks."""

import asyncio
import socket
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

import psycopg
import pytest

from oarlock import App, ConfigurationError, DatabaseUnavailable, OarlockError
from oarlock.model.claims import Scope
from oarlock.store.fetching.claimer import Claimer
from oarlock.store.jobs import leases
from tests.support.cluster import Cluster
from tests.support.helpers import advance_clock, drain, eventually, sql

PASSWORD = "s3cr3t/@: ?&ssl=true%"


@pytest.fixture(scope="module")
def guarded():
    """A server whose role `app` needs a password, and which offers no TLS."""
    with Cluster({"fsync": "off"}) as cluster, psycopg.connect(cluster.url(), autocommit=True) as admin:
        admin.execute(f"create role app superuser login password '{PASSWORD}'")
        admin.execute("create role nobody login")
        rules = cluster.data_dir / "pg_hba.conf"
        rules.write_text("host all app 127.0.0.1/32 scram-sha-256\n" + rules.read_text())
        admin.close()
        cluster.restart()
        yield cluster


def spelled(template, cluster):
    place = f"app:{quote(PASSWORD, safe='')}@127.0.0.1:{cluster.port}/postgres"
    return template.format(place=place, port=cluster.port, socket=cluster.socket_dir, password=PASSWORD)


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://{place}",
        "postgres://{place}?sslmode=disable",
        "postgresql+psycopg://{place}?sslmode=prefer&application_name=shop",
        "postgresql+psycopg2://{place}",
        "postgresql+asyncpg://{place}?ssl=false&prepared_statement_cache_size=0",
        "postgresql+asyncpg://{place}?prepared_statement_cache_size=0",
        " postgresql://{place}\n",
        "host=127.0.0.1 port={port} dbname=postgres user=app password='{password}'",
        "postgresql://app@/postgres?host={socket}&port={port}",
        "host={socket} port={port} user=app dbname=postgres",
    ],
)
def test_postgres_connection_strings(guarded, template):
    app = App(spelled(template, guarded))
    assert App(guarded.url()).job(app.enqueue("t").id).task == "t"
    assert "s3cr3t" not in app._database.label


@pytest.mark.parametrize("option", ["sslmode=require", "sslmode=verify-full", "ssl=require", "ssl=True"])
def test_tls_is_never_silently_dropped(guarded, option):
    with pytest.raises(DatabaseUnavailable, match="does not support SSL"):
        App(spelled("postgresql+asyncpg://{place}?" + option, guarded)).migrate()


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://app:s3cr3t@127.0.0.1:{port}/postgres",
        "postgresql://app:a@s3cr3t@127.0.0.1:{port}/postgres",
        "postgresql://127.0.0.1:s3cr3t/x@127.0.0.1:{port}/postgres",
        "postgresql://127.0.0.1:a/b?s3cr3t=c@127.0.0.1:{port}/postgres",
        "postgresql://app:s3cr3t%zz@127.0.0.1:{port}/postgres",
        "postgresql://app:s3cr3t@[::1/postgres",
        "postgresql://{place}?sslmod=require",
        "host=127.0.0.1 port={port} password=two s3cr3t",
        "mysql://{place}",
        "{place}",
    ],
)
def test_no_error_shows_a_password(guarded, template):
    with pytest.raises(OarlockError) as raised:
        App(spelled(template, guarded)).migrate()
    assert "s3cr3t" not in "".join(traceback.format_exception(raised.value))
    assert "\n" not in str(raised.value)


@pytest.mark.slow
def test_a_worker_shows_no_password_in_its_log(guarded, make_project):
    project = make_project(spelled("postgresql://{place}", guarded))
    project.write('app.task(name="other")(lambda: None)')
    worker = project.worker("--log-level", "debug")
    eventually(lambda: sql(project.app, "select 1 from pg_stat_activity where query ^@ 'listen'"))
    guarded.restart()
    worker.await_log("Wake-ups are back")
    assert "s3cr3t" not in worker.log


def test_a_role_without_privileges_is_told_so(guarded):
    App(guarded.url()).migrate()
    with pytest.raises(ConfigurationError, match="permission denied for schema oarlock"):
        App(guarded.url().replace("postgres@", "nobody@")).enqueue("t")


def test_a_server_that_is_down_is_an_error_at_once():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(DatabaseUnavailable, match="refused"):
            App(f"postgresql://127.0.0.1:{closed.getsockname()[1]}/name").enqueue("t")


def test_sqlite_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    apps = [
        App("sqlite:///my%20jobs.db"),
        App(f"sqlite+aiosqlite:///{tmp_path}/my jobs.db"),
        App("sqlite:///./my jobs.db?timeout=5"),
        App(Path("my jobs.db")),
    ]
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert [app.enqueue("t").id for app in apps] == [1, 2, 3, 4]
    Path("notes.txt").write_text("not a database " * 100)
    for url, cause in [
        ("sqlite://", "in-memory"),
        ("sqlite:///:memory:", "in-memory"),
        ("sqlite://jobs.db", "sqlite:///relative.db"),
        ("sqlite:///missing/jobs.db", "cannot open"),
        ("sqlite:///notes.txt", "not a SQLite database"),
    ]:
        with pytest.raises(OarlockError, match=cause):
            App(url).enqueue("t")


def test_the_environment_names_the_database_unless_the_code_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [App()._database.path.name]
    for variable in ("DATABASE_URL", "OARLOCK_DATABASE_URL"):
        monkeypatch.setenv(variable, f"sqlite:///{variable}")
        names.append(App()._database.path.name)
    names.append(App("sqlite:///given")._database.path.name)
    assert names == ["oarlock.db", "DATABASE_URL", "OARLOCK_DATABASE_URL", "given"]


def test_threads_and_event_loops_share_one_app_from_its_first_use(app):
    async def on_a_loop():
        return await asyncio.gather(*(app.aenqueue("t") for _ in range(10)))

    def produce(_):
        return [app.enqueue("t"), *asyncio.run(on_a_loop()), *asyncio.run(on_a_loop())]

    with ThreadPoolExecutor(12) as threads:
        ids = {job.id for jobs in threads.map(produce, range(12)) for job in jobs}
    assert len(ids) == app.jobs.count() == 12 * 21


@pytest.mark.slow
def test_forked_children_and_their_parent_all_keep_their_jobs(project):
    """The parent is listening as it forks, and exits between its children's two rounds."""
    project.write("""
        import contextlib

        with contextlib.suppress(TimeoutError):
            asyncio.run(app.aenqueue("parent")).result(0.1)
        for _ in range(3):
            if os.fork() == 0:
                asyncio.run(app.aenqueue("child"))
                note("first round")
                gate("second round")
                app.enqueue("child")
                note("second round")
                os._exit(0)
        app.enqueue("parent")
        gate("exit")
        time.sleep(2.2)
        app.close()
    """)
    parent = project.start(python=["tasks.py"])
    project.await_notes("first round", 3)
    project.open_gate("exit")
    assert parent.wait() == 0
    project.open_gate("second round")
    project.await_notes("second round", 3)
    assert [project.app.jobs.count(task=task) for task in ("parent", "child")] == [2, 6]


BUSY = """
import psycopg, threading

# Counted as each one opens. pg_stat_activity would miss short peaks, and lists a closed session for a while.
connect, opened, counting = psycopg.Connection.connect.__func__, [], threading.Lock()

def counted(*args, **kwargs):
    connection = connect(*args, **kwargs)
    with counting:
        opened.append(connection)
        note("connected", open=sum(not each.closed for each in opened))
    return connection

psycopg.Connection.connect = classmethod(counted)

@app.task(name="busy")
def busy(more: int):
    oarlock.current().progress(more)
    if more:
        busy.enqueue(more - 1)

async def main():
    async with app.worker(concurrency=100):
        print("is ready", flush=True)
        await agate("never")

if __name__ == "__main__":
    asyncio.run(main())
"""


@pytest.mark.slow
@pytest.mark.unpooled
@pytest.mark.parametrize("supervised", [True, False])
def test_a_process_opens_at_most_four_connections(postgres_url, make_project, supervised):
    project = make_project(postgres_url)
    project.write(BUSY)
    project.app.enqueue_many([project.app.bind("busy", {"more": 2})] * 200)
    started = project.worker("--concurrency", 100) if supervised else project.start(python=["tasks.py"])
    eventually(lambda: project.app.jobs.count(state="completed") == 600, 60)
    peaks = Counter()
    for note in project.notes("connected"):
        peaks[note["pid"]] = max(peaks[note["pid"]], note["open"])
    if supervised:
        assert peaks.pop(started.pid) == 1
    [peak] = peaks.values()
    assert 3 <= peak <= 4


def test_a_database_that_rounds_floats_still_finds_due_jobs_and_dead_workers(postgres_url):
    with psycopg.connect(postgres_url, autocommit=True) as admin:
        admin.execute(f"alter database {admin.info.dbname} set extra_float_digits = -5")
    with closing(App(postgres_url)) as app:
        task = app.task(name="t")(lambda: None)
        abandoned = task.enqueue()
        lease = app._database.run(leases.open_lease("remote", 0.01))
        assert len(Claimer(app._database, Scope()).claim(lease, 1)) == 1
        jobs = [task.using(delay=0.01).enqueue(), task.using(group="g").enqueue()]
        advance_clock(app, 10)
        app._database.run(leases.Reaper().reap())
        drain(app)
        assert [job.info().state for job in jobs] == ["completed"] * 2
        assert abandoned.info().errors[0].type == "LeaseLapsed"
