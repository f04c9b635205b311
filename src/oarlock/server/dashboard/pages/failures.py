"""Failed and retrying jobs by task and exception, and what waits in dead-letter queues."""

from oarlock.model.checks import MAX_ID
from oarlock.model.records import moment
from oarlock.server.dashboard import job_lists
from oarlock.server.dashboard.http import Response
from oarlock.server.dashboard.job_lists import group_failures
from oarlock.server.dashboard.request_context import RequestContext, Routes

MAX_GROUPS = 50
# The page makes three searches.
SECONDS_EACH = 0.03

routes = Routes()


@routes.get("/failures")
def list_failures(context: RequestContext) -> Response:
    tenant, queue = context.tenant_in(context.query), context.query.name("queue")
    parts = {}
    for state in ("failed", "retrying", "dead_letter"):
        before = context.query.integer(f"{state}_before", 1) or MAX_ID
        parts[state] = group_failures(
            context, SECONDS_EACH, state=state, tenant=tenant, queue=queue, before=before
        )
    newest = [group.newest_id for part in parts.values() for group in part.groups[:MAX_GROUPS]]
    return context.render(
        "failures.html",
        found=parts,
        most=MAX_GROUPS,
        moment=moment,
        examples={job.id: job for job in job_lists.visible_jobs(context, newest)},
        scope={"tenant": context.query.name("tenant"), "queue": queue},
    )
