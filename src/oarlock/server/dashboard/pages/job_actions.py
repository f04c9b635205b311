"""What can be done to one job."""

from oarlock.model.graphs import JOB_SET_TASK
from oarlock.model.records import JobInfo
from oarlock.server.dashboard import job_lists, shown_jobs
from oarlock.server.dashboard.request_context import Outcome, RequestContext, Routes, unchanged
from oarlock.server.errors import HttpError
from oarlock.store.workflows.suspensions import SIGNAL

routes = Routes()


@routes.post("/jobs/ID/retry")
def retry_job(context: RequestContext, job_id: int) -> Outcome:
    job, step = job_lists.visible_job(context, job_id), context.form.name("from_step")
    if job.finished_at:
        context.site.check_quota(context.viewer.tenant, 1)
    if step is None:
        if context.app.jobs.retry(**shown_jobs.only(context, job)):
            return Outcome(f"Job {job_id} will run as soon as it can.")
    elif not shown_jobs.has_changed(context, job) and context.app.jobs.handle(job_id).retry(from_step=step):
        return Outcome(f"Job {job_id} will run again from the step “{step}”.")
    return not_retried(context, job, "Job")


@routes.post("/jobs/ID/cancel")
def cancel_job(context: RequestContext, job_id: int) -> Outcome:
    """Ignores the form's `phase`: whoever cancels a waiting job also wants it stopped if it has started."""
    job_lists.visible_job(context, job_id)
    if context.app.jobs.cancel(ids=[job_id]):
        return Outcome(f"Cancelled job {job_id}.")
    return unchanged(f"Job {job_id} had already ended.")


@routes.post("/jobs/ID/replay")
def replay_job(context: RequestContext, job_id: int) -> Outcome:
    job = job_lists.visible_job(context, job_id)
    context.site.check_quota(context.viewer.tenant, 1)
    if not context.app.jobs.replay(**shown_jobs.only(context, job)):
        return _left_alone(context, job_id, f"Job {job_id} was not replayed")
    replay_id = context.app.job(job_id).replay_id
    return Outcome(f"Replayed job {job_id} as job {replay_id}.", f"/jobs/{replay_id}")


@routes.post("/jobs/ID/delete")
def delete_job(context: RequestContext, job_id: int) -> Outcome:
    if not context.app.jobs.delete(**shown_jobs.only(context, job_lists.visible_job(context, job_id))):
        return _left_alone(context, job_id, f"Job {job_id} was not deleted")
    return Outcome(f"Deleted job {job_id}.", "/jobs")


@routes.post("/jobs/ID/signal")
def signal_job(context: RequestContext, job_id: int) -> Outcome:
    job, name = job_lists.visible_job(context, job_id), context.form.required("name")
    value = context.form.json("value")
    # A signal that the job no longer waits for would be stored, and would answer a later wait.
    if context.form.text("phase") and job.blocked_on != SIGNAL + name:
        raise HttpError(409, f"job {job_id} no longer waits for the signal “{name}”")
    if not context.app.signal(job_id, name, value):
        return unchanged(f"Job {job_id} had already ended.")
    return Outcome(f"Sent the signal “{name}” to job {job_id}.", on_job=(job_id, f"sent the signal “{name}”"))


@routes.post("/jobs/ID/close")
def close_job_set(context: RequestContext, job_id: int) -> Outcome:
    if job_lists.visible_job(context, job_id).task != JOB_SET_TASK:
        raise HttpError(404, "no such job set")
    if not context.app.job_sets.handle(job_id).close():
        return unchanged(f"Job set {job_id} was closed already.")
    return Outcome(f"Closed job set {job_id}. It ends once its last job has.", on_job=(job_id, "closed"))


def not_retried(context: RequestContext, job: JobInfo, noun: str) -> Outcome:
    if obstacle := context.app.jobs.retry_obstacles(**shown_jobs.only(context, job)).get(job.id):
        return unchanged(f"{noun} {job.id} was not retried, because {obstacle}.")
    return _left_alone(context, job.id, f"{noun} {job.id} was not run")


def _left_alone(context: RequestContext, job_id: int, what: str) -> Outcome:
    job = job_lists.visible_job(context, job_id)
    state = f"has been replayed as job {job.replay_id}" if job.replay_id else f"is {job.state} now"
    changed = "has changed since the page was shown, and " if shown_jobs.has_changed(context, job) else ""
    return unchanged(f"{what}: it {changed}{state}.")
