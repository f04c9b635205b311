"""Rolling deploys: a job whose arguments do not fit this version of its task is left for another version."""

from oarlock.model import codec, job_meta
from oarlock.model.claims import Outcome
from oarlock.store.database.operation import Op, column, now
from oarlock.store.jobs.finalize import Locked

# The job comes back after a quarter of the time that it has been left for, within these bounds.
MIN_DELAY = 0.25
MAX_DELAY = 15.0


def defer_misfit(job: Locked, outcome: Outcome) -> Op[None]:
    """Turn the failure into a snooze, which spends no attempt, while another version may yet take the job."""
    if not (misfit := outcome.misfit):
        return
    since = job_meta.read(job.meta).get("unfit_since")
    waited = 0.0 if since is None else (yield from now()) - since
    if waited < misfit.deploy_window and (
        since or misfit.has_new_argument or (yield from _signatures(job.task)) - {misfit.signature}
    ):
        outcome.kind, outcome.reason = "snoozed", None
        outcome.delay = min(max(waited / 4, MIN_DELAY), MAX_DELAY, misfit.deploy_window - waited)
        if since:  # record the error only the first time
            outcome.failure = None


def marked(meta: str | None, moment: float) -> str | None:
    return job_meta.changed(meta, unfit_since=job_meta.read(meta).get("unfit_since", moment))


def _signatures(task: str) -> Op[set[str]]:
    """The digests of the task's signature among live workers."""
    abouts = [codec.peek(about) for about in (yield from column("live_workers"))]
    return {about["signatures"][task] for about in abouts if task in about.get("signatures", ())}
