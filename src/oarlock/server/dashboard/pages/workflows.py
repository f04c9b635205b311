"""Declared workflows, and each one's graph."""

from collections import Counter
from typing import NamedTuple, cast

from oarlock.model.records import JobInfo
from oarlock.server.api.problems import Refusal
from oarlock.server.dashboard import layout, listing
from oarlock.server.dashboard.request_context import Routes, Visit
from oarlock.server.dashboard.web import Response
from oarlock.store.jobs.selection import MAX_ID
from oarlock.store.reports import job_search, secret_arguments, workflow_reads

PAGE = 25
MOST_STEPS_LISTED = 500
# The state of the job that stands for a workflow, by the name of its tab.
TABS = {"running": "blocked", "completed": "completed", "failed": "failed", "cancelled": "cancelled"}

routes = Routes()


class Row(NamedTuple):
    job: JobInfo
    status: str
    states: Counter[str]


@routes.get("/workflows")
def list_workflows(visit: Visit) -> Response:
    chosen = job_search.Search(
        workflows=True,
        state=cast(job_search.SearchState | None, TABS.get(visit.query.choice("status", *TABS) or "")),
        tenant=visit.tenant_in(visit.query),
        before=visit.query.integer("before", 1) or MAX_ID,
    )
    found = visit.run(job_search.find(chosen, PAGE))
    states = visit.run(workflow_reads.step_states(found.ids))
    rows = [Row(job, _status(job), states[job.id]) for job in listing.shown(visit, found.ids)]
    return visit.show("workflows.html", rows=rows, found=found, tabs=TABS)


@routes.get("/workflows/ID")
def show_workflow(visit: Visit, workflow_id: int) -> Response:
    listing.own_job(visit, workflow_id)
    if not (found := visit.run(secret_arguments.hidden_workflows([visit.app.workflows.get(workflow_id)]))):
        raise Refusal(404, "no such job")
    [flow] = found
    return visit.show(
        "workflow.html",
        flow=flow,
        drawing=layout.lay_out({step.name: step.after for step in flow.steps}),
        box=(layout.WIDTH, layout.HEIGHT),
        most=MOST_STEPS_LISTED,
    )


@routes.post("/workflows/ID/cancel")
def cancel_workflow(visit: Visit, workflow_id: int) -> Response:
    listing.own_job(visit, workflow_id)
    if visit.app.workflows.cancel(workflow_id):
        return visit.done(f"Cancelled workflow {workflow_id} and its unfinished steps.")
    return visit.done(f"Workflow {workflow_id} had already ended.")


@routes.post("/workflows/ID/retry")
def retry_workflow(visit: Visit, workflow_id: int) -> Response:
    listing.own_job(visit, workflow_id)
    visit.site.check_room(visit.viewer.tenant, 1)
    if visit.app.workflows.retry(workflow_id):
        return visit.done(f"Workflow {workflow_id} runs again, from the steps that did not complete.")
    return visit.done(f"Workflow {workflow_id} cannot be retried now.")


def _status(job: JobInfo) -> str:
    if job.finished_at is None:
        return "running" if job.blocked_on == "steps" else "created"
    return "partially_failed" if job.reason == "partially_failed" else job.state
