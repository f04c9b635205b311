"""Server-sent events about a job or a workflow."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

import msgspec
from litestar.response import Stream

from oarlock.model.errors import DatabaseUnavailable
from oarlock.server.api.problems import Refusal
from oarlock.server.api.service import Service
from oarlock.server.api.watching import Watcher

MEDIA_TYPE = "text/event-stream"
KEEP_ALIVE = 15.0
LONGEST_STREAM = 15 * 60.0


class Snapshot(NamedTuple):
    data: object
    # An event is sent when this differs from the last one's.
    gist: object
    final: bool


async def follow(
    service: Service, watcher: Watcher, subject: int, read: Callable[[], Awaitable[Snapshot]]
) -> Stream:
    """The first read comes before the response, so that a refusal has its own status."""

    async def events(sent: Snapshot) -> AsyncIterator[bytes]:
        yield _event(sent)
        ends_at = time.monotonic() + LONGEST_STREAM
        mark: object = object()
        while not sent.final and not service.stopping and time.monotonic() < ends_at:
            await service.hold(change := watcher.change(subject, mark), KEEP_ALIVE)
            if change.cancelled():
                yield b": keep-alive\n\n"
                continue
            with suppress(DatabaseUnavailable):  # the mark stays, so this change is read again
                try:
                    current = await read()
                except Refusal:  # its record is gone
                    return
                mark = change.result()
                if current.gist != sent.gist:
                    yield _event(sent := current)

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return Stream(events(await read()), media_type=MEDIA_TYPE, headers=headers)


def _event(snapshot: Snapshot) -> bytes:
    # JSON that came in by SQL may hold line breaks, though only between its values.
    data = msgspec.json.encode(snapshot.data).translate(None, b"\r\n")
    return b"event: status\ndata: " + data + b"\n\n"
