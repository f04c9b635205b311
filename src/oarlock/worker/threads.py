"""Threads that never keep a process from exiting, as the standard executor's would."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from queue import SimpleQueue
from typing import TypeVar

from oarlock.model.errors import DatabaseUnavailable

T = TypeVar("T")
log = logging.getLogger("oarlock")

COMPLAINT_INTERVAL = 30.0
_last_complaint = -COMPLAINT_INTERVAL


def start_thread(name: str, run: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=run, name=f"oarlock-{name}", daemon=True)
    thread.start()
    return thread


def in_thread(call: Callable[[], T]) -> asyncio.Future[T]:
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)

    start_thread("call", run)
    return asyncio.wrap_future(future)


def complain(doing: str, error: Exception) -> None:
    """Report an error that a background loop will ride out. An outage is mentioned only now and then."""
    global _last_complaint
    if not isinstance(error, DatabaseUnavailable):
        log.error("Unexpected error while %s; trying again", doing, exc_info=error)
    elif time.monotonic() - _last_complaint > COMPLAINT_INTERVAL:
        _last_complaint = time.monotonic()
        log.warning("%s; trying again", error)


@contextmanager
def riding_out(doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        complain(doing, error)


class ThreadPool:
    """Grows to as many threads as are needed at once."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._idle: list[None] = []

    def submit(self, call: Callable[[], object]) -> None:
        try:
            self._idle.pop()
        except IndexError:
            start_thread("job", self._serve)
        self._calls.put(call)

    def close(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        while call := self._calls.get():
            call()
            del call
            self._idle.append(None)
        self._calls.put(None)
