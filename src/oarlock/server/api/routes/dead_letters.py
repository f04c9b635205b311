"""Dead letters. A dead letter is a failed job, and has that job's id."""

from datetime import datetime

import msgspec
from litestar import Router, get, post
from litestar.di import NamedDependency
from litestar.params import FromPath, FromQuery, JSONBody

from oarlock.client import bulk
from oarlock.model import codec
from oarlock.model.records import moment
from oarlock.server.api.ids import id_in_path, to_uuid
from oarlock.server.api.job_views import error_text
from oarlock.server.api.paging import Bulk, Page, Paging
from oarlock.server.api.requests import ApiRequest, tenants_only
from oarlock.server.errors import HttpError
from oarlock.store.jobs import dead_letters
from oarlock.store.jobs.selection import Selection
from oarlock.store.reports import job_search
from oarlock.store.reports.job_reads import JobRow

_REASONS = {
    "exhausted": "max_attempts_exceeded",
    "permanent": "non_retryable",
    "unknown_task": "handler_not_found",
}


class DeadLetter(msgspec.Struct):
    id: int
    job_id: str
    reason: str
    created_at: datetime
    queue_name: str
    task_name: str
    error_message: str | None
    tenant_id: str | None
    replayed_at: datetime | None
    replay_job_id: str | None


class DeadLetterPage(Page):
    dead_letters: list[DeadLetter]


class Replay(msgspec.Struct):
    job_id: str


class ReplayOutcome(msgspec.Struct, omit_defaults=True):
    dead_letter_id: int
    job_id: str | None = None
    error: str | None = None


class Replays(msgspec.Struct):
    replayed: int
    results: list[ReplayOutcome]


@get("/dlq")
async def list_dead_letters(
    request: ApiRequest,
    paging: NamedDependency[Paging],
    queue: FromQuery[str | None] = None,
    task_name: FromQuery[str | None] = None,
    replayed: FromQuery[bool | None] = None,
) -> DeadLetterPage:
    """List dead letters."""
    window = paging.window._replace(time_column="finished_at")
    rows, total = await request.service.run(
        job_search.page_of_rows(_select(request, queue, task_name, replayed), window)
    )
    shown = [_show(row) for row in rows[: window.limit]]
    return DeadLetterPage(dead_letters=shown, **paging.page([row.id for row in rows], total))


@get("/dlq/{id:str}")
async def get_dead_letter(request: ApiRequest, id: FromPath[str]) -> DeadLetter:
    """Read a dead letter."""
    return _show(await _visible_letter(request, id))


@post("/dlq/{id:str}/replay")
async def replay_dead_letter(request: ApiRequest, id: FromPath[str]) -> Replay:
    """Enqueue a dead letter's job afresh. This works once."""
    letter = _show(await _visible_letter(request, id))
    if letter.replay_job_id or (job_id := (await _replay(request, [letter.id]))[0].job_id) is None:
        raise HttpError(409, "the dead letter has already been replayed")
    return Replay(job_id)


@post("/dlq/replay", status_code=200)
async def replay_dead_letters(request: ApiRequest, data: JSONBody[Bulk | None] = None) -> Replays:
    """Replay the oldest dead letters that match and have had no replay."""
    service, data = request.service, data or Bulk()
    window = data.window(service.settings.max_batch)._replace(time_column="finished_at")
    ids = await service.run(
        job_search.page_of_ids(_select(request, data.queue, data.task_name, False), window)
    )
    results = await _replay(request, ids) if ids else []
    return Replays(sum(result.job_id is not None for result in results), results)


async def _replay(request: ApiRequest, ids: list[int]) -> list[ReplayOutcome]:
    service, done = request.service, []

    def replay() -> int:
        done.extend(service.database.run(bulk.recorded("replayed", dead_letters.replay(ids, None))).done)
        return len(done)

    async with service.waiting_jobs.reserve(request.user.tenant, len(ids)):
        await request.change("Replayed jobs: {}.", replay)
    rows = await service.run(job_search.rows_by_id(done))
    replays = {row.id: _show(row).replay_job_id for row in rows}
    return [
        ReplayOutcome(i, replays[i])
        if i in replays
        else ReplayOutcome(i, error="another request got to it first")
        for i in ids
    ]


async def _visible_letter(request: ApiRequest, text: str) -> JobRow:
    for row in await request.service.run(job_search.rows_by_id([id_in_path(text, "dead letter")])):
        if row.state == "failed":
            request.check_owner(row.tenant, "dead letter")
            return row
    raise HttpError(404, "no such dead letter")


def _select(request: ApiRequest, queue: str | None, task: str | None, replayed: bool | None) -> Selection:
    return job_search.without_workflows(
        tenant=request.user.view, state="failed", queue=queue, task=task, replayed=replayed
    )


def _show(row: JobRow) -> DeadLetter:
    meta, reason = codec.peek(row.meta) or {}, row.reason or ""
    return DeadLetter(
        id=row.id,
        job_id=to_uuid(row.id),
        reason=_REASONS.get(reason, reason),
        created_at=moment(row.finished_at or row.created_at),
        queue_name=row.queue,
        task_name=row.task,
        error_message=error_text(row.last_error),
        tenant_id=row.tenant or None,
        replayed_at=moment(meta.get("replayed_at")),
        replay_job_id=to_uuid(meta["replay_id"]) if "replay_id" in meta else None,
    )


router = Router(
    "/",
    tags=["Dead letters"],
    before_request=tenants_only,
    route_handlers=[list_dead_letters, get_dead_letter, replay_dead_letter, replay_dead_letters],
)
