"""The list of jobs."""

from oarlock.model.errors import InvalidJob
from oarlock.server.api.ids import parse_id
from oarlock.server.dashboard import job_lists
from oarlock.server.dashboard.http import Response
from oarlock.server.dashboard.pages.bulk import ACTIONS
from oarlock.server.dashboard.request_context import RequestContext, Routes
from oarlock.store.reports import job_search

routes = Routes()


@routes.get("/jobs")
def list_jobs(context: RequestContext) -> Response:
    error, found = None, job_search.Found([], None, cut_short=False)
    try:
        if wanted := context.query.text("id"):
            if (job_id := parse_id(wanted.removeprefix("#"))) is None:
                raise InvalidJob(f"{wanted!r:.80} is not a job's id")
            return context.redirect(f"/jobs/{job_id}")
        found = context.run(job_search.find(job_lists.parse_search(context, context.query), job_lists.PAGE))
    except InvalidJob as refused:
        error = str(refused)
    state = context.query.text("state")
    return context.render(
        "jobs.html",
        status=400 if error else 200,
        error=error,
        found=found,
        rows=job_lists.rows(context, found.ids),
        filters=job_lists.active_filters(context.query),
        actions={name: action for name, action in ACTIONS.items() if state in action.states},
    )
