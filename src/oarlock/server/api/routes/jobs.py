"""Creating, reading, awaiting and cancelling jobs."""

import asyncio
from datetime import datetime
from functools import partial
from typing import Annotated, Any

import msgspec
from litestar import Router, get, post
from litestar.di import NamedDependency
from litestar.params import FromPath, FromQuery, HeaderParameter, JSONBody, QueryParameter
from litestar.response import Stream

from oarlock.model import checks
from oarlock.model.errors import InvalidJob
from oarlock.model.records import FINAL_STATES, WAITING_STATES, CheckpointInfo
from oarlock.server.api import event_streams
from oarlock.server.api.ids import id_in_path, parse_id, to_uuid
from oarlock.server.api.job_config import ConfigRequest, Name, binder
from oarlock.server.api.job_views import Job, Object, Status, show_job
from oarlock.server.api.paging import Bulk, Page, Paging, clamp
from oarlock.server.api.requests import ApiRequest, tenants_only
from oarlock.server.errors import HttpError
from oarlock.store.jobs.result_waiters import Waiters
from oarlock.store.jobs.selection import Selection
from oarlock.store.reports import job_reads, job_search
from oarlock.store.reports.job_reads import JobRow

MAX_RESULT_WAIT = 60
MAX_CHECKPOINTS = 1000
LONGEST_CHECKPOINT = 10_000
_UNFINISHED = ("pending", "retrying", "running")


class NewJob(msgspec.Struct, forbid_unknown_fields=True):
    task_name: Name
    payload: Object | None = None
    run_at: datetime | None = None
    config: ConfigRequest | None = None


class JobCreated(msgspec.Struct):
    job_id: str
    # False if a key matched a job that already existed.
    created: bool


class NewJobs(msgspec.Struct, forbid_unknown_fields=True):
    jobs: list[NewJob]


class JobsCreated(msgspec.Struct):
    job_ids: list[str]
    count: int


class JobPage(Page):
    jobs: list[Job]


class CancelJobs(Bulk):
    status: str | None = None


class JobsCancelled(msgspec.Struct):
    cancelled: int


class Checkpoints(msgspec.Struct):
    checkpoints: list[CheckpointInfo]


class RetryJob(msgspec.Struct, forbid_unknown_fields=True):
    from_step: Name | None = None


class Signal(msgspec.Struct, forbid_unknown_fields=True):
    name: Name
    value: Any = None


@post("/jobs")
async def create_job(
    request: ApiRequest,
    data: JSONBody[NewJob],
    idempotency_key: Annotated[str | None, HeaderParameter(name="Idempotency-Key")] = None,
) -> JobCreated:
    """Enqueue a job. A repeated Idempotency-Key gives the first job, whatever the body."""
    call = (await binder(request)).bind(
        data.task_name,
        data.payload,
        data.config,
        run_at=data.run_at,
        idempotency_key=idempotency_key and idempotency_key.strip(),
    )
    [job] = await request.service.enqueue(request.user.tenant, [call])
    return JobCreated(to_uuid(job.id), job.created)


@post("/jobs/batch")
async def create_batch_jobs(request: ApiRequest, data: JSONBody[NewJobs]) -> JobsCreated:
    """Enqueue all the jobs or none."""
    request.check_batch("jobs", data.jobs)
    bind, calls = (await binder(request)).bind, []
    for number, new in enumerate(data.jobs):
        try:
            calls.append(bind(new.task_name, new.payload, new.config, run_at=new.run_at))
        except InvalidJob as error:
            raise InvalidJob(f"{error} - at `$.jobs[{number}]`") from None
    jobs = await request.service.enqueue(request.user.tenant, calls)
    return JobsCreated([to_uuid(job.id) for job in jobs], len(jobs))


@get("/jobs")
async def list_jobs(
    request: ApiRequest,
    paging: NamedDependency[Paging],
    status: FromQuery[Status | None] = None,
    queue: FromQuery[str | None] = None,
    task_name: FromQuery[str | None] = None,
    key: FromQuery[str | None] = None,
    label: FromQuery[str | None] = None,
    cron_id: FromQuery[str | None] = None,
) -> JobPage:
    """List jobs."""
    schedule = None if cron_id is None else parse_id(cron_id) or cron_id
    selection = _select(request, status, queue=queue, task=task_name, key=key, label=label, schedule=schedule)
    rows, total = await request.service.run(job_search.page_of_rows(selection, paging.window))
    shown = [show_job(row) for row in rows[: paging.window.limit]]
    return JobPage(jobs=shown, **paging.page([row.id for row in rows], total))


@get("/jobs/{id:str}")
async def get_job(request: ApiRequest, id: FromPath[str]) -> Job:
    """Read a job."""
    return show_job(await visible_job(request, id))


@get("/jobs/{id:str}/result")
async def wait_for_job(
    request: ApiRequest,
    id: FromPath[str],
    wait_secs: Annotated[int, QueryParameter(description=f"Clamped to 0..{MAX_RESULT_WAIT}.")] = 30,
) -> Job:
    """Read a job once it has ended, or as it is when the wait is over."""
    row, service = await visible_job(request, id), request.service
    if row.state in FINAL_STATES:
        return show_job(row)
    with service.database.per_process(Waiters).watching(row.id) as ending:
        await request.wait_for(asyncio.wrap_future(ending), clamp(wait_secs, 0, 0, MAX_RESULT_WAIT))
    return show_job(await visible_job(request, id))


@get("/jobs/{id:str}/events", media_type=event_streams.MEDIA_TYPE)
async def stream_job_events(
    request: ApiRequest,
    id: FromPath[str],
    progress: Annotated[
        bool, QueryParameter(description="Also send the job when its progress changes.")
    ] = False,
) -> Stream:
    """Follow a job as server-sent events, until it ends."""

    async def read() -> event_streams.Snapshot:
        job = show_job(await visible_job(request, id))
        version = job.status, job.retry_count, progress and job.progress
        return event_streams.Snapshot(job, version, job.status in FINAL_STATES)

    return await event_streams.follow(request.service, request.service.job_changes, id_in_path(id), read)


@post("/jobs/{id:str}/cancel", status_code=204)
async def cancel_job(request: ApiRequest, id: FromPath[str]) -> None:
    """Cancel a job, even a running one."""
    row, service = await visible_job(request, id), request.service
    if row.cancelling or not await request.change(
        f"Cancelled job {row.id}.", partial(service.app.jobs.cancel, ids=[row.id])
    ):
        raise HttpError(409, "the job has already ended")


@get("/jobs/{id:str}/checkpoints")
async def list_checkpoints(request: ApiRequest, id: FromPath[str]) -> Checkpoints:
    """What a durable task has saved, in the order in which it was saved."""
    row = await visible_job(request, id)
    return Checkpoints(
        await request.service.run(job_reads.checkpoints(row.id, MAX_CHECKPOINTS, LONGEST_CHECKPOINT))
    )


@post("/jobs/{id:str}/retry", status_code=204)
async def retry_job(request: ApiRequest, id: FromPath[str], data: JSONBody[RetryJob | None] = None) -> None:
    """Run a failed or cancelled job again, from the start of its task or from a step."""
    row, service = await visible_job(request, id), request.service
    async with service.waiting_jobs.reserve(row.tenant, 1):
        retry = partial(service.app.jobs.handle(row.id).retry, from_step=data.from_step if data else None)
        if not await request.change(f"Retried job {row.id}.", retry):
            obstacles = await service.call(service.app.jobs.retry_obstacles, ids=[row.id])
            raise HttpError(409, f"the job was not retried: {obstacles.get(row.id, f'it is {row.state}')}")


@post("/jobs/cancel", status_code=200)
async def cancel_jobs(request: ApiRequest, data: JSONBody[CancelJobs | None] = None) -> JobsCancelled:
    """Cancel the oldest unfinished jobs that match."""
    service, data = request.service, data or CancelJobs()
    if data.status is not None:
        checks.choice("status", data.status, _UNFINISHED)
    selection = _select(request, data.status, queue=data.queue, task=data.task_name)
    selection.add("state", [*WAITING_STATES, "running"])
    ids = await service.run(job_search.page_of_ids(selection, data.window(service.settings.max_batch)))
    cancel = partial(service.app.jobs.cancel, ids=ids)
    return JobsCancelled(await request.change("Cancelled jobs: {}.", cancel) if ids else 0)


@post("/jobs/{id:str}/signal", status_code=204)
async def signal_job(request: ApiRequest, id: FromPath[str], data: JSONBody[Signal]) -> None:
    """Send a value to a durable task's wait_for, now or when it gets there."""
    row, service = await visible_job(request, id), request.service
    send, signal = partial(service.app.signal, row.id, data.name, data.value), f"the signal “{data.name}”"
    if not await request.change(f"Sent {signal} to job {row.id}.", send, (row.id, f"sent {signal}")):
        raise HttpError(409, "the job has already ended")


async def visible_job(request: ApiRequest, text: str) -> JobRow:
    for row in await request.service.run(job_search.rows_by_id([id_in_path(text)])):
        request.check_owner(row.tenant, "job")
        return row
    raise HttpError(404, "no such job")


def _select(request: ApiRequest, status: str | None, **filters: Any) -> Selection:
    if status in ("pending", "retrying"):
        filters |= {"state": WAITING_STATES, "tried": status == "retrying"}
    elif status:
        filters["state"] = status
    return job_search.without_workflows(tenant=request.user.view, **filters)


router = Router(
    "/",
    tags=["Jobs"],
    before_request=tenants_only,
    route_handlers=[
        create_job,
        create_batch_jobs,
        list_jobs,
        get_job,
        wait_for_job,
        stream_job_events,
        cancel_job,
        cancel_jobs,
        list_checkpoints,
        retry_job,
        signal_job,
    ],
)
