"""Failed and retrying jobs by task and cause, and what waits in dead-letter queues."""

from typing import NamedTuple

from oarlock.model.checks import MAX_ID
from oarlock.model.records import JobInfo, moment
from oarlock.server.dashboard import job_lists
from oarlock.server.dashboard.http import Response
from oarlock.server.dashboard.request_context import RequestContext, Routes
from oarlock.store.reports import causes, job_search
from oarlock.store.reports.job_search import Group, Search, SearchState

MAX_GROUPS = 50
# The time limit of each of the page's three searches.
SECONDS: dict[SearchState, float] = {"failed": 0.1, "retrying": 0.04, "dead_letter": 0.02}

routes = Routes()


class Example(NamedTuple):
    """The error of a group's newest job, which is loaded separately so that its secrets are masked."""

    message: str = ""
    place: str = ""
    # An undo or a job set can only be retried.
    is_replayable: bool = True


@routes.get("/failures")
def list_failures(context: RequestContext) -> Response:
    tenant, queue = context.tenant_in(context.query), context.query.name("queue")
    parts = {}
    for state, seconds in SECONDS.items():
        before = context.query.integer(f"{state}_before", 1) or MAX_ID
        search = Search(state=state, tenant=tenant, queue=queue, before=before, unreplayed=True)
        parts[state] = context.run(
            job_search.group(search, "queue" if state == "dead_letter" else "cause", seconds)
        )
    groups = {group.newest_id: group for part in parts.values() for group in part.groups[:MAX_GROUPS]}
    jobs = job_lists.visible_jobs(context, list(groups))
    return context.render(
        "failures.html",
        found=parts,
        most=MAX_GROUPS,
        moment=moment,
        examples={job.id: _example(job, groups[job.id]) for job in jobs if job.last_error},
        scope={"tenant": context.query.name("tenant"), "queue": queue},
    )


def _example(job: JobInfo, group: Group) -> Example:
    message = (job.last_error or "").partition(": ")[2]
    tracebacks = [error.traceback for error in job.errors if error.type == group.shared]
    place = causes.place_of(tracebacks[-1]) if tracebacks else ""
    return Example(
        causes.pattern_of(message) if group.jobs > 1 else message, place, job_lists.is_replayable(job)
    )
