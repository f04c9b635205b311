"""The routes for queues, totals, known tasks and the caller's identity."""

from collections.abc import Collection
from datetime import datetime
from typing import Literal
from urllib.parse import unquote

import msgspec
from litestar import Router, get, post
from litestar.params import FromPath, JSONBody

from oarlock.model.declarations.versions import Declaration
from oarlock.model.graphs import WORKFLOW_SPEC
from oarlock.model.records import QueueInfo
from oarlock.server.api.job_config import strict_queue_name
from oarlock.server.api.requests import ApiRequest, tenants_only
from oarlock.server.api.routes.flow_control import PauseEnd, pause_for, resume_for
from oarlock.store.flow import pauses
from oarlock.store.reports import tenant_totals, worker_reads


class Queue(msgspec.Struct):
    queue: str
    pending: int = 0
    scheduled: int = 0
    running: int = 0
    paused: bool = False
    oldest_pending_age_secs: int | None = None
    # Oarlock's addition to QueueFlow's protocol.
    paused_until: datetime | None = None


class Queues(msgspec.Struct):
    queues: list[Queue]


class Stats(msgspec.Struct):
    jobs_created: int
    jobs_completed: int
    jobs_failed: int
    jobs_retried: int
    jobs_dead_lettered: int
    workflows_created: int
    workflows_completed: int
    workflows_failed: int


class Tasks(msgspec.Struct):
    tasks: list[str]


class Declarations(msgspec.Struct):
    declarations: list[Declaration]


class Identity(msgspec.Struct):
    tenant: str
    access: Literal["read_write", "read_only"]


@get("/queues")
async def list_queues(request: ApiRequest) -> Queues:
    """The backlog of every queue that the tenant has unfinished or recent jobs in, or has paused."""
    tenant = request.user.view
    used = await request.service.run(tenant_totals.used_queues(tenant))
    paused = {
        each.queue for each in await request.service.run(pauses.describe()) if tenant in (None, each.tenant)
    }
    # A tenant must not learn the name of a queue that an operator has only configured or paused for all.
    return Queues(
        [
            _show(queue)
            for queue in await _queues(request, used)
            if queue.name != WORKFLOW_SPEC.queue
            and (queue.name in used or queue.name in paused or _has_jobs(queue))
        ]
    )


class QueuePause(PauseEnd, forbid_unknown_fields=False):
    """Other fields are ignored, as QueueFlow's clients may send any body."""


@post("/queues/{queue:str}/pause", status_code=200)
async def pause_queue(
    request: ApiRequest, queue: FromPath[str], data: JSONBody[QueuePause | None] = None
) -> Queue:
    """Have no worker take the tenant's jobs from this queue, for a time or until it is resumed."""
    name = strict_queue_name(unquote(queue))
    await pause_for(request, name, request.user.view, data or PauseEnd())
    return await _backlog(request, name)


@post("/queues/{queue:str}/resume", status_code=200)
async def resume_queue(request: ApiRequest, queue: FromPath[str]) -> Queue:
    """Lift the tenant's pause. One that an operator made stays."""
    name = strict_queue_name(unquote(queue))
    await resume_for(request, name, request.user.view)
    return await _backlog(request, name)


@get("/stats")
async def get_stats(request: ApiRequest) -> Stats:
    """Totals of the jobs and workflows on record. Past 10,000 records, they are estimates."""
    tenant, run = request.user.view, request.service.run
    exact = await run(tenant_totals.exact(tenant))
    jobs, retries, workflows = exact or await run(tenant_totals.estimated(tenant, await _queues(request)))
    return Stats(
        jobs_created=jobs.total(),
        jobs_completed=jobs["completed"],
        jobs_failed=jobs["failed"],
        jobs_retried=retries,
        jobs_dead_lettered=jobs["failed"],
        workflows_created=workflows.total(),
        workflows_completed=workflows["completed"],
        workflows_failed=workflows["failed"],
    )


@get("/tasks")
async def list_tasks(request: ApiRequest) -> Tasks:
    """The tasks that live Python workers declare."""
    workers = await request.service.run(worker_reads.workers())
    return Tasks(sorted({task for worker in workers if worker.alive for task in worker.tasks}))


@get("/declarations")
async def list_declarations(request: ApiRequest) -> Declarations:
    """The published tasks, each with its arguments' JSON Schema. A tenant is not shown their options."""
    found = await request.service.call(request.service.app.declarations.list)
    return Declarations(
        found if request.user.sees_all else [msgspec.structs.replace(each, options={}) for each in found]
    )


@get("/whoami")
async def who_am_i(request: ApiRequest) -> Identity:
    """The token's tenant, which is empty for the admin token."""
    return Identity(request.user.tenant, "read_write" if request.user.writes else "read_only")


async def _queues(request: ApiRequest, also: Collection[str] = ()) -> list[QueueInfo]:
    return await request.service.call(request.service.queue_stats.queues, request.user.view, also)


async def _backlog(request: ApiRequest, name: str) -> Queue:
    return next(_show(queue) for queue in await _queues(request, [name]) if queue.name == name)


def _has_jobs(queue: QueueInfo) -> bool:
    return any((queue.ready, queue.scheduled, queue.blocked, queue.running, queue.failed))


def _show(info: QueueInfo) -> Queue:
    age = None if info.oldest_ready_age is None else max(0, int(info.oldest_ready_age))
    return Queue(
        info.name,
        info.ready + info.blocked,
        info.scheduled,
        info.running,
        info.paused,
        age,
        info.paused_until,
    )


router = Router(
    "/",
    tags=["System"],
    before_request=tenants_only,
    route_handlers=[
        list_queues,
        pause_queue,
        resume_queue,
        get_stats,
        list_tasks,
        list_declarations,
        who_am_i,
    ],
)
