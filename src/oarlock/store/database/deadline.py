"""Deadlines. All the waits of one call, for a connection, locks and answers, share a single timeout."""

import asyncio
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# How long a call may wait in all: for a thread, a connection, locks and answers.
DEFAULT_TIMEOUT = 30.0
# The timeout of background work, which is retried.
BACKGROUND_TIMEOUT = 10.0
# A caller's own timeout may be zero, and still needs one look at the database.
SHORTEST_LOOK = 1.0

# Holds the deadline of a `to_thread` call until its first operation takes it.
_begun: ContextVar[list["Deadline"] | None] = ContextVar("begun", default=None)


class Deadline:
    __slots__ = ("_at", "seconds")

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._at = time.monotonic() + seconds

    @staticmethod
    def of(timeout: "Timeout") -> "Deadline":
        if isinstance(timeout, Deadline):
            return timeout
        if (begun := _begun.get()) and timeout == DEFAULT_TIMEOUT:
            return begun.pop()
        return Deadline(timeout)

    def left(self) -> float:
        return max(self._at - time.monotonic(), 0.0)

    def restart(self) -> None:
        self._at = time.monotonic() + self.seconds


Timeout = float | Deadline


def look_within(seconds: float | None) -> float:
    """The timeout for one read by a caller who will wait for `seconds` in all, or for ever."""
    return DEFAULT_TIMEOUT if seconds is None else min(max(seconds, SHORTEST_LOOK), DEFAULT_TIMEOUT)


async def to_thread(call: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """`asyncio.to_thread` for an async twin. Its wait for a thread counts against its timeout."""
    token = _begun.set([Deadline(DEFAULT_TIMEOUT)])
    try:
        return await asyncio.to_thread(call, *args, **kwargs)
    finally:
        _begun.reset(token)
