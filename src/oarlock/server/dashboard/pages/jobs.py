"""The list of jobs."""

from oarlock.model.errors import InvalidJob
from oarlock.server.api.ids import parse_id
from oarlock.server.dashboard import listing
from oarlock.server.dashboard.pages.bulk import ACTIONS
from oarlock.server.dashboard.request_context import Routes, Visit
from oarlock.server.dashboard.web import Response
from oarlock.store.reports import job_search

routes = Routes()


@routes.get("/jobs")
def list_jobs(visit: Visit) -> Response:
    error, found = None, job_search.Found([], None, cut_short=False)
    try:
        if wanted := visit.query.text("id"):
            if (job_id := parse_id(wanted.removeprefix("#"))) is None:
                raise InvalidJob(f"{wanted!r:.80} is not a job's id")
            return visit.go(f"/jobs/{job_id}")
        found = visit.run(job_search.find(listing.search_in(visit, visit.query), listing.PAGE))
    except InvalidJob as refused:
        error = str(refused)
    state = visit.query.text("state")
    return visit.show(
        "jobs.html",
        status=400 if error else 200,
        error=error,
        found=found,
        rows=listing.rows(visit, found.ids),
        filters=listing.filters_in(visit.query),
        actions={name: action for name, action in ACTIONS.items() if state in action.states},
    )
