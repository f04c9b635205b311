"""Limiting an action to the jobs that a page showed, and that have not changed since.

A form sends its jobs' ids, the phase that each was in, and `shown_at`, the time of the page.
"""

from oarlock.model.records import FINAL_STATES, WAITING_STATES, JobFilter, JobInfo, State, moment
from oarlock.server.dashboard.request_context import RequestContext

# A waiting job moves among its states by itself, so they count as one phase.
PHASES: dict[str, tuple[State, ...]] = {
    "waiting": WAITING_STATES,
    **{state: (state,) for state in ("running", "completed", "failed", "cancelled")},
}
# The resolution of SQLite's clock. A job that ended before the page was shown may have the same time.
CLOCK_STEP = 0.001


def phase_of(state: str) -> str:
    """The search states `retrying` and `dead_letter` are in the waiting phase too."""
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
