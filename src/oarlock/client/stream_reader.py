"""Following a job's stream from Python."""

import asyncio
import math
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from functools import partial

from oarlock.model import checks, codec
from oarlock.model.claims import Claim
from oarlock.model.errors import DatabaseUnavailable
from oarlock.model.records import StreamEntry
from oarlock.store.database.database import Database
from oarlock.store.database.deadline import look_within
from oarlock.store.database.listener import Backoff
from oarlock.store.database.operation import Op
from oarlock.store.workflows import streams, wait_graph
from oarlock.store.workflows.streams import Page

# On a busy queue wake-ups come all the time, and most are about other jobs.
SHORTEST_GAP = 0.005


class StreamReader:
    def __init__(
        self, database: Database, job_id: int, after: int, timeout: float | None, waiter: Claim | None
    ) -> None:
        self._database = database
        self._job_id = job_id
        self._after = checks.integer("after", after, 0, checks.MAX_ID)
        self._timeout = math.inf if timeout is None else timeout
        self._backoff = Backoff()
        # A task that reads its own stream waits for nothing that it could be blocking.
        self._waiter = waiter if waiter and waiter.id != job_id else None

    def entries(self) -> Iterator[StreamEntry]:
        page = self._database.run(self._first_page(), timeout=look_within(self._timeout))
        wake = threading.Event()
        yield from self._entries_of(page)
        while not page.is_last:
            deadline, page = time.monotonic() + self._timeout, Page([], False)
            with self._database.listener.subscribed("ended", wake.set):
                while not (page.values or page.is_last):
                    with suppress(DatabaseUnavailable):  # a reader outlasts an outage, up to its timeout
                        page = self._database.run(
                            streams.read(self._job_id, self._after), timeout=self._left(deadline)
                        )
                    if not (page.values or page.is_last):
                        self._check(deadline)
                        time.sleep(SHORTEST_GAP)
                        self._backoff.wait(wake, deadline - time.monotonic())
            yield from self._entries_of(page)

    async def aentries(self) -> AsyncIterator[StreamEntry]:
        page = await self._database.arun(self._first_page(), timeout=look_within(self._timeout))
        wake = asyncio.Event()
        on_wake = partial(asyncio.get_running_loop().call_soon_threadsafe, wake.set)
        while True:
            for entry in self._entries_of(page):
                yield entry
            if page.is_last:
                return
            deadline, page = time.monotonic() + self._timeout, Page([], False)
            with self._database.listener.subscribed("ended", on_wake):
                while not (page.values or page.is_last):
                    with suppress(DatabaseUnavailable):
                        page = await self._database.arun(
                            streams.read(self._job_id, self._after), timeout=self._left(deadline)
                        )
                    if not (page.values or page.is_last):
                        self._check(deadline)
                        await asyncio.sleep(SHORTEST_GAP)
                        await self._backoff.await_wake(wake, deadline - time.monotonic())

    def _first_page(self) -> Op[Page]:
        page = yield from streams.read(self._job_id, self._after)
        if not (page.values or page.is_last):
            yield from wait_graph.refuse_endless_wait(self._waiter, self._job_id)
        return page

    def _entries_of(self, page: Page) -> list[StreamEntry]:
        if page.values:
            self._after = page.values[-1][0]
            self._backoff.reset()
        return [StreamEntry(offset, run, codec.peek(value)) for offset, run, value in page.values]

    def _left(self, deadline: float) -> float:
        return look_within(deadline - time.monotonic())

    def _check(self, deadline: float) -> None:
        if time.monotonic() >= deadline:
            raise TimeoutError(f"job {self._job_id} wrote nothing to its stream for {self._timeout:g} s")
