"""The list of jobs."""

from oarlock.model.errors import InvalidJob
from oarlock.server.api.ids import parse_id
from oarlock.server.dashboard import job_lists
from oarlock.server.dashboard.http import Response
from oarlock.server.dashboard.pages.bulk import ACTIONS, applies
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
    state, rows = context.query.text("state"), job_lists.rows(context, found.ids)
    return context.render(
        "jobs.html",
        status=400 if error else 200,
        error=error,
        found=found,
        rows=rows,
        filters=job_lists.active_filters(context.query),
        actions=[name for name, action in ACTIONS.items() if state in action.states],
        row_actions=[name for name in ACTIONS if any(applies(name, row.job) for row in rows)],
    )
