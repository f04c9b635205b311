"""Limits in use, and changing their bounds."""

from oarlock.model.limits import limit_identity
from oarlock.server.dashboard.form_fields import Fields
from oarlock.server.dashboard.http import Response
from oarlock.server.dashboard.request_context import Outcome, RequestContext, Routes
from oarlock.store.reports import limit_reads

PAGE = 50

routes = Routes()


@routes.get("/limits")
def list_limits(context: RequestContext) -> Response:
    prefix = limit_identity(context.query.name("prefix") or "", context.tenant_in(context.query) or "")
    start = limit_identity(context.query.name("from") or "", context.query.name("from_tenant") or "")
    found = context.run(limit_reads.limits(prefix, start, PAGE + 1))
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
    name = form.required("name")
    context.app.limits.set(
        name,
        concurrency=form.integer("concurrency", 1),
        rate=form.integer("rate", 1),
        per=form.seconds("per"),
        tenant=form.name("tenant"),
    )
    return Outcome(f"Set the limit “{name}”.", "/limits")


@routes.post("/limit/reset")
def reset_limit(context: RequestContext) -> Outcome:
    context.check_operator()
    name = context.form.required("name")
    context.app.limits.reset(name, tenant=context.form.name("tenant"))
    return Outcome(f"The limit “{name}” is as its jobs declare it.")


def _identity(fields: Fields) -> str:
    return limit_identity(fields.name("name") or "", fields.name("tenant") or "")
