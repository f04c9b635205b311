"""The threads on which async calls reach the database. They serve any event loop."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from oarlock.background import start_loop
from oarlock.model.errors import DatabaseUnavailable
from oarlock.store.database.deadline import Deadline

T = TypeVar("T")

IDLE_SECONDS = 30.0
# Holds a call until a thread begins it or its deadline passes. `pop` is atomic, so only one of them gets it.
_Unbegun = list[Callable[[], Any]]


class DaemonThreadPool:
    """Like `run_in_executor` at half the cost, which shows in a single enqueue.

    Its threads are daemons, so a call to a silent server cannot keep the process from exiting.
    """

    def __init__(self, max_threads: int) -> None:
        self._calls: SimpleQueue[tuple[_Unbegun, asyncio.Future[Any]]] = SimpleQueue()
        self._lock = threading.Lock()
        self._may_start = max_threads
        # Idle threads minus queued calls. Negative while calls wait for a thread.
        self._spare = 0

    def submit(self, call: Callable[[], T], deadline: Deadline) -> asyncio.Future[T]:
        """Raises `DatabaseUnavailable` if no thread has begun the call by the deadline."""
        loop = asyncio.get_running_loop()
        future, unbegun = loop.create_future(), [call]
        with self._lock:
            if self._spare <= 0 < self._may_start:
                start_loop("database", self._serve)
                self._may_start -= 1
            else:
                self._spare -= 1
            must_wait = self._spare < 0
        if must_wait:
            timer = loop.call_later(deadline.left(), _give_up, unbegun, future, deadline)
            future.add_done_callback(lambda _: timer.cancel())
        self._calls.put((unbegun, future))
        return future

    def _serve(self) -> None:
        while True:
            try:
                self._answer(*self._calls.get(timeout=IDLE_SECONDS))
            except Empty:
                with self._lock:
                    if self._spare > 0:
                        self._spare -= 1
                        self._may_start += 1
                        return

    def _answer(self, unbegun: _Unbegun, future: asyncio.Future[Any]) -> None:
        result = error = None
        call = _take(unbegun)
        try:
            result = call() if call and not future.cancelled() else None
        except BaseException as raised:
            error = raised
        with self._lock:
            self._spare += 1
        if call:
            with suppress(RuntimeError):  # the loop has closed
                future.get_loop().call_soon_threadsafe(_resolve, future, result, error)


def _take(unbegun: _Unbegun) -> Callable[[], Any] | None:
    try:
        return unbegun.pop()
    except IndexError:
        return None


def _give_up(unbegun: _Unbegun, future: asyncio.Future[Any], deadline: Deadline) -> None:
    if _take(unbegun):
        _resolve(
            future, None, DatabaseUnavailable(f"no connection became free within {deadline.seconds:g} s")
        )


def _resolve(future: asyncio.Future[Any], result: Any, error: BaseException | None) -> None:
    if future.cancelled():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)
