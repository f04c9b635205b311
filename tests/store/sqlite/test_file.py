"""A SQLite file and its write-ahead log stay small unattended."""

import os
import sqlite3
import threading
from contextlib import closing, suppress

import httpx
import pytest

from oarlock import App, DatabaseUnavailable
from oarlock.store.sqlite.health import OVERSIZED_WAL, wal_size
from tests.support.cluster import free_port
from tests.support.helpers import advance_clock, aeventually, eventually

MEGABYTE = "x" * (2**20 - 100)


@pytest.fixture
def app(sqlite_url):
    app = App(sqlite_url)
    app.task(name="task", retention=60)(lambda text="": None)
    app.migrate()
    yield app
    app.close()


def write(app, megabytes):
    for _ in range(megabytes):
        app.enqueue("unknown", {"text": MEGABYTE})


@pytest.mark.slow
async def test_the_log_is_reported_behind_a_long_reader_and_shrinks_after_it(app, make_project):
    path, project = app._database.path, make_project(app._database.url)
    with closing(sqlite3.connect(path)) as reader:
        reader.execute("begin")
        reader.execute("select count(*) from oarlock_jobs").fetchall()
        write(app, 70)
        report = project.cli("doctor", check=False)
        assert report.returncode == 1
        assert "jobs.db-wal has grown to 7" in report.stdout
    async with app.worker():
        await aeventually(lambda: wal_size(path) <= OVERSIZED_WAL / 4)


@pytest.mark.slow
def test_readers_that_always_overlap_do_not_starve_checkpoints(app):
    done = threading.Event()

    def read_in_relay():
        with (
            closing(sqlite3.connect(app._database.path)) as one,
            closing(sqlite3.connect(app._database.path)) as two,
        ):
            while not done.wait(0.005):
                one.execute("begin")
                one.execute("select max(id) from oarlock_job").fetchall()
                two.rollback()
                one, two = two, one

    reader = threading.Thread(target=read_in_relay)
    reader.start()
    sizes = []
    try:
        for _ in range(30):
            write(app, 4)
            app._database.housekeep()
            sizes.append(wal_size(app._database.path))
    finally:
        done.set()
        reader.join()
    assert max(sizes) < OVERSIZED_WAL


@pytest.mark.slow
async def test_pruning_returns_space_to_the_file_system(app):
    def pages():
        with closing(sqlite3.connect(app._database.path)) as connection:
            return connection.execute("pragma page_count").fetchone()[0]

    app.enqueue_many([app.bind("task", {"text": MEGABYTE})] * 20)
    await app.worker(drain=True).run()
    full = pages()
    advance_clock(app, 61)
    async with app.worker():
        await aeventually(lambda: pages() < full / 2)


@pytest.mark.parametrize("fate", ["deleted", "replaced", "log deleted"])
def test_nothing_is_acknowledged_once_the_file_is_gone(app, fate):
    path, job = app._database.path, app.enqueue("task")
    with closing(sqlite3.connect(path)) as tx:
        for suffix in ["-wal"] if fate == "log deleted" else ["", "-wal", "-shm"]:
            os.remove(f"{path}{suffix}")
        if fate == "replaced":
            with closing(App(path)) as other:
                assert other.enqueue("another").id == job.id
        for call in [lambda: app.enqueue("task")] * 2 + [
            job.info,
            job.cancel,
            lambda: app.enqueue("task", tx=tx),
        ]:
            with pytest.raises(DatabaseUnavailable, match="was deleted or replaced while in use"):
                call()
    assert path.exists() == (fate != "deleted")


def test_an_app_that_was_closed_takes_the_new_file(app):
    app.enqueue("task")
    app.close()
    app._database.path.unlink()
    app.close()
    assert app.enqueue("task").id == 1


@pytest.mark.slow
def test_a_worker_and_a_server_are_not_ready_once_the_file_is_gone(app, make_project):
    def statuses():
        with suppress(httpx.TransportError):
            return [httpx.get(f"http://127.0.0.1:{port}/ready").status_code for port in ports]

    project, ports = make_project(app._database.url), [free_port(), free_port()]
    project.write('app.task(name="task")(lambda: None)')
    worker = project.worker("--health-host", "127.0.0.1", "--health-port", ports[0])
    project.start("serve", "--host", "127.0.0.1", "--port", ports[1], "--dev")
    eventually(lambda: statuses() == [200, 200])
    app._database.path.unlink()
    eventually(lambda: statuses() == [503, 503])
    worker.await_log("was deleted or replaced")
    assert not app._database.path.exists()
