"""Limits in use, and changing their bounds."""

from oarlock.model.errors import InvalidJob
from oarlock.model.limits import limit_identity
from oarlock.server.dashboard.fields import Fields
from oarlock.server.dashboard.request_context import Routes, Visit
from oarlock.server.dashboard.web import Response
from oarlock.store.reports import limit_reads

PAGE = 50

routes = Routes()


@routes.get("/limits")
def list_limits(visit: Visit) -> Response:
    prefix = limit_identity(visit.query.name("prefix") or "", visit.tenant_in(visit.query) or "")
    start = limit_identity(visit.query.name("from") or "", visit.query.name("from_tenant") or "")
    found = visit.run(limit_reads.limits(prefix, start, PAGE + 1))
    following = found[PAGE] if found[PAGE:] else None
    return visit.show("limits.html", limits=found[:PAGE], following=following, most=limit_reads.MOST_BLOCKED)


@routes.get("/limit")
def show_limit(visit: Visit, error: str | None = None) -> Response:
    visit.check_operator()
    given = visit.form if error else visit.query
    limit = None if error else visit.run(limit_reads.limit(_identity(given)))
    values = dict(given.given)
    if limit:
        bounds = {"concurrency": limit.concurrency, "rate": limit.rate, "per": limit.per}
        values |= {field: f"{value:.15g}" for field, value in bounds.items() if value is not None}
    return visit.show("limit.html", status=400 if error else 200, error=error, limit=limit, values=values)


@routes.post("/limit")
def set_limit(visit: Visit) -> Response:
    visit.check_operator()  # a tenant's limits may be there to protect others from it
    form = visit.form
    try:
        name = form.required("name")
        visit.app.limits.set(
            name,
            concurrency=form.integer("concurrency", 1),
            rate=form.integer("rate", 1),
            per=form.seconds("per"),
            tenant=form.name("tenant"),
        )
    except InvalidJob as error:
        return show_limit(visit, str(error))
    return visit.done(f"Set the limit “{name}”.", "/limits")


@routes.post("/limit/reset")
def reset_limit(visit: Visit) -> Response:
    visit.check_operator()
    name = visit.form.required("name")
    visit.app.limits.reset(name, tenant=visit.form.name("tenant"))
    return visit.done(f"The limit “{name}” is as its jobs declare it.")


def _identity(fields: Fields) -> str:
    return limit_identity(fields.name("name") or "", fields.name("tenant") or "")
