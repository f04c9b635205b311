"""Jobs as lists show them, and the filters that choose them."""

from datetime import datetime
from typing import NamedTuple, cast, get_args

import msgspec

from oarlock.model.graphs import WORKFLOW_TASK
from oarlock.model.records import JobInfo, State
from oarlock.server.api.problems import Refusal
from oarlock.server.dashboard.fields import Fields
from oarlock.server.dashboard.request_context import Visit
from oarlock.store.jobs.selection import MAX_ID
from oarlock.store.reports import job_reads, secret_arguments
from oarlock.store.reports.job_search import Search, SearchState
from oarlock.store.workflows import graph_reads

PAGE = 50
STANDINGS = (*get_args(State), "retrying", "dead_letter")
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


def filters_in(fields: Fields) -> dict[str, str]:
    return {name: fields.given[name] for name in FILTERS if fields.text(name)}


def search_in(visit: Visit, fields: Fields) -> Search:
    return Search(
        state=cast(SearchState | None, fields.choice("state", *STANDINGS)),
        queue=fields.name("queue"),
        task=fields.name("task"),
        tenant=visit.tenant_in(fields),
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


def shown(visit: Visit, ids: list[int]) -> list[JobInfo]:
    """Those that exist and that the viewer may see, with their secrets hidden."""
    jobs = visit.run(job_reads.by_id(ids)) if ids else []
    return visit.run(
        secret_arguments.hidden(job for job in jobs if visit.viewer.tenant in (None, job.tenant))
    )


def rows(visit: Visit, ids: list[int]) -> list[Row]:
    return [_row(job) for job in shown(visit, ids)]


def own_job(visit: Visit, job_id: int) -> JobInfo:
    """With its secrets still in it."""
    for job in visit.run(job_reads.by_id([job_id])):
        visit.check_owner(job.tenant, "job")
        return job
    raise Refusal(404, "no such job")


def is_workflow(visit: Visit, job: JobInfo) -> bool:
    """SQL can give any job a workflow's task."""
    return job.task == WORKFLOW_TASK and bool(visit.run(graph_reads.selecting({}, job.id).select("id", "")))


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
