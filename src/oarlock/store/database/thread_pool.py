"""The threads on which async calls reach the database. They serve any event loop."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from oarlock.background import start_loop

T = TypeVar("T")

IDLE_SECONDS = 30.0


class DaemonThreadPool:
    """Like `run_in_executor` at half the cost, which shows in a single enqueue.

    Its threads are daemons, so a call to a silent server cannot keep the process from exiting.
    """

    def __init__(self, max_threads: int) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]]] = SimpleQueue()
        self._lock = threading.Lock()
        self._may_start = max_threads
        # Idle threads minus queued calls. Negative while calls wait for a thread.
        self._spare = 0

    def submit(self, call: Callable[[], T]) -> asyncio.Future[T]:
        future = asyncio.get_running_loop().create_future()
        with self._lock:
            if self._spare <= 0 < self._may_start:
                start_loop("database", self._serve)
                self._may_start -= 1
            else:
                self._spare -= 1
        self._calls.put((call, future))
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

    def _answer(self, call: Callable[[], Any], future: asyncio.Future[Any]) -> None:
        result = error = None
        try:
            result = None if future.cancelled() else call()
        except BaseException as raised:
            error = raised
        with self._lock:
            self._spare += 1
        with suppress(RuntimeError):  # the loop has closed
            future.get_loop().call_soon_threadsafe(_resolve, future, result, error)


def _resolve(future: asyncio.Future[Any], result: Any, error: BaseException | None) -> None:
    if future.cancelled():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)
