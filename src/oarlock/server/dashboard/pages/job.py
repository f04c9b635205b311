"""One job's page."""

from itertools import groupby
from typing import Any, NamedTuple

from oarlock.model import codec
from oarlock.model.graphs import JOB_SET_TASK
from oarlock.model.records import JobInfo, JobSetCounts, moment
from oarlock.model.secrets.encryption import is_unreadable
from oarlock.model.secrets.redaction import Secrets
from oarlock.server.dashboard import job_lists, shown_jobs, wait_reasons
from oarlock.server.dashboard.http import Response
from oarlock.server.dashboard.request_context import RequestContext, Routes
from oarlock.server.formatting import MAX_SHOWN_CHARACTERS, clip
from oarlock.store.access import audit
from oarlock.store.reports import job_reads, job_search, secret_arguments, worker_reads
from oarlock.store.workflows import job_sets

MAX_ERRORS = 100
MAX_STEPS = 200
MAX_CHILDREN = 20
MAX_CHANGES = 50
MAX_STREAMED = 500
LONGEST_VALUE = 10_000

routes = Routes()


class StreamRun(NamedTuple):
    """What one run of a task wrote to its stream, between two offsets."""

    first: int
    last: int
    text: str


@routes.get("/jobs/ID")
def show_job(context: RequestContext, job_id: int) -> Response:
    stored = job_lists.visible_job(context, job_id)
    if (
        stored.state != "scheduled"
        and "plain" not in context.query.given
        and job_lists.is_workflow(context, stored)
    ):
        return context.redirect(f"/workflows/{job_id}")
    steps = context.run(secret_arguments.hidden_checkpoints(stored, MAX_STEPS + 1, LONGEST_VALUE))
    [job] = context.run(secret_arguments.hidden([stored]))
    secrets = context.run(secret_arguments.secrets_of(stored))
    children = context.run(
        job_search.find(job_search.Search(parent=job_id, tenant=context.viewer.tenant), MAX_CHILDREN)
    )
    return context.render(
        "job.html",
        job=job,
        meta={name: secrets.scrubber.within(value) for name, value in stored.meta.items()},
        reasons=wait_reasons.explain(context, stored),
        is_locked=is_unreadable(stored.args),
        share=_share_done(job.progress),
        is_remote=job.worker_id is not None and context.run(worker_reads.is_remote(job.worker_id)),
        phase=shown_jobs.phase_of(job.state),
        obstacle=retry_obstacle(context, job),
        is_replayable=job_lists.is_replayable(job),
        undo=undo_job(context, job),
        members=_member_counts(context, job),
        stream=_stream(context, job, secrets),
        changes=context.run(audit.of_job(job_id, MAX_CHANGES)),
        steps=steps,
        children=job_lists.rows(context, children.ids),
        has_more_children=children.before is not None,
        most_errors=MAX_ERRORS,
        most_steps=MAX_STEPS,
        moment=moment,
        too_long=job_reads.TOO_LONG,
    )


def retry_obstacle(context: RequestContext, job: JobInfo) -> str | None:
    has_failed = job.state in ("failed", "cancelled")
    return context.app.jobs.retry_obstacles(ids=[job.id]).get(job.id) if has_failed else None


def undo_job(context: RequestContext, job: JobInfo) -> JobInfo | None:
    return next(iter(job_lists.visible_jobs(context, [job.undo_id] if job.undo_id else [])), None)


def _member_counts(context: RequestContext, job: JobInfo) -> JobSetCounts | None:
    if job.task != JOB_SET_TASK:
        return None
    return context.site.cached(("job set", job.id), None, lambda: context.run(job_sets.counts(job.id)))


def _stream(context: RequestContext, job: JobInfo, secrets: Secrets) -> list[StreamRun]:
    tail = context.run(job_reads.stream_tail(job.id, MAX_STREAMED, LONGEST_VALUE))
    runs = []
    for _, grouped in groupby(tail, key=lambda entry: entry.run):
        entries = list(grouped)
        values = [secrets.shown(entry.value, "stream") for entry in entries]
        # Pieces of text are joined and masked again, as a secret may have been written in several pieces.
        is_text = all(isinstance(value, str) for value in values)
        text = secrets.scrubber("".join(values)) if is_text else "\n".join(map(codec.encode, values))
        runs.append(StreamRun(entries[0].offset, entries[-1].offset, clip(text, MAX_SHOWN_CHARACTERS)))
    return runs


def _share_done(progress: Any) -> float | None:
    """The fraction done, if `progress` is a fraction, a percentage or has `done` and `total`."""
    match progress:
        case bool():
            return None
        case int() | float() if 0 <= progress <= 100:
            return float(progress if isinstance(progress, float) and progress <= 1 else progress / 100)
        case {"done": int() | float() as done, "total": int() | float() as total} if 0 <= done <= total > 0:
            return done / total if total < 1e300 else None
    return None
