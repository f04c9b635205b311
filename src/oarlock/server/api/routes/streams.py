"""A job's stream as server-sent events, for its tenant or for a browser with a token for that one job."""

import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from litestar import Router, get, post
from litestar.params import FromPath, HeaderParameter, JSONBody, QueryParameter
from litestar.response import Stream

from oarlock.model import checks
from oarlock.model.errors import DatabaseUnavailable, JobNotFound
from oarlock.model.records import FINAL_STATES
from oarlock.server.api import event_streams
from oarlock.server.api.job_views import Status, show_job
from oarlock.server.api.requests import ApiRequest, tenants_only
from oarlock.server.api.routes.jobs import visible_job
from oarlock.server.api.service import Service
from oarlock.server.auth import UNKNOWN_TOKEN
from oarlock.server.errors import HttpError
from oarlock.store.reports import job_search
from oarlock.store.workflows import streams

After = Annotated[int, QueryParameter(ge=0, le=checks.MAX_ID, description="Leave out this many values.")]
LastEventId = Annotated[int | None, HeaderParameter(name="Last-Event-ID", ge=0, le=checks.MAX_ID)]


class NewToken(msgspec.Struct, forbid_unknown_fields=True):
    expires_secs: Annotated[int, msgspec.Meta(ge=1, le=30 * 86400)] = 3600


class Token(msgspec.Struct):
    token: str


class Output(msgspec.Struct):
    """All that a token shows of its job, besides the stream."""

    status: Status
    progress: Any
    result: Any


@get("/jobs/{id:str}/stream", media_type=event_streams.MEDIA_TYPE)
async def stream_job_values(
    request: ApiRequest, id: FromPath[str], after: After = 0, last_event_id: LastEventId = None
) -> Stream:
    """Follow the values that a job writes, and its progress, until it ends."""
    job = await visible_job(request, id)
    return await _follow(request.service, job.id, after if last_event_id is None else last_event_id)


@post("/jobs/{id:str}/token")
async def create_job_token(
    request: ApiRequest, id: FromPath[str], data: JSONBody[NewToken | None] = None
) -> Token:
    """Make a token for /watch, which can read this job's stream, progress and result and nothing else."""
    job = await visible_job(request, id)
    return Token(await request.service.run(streams.issue_token(job.id, (data or NewToken()).expires_secs)))


@get("/watch/{token:str}", security=[{}])
async def watch_job(request: ApiRequest, token: FromPath[str]) -> Output:
    """Read the status, progress and result of a token's job."""
    job_id, _ = await _check(request.service, token)
    return await _output(request.service, job_id)


@get("/watch/{token:str}/stream", media_type=event_streams.MEDIA_TYPE, security=[{}])
async def watch_job_stream(
    request: ApiRequest, token: FromPath[str], after: After = 0, last_event_id: LastEventId = None
) -> Stream:
    """Follow the stream of a token's job, until the job ends or the token expires."""
    job_id, seconds = await _check(request.service, token)
    return await _follow(request.service, job_id, after if last_event_id is None else last_event_id, seconds)


async def _check(service: Service, token: str) -> tuple[int, float]:
    if not (valid := await service.run(streams.check_token(token))):
        raise HttpError(401, UNKNOWN_TOKEN)
    return valid


async def _output(service: Service, job_id: int) -> Output:
    for row in await service.run(job_search.rows_by_id([job_id])):
        result, progress = (
            None if text is None else msgspec.Raw(text) for text in (row.result, row.progress)
        )
        return Output(show_job(row).status, progress, result)
    raise JobNotFound(job_id)


async def _follow(
    service: Service, job_id: int, after: int, seconds: float = event_streams.LONGEST_STREAM
) -> Stream:
    """The events are `value`, `restart` before the first value of a new run, `progress`, and last `end`."""
    # The value at `after` is read too, for its run: a reader that reconnects must still learn of a restart.
    output, page = await _output(service, job_id), await service.run(streams.read(job_id, max(after - 1, 0)))

    async def events(output: Output, page: streams.Page, sent: int) -> AsyncIterator[bytes]:
        ends_at = time.monotonic() + min(seconds, event_streams.LONGEST_STREAM)
        seen: object = object()
        last_run = progress = None
        while True:
            for offset, run, value in page.values:
                if offset > sent:
                    if last_run not in (None, run):
                        yield event_streams.event("restart", {"run": run})
                    yield event_streams.event("value", msgspec.Raw(value), sent := offset)
                last_run = run
            if output.progress != progress:
                yield event_streams.event("progress", progress := output.progress)
            if output.status in FINAL_STATES and page.is_last:
                yield event_streams.event("end", output)
                return
            change = service.job_changes.change(job_id, seen if len(page.values) < streams.PAGE else object())
            await service.hold(change, min(event_streams.KEEP_ALIVE, max(ends_at - time.monotonic(), 0)))
            if service.stopping or time.monotonic() >= ends_at:
                return
            page = streams.Page([], False)
            if change.cancelled():
                yield event_streams.KEEP_ALIVE_COMMENT
                continue
            try:
                with suppress(DatabaseUnavailable):  # `seen` is not updated, so this change is read again
                    output, page = (
                        await _output(service, job_id),
                        await service.run(streams.read(job_id, sent)),
                    )
                    seen = change.result()
            except JobNotFound:
                return

    return event_streams.response(events(output, page, after))


router = Router(
    "/", tags=["Streams"], before_request=tenants_only, route_handlers=[stream_job_values, create_job_token]
)
watch_router = Router("/", tags=["Streams"], route_handlers=[watch_job, watch_job_stream])
