"""A SQLite file and its write-ahead log stay small unattended."""

import sqlite3
import threading
from contextlib import closing

import pytest

from oarlock import App
from oarlock.store.sqlite.health import OVERSIZED_WAL, wal_size
from tests.support.helpers import advance_clock, aeventually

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
