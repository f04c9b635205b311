"""Holding an action to the jobs that a page showed, for as long as each is as it was shown.

A form names its jobs by id, with the phase that each was in and the time of the page.
"""

from oarlock.model.records import FINAL_STATES, WAITING_STATES, JobFilter, JobInfo, State, moment
from oarlock.server.dashboard.request_context import RequestContext

# A waiting job moves among its states by itself, so they count as one phase.
PHASES: dict[str, tuple[State, ...]] = {
    "waiting": WAITING_STATES,
    **{state: (state,) for state in ("running", "completed", "failed", "cancelled")},
}
# SQLite's clock has this step, so a job that had ended may have the very time of the page.
CLOCK_STEP = 0.001


def phase_of(state: str) -> str:
    """Also takes the states that only a search has, whose jobs are waiting."""
    return state if state in PHASES else "waiting"


def as_shown(context: RequestContext, phase: str) -> JobFilter:
    """Selects the viewer's jobs that are in this phase, and have not ended again since the form was made."""
    shown_at = context.form.seconds("shown_at") if phase in FINAL_STATES else None
    return {
        "state": PHASES[phase],
        "tenant": context.viewer.tenant,
        "finished_before": moment(None if shown_at is None else shown_at + CLOCK_STEP),
    }


def only(context: RequestContext, job: JobInfo) -> JobFilter:
    """For the form on one job's page. A request that gives no `phase` takes the job as it is."""
    phase = context.form.choice("phase", *PHASES) or phase_of(job.state)
    return as_shown(context, phase) | {"ids": [job.id]}


def has_changed(context: RequestContext, job: JobInfo) -> bool:
    return not context.app.jobs.count(**only(context, job))
