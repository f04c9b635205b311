"""No background thread dies in silence, and those that others depend on start again."""

import threading

import pytest

from oarlock.background import start_thread
from oarlock.store.fetching.scanner import Scanner
from oarlock.store.jobs.result_waiters import Waiters
from oarlock.worker.completer import Completer
from oarlock.worker.fetcher import Fetcher
from oarlock.worker.heartbeat import Heartbeat
from oarlock.worker.maintenance_loop import MaintenanceLoop
from oarlock.worker.watchdog import Watchdog
from tests.support.helpers import aeventually


def break_once(monkeypatch, owner, name):
    original, broke = getattr(owner, name), threading.Event()

    def broken(*args, **kwargs):
        if not broke.is_set():
            broke.set()
            raise MemoryError("on purpose")
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, broken)
    return broke


def test_the_error_that_ends_a_thread_is_logged(caplog):
    start_thread("doomed", lambda: 1 / 0).join()
    assert "The doomed thread" in caplog.text
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        *((part, "run") for part in (Fetcher, Completer, Watchdog, MaintenanceLoop, Heartbeat)),
        (Waiters, "_resolve"),
    ],
)
async def test_a_thread_that_fails_starts_again(app, monkeypatch, caplog, owner, name):
    broke = break_once(monkeypatch, owner, name)
    task = app.task(name="task")(lambda: "done")
    async with app.worker():
        assert await (await task.aenqueue()).aresult(30) == "done"
        await aeventually(lambda: "starts again" in caplog.text)
    assert broke.is_set()


async def test_wake_ups_come_back_after_an_unexpected_error(app, monkeypatch):
    listener = app._database.listener
    broke = break_once(monkeypatch, type(listener), "listen")
    async with app.worker():
        await aeventually(lambda: broke.is_set() and listener.hearing)


async def test_a_rescan_that_fails_is_followed_by_another(postgres_url, monkeypatch, make_project, caplog):
    app = make_project(postgres_url).app
    monkeypatch.setattr("oarlock.store.fetching.scanner.CHEAP_SCAN", 0)
    broke = break_once(monkeypatch, Scanner, "_scan_from_head")
    task = app.task(name="task")(lambda: "done")
    async with app.worker():
        await aeventually(broke.is_set)
        # Only a rescan finds a stream that the worker has never seen.
        assert await (await task.using(priority=3).aenqueue()).aresult(30) == "done"
    assert "on purpose" in caplog.text
