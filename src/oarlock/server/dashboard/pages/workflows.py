"""Declared workflows, and each one's graph."""

from collections import Counter
from typing import NamedTuple, cast

from oarlock.model.checks import MAX_ID
from oarlock.model.records import JobInfo
from oarlock.server.dashboard import job_lists, shown_jobs, wait_reasons, workflow_layout
from oarlock.server.dashboard.http import Response
from oarlock.server.dashboard.pages.job import MAX_CHANGES, retry_obstacle, undo_job
from oarlock.server.dashboard.pages.job_actions import not_retried
from oarlock.server.dashboard.request_context import Outcome, RequestContext, Routes, unchanged
from oarlock.server.errors import HttpError
from oarlock.store.access import audit
from oarlock.store.reports import job_search, secret_arguments, workflow_reads
from oarlock.store.reports.workflow_reads import status_of

PAGE = 25
MAX_STEPS_LISTED = 500
# The state of the job that stands for a workflow, by the name of its tab.
TABS = {"running": "blocked", "completed": "completed", "failed": "failed", "cancelled": "cancelled"}

routes = Routes()


class Row(NamedTuple):
    job: JobInfo
    status: str
    states: Counter[str]


@routes.get("/workflows")
def list_workflows(context: RequestContext) -> Response:
    search = job_search.Search(
        workflows=True,
        state=cast(job_search.SearchState | None, TABS.get(context.query.choice("status", *TABS) or "")),
        tenant=context.tenant_in(context.query),
        before=context.query.integer("before", 1) or MAX_ID,
    )
    found = context.run(job_search.find(search, PAGE))
    states = context.run(workflow_reads.step_states(found.ids))
    rows = [
        Row(job, status_of(job.state, job.blocked_on, job.reason), states[job.id])
        for job in job_lists.visible_jobs(context, found.ids)
    ]
    return context.render("workflows.html", rows=rows, found=found, tabs=TABS)


@routes.get("/workflows/ID")
def show_workflow(context: RequestContext, workflow_id: int) -> Response:
    job = job_lists.visible_job(context, workflow_id)
    if not (
        found := context.run(secret_arguments.hidden_workflows([context.app.workflows.get(workflow_id)]))
    ):
        raise HttpError(404, "no such job")
    [flow] = found
    return context.render(
        "workflow.html",
        flow=flow,
        cycles=[] if job.finished_at else list(wait_reasons.cycles(context, job)),
        phase=shown_jobs.phase_of(job.state),
        obstacle=retry_obstacle(context, job),
        undo=undo_job(context, job),
        changes=context.run(audit.of_job(workflow_id, MAX_CHANGES)),
        drawing=workflow_layout.lay_out({step.name: step.after for step in flow.steps}),
        box=(workflow_layout.WIDTH, workflow_layout.HEIGHT),
        most=MAX_STEPS_LISTED,
    )


@routes.post("/workflows/ID/cancel")
def cancel_workflow(context: RequestContext, workflow_id: int) -> Outcome:
    job_lists.visible_job(context, workflow_id)
    if context.app.workflows.cancel(workflow_id):
        return Outcome(f"Cancelled workflow {workflow_id} and its unfinished steps.")
    return unchanged(f"Workflow {workflow_id} had already ended.")


@routes.post("/workflows/ID/retry")
def retry_workflow(context: RequestContext, workflow_id: int) -> Outcome:
    job, step = job_lists.visible_job(context, workflow_id), context.form.name("from_step")
    context.site.check_quota(context.viewer.tenant, 1)
    if shown_jobs.has_changed(context, job) or not context.app.workflows.retry(workflow_id, from_step=step):
        return not_retried(context, job, "Workflow")
    start = f"the step “{step}” and " if step else ""
    return Outcome(f"Workflow {workflow_id} runs again, from {start}the steps that did not complete.")
