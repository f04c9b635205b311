"""Creating, counting, closing and cancelling job sets. A job joins one by `job_set` in its config."""

import msgspec
from litestar import Router, get, post
from litestar.params import FromPath, JSONBody

from oarlock.client.job_sets import JobSet
from oarlock.model.errors import JobNotFound
from oarlock.model.records import JobSetCounts
from oarlock.server.api.ids import id_in_path, to_uuid
from oarlock.server.api.job_config import ConfigRequest, Name, binder
from oarlock.server.api.job_views import Object
from oarlock.server.api.requests import ApiRequest, tenants_only
from oarlock.server.errors import HttpError
from oarlock.store.workflows import job_sets


class Callback(msgspec.Struct, forbid_unknown_fields=True):
    task_name: Name
    payload: Object | None = None
    config: ConfigRequest | None = None


class NewJobSet(msgspec.Struct, forbid_unknown_fields=True):
    name: Name | None = None
    on_end: Callback | None = None
    on_success: Callback | None = None


class JobSetCreated(msgspec.Struct):
    job_set_id: str


@post("/job-sets")
async def create_job_set(request: ApiRequest, data: JSONBody[NewJobSet]) -> JobSetCreated:
    """Create a job set, with jobs to enqueue once all of its members have ended, or all have completed."""
    service, tenant, bind = request.service, request.user.tenant, (await binder(request)).bind
    on_end, on_success = (
        bind(each.task_name, each.payload, each.config) if each else None
        for each in (data.on_end, data.on_success)
    )
    async with service.reserve_quota(tenant, 1, None):
        created = await service.call(
            service.app.job_sets.create,
            data.name,
            on_end=on_end,
            on_success=on_success,
            tenant=tenant or None,
            retention=service.settings.retention,
        )
    return JobSetCreated(to_uuid(created.id))


@get("/job-sets/{id:str}")
async def get_job_set(request: ApiRequest, id: FromPath[str]) -> JobSetCounts:
    """Count a set's members by state."""
    return await request.service.call((await _visible_set(request, id)).counts)


@post("/job-sets/{id:str}/close", status_code=204)
async def close_job_set(request: ApiRequest, id: FromPath[str]) -> None:
    """Let a set end once its last member has."""
    job_set = await _visible_set(request, id)
    await request.change(f"Closed job set {job_set.id}.", job_set.close, (job_set.id, "closed"))


@post("/job-sets/{id:str}/cancel", status_code=204)
async def cancel_job_set(request: ApiRequest, id: FromPath[str]) -> None:
    """Cancel a set and its unfinished members."""
    job_set = await _visible_set(request, id)
    if not await request.change(f"Cancelled job set {job_set.id}.", job_set.cancel):
        raise HttpError(409, "the job set has already ended")


async def _visible_set(request: ApiRequest, text: str) -> JobSet:
    set_id = id_in_path(text, "job set")
    try:
        request.check_owner(await request.service.run(job_sets.tenant_of(set_id)), "job set")
    except JobNotFound:
        raise HttpError(404, "no such job set") from None
    return request.service.app.job_sets.handle(set_id)


router = Router(
    "/",
    tags=["Job sets"],
    before_request=tenants_only,
    route_handlers=[create_job_set, get_job_set, close_job_set, cancel_job_set],
)
