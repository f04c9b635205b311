"""Server-sent events about a job or a workflow."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

import msgspec
from litestar.response import Stream

from oarlock.model.errors import DatabaseUnavailable
from oarlock.server.api.change_poller import ChangePoller
from oarlock.server.api.service import Service
from oarlock.server.errors import HttpError

MEDIA_TYPE = "text/event-stream"
KEEP_ALIVE = 15.0
KEEP_ALIVE_COMMENT = b": keep-alive\n\n"
LONGEST_STREAM = 15 * 60.0


class Snapshot(NamedTuple):
    data: object
    # An event is sent only if this differs from the previous snapshot's.
    version: object
    final: bool


async def follow(
    service: Service, poller: ChangePoller, subject: int, read: Callable[[], Awaitable[Snapshot]]
) -> Stream:
    """Stream snapshots until one is final. The first is read up front, so a 403 or 404 is the status."""

    async def events(sent: Snapshot) -> AsyncIterator[bytes]:
        yield event("status", sent.data)
        ends_at = time.monotonic() + LONGEST_STREAM
        seen: object = object()
        while not sent.final and not service.stopping and time.monotonic() < ends_at:
            await service.hold(change := poller.change(subject, seen), KEEP_ALIVE)
            if change.cancelled():
                yield KEEP_ALIVE_COMMENT
                continue
            with suppress(DatabaseUnavailable):  # `seen` is not updated, so this change is read again
                try:
                    current = await read()
                except HttpError:  # the job was deleted
                    return
                seen = change.result()
                if current.version != sent.version:
                    sent = current
                    yield event("status", sent.data)

    return response(events(await read()))


def response(events: AsyncIterator[bytes]) -> Stream:
    return Stream(
        events, media_type=MEDIA_TYPE, headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    )


def event(name: str, data: object, event_id: int | None = None) -> bytes:
    # JSON that came in by SQL may hold line breaks, though only between its values.
    text = msgspec.json.encode(data).translate(None, b"\r\n")
    head = f"event: {name}\n" + ("" if event_id is None else f"id: {event_id}\n")
    return head.encode() + b"data: " + text + b"\n\n"
