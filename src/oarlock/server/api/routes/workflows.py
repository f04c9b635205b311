"""The routes for starting, reading, cancelling and retrying workflows."""

from contextvars import copy_context
from functools import partial
from typing import Annotated, Literal

import msgspec
from litestar import Router, get, post
from litestar.di import NamedDependency
from litestar.params import FromPath, FromQuery, HeaderParameter, JSONBody
from litestar.response import Stream

from oarlock.client.diagram import mermaid
from oarlock.model import codec, conditions
from oarlock.server.api import event_streams
from oarlock.server.api.ids import id_in_path, to_uuid
from oarlock.server.api.job_config import binder
from oarlock.server.api.paging import Page, Paging
from oarlock.server.api.requests import ApiRequest, tenants_only
from oarlock.server.api.workflow_views import (
    NewWorkflow,
    StepState,
    Workflow,
    declare,
    show_steps,
    show_workflow,
)
from oarlock.server.errors import HttpError
from oarlock.store.reports import workflow_reads
from oarlock.store.reports.pagination import Window
from oarlock.store.reports.workflow_reads import WorkflowRow


class WorkflowCreated(msgspec.Struct):
    workflow_id: str


class WorkflowPage(Page):
    workflows: list[Workflow]


class StepStates(msgspec.Struct):
    steps: list[StepState]


class Diagram(msgspec.Struct):
    format: Literal["mermaid"]
    diagram: str


class WorkflowEvent(msgspec.Struct):
    workflow_id: str
    status: workflow_reads.Status
    steps: list[StepState]
    error_message: str | None


@post("/workflows")
async def create_workflow(
    request: ApiRequest,
    data: JSONBody[NewWorkflow],
    idempotency_key: Annotated[str | None, HeaderParameter(name="Idempotency-Key")] = None,
) -> WorkflowCreated:
    """Start a workflow. Its first steps are enqueued before the answer."""
    service, tenant, steps = request.service, request.user.tenant, data.all_steps()
    request.check_batch("steps", steps)
    flow, key = declare(data, await binder(request)), (idempotency_key or "").strip()
    # Prefixed, so that a job with the same Idempotency-Key is not returned as the workflow.
    stored_key = f"workflow:{key}" if key else None
    async with service.reserve_quota(tenant, len(steps) + _first_items(data), stored_key):
        job = await service.call(
            copy_context().run,  # the context holds the request's trace
            service.app.start,
            flow,
            tenant=tenant or None,
            idempotency_key=stored_key,
            retention=service.settings.retention,
        )
    return WorkflowCreated(to_uuid(job.id))


def _first_items(flow: NewWorkflow) -> int:
    """The extra jobs that the first steps fan out into, beyond the one counted for each step."""
    context = codec.load_fields(codec.encode(flow.context or {}))
    first = [step for step in flow.steps if not step.depends_on]
    lists = [conditions.look_up(context, step.fan_out.path.split(".")) for step in first if step.fan_out]
    inner = sum(_first_items(step.workflow) for step in first if step.workflow)
    return inner + sum(len(items) - 1 for items in lists if isinstance(items, list) and items)


@get("/workflows")
async def list_workflows(
    request: ApiRequest,
    paging: NamedDependency[Paging],
    status: FromQuery[workflow_reads.Status | None] = None,
) -> WorkflowPage:
    """List workflows, inner ones included."""
    selection = workflow_reads.selecting({"tenant": request.user.view, "status": status})
    rows, total = await request.service.run(workflow_reads.page_of_rows(selection, paging.window))
    shown = [show_workflow(row) for row in rows[: paging.window.limit]]
    return WorkflowPage(workflows=shown, **paging.page([row.info.id for row in rows], total))


@get("/workflows/{id:str}")
async def get_workflow(request: ApiRequest, id: FromPath[str]) -> Workflow:
    """Read a workflow."""
    return show_workflow(await _visible_workflow(request, id))


@get("/workflows/{id:str}/steps")
async def get_workflow_step_states(request: ApiRequest, id: FromPath[str]) -> StepStates:
    """How far each step has got."""
    return StepStates(show_steps(await _visible_workflow(request, id)))


@get("/workflows/{id:str}/diagram")
async def get_workflow_diagram(
    request: ApiRequest, id: FromPath[str], states: FromQuery[bool] = False
) -> Diagram:
    """The graph in Mermaid's notation. With states, each step is coloured by its status."""
    return Diagram("mermaid", mermaid((await _visible_workflow(request, id)).info, states=states))


@get("/workflows/{id:str}/events", media_type=event_streams.MEDIA_TYPE)
async def stream_workflow_events(request: ApiRequest, id: FromPath[str]) -> Stream:
    """Follow a workflow as server-sent events, until it ends."""

    async def read() -> event_streams.Snapshot:
        row = await _visible_workflow(request, id)
        shown = show_workflow(row)
        event = WorkflowEvent(shown.id, shown.status, show_steps(row), shown.error_message)
        return event_streams.Snapshot(event, event, shown.completed_at is not None)

    service = request.service
    return await event_streams.follow(service, service.workflow_changes, id_in_path(id, "workflow"), read)


@post("/workflows/{id:str}/cancel", status_code=204)
async def cancel_workflow(request: ApiRequest, id: FromPath[str]) -> None:
    """Cancel a workflow and its unfinished steps."""
    row, service = await _visible_workflow(request, id), request.service
    if not await request.change(
        f"Cancelled workflow {row.info.id}.", partial(service.app.workflows.cancel, row.info.id)
    ):
        raise HttpError(409, "the workflow has already ended")


@post("/workflows/{id:str}/retry", status_code=204)
async def retry_workflow(request: ApiRequest, id: FromPath[str]) -> None:
    """Run the steps that did not complete again."""
    row, service = await _visible_workflow(request, id), request.service
    async with service.waiting_jobs.reserve(row.info.tenant or "", 1):
        retry = partial(service.app.workflows.retry, row.info.id)
        if not await request.change(f"Retried workflow {row.info.id}.", retry):
            obstacles = await service.call(service.app.jobs.retry_obstacles, ids=[row.info.id])
            otherwise = "only a workflow that failed or was cancelled can be retried"
            raise HttpError(409, obstacles.get(row.info.id, otherwise))


async def _visible_workflow(request: ApiRequest, text: str) -> WorkflowRow:
    selection = workflow_reads.selecting({}, id_in_path(text, "workflow"))
    for row in (await request.service.run(workflow_reads.page_of_rows(selection, Window(1))))[0]:
        request.check_owner(row.info.tenant, "workflow")
        return row
    raise HttpError(404, "no such workflow")


router = Router(
    "/",
    tags=["Workflows"],
    before_request=tenants_only,
    route_handlers=[
        create_workflow,
        list_workflows,
        get_workflow,
        get_workflow_step_states,
        get_workflow_diagram,
        stream_workflow_events,
        cancel_workflow,
        retry_workflow,
    ],
)
