"""Failed and retrying jobs by task and exception, and what waits in dead-letter queues."""

from oarlock.model.records import moment
from oarlock.server.dashboard import listing
from oarlock.server.dashboard.request_context import Routes, Visit
from oarlock.server.dashboard.web import Response
from oarlock.store.jobs.selection import MAX_ID
from oarlock.store.reports import job_search
from oarlock.store.reports.job_search import Grouped, Search, SearchState

MOST_GROUPS = 50
# The page makes three searches.
SECONDS_EACH = 0.03

routes = Routes()


@routes.get("/failures")
def list_failures(visit: Visit) -> Response:
    tenant, queue = visit.tenant_in(visit.query), visit.query.name("queue")
    states: list[SearchState] = ["failed", "retrying", "dead_letter"]
    parts = {
        state: grouped(visit, state, tenant, queue, visit.query.integer(f"{state}_before", 1) or MAX_ID)
        for state in states
    }
    newest = [group.newest_id for part in parts.values() for group in part.groups[:MOST_GROUPS]]
    return visit.show(
        "failures.html",
        found=parts,
        most=MOST_GROUPS,
        moment=moment,
        examples={job.id: job for job in listing.shown(visit, newest)},
        scope={"tenant": visit.query.name("tenant"), "queue": queue},
    )


def grouped(
    visit: Visit, state: SearchState, tenant: str | None, queue: str | None = None, before: int = MAX_ID
) -> Grouped:
    chosen = Search(state=state, tenant=tenant, queue=queue, before=before, unreplayed=True)
    return visit.run(job_search.group(chosen, "queue" if state == "dead_letter" else "error", SECONDS_EACH))
