"""The routes for limits, pauses and whole tenants, which are Oarlock's additions to QueueFlow's protocol."""

import asyncio
from collections.abc import Callable
from datetime import datetime
from functools import partial

import msgspec
from litestar import Router, get, post
from litestar.params import FromQuery, JSONBody

from oarlock.client.limits import set_bounds, unused_limit_warning
from oarlock.model import checks
from oarlock.model.errors import InvalidJob
from oarlock.model.records import LimitInfo, PauseInfo
from oarlock.server import pausing
from oarlock.server.api.job_config import Count, Name, Seconds
from oarlock.server.api.requests import ApiRequest, admin_only, tenants_only
from oarlock.server.changes import record_change
from oarlock.server.errors import HttpError
from oarlock.store.flow import pauses
from oarlock.store.jobs.erasure import Erasure
from oarlock.store.reports import limit_reads, tenant_totals

MAX_LIMITS = 1000


class PauseEnd(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    duration_secs: Seconds | None = None
    until: datetime | None = None


class TenantName(msgspec.Struct, forbid_unknown_fields=True):
    tenant: Name | None = None


class TenantPause(PauseEnd):
    tenant: Name | None = None


class EraseTenant(msgspec.Struct, forbid_unknown_fields=True):
    tenant: Name
    dry_run: bool


class LimitName(msgspec.Struct, forbid_unknown_fields=True):
    name: Name
    tenant: Name | None = None


class LimitPause(LimitName):
    duration_secs: Seconds | None = None
    until: datetime | None = None


class LimitBounds(LimitName):
    concurrency: Count | None = None
    rate: Count | None = None
    per_secs: Seconds | None = None


class Limits(msgspec.Struct):
    limits: list[LimitInfo]


class Pauses(msgspec.Struct):
    pauses: list[PauseInfo]


class Changed(msgspec.Struct):
    changed: bool
    warning: str | None = None


@get("/limits")
async def list_limits(request: ApiRequest, prefix: FromQuery[str] = "") -> Limits:
    """The first 1,000 limits that are in use, adjusted or paused, and whose names have the prefix."""
    prefix = prefix and checks.name("prefix", prefix)
    return Limits(await request.service.run(limit_reads.limits(request.user.view, prefix, "", MAX_LIMITS)))


@post("/limits/set", status_code=200)
async def set_limit(request: ApiRequest, data: JSONBody[LimitBounds]) -> Changed:
    """Replace the bounds that jobs declare. For the admin token."""
    if (data.rate is None) != (data.per_secs is None):
        raise InvalidJob("give rate and per_secs together")

    def bounds(name: str, *, tenant: str | None) -> bool:
        change = set_bounds(name, data.concurrency, data.rate, data.per_secs, tenant)
        return request.service.database.run(change)

    return await _set_or_pause(request, data, "Set", bounds)


@post("/limits/pause", status_code=200)
async def pause_limit(request: ApiRequest, data: JSONBody[LimitPause]) -> Changed:
    """Start no jobs under a limit, for a time or until it is resumed. For the admin token."""
    pause = partial(request.service.app.limits.pause, duration=data.duration_secs, until=data.until)
    return await _set_or_pause(request, data, "Paused", pause)


@post("/limits/reset", status_code=200)
async def reset_limit(request: ApiRequest, data: JSONBody[LimitName]) -> Changed:
    """Go back to the bounds that jobs declare. For the admin token."""
    tenant = _tenant(request, data.tenant)
    reset = partial(request.service.app.limits.reset, data.name, tenant=tenant)
    return Changed(await request.change(f"Reset {pausing.limit_label(data.name, tenant)}.", reset))


@post("/limits/resume", status_code=200)
async def resume_limit(request: ApiRequest, data: JSONBody[LimitName]) -> Changed:
    """Lift a limit's pause. For the admin token."""
    tenant = _tenant(request, data.tenant)
    resume = partial(request.service.app.limits.resume, data.name, tenant=tenant)
    return Changed(
        await request.change(f"Lifted the pause of {pausing.limit_label(data.name, tenant)}.", resume)
    )


@get("/pauses")
async def list_pauses(request: ApiRequest) -> Pauses:
    """The pauses of queues and tenants that are in force. A tenant gets those that concern it."""
    found, tenant = await request.service.run(pauses.describe()), request.user.view
    if tenant is None:
        return Pauses(found)
    used = {*await request.service.run(tenant_totals.used_queues(tenant))}
    queues = await request.service.call(request.service.queue_stats.queues, tenant)
    used |= {each.name for each in queues if each.ready + each.scheduled + each.blocked + each.running}
    return Pauses(
        [each for each in found if each.tenant == tenant or (not each.tenant and each.queue in used)]
    )


@post("/tenants/pause", status_code=200)
async def pause_tenant(request: ApiRequest, data: JSONBody[TenantPause]) -> Changed:
    """Pause a tenant in every queue. A tenant cannot replace an operator's pause."""
    return Changed(await pause_for(request, None, _tenant(request, data.tenant), data))


@post("/tenants/resume", status_code=200)
async def resume_tenant(request: ApiRequest, data: JSONBody[TenantName]) -> Changed:
    """Lift the pause of a tenant in every queue. A tenant lifts only a pause that it made."""
    return Changed(await resume_for(request, None, _tenant(request, data.tenant)))


@post("/tenants/erase", status_code=200)
async def erase_tenant(request: ApiRequest, data: JSONBody[EraseTenant]) -> Erasure:
    """Delete all that a tenant has, or with dry_run only count it. For the admin token."""
    service = request.service
    _tenant(request, data.tenant)

    def erase() -> Erasure:
        erased = service.app.tenants.erase(data.tenant, dry_run=data.dry_run)
        if not data.dry_run:
            record_change(service.database, request.user.actor, f"Erased the tenant “{data.tenant}”.")
        return erased

    return await asyncio.to_thread(erase)  # not `service.call`, whose timeout a large tenant outlasts


async def pause_for(request: ApiRequest, queue: str | None, tenant: str | None, end: PauseEnd) -> bool:
    op = pausing.pause(request.user.actor, queue, tenant, end.duration_secs, end.until)
    return await request.change(
        f"Paused {pausing.label(queue, tenant)}.", partial(request.service.database.run, op)
    )


async def resume_for(request: ApiRequest, queue: str | None, tenant: str | None) -> bool:
    op = pausing.resume(request.user.actor, queue, tenant)
    summary = f"Lifted the pause of {pausing.label(queue, tenant)}."
    return await request.change(summary, partial(request.service.database.run, op))


async def _set_or_pause(
    request: ApiRequest, data: LimitName, verb: str, change: Callable[..., bool]
) -> Changed:
    tenant = _tenant(request, data.tenant)

    def warning() -> str | None:
        return None if change(data.name, tenant=tenant) else unused_limit_warning(data.name, tenant)

    return Changed(True, await request.change(f"{verb} {pausing.limit_label(data.name, tenant)}.", warning))


def _tenant(request: ApiRequest, named: str | None) -> str | None:
    """The tenant that a body names, or else the one that the caller acts for."""
    own = request.user.view
    if own is not None and named not in (None, own):
        raise HttpError(403, "this token acts for another tenant")
    return named or own


router = Router(
    "/",
    tags=["Flow control"],
    before_request=tenants_only,
    route_handlers=[list_limits, list_pauses, pause_tenant, resume_tenant],
)
# A tenant may not change its own limits, which may be there to protect other tenants from it.
admin_router = Router(
    "/",
    tags=["Flow control"],
    before_request=admin_only,
    route_handlers=[set_limit, reset_limit, pause_limit, resume_limit, erase_tenant],
)
