"""Batching concurrent requests, so that they share a statement and a commit."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from oarlock.model.errors import DatabaseUnavailable

In = TypeVar("In")
Out = TypeVar("Out")

MAX_ITEMS = 100


class Batcher(Generic[In, Out]):
    """Adds no delay: whatever is pending is sent as soon as the previous batch returns."""

    def __init__(self, handle: Callable[[list[In]], Awaitable[list[Out]]]) -> None:
        self._handle = handle
        self._pending: deque[tuple[In, asyncio.Future[Out]]] = deque()
        self._sending: asyncio.Task[None] | None = None

    async def submit(self, item: In) -> Out:
        future: asyncio.Future[Out] = asyncio.get_running_loop().create_future()
        self._pending.append((item, future))
        if self._sending is None or self._sending.done():
            self._sending = asyncio.create_task(self._send())
        return await future

    async def _send(self) -> None:
        while self._pending:
            batch = [self._pending.popleft() for _ in range(min(len(self._pending), MAX_ITEMS))]
            try:
                answers = await self._handle([item for item, _ in batch])
            except Exception as error:
                # Pending items fail too, or each later batch would wait out its own timeout.
                if isinstance(error, DatabaseUnavailable):
                    batch += self._pending
                    self._pending.clear()
                for _, future in batch:
                    if not future.done():
                        future.set_exception(error)
            else:
                for (_, future), answer in zip(batch, answers, strict=True):
                    if not future.done():
                        future.set_result(answer)
