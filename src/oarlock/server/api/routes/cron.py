"""The routes for schedules, which the protocol calls crons."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any

import msgspec
from litestar import Router, delete, get, patch, post
from litestar.di import NamedDependency
from litestar.params import FromPath, FromQuery, JSONBody

from oarlock.model.errors import InvalidJob
from oarlock.model.recurrence.definition import CatchUp, Overlap
from oarlock.model.unset import given
from oarlock.server.api.ids import id_in_path, to_uuid
from oarlock.server.api.job_config import Config, ConfigRequest, Name, Seconds, binder, describe_spec
from oarlock.server.api.job_views import Object, as_object
from oarlock.server.api.paging import Page, Paging
from oarlock.server.api.quotas import check_rule
from oarlock.server.api.requests import ApiRequest, tenants_only
from oarlock.server.api.routes.jobs import JobCreated
from oarlock.server.settings import by_tenant
from oarlock.store.database.operation import T, now
from oarlock.store.reports import schedule_reads
from oarlock.store.schedules import schedules
from oarlock.store.schedules.schedules import UNREADABLE, ScheduleState, Stored


class NewCron(msgspec.Struct, forbid_unknown_fields=True):
    name: Name
    cron_expr: str
    task_name: Name
    payload: Object | None = None
    queue: Name | None = None
    config: ConfigRequest | None = None
    # The fields below are Oarlock's additions to QueueFlow's protocol.
    timezone: Name | None = None
    catch_up: CatchUp | None = None
    catch_up_secs: Seconds | None = None
    overlap: Overlap | None = None
    jitter_secs: Seconds | None = None
    until: datetime | None = None


class CronChanges(msgspec.Struct, forbid_unknown_fields=True):
    """`payload`, `queue` and `config` go with `task_name`, and together replace what the schedule runs."""

    cron_expr: str | None = None
    task_name: Name | None = None
    payload: Object | None = None
    queue: Name | None = None
    config: ConfigRequest | None = None
    timezone: Name | None = None
    catch_up: CatchUp | None = None
    catch_up_secs: Seconds | None = None
    overlap: Overlap | None = None
    jitter_secs: Seconds | None = None
    until: datetime | msgspec.UnsetType | None = msgspec.UNSET


class CronPreview(msgspec.Struct):
    description: str
    next_run_times: list[datetime]


class CronCreated(msgspec.Struct):
    cron_id: str


class Cron(msgspec.Struct):
    id: str
    name: str
    cron_expr: str
    task_name: str
    enabled: bool
    next_run_at: datetime
    created_at: datetime
    payload: Object | None
    config: Config | None
    queue_name: str
    tenant_id: str | None
    last_enqueued_at: datetime | None
    # The fields below are Oarlock's additions to QueueFlow's protocol.
    timezone: str
    state: ScheduleState
    error: str | None
    description: str | None
    jitter_secs: float
    until: datetime | None


class CronPage(Page):
    crons: list[Cron]


@post("/cron")
async def create_cron(request: ApiRequest, data: JSONBody[NewCron]) -> CronCreated:
    """Create a schedule. cron_expr may also be an RRULE, or an interval such as `@every 5m`."""
    options = _options(data)
    call = (await binder(request)).bind_for_later(data.task_name, data.payload, data.config, data.queue)
    await _check_rule(request, data.cron_expr, data.timezone or "UTC")
    create = partial(request.service.app.schedules.create, data.name, data.cron_expr, call, **options)
    return CronCreated(to_uuid((await request.change(f"Created the schedule “{data.name}”.", create)).id))


@patch("/cron/{id:str}")
async def update_cron(request: ApiRequest, id: FromPath[str], data: JSONBody[CronChanges]) -> Cron:
    """Change what is given, and keep the rest. An until of null removes the schedule's end."""
    stored, options, call = await _visible_cron(request, id), _options(data), None
    old = stored.definition
    if data.task_name:
        request.scope["user"] = request.user._replace(tenant=old.tenant)  # so `binder` uses that tenant
        call = (await binder(request)).bind_for_later(data.task_name, data.payload, data.config, data.queue)
    elif (data.payload, data.queue, data.config) != (None, None, None):
        raise InvalidJob("payload, queue and config replace what the schedule runs, so give task_name too")
    if data.cron_expr is not None or data.timezone:
        await _check_rule(request, data.cron_expr or old.rule, data.timezone or old.tz)
    update = partial(request.service.app.schedules.update, stored.id, data.cron_expr, call, **options)
    await request.change(f"Saved the schedule “{old.name}”.", update)
    return (await _show_all(request, [await _visible_cron(request, id)]))[0]


@get("/cron/preview")
async def preview_cron(
    request: ApiRequest,
    cron_expr: FromQuery[str],
    timezone: FromQuery[str] = "UTC",
    count: FromQuery[int] = 5,
) -> CronPreview:
    """A rule in words, and its next times. It is refused as it would be in a schedule."""
    await _check_rule(request, cron_expr, timezone)
    schedules = request.service.app.schedules
    times = await request.service.call(schedules.preview, cron_expr, tz=timezone, count=count)
    return CronPreview(await request.service.call(schedules.describe, cron_expr, tz=timezone), times)


@get("/cron")
async def list_crons(request: ApiRequest, paging: NamedDependency[Paging]) -> CronPage:
    """List schedules."""
    found, total = await request.service.run(
        schedule_reads.page({"tenant": request.user.view}, paging.window)
    )
    shown = await _show_all(request, found[: paging.window.limit])
    return CronPage(crons=shown, **paging.page([stored.id for stored in found], total))


@get("/cron/{id:str}")
async def get_cron(request: ApiRequest, id: FromPath[str]) -> Cron:
    """Read a schedule."""
    return (await _show_all(request, [await _visible_cron(request, id)]))[0]


@delete("/cron/{id:str}")
async def delete_cron(request: ApiRequest, id: FromPath[str]) -> None:
    """Delete a schedule. The jobs it has enqueued stay."""
    await _change(request, id, "Deleted", request.service.app.schedules.delete)


@post("/cron/{id:str}/pause", status_code=204)
async def pause_cron(request: ApiRequest, id: FromPath[str]) -> None:
    """Pause a schedule."""
    await _change(request, id, "Paused", request.service.app.schedules.pause)


@post("/cron/{id:str}/resume", status_code=204)
async def resume_cron(request: ApiRequest, id: FromPath[str]) -> None:
    """Resume a schedule, counting from now."""
    await _change(request, id, "Resumed", request.service.app.schedules.resume)


@post("/cron/{id:str}/trigger")
async def trigger_cron(request: ApiRequest, id: FromPath[str]) -> JobCreated:
    """Enqueue one extra job now."""
    stored, service = await _visible_cron(request, id), request.service
    async with service.waiting_jobs.reserve(stored.definition.tenant, 1):
        job = await _change(request, id, "Ran", service.app.schedules.trigger)
    return JobCreated(to_uuid(job.id), job.created)


def _options(data: NewCron | CronChanges) -> dict[str, Any]:
    if data.catch_up is not None and data.catch_up_secs is not None:
        raise InvalidJob("give catch_up or catch_up_secs, not both")
    options = given(
        tz=data.timezone,
        catch_up=data.catch_up or data.catch_up_secs,
        overlap=data.overlap,
        jitter=data.jitter_secs,
    )
    return options if data.until is msgspec.UNSET else options | {"until": data.until}


async def _check_rule(request: ApiRequest, rule: str, tz: str) -> None:
    intervals = by_tenant(request.service.settings.min_schedule_interval)
    await request.service.call(check_rule, intervals, request.user.actor.tenant, rule, tz)


async def _change(request: ApiRequest, text: str, verb: str, change: Callable[[int], T]) -> T:
    stored = await _visible_cron(request, text)
    return await request.change(
        f"{verb} the schedule “{stored.definition.name}”.", partial(change, stored.id)
    )


async def _visible_cron(request: ApiRequest, text: str) -> Stored:
    stored = await request.service.run(schedules.find(id_in_path(text, "schedule"), None))
    request.check_owner(stored.definition.tenant, "schedule")
    return stored


async def _show_all(request: ApiRequest, found: list[Stored]) -> list[Cron]:
    at = await request.service.run(now())
    # Off the event loop, as a rule can take a while to evaluate.
    return await request.service.call(lambda: [_show(stored, at) for stored in found])


def _show(stored: Stored, at: float) -> Cron:
    info, config = stored.info(at), None
    with suppress(*UNREADABLE):
        config = describe_spec(stored.definition.read_spec())
    return Cron(
        id=to_uuid(info.id),
        name=info.name,
        cron_expr=info.rule,
        task_name=info.task,
        enabled=not info.paused and info.next_at is not None,
        # The protocol requires a time even for a schedule that will never fire again.
        next_run_at=info.next_at or info.last_due_at or info.created_at,
        created_at=info.created_at,
        payload=None if config is None else as_object(stored.definition.args),
        config=config,
        queue_name=info.queue,
        tenant_id=info.tenant,
        last_enqueued_at=info.last_filed_at,
        timezone=info.tz,
        state=info.state,
        error=info.error,
        description=info.description,
        jitter_secs=info.jitter,
        until=info.until,
    )


router = Router(
    "/",
    tags=["Cron"],
    before_request=tenants_only,
    route_handlers=[
        create_cron,
        list_crons,
        preview_cron,
        get_cron,
        update_cron,
        delete_cron,
        pause_cron,
        resume_cron,
        trigger_cron,
    ],
)
