"""Every call has one deadline, and it covers all of the call's waits.

Nothing here is timed. The test holds what a call waits for until the call has given up.
"""

import asyncio
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlsplit

import psycopg
import pytest

from oarlock import App, DatabaseUnavailable
from oarlock.store.database import deadline
from oarlock.store.database.deadline import Deadline
from oarlock.store.database.operation import now, query
from oarlock.store.postgres import connection, connector
from tests.support.helpers import eventually
from tests.support.proxy import Proxy

pytestmark = pytest.mark.unpooled
FOR_EVER = 1000.0


@pytest.fixture
def proxy(postgres_url):
    parts = urlsplit(postgres_url)
    if parts.hostname != "127.0.0.1":
        pytest.skip("the proxy reaches only a server on this machine")
    with Proxy(parts.port) as proxy:
        proxy.url = postgres_url.replace(f":{parts.port}/", f":{proxy.port}/")
        yield proxy


@pytest.fixture
def app(proxy, monkeypatch):
    """Only a call's own deadline can end its waits before the test times out."""
    monkeypatch.setattr(connector, "MAX_SECONDS_PER_HOST", FOR_EVER)
    monkeypatch.setattr(deadline, "DEFAULT_TIMEOUT", FOR_EVER)
    monkeypatch.setattr(deadline, "SHORTEST_LOOK", 0.2)
    with closing(App(proxy.url)) as app:
        yield app


@pytest.mark.slow
@pytest.mark.parametrize("connected", [True, False])
async def test_waiting_for_a_job_on_a_silent_server_ends_at_its_timeout(app, proxy, connected):
    job = app.enqueue("t")
    if not connected:
        app.close()
    proxy.go_silent()
    with pytest.raises(TimeoutError, match=r"did not end within 0\.2 s") as raised:
        job.result(0.2)
    assert "did not answer within 0.2 s" in str(raised.value.__cause__)
    with pytest.raises(TimeoutError):
        await job.aresult(0.2)
    with pytest.raises(DatabaseUnavailable, match=r"within 0\.2 s"):
        next(job.stream(timeout=0.2))


async def test_a_call_gives_up_while_it_waits_for_a_thread_or_a_connection(app, proxy):
    database = app._database
    app.migrate()
    database.ensure_schema()
    proxy.go_silent()
    ahead = [asyncio.ensure_future(database.arun(now(), timeout=FOR_EVER)) for _ in range(3)]
    await asyncio.to_thread(eventually, lambda: database.pool._free == 0 and len(proxy._links) >= 3)
    behind = await asyncio.gather(
        *(database.arun(now(), timeout=0.2) for _ in range(18)), return_exceptions=True
    )
    assert {str(error) for error in behind} == {"no connection became free within 0.2 s"}
    with pytest.raises(DatabaseUnavailable, match="no connection became free"):
        database.run(now(), timeout=0.2)
    assert not any(call.done() for call in ahead)
    for call in ahead:
        call.cancel()


def test_a_first_use_does_not_wait_out_the_one_before_it(app, proxy):
    proxy.go_silent()
    with ThreadPoolExecutor(1) as threads:
        first = threads.submit(app._database.run, now(), timeout=FOR_EVER)
        eventually(lambda: proxy._links)
        with pytest.raises(DatabaseUnavailable, match=r"within 0\.2 s"):
            app._database.run(now(), timeout=0.2)
        assert not first.done()
        proxy.recover()
        proxy.drop_connections()


def test_the_statements_of_a_call_share_its_deadline(app):
    def dawdle():
        while True:
            yield query("select cast(pg_sleep(0.25) as text)")

    app.migrate()
    with pytest.raises(DatabaseUnavailable, match=r"within 0\.5 s"):
        app._database.run(dawdle(), timeout=0.5)


def test_a_deadline_that_has_been_used_up_allows_no_wait_for_sqlites_writer(sqlite_url):
    def write():
        yield query("delete from {hint}")

    with closing(App(sqlite_url)) as app:
        app.migrate()
        spent = Deadline(0)
        spent.seconds = FOR_EVER
        with closing(sqlite3.connect(app._database.path)) as rival:
            rival.execute("begin immediate")
            with pytest.raises(DatabaseUnavailable, match="stayed locked"):
                app._database.run(write(), timeout=spent)


async def test_an_async_twin_counts_its_wait_for_a_thread(monkeypatch):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    free = threading.Event()
    ahead = asyncio.ensure_future(asyncio.to_thread(free.wait))
    twin = asyncio.ensure_future(deadline.to_thread(lambda: [Deadline.of(30.0), Deadline.of(30.0)]))
    await asyncio.sleep(0)
    between = Deadline(30.0)
    free.set()
    first, second = await twin
    assert first._at <= between._at <= second._at
    await ahead


def test_an_idle_producer_does_not_use_a_connection_that_died_in_silence(app, proxy, monkeypatch):
    app.enqueue("before")
    proxy.go_silent()
    proxy.recover()
    monkeypatch.setattr(connection, "PING_AFTER", 0)
    monkeypatch.setattr(connection, "PING_TIMEOUT", 0.3)
    app.enqueue("after")
    assert [job.task for job in app.jobs.list()] == ["after", "before"]


@pytest.mark.slow
def test_a_silent_first_host_costs_only_the_first_connection(postgres_url, proxy):
    parts = urlsplit(postgres_url)
    proxy.go_silent()
    hosts = f"{parts.netloc.rpartition('@')[0]}@127.0.0.1:{proxy.port},127.0.0.1:{parts.port}"
    with closing(App(parts._replace(netloc=hosts).geturl())) as app:
        with pytest.raises(DatabaseUnavailable):
            app._database.connect(0.2)
        eventually(lambda: app._database._connector._settings["port"].startswith(str(parts.port)))
        app.enqueue("t")
        assert len(proxy._links) == 1
    with psycopg.connect(postgres_url) as other:
        sessions = "select count(*) from pg_stat_activity where datname = current_database()"
        eventually(lambda: other.execute(sessions).fetchone() == (1,) or other.rollback())
