"""Loading jobs for pages, and parsing the filter form into a `Search`.

`store/reports/job_search.py` turns a `Search` into SQL.
"""

from datetime import datetime
from typing import NamedTuple, cast, get_args

import msgspec

from oarlock.model.checks import MAX_ID
from oarlock.model.errors import InvalidJob
from oarlock.model.graphs import JOB_SET_TASK, WORKFLOW_TASK
from oarlock.model.records import WAITING_STATES, JobInfo, PauseInfo, State
from oarlock.server.dashboard.form_fields import Fields
from oarlock.server.dashboard.request_context import RequestContext
from oarlock.server.errors import HttpError
from oarlock.store.reports import job_reads, secret_arguments, workflow_reads
from oarlock.store.reports.job_search import Search, SearchState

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
    "message",
    "cause",
    "since",
    "until",
    "parent",
    "step",
    "schedule",
    "worker",
    "replayed",
)


class Row(NamedTuple):
    job: JobInfo
    # The job's last or next event, such as "started" or "due", and its time.
    event: str
    at: datetime | None
    is_paused: bool = False


def active_filters(fields: Fields) -> dict[str, str]:
    return {name: fields.given[name] for name in FILTERS if fields.text(name)}


def parse_search(context: RequestContext, fields: Fields) -> Search:
    parent, before, ids = fields.integer("parent"), fields.integer("before", 1) or MAX_ID, range(MAX_ID)
    if step := fields.name("step"):
        if parent is None:
            raise InvalidJob("step needs its workflow as parent")
        ids = context.run(workflow_reads.job_range(parent, step))
    return Search(
        state=cast(SearchState | None, fields.choice("state", *SEARCH_STATES)),
        queue=fields.name("queue"),
        task=fields.name("task"),
        tenant=context.tenant_in(fields),
        label=fields.name("label"),
        key=fields.name("key"),
        error=fields.name("error"),
        message=fields.name("message"),
        cause=fields.name("cause"),
        since=fields.timestamp("since"),
        until=fields.timestamp("until"),
        parent=parent,
        schedule=fields.integer("schedule", 1),
        worker=fields.integer("worker"),
        unreplayed=True if fields.choice("replayed", "no") else None,
        before=min(before, ids.stop),
        down_to=ids.start,
    )


def visible_jobs(context: RequestContext, ids: list[int]) -> list[JobInfo]:
    """The jobs that exist and that the viewer may see, with their secrets masked."""
    jobs = context.run(job_reads.by_id(ids)) if ids else []
    return context.run(
        secret_arguments.hidden(job for job in jobs if context.viewer.tenant in (None, job.tenant))
    )


def rows(context: RequestContext, ids: list[int]) -> list[Row]:
    return [
        _row(job)._replace(is_paused=job.state in WAITING_STATES and bool(pauses_of(context, job)))
        for job in visible_jobs(context, ids)
    ]


def pauses_of(context: RequestContext, job: JobInfo) -> list[PauseInfo]:
    return [
        each
        for each in context.pauses
        if each.queue in (None, job.queue) and each.tenant in (None, job.tenant)
    ]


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


def is_replayable(job: JobInfo) -> bool:
    """`can_be_replayed`, in `store/jobs/controls.sql`, is the same rule in SQL."""
    return job.state == "failed" and not (job.replay_id or job.undo_of or job.task == JOB_SET_TASK)


def _row(job: JobInfo) -> Row:
    if job.task == WORKFLOW_TASK and isinstance(job.args, dict):
        job = msgspec.structs.replace(job, args={"name": job.args.get("name")})
    if job.task == JOB_SET_TASK and isinstance(job.args, dict):
        job = msgspec.structs.replace(job, args={"name": name} if (name := job.args.get("name")) else {})
    match job.state:
        case "scheduled" | "ready":
            return Row(job, "due", job.run_at)
        case "blocked":
            return Row(job, "created", job.created_at)
        case "running":
            return Row(job, "started", job.started_at)
    return Row(job, "ended", job.finished_at)
