"""Pausing and resuming a queue, a tenant, or one tenant's jobs in a queue."""

from oarlock.model.errors import InvalidJob
from oarlock.model.records import PauseInfo
from oarlock.server import pausing
from oarlock.server.dashboard.request_context import Outcome, RequestContext, Routes, unchanged
from oarlock.server.formatting import listed, pause_end
from oarlock.store.flow import pauses

MAX_NAMED = 3

routes = Routes()


@routes.post("/queue/pause")
def pause_queue(context: RequestContext) -> Outcome:
    return _pause(context, context.form.required("name"), context.tenant_in(context.form))


@routes.post("/queue/resume")
def resume_queue(context: RequestContext) -> Outcome:
    return _resume(context, context.form.required("name"), context.tenant_in(context.form))


@routes.post("/tenant/pause")
def pause_tenant(context: RequestContext) -> Outcome:
    return _pause(context, None, _tenant(context))


@routes.post("/tenant/resume")
def resume_tenant(context: RequestContext) -> Outcome:
    return _resume(context, None, _tenant(context))


def _tenant(context: RequestContext) -> str:
    if (tenant := context.tenant_in(context.form)) is None:
        raise InvalidJob("tenant must be given")
    return tenant


def _pause(context: RequestContext, queue: str | None, tenant: str | None) -> Outcome:
    form, label = context.form, pausing.label(queue, tenant)
    changed = context.run(
        pausing.pause(context.viewer.actor, queue, tenant, form.seconds("duration"), form.moment("until"))
    )
    pause = _exactly(context.run(pauses.describe()), queue, tenant)
    end = pause_end(pause.until, context.now) if pause else "for a time that is over"
    if not changed:
        return unchanged(f"There is already a pause of {label}, {end}.")
    # Pausing a misspelt tenant succeeds, so warn if the tenant has no jobs.
    infos = [info for info in context.site.queue_stats.queues(tenant) if queue in (None, info.name)]
    has_jobs = any(info.ready + info.scheduled + info.blocked + info.running or info.capped for info in infos)
    warning = "" if has_jobs or not tenant else "It has no unfinished jobs there now."
    return Outcome(f"Paused {label} {end}. Jobs that are running will finish.", warning=warning)


def _resume(context: RequestContext, queue: str | None, tenant: str | None) -> Outcome:
    label = pausing.label(queue, tenant)
    lifted = context.run(pausing.resume(context.viewer.actor, queue, tenant))
    left = pausing.overlapping(context.run(pauses.describe()), queue, tenant)
    if not lifted and _exactly(left, queue, tenant):
        return unchanged(f"Only an operator can lift the pause of {label}.")
    names = [pausing.label(each.queue, each.tenant) for each in left if queue or each.tenant]
    if names[MAX_NAMED:]:
        names[MAX_NAMED:] = [f"{len(names) - MAX_NAMED:,} more"]
    warning = f"Still paused: {listed(names)}." if names else ""
    if not lifted:
        return Outcome(f"There was no pause of {label}.", warning=warning, changed=False)
    return Outcome(f"Lifted the pause of {label}." if names else f"Resumed {label}.", warning=warning)


def _exactly(found: list[PauseInfo], queue: str | None, tenant: str | None) -> PauseInfo | None:
    return next((each for each in found if (each.queue, each.tenant) == (queue, tenant)), None)
