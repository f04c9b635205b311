"""Limits in use, and changing their bounds or pausing them."""

from oarlock.client.limits import set_bounds, unused_limit_warning
from oarlock.model.errors import InvalidJob
from oarlock.model.limits import limit_identity
from oarlock.server.dashboard.form_fields import Fields
from oarlock.server.dashboard.http import Response
from oarlock.server.dashboard.request_context import Outcome, RequestContext, Routes, unchanged
from oarlock.server.formatting import bounds, pause_end, sentence
from oarlock.server.pausing import limit_label
from oarlock.store.reports import limit_reads

PAGE = 50

routes = Routes()


@routes.get("/limits")
def list_limits(context: RequestContext) -> Response:
    tenant, prefix = context.tenant_in(context.query), context.query.name("prefix") or ""
    start = limit_identity(context.query.name("from") or "", context.query.name("from_tenant") or "")
    found = context.run(limit_reads.limits(tenant, prefix, start, PAGE + 1))
    following = found[PAGE] if found[PAGE:] else None
    return context.render(
        "limits.html", limits=found[:PAGE], following=following, most=limit_reads.MAX_BLOCKED_COUNTED
    )


@routes.get("/limit")
def show_limit(context: RequestContext) -> Response:
    context.check_operator()
    given = context.query
    limit = context.run(limit_reads.limit(_identity(given)))
    values = dict(given.given)
    if limit:
        bounds = {"concurrency": limit.concurrency, "rate": limit.rate, "per": limit.per}
        values |= {field: f"{value:.15g}" for field, value in bounds.items() if value is not None}
    return context.render("limit.html", limit=limit, values=values)


@routes.post("/limit")
def set_limit(context: RequestContext) -> Outcome:
    context.check_operator()  # a tenant's limits may be there to protect others from it
    form = context.form
    name, tenant = form.required("name"), form.name("tenant")
    rate, per = form.integer("rate", 1), form.seconds("per")
    if (rate is None) != (per is None):  # `set_bounds` would default a missing `per` to 1 s
        current = context.run(limit_reads.limit(_identity(form)))
        if current is None or current.rate is None:
            raise InvalidJob("give both a rate and a period, as the limit has none in force to keep")
        rate, per = rate or current.rate, current.per if per is None else per
    is_used = context.run(set_bounds(name, form.integer("concurrency", 1), rate, per, tenant))
    limit = context.run(limit_reads.limit(_identity(form)))
    message = f"Set {limit_label(name, tenant)}" + (f" to {bounds(limit)}." if limit else ".")
    return Outcome(message, "/limits", "" if is_used else unused_limit_warning(name, tenant))


@routes.post("/limit/reset")
def reset_limit(context: RequestContext) -> Outcome:
    context.check_operator()
    name, tenant = context.form.required("name"), context.form.name("tenant")
    if not context.app.limits.reset(name, tenant=tenant):
        return unchanged(sentence(f"{limit_label(name, tenant)} had not been adjusted"))
    return Outcome(f"Reset {limit_label(name, tenant)} to what its jobs declare.")


@routes.post("/limit/pause")
def pause_limit(context: RequestContext) -> Outcome:
    context.check_operator()
    form = context.form
    name, tenant = form.required("name"), form.name("tenant")
    is_used = context.app.limits.pause(
        name, tenant=tenant, duration=form.seconds("duration"), until=form.moment("until")
    )
    limit = context.run(limit_reads.limit(_identity(form)))
    end = pause_end(limit.paused_until, context.now) if limit and limit.paused else "for a time that is over"
    message = f"Paused {limit_label(name, tenant)} {end}. Jobs that are running will finish."
    return Outcome(message, "/limits", "" if is_used else unused_limit_warning(name, tenant))


@routes.post("/limit/resume")
def resume_limit(context: RequestContext) -> Outcome:
    context.check_operator()
    name, tenant = context.form.required("name"), context.form.name("tenant")
    if not context.app.limits.resume(name, tenant=tenant):
        return unchanged(f"There was no pause of {limit_label(name, tenant)}.")
    return Outcome(f"Lifted the pause of {limit_label(name, tenant)}.")


def _identity(fields: Fields) -> str:
    return limit_identity(fields.name("name") or "", fields.name("tenant") or "")
