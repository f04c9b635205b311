"""One job, and what can be done to it."""

from typing import Any

from oarlock.model.records import moment
from oarlock.server.dashboard import job_lists, wait_reasons
from oarlock.server.dashboard.http import Response
from oarlock.server.dashboard.request_context import RequestContext, Routes
from oarlock.store.reports import job_reads, job_search, secret_arguments, worker_reads

MAX_ERRORS = 100
MAX_STEPS = 200
MAX_CHILDREN = 20
LONGEST_VALUE = 10_000

routes = Routes()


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
    scrub = context.run(secret_arguments.secrets_of(stored)).scrubber.within
    children = context.run(
        job_search.find(job_search.Search(parent=job_id, tenant=context.viewer.tenant), MAX_CHILDREN)
    )
    return context.render(
        "job.html",
        job=job,
        meta={name: scrub(value) for name, value in stored.meta.items()},
        reasons=wait_reasons.explain(context, stored),
        share=_share_done(job.progress),
        is_remote=job.worker_id is not None and context.run(worker_reads.is_remote(job.worker_id)),
        steps=steps,
        children=job_lists.rows(context, children.ids),
        has_more_children=children.before is not None,
        most_errors=MAX_ERRORS,
        most_steps=MAX_STEPS,
        moment=moment,
        too_long=job_reads.TOO_LONG,
    )


@routes.post("/jobs/ID/retry")
def retry_job(context: RequestContext, job_id: int) -> Response:
    if job_lists.visible_job(context, job_id).finished_at:
        context.site.check_quota(context.viewer.tenant, 1)
    retried = context.app.jobs.retry(ids=[job_id])
    return context.redirect_with_notice(
        f"Job {job_id} {'will run as soon as it can' if retried else 'cannot be retried now'}."
    )


@routes.post("/jobs/ID/cancel")
def cancel_job(context: RequestContext, job_id: int) -> Response:
    job_lists.visible_job(context, job_id)
    cancelled = context.app.jobs.cancel(ids=[job_id])
    return context.redirect_with_notice(
        f"Cancelled job {job_id}." if cancelled else f"Job {job_id} had already ended."
    )


@routes.post("/jobs/ID/replay")
def replay_job(context: RequestContext, job_id: int) -> Response:
    job_lists.visible_job(context, job_id)
    context.site.check_quota(context.viewer.tenant, 1)
    if not context.app.jobs.replay(ids=[job_id]):
        return context.redirect_with_notice(f"Job {job_id} is not a failed job that can be replayed.")
    replay_id = context.app.job(job_id).replay_id
    return context.redirect_with_notice(f"Replayed job {job_id} as job {replay_id}.", f"/jobs/{replay_id}")


@routes.post("/jobs/ID/delete")
def delete_job(context: RequestContext, job_id: int) -> Response:
    job_lists.visible_job(context, job_id)
    if not context.app.jobs.delete(ids=[job_id]):
        return context.redirect_with_notice(f"Job {job_id} is running, so it was not deleted.")
    return context.redirect_with_notice(f"Deleted job {job_id}.", "/jobs")


@routes.post("/jobs/ID/signal")
def signal_job(context: RequestContext, job_id: int) -> Response:
    job_lists.visible_job(context, job_id)
    name = context.form.required("name")
    sent = context.app.signal(job_id, name, context.form.json("value"))
    return context.redirect_with_notice(
        f"Sent the signal “{name}” to job {job_id}." if sent else f"Job {job_id} had already ended."
    )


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
