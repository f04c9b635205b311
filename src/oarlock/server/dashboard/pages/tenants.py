"""What operators do to a whole tenant: seeing which are paused, and erasing one."""

from oarlock.model import checks
from oarlock.model.errors import InvalidJob
from oarlock.server.dashboard.http import Response
from oarlock.server.dashboard.request_context import Outcome, RequestContext, Routes
from oarlock.server.dashboard.wait_reasons import pause_reason
from oarlock.server.formatting import plural

MAX_PAUSES = 200

routes = Routes()


@routes.get("/tenants")
def list_tenants(context: RequestContext) -> Response:
    context.check_operator()
    paused = [pause_reason(context, each) for each in context.pauses if each.tenant]
    return context.render("tenants.html", paused=paused, most=MAX_PAUSES)


@routes.get("/tenant/erase")
def show_dry_run(context: RequestContext) -> Response:
    context.check_operator()
    name = checks.name("tenant", context.query.required("name"))
    return context.render("erase.html", name=name, found=context.app.tenants.erase(name, dry_run=True))


@routes.post("/tenant/erase")
def erase_tenant(context: RequestContext) -> Outcome:
    context.check_operator()
    name = context.form.required("name")
    if context.form.name("confirmation") != name:
        raise InvalidJob("to erase the tenant, type its name exactly")
    erased = context.app.tenants.erase(name)
    counts = f"{plural(sum(erased.jobs.values()), 'job')} and {plural(erased.schedules, 'schedule')}"
    return Outcome(f"Erased the tenant “{name}”, with {counts}.", "/tenants")
