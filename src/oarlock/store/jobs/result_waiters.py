"""Waiting for jobs to end. One thread asks about all the jobs that a process waits for."""

import threading
import time
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from oarlock.background import start_loop
from oarlock.model.errors import DatabaseUnavailable, JobNotFound
from oarlock.store.database.database import Database
from oarlock.store.database.listener import Backoff
from oarlock.store.jobs import results
from oarlock.store.jobs.results import Ended

# On a busy queue jobs end all the time, and most are of no interest.
SHORTEST_GAP = 0.005
# Every waiter depends on the one read, so a connection that has gone silent is soon given up.
LOOK_TIMEOUT = 3.0


class Waiters:
    def __init__(self, database: Database) -> None:
        self._database = weakref.ref(database)
        self._futures: dict[Future[Ended], int] = {}
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._running = False

    @contextmanager
    def watching(self, job_id: int) -> Iterator[Future[Ended]]:
        future: Future[Ended] = Future()
        with self._lock:
            if not self._running:
                start_loop("waiters", self._run)
                self._running = True
            self._futures[future] = job_id
        self._wake.set()
        try:
            yield future
        finally:
            with self._lock:
                self._futures.pop(future, None)

    def _run(self) -> None:
        backoff = Backoff()
        if (database := self._database()) is None:
            return
        with database.listener.subscribed("ended", self._wake.set):
            while True:
                with self._lock:
                    if not (futures := dict(self._futures)):
                        self._running = False
                        return
                self._resolve(database, futures)
                time.sleep(SHORTEST_GAP)
                backoff.wait(self._wake)

    def _resolve(self, database: Database, futures: dict[Future[Ended], int]) -> None:
        answers: dict[Future[Ended], Ended | Exception | None]
        try:
            found = database.run(results.endings_of(set(futures.values())), timeout=LOOK_TIMEOUT)
            answers = {future: found.get(job_id, JobNotFound(job_id)) for future, job_id in futures.items()}
        except DatabaseUnavailable:
            return  # waiters outlast an outage, up to their own timeouts
        except Exception as error:
            answers = dict.fromkeys(futures, error)
        for future, answer in answers.items():
            if answer is not None and not future.done() and future.set_running_or_notify_cancel():
                if isinstance(answer, Exception):
                    future.set_exception(answer)
                else:
                    future.set_result(answer)
