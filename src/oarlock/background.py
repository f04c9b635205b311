"""Daemon threads, which cannot block the process's exit, and error logging for the loops that they run."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

from oarlock.model.errors import DatabaseUnavailable

T = TypeVar("T")
log = logging.getLogger("oarlock")

RESTART_PAUSE = 0.5
OUTAGE_LOG_INTERVAL = 30.0
_outage_logged_at = -OUTAGE_LOG_INTERVAL


def start_thread(name: str, run: Callable[[], object]) -> threading.Thread:
    def logged() -> None:
        try:
            run()
        except Exception:
            log.exception("The %s thread has ended with an error", name)

    thread = threading.Thread(target=logged, name=f"oarlock-{name}", daemon=True)
    thread.start()
    return thread


def start_loop(name: str, run: Callable[[], object]) -> threading.Thread:
    """Call `run` on a thread until it returns. If it raises, log the error and call it again."""

    def until_it_returns() -> None:
        while True:
            try:
                run()
                return
            except BaseException:
                log.exception("The %s thread met an error, and starts again", name)
                time.sleep(RESTART_PAUSE)

    return start_thread(name, until_it_returns)


def start_call(call: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)

    start_thread("call", run)
    return future


def in_thread(call: Callable[[], T]) -> asyncio.Future[T]:
    return asyncio.wrap_future(start_call(call))


def on_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def log_retried_error(doing: str, error: Exception) -> None:
    """Log an error that a background loop will retry. An outage is logged once per OUTAGE_LOG_INTERVAL."""
    global _outage_logged_at
    if not isinstance(error, DatabaseUnavailable):
        log.error("Unexpected error while %s; trying again", doing, exc_info=error)
    elif time.monotonic() - _outage_logged_at > OUTAGE_LOG_INTERVAL:
        _outage_logged_at = time.monotonic()
        log.warning("%s; trying again", error)


@contextmanager
def suppress_and_log(doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log_retried_error(doing, error)
