"""Loading jobs for pages, and parsing the filter form into a `Search`.

`store/reports/job_search.py` turns a `Search` into SQL.
"""

from datetime import datetime
from typing import Any, NamedTuple, cast, get_args

import msgspec

from oarlock.model.checks import MAX_ID
from oarlock.model.graphs import WORKFLOW_TASK
from oarlock.model.records import JobInfo, State
from oarlock.server.dashboard.form_fields import Fields
from oarlock.server.dashboard.request_context import RequestContext
from oarlock.server.errors import HttpError
from oarlock.store.reports import job_reads, job_search, secret_arguments, workflow_reads
from oarlock.store.reports.job_search import Grouped, Search, SearchState

PAGE = 50
SEARCH_STATES = (*get_args(State), "retrying", "dead_letter")
FILTERS = (
    "state",
    "queue",
    "task",
    "tenant",
    "label",
    "key",
    "error",
    "since",
    "until",
    "parent",
    "worker",
    "replayed",
)


class Row(NamedTuple):
    job: JobInfo
    # The last thing that happened to it, or the next, and when.
    event: str
    at: datetime | None


def active_filters(fields: Fields) -> dict[str, str]:
    return {name: fields.given[name] for name in FILTERS if fields.text(name)}


def parse_search(context: RequestContext, fields: Fields) -> Search:
    return Search(
        state=cast(SearchState | None, fields.choice("state", *SEARCH_STATES)),
        queue=fields.name("queue"),
        task=fields.name("task"),
        tenant=context.tenant_in(fields),
        label=fields.name("label"),
        key=fields.name("key"),
        error=fields.name("error"),
        since=fields.timestamp("since"),
        until=fields.timestamp("until"),
        parent=fields.integer("parent"),
        worker=fields.integer("worker"),
        unreplayed=True if fields.choice("replayed", "no") else None,
        before=fields.integer("before", 1) or MAX_ID,
    )


def visible_jobs(context: RequestContext, ids: list[int]) -> list[JobInfo]:
    """The jobs that exist and that the viewer may see, with their secrets masked."""
    jobs = context.run(job_reads.by_id(ids)) if ids else []
    return context.run(
        secret_arguments.hidden(job for job in jobs if context.viewer.tenant in (None, job.tenant))
    )


def rows(context: RequestContext, ids: list[int]) -> list[Row]:
    return [_row(job) for job in visible_jobs(context, ids)]


def visible_job(context: RequestContext, job_id: int) -> JobInfo:
    """One job, with its secrets unmasked. Raises a 404 unless the viewer may see it."""
    for job in context.run(job_reads.by_id([job_id])):
        context.check_owner(job.tenant, "job")
        return job
    raise HttpError(404, "no such job")


def is_workflow(context: RequestContext, job: JobInfo) -> bool:
    """Checks the job's `flow` too, as a SQL producer can enqueue an ordinary job with `WORKFLOW_TASK`."""
    return job.task == WORKFLOW_TASK and bool(
        context.run(workflow_reads.selecting({}, job.id).select("id", ""))
    )


def group_failures(context: RequestContext, seconds: float, **filters: Any) -> Grouped:
    """Unreplayed jobs in one `state`, by task and error, or by task and queue for dead-letter copies."""
    search = Search(unreplayed=True, **filters)
    return context.run(
        job_search.group(search, "queue" if search.state == "dead_letter" else "error", seconds)
    )


def _row(job: JobInfo) -> Row:
    if job.task == WORKFLOW_TASK and isinstance(job.args, dict):
        job = msgspec.structs.replace(job, args={"name": job.args.get("name")})
    match job.state:
        case "scheduled" | "ready":
            return Row(job, "due", job.run_at)
        case "blocked":
            return Row(job, "created", job.created_at)
        case "running":
            return Row(job, "started", job.started_at)
    return Row(job, "ended", job.finished_at)
