"""Polling for changes to jobs or workflows, with one query for all of a server's event streams."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping

from oarlock.background import suppress_and_log

INTERVAL = 0.1


class ChangePoller:
    """`read` returns a version for each id: any value that changes when the job or workflow does."""

    def __init__(self, read: Callable[[Collection[int]], Awaitable[Mapping[int, object]]]) -> None:
        self._read = read
        self._waiting: dict[asyncio.Future[object], tuple[int, object]] = {}
        self._polling: asyncio.Task[None] | None = None

    def change(self, subject: int, seen: object) -> asyncio.Future[object]:
        """A future for the version of `subject` once it differs from `seen`. It is None after a deletion."""
        future: asyncio.Future[object] = asyncio.get_running_loop().create_future()
        self._waiting[future] = subject, seen
        future.add_done_callback(self._waiting.pop)
        if self._polling is None or self._polling.done():
            self._polling = asyncio.create_task(self._poll())
        return future

    async def _poll(self) -> None:
        while waiting := dict(self._waiting):
            with suppress_and_log("watching jobs"):
                values = await self._read({subject for subject, _ in waiting.values()})
                for future, (subject, seen) in waiting.items():
                    if values.get(subject) != seen and not future.done():
                        future.set_result(values.get(subject))
            await asyncio.sleep(INTERVAL)
