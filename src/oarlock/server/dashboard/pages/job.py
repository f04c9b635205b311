"""One job, and what can be done to it."""

from typing import Any

from oarlock.model import redaction
from oarlock.model.records import moment
from oarlock.server.dashboard import listing, reasons
from oarlock.server.dashboard.request_context import Routes, Visit
from oarlock.server.dashboard.web import Response
from oarlock.store.reports import job_reads, job_search, secret_arguments, worker_reads

MOST_ERRORS = 100
MOST_STEPS = 200
MOST_CHILDREN = 20

routes = Routes()


@routes.get("/jobs/ID")
def show_job(visit: Visit, job_id: int) -> Response:
    stored = listing.own_job(visit, job_id)
    if (
        stored.state != "scheduled"
        and "plain" not in visit.query.given
        and listing.is_workflow(visit, stored)
    ):
        return visit.go(f"/workflows/{job_id}")
    steps = visit.run(job_reads.saved_steps(job_id, MOST_STEPS + 1))
    marks = visit.run(secret_arguments.stored())
    job, scrub = redaction.hide(stored, marks), redaction.scrubber_of(stored, marks).within
    children = visit.run(
        job_search.find(job_search.Search(parent=job_id, tenant=visit.viewer.tenant), MOST_CHILDREN)
    )
    return visit.show(
        "job.html",
        job=job,
        meta={name: scrub(value) for name, value in stored.meta.items()},
        reasons=reasons.explain(visit, stored),
        share=_share_done(job.progress),
        is_remote=job.worker_id is not None and visit.run(worker_reads.is_remote(job.worker_id)),
        steps=[step._replace(value=scrub(step.value)) for step in steps],
        children=listing.rows(visit, children.ids),
        has_more_children=children.before is not None,
        most_errors=MOST_ERRORS,
        most_steps=MOST_STEPS,
        moment=moment,
    )


@routes.post("/jobs/ID/retry")
def retry_job(visit: Visit, job_id: int) -> Response:
    if listing.own_job(visit, job_id).finished_at:
        visit.site.check_room(visit.viewer.tenant, 1)
    retried = visit.app.jobs.retry(ids=[job_id])
    return visit.done(f"Job {job_id} {'will run as soon as it can' if retried else 'cannot be retried now'}.")


@routes.post("/jobs/ID/cancel")
def cancel_job(visit: Visit, job_id: int) -> Response:
    listing.own_job(visit, job_id)
    cancelled = visit.app.jobs.cancel(ids=[job_id])
    return visit.done(f"Cancelled job {job_id}." if cancelled else f"Job {job_id} had already ended.")


@routes.post("/jobs/ID/replay")
def replay_job(visit: Visit, job_id: int) -> Response:
    listing.own_job(visit, job_id)
    visit.site.check_room(visit.viewer.tenant, 1)
    if not visit.app.jobs.replay(ids=[job_id]):
        return visit.done(f"Job {job_id} is not a failed job that can be replayed.")
    replay_id = visit.app.job(job_id).replay_id
    return visit.done(f"Replayed job {job_id} as job {replay_id}.", f"/jobs/{replay_id}")


@routes.post("/jobs/ID/delete")
def delete_job(visit: Visit, job_id: int) -> Response:
    listing.own_job(visit, job_id)
    if not visit.app.jobs.delete(ids=[job_id]):
        return visit.done(f"Job {job_id} is running, so it was not deleted.")
    return visit.done(f"Deleted job {job_id}.", "/jobs")


@routes.post("/jobs/ID/signal")
def signal_job(visit: Visit, job_id: int) -> Response:
    listing.own_job(visit, job_id)
    name = visit.form.required("name")
    sent = visit.app.signal(job_id, name, visit.form.json("value"))
    return visit.done(
        f"Sent the signal “{name}” to job {job_id}." if sent else f"Job {job_id} had already ended."
    )


def _share_done(progress: Any) -> float | None:
    """Progress may be any JSON. These are the shapes that can be drawn as a bar."""
    match progress:
        case bool():
            return None
        case int() | float() if 0 <= progress <= 100:
            return float(progress if isinstance(progress, float) and progress <= 1 else progress / 100)
        case {"done": int() | float() as done, "total": int() | float() as total} if 0 <= done <= total > 0:
            return done / total if total < 1e300 else None
    return None
