"""The record of who changed what."""

from oarlock.model.checks import MAX_ID
from oarlock.server.dashboard.http import Response
from oarlock.server.dashboard.request_context import RequestContext, Routes
from oarlock.store.access import audit

PAGE = 50

routes = Routes()


@routes.get("/changes")
def list_changes(context: RequestContext) -> Response:
    before = context.query.integer("before", 1) or MAX_ID
    found = context.run(audit.summaries(context.tenant_in(context.query), PAGE + 1, before))
    return context.render("changes.html", changes=found[:PAGE], has_more=len(found) > PAGE)
