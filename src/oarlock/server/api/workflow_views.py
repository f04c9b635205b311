"""Workflows as the HTTP API accepts and returns them."""

from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from oarlock.model.errors import InvalidJob
from oarlock.model.graphs import MAX_ITEMS, Graph, Node, OnFailure
from oarlock.server.api.ids import to_uuid
from oarlock.server.api.job_config import (
    THIRTY_DAYS,
    Binder,
    Config,
    ConfigRequest,
    Key,
    Name,
    describe_spec,
    strict_queue_name,
)
from oarlock.server.api.job_views import REMOTE_ERROR, Object, error_text
from oarlock.store.reports import workflow_reads
from oarlock.store.reports.workflow_reads import FanOutInfo, StepInfo, StepStatus, WorkflowRow
from oarlock.tasks import workflow as declaring


class FanOut(msgspec.Struct, forbid_unknown_fields=True):
    path: Key
    item_key: Name | None = None
    max_items: Annotated[int, Meta(ge=1)] | None = None


class NewStep(msgspec.Struct, forbid_unknown_fields=True):
    name: Name
    task_name: str | None = None
    depends_on: list[Name] | None = None
    payload: Object | None = None
    metadata: Object | None = None
    config: ConfigRequest | None = None
    queue: str | None = None
    on_failure: OnFailure | None = None
    on_success: Literal["continue"] | None = None
    when: Object | None = None
    fan_out: FanOut | None = None
    workflow: "NewWorkflow | None" = None


class NewWorkflow(msgspec.Struct, forbid_unknown_fields=True):
    name: Name
    steps: list[NewStep]
    context: Object | None = None
    metadata: Object | None = None
    timeout_secs: Annotated[int, Meta(ge=1, le=THIRTY_DAYS)] | None = None

    def all_steps(self) -> list[NewStep]:
        return [
            each for step in self.steps for each in (step.workflow.all_steps() if step.workflow else [step])
        ]


class Step(msgspec.Struct):
    name: str
    task_name: str
    depends_on: list[str]
    payload: Object
    metadata: Object
    config: Config | None
    queue: str | None
    on_failure: OnFailure
    on_success: Literal["continue"]
    when: Object | None
    fan_out: FanOut | None
    workflow: "InnerWorkflow | None"


class InnerWorkflow(msgspec.Struct):
    name: str
    steps: list[Step]
    context: Object
    metadata: Object
    timeout_secs: int | None


class Workflow(InnerWorkflow):
    id: str
    status: workflow_reads.Status
    created_at: datetime
    started_at: datetime | None
    completed_at: datetime | None
    deadline_at: datetime | None
    error_message: str | None
    retry_count: int
    tenant_id: str | None
    parent_workflow_id: str | None
    parent_step_name: str | None


class StepState(msgspec.Struct):
    name: str
    status: StepStatus
    job_id: str | None
    error: str | None
    started_at: datetime | None
    completed_at: datetime | None
    child_workflow_id: str | None
    fan_out: FanOutInfo | None


def declare(new: NewWorkflow, binder: Binder) -> declaring.Workflow:
    flow = declaring.Workflow(new.name, context=new.context, metadata=new.metadata, timeout=new.timeout_secs)
    for step in new.steps:
        try:
            _add(flow, step, binder)
        except InvalidJob as error:
            raise InvalidJob(f"step {step.name!r}: {error}") from None
    return flow


def _add(flow: declaring.Workflow, step: NewStep, binder: Binder) -> None:
    options: declaring.StepOptions = {
        "after": step.depends_on or (),
        "on_failure": step.on_failure or "halt",
        "when": step.when,
        "metadata": step.metadata,
    }
    queue = None if step.queue is None else strict_queue_name(step.queue)
    if step.workflow:
        if step.fan_out:
            raise InvalidJob("it cannot have both fan_out and workflow")
        flow.add(step.name, declare(step.workflow, binder), args=step.payload, **options)
        return
    if not step.task_name:
        raise InvalidJob("it needs a task_name or a workflow")
    call = binder.bind_for_later(step.task_name, step.payload, step.config, queue)
    if fan_out := step.fan_out:
        most = min(fan_out.max_items or MAX_ITEMS, MAX_ITEMS)
        flow.map(step.name, call, over=fan_out.path, item=fan_out.item_key, max_items=most, **options)
    else:
        flow.add(step.name, call, **options)


def show_workflow(row: WorkflowRow) -> Workflow:
    info, declared = row.info, _declared(row.graph)
    declared.context = info.context
    return Workflow(
        **msgspec.structs.asdict(declared),
        id=to_uuid(info.id),
        status=info.status,
        created_at=info.created_at,
        started_at=info.started_at,
        completed_at=info.finished_at,
        deadline_at=info.deadline_at,
        error_message=info.error and info.error.replace(f"{REMOTE_ERROR}: ", "", 1),
        retry_count=info.retries,
        tenant_id=info.tenant,
        parent_workflow_id=to_uuid(info.parent_id) if info.parent_id and info.parent_step else None,
        parent_step_name=info.parent_step,
    )


def show_steps(row: WorkflowRow) -> list[StepState]:
    return [_state(step, row.first_jobs.get(step.name)) for step in row.info.steps]


def _state(step: StepInfo, first_job: int | None) -> StepState:
    job_id = None if first_job is None else to_uuid(first_job)
    return StepState(
        name=step.name,
        status=step.status,
        job_id=None if step.kind == "workflow" else job_id,
        error=error_text(step.error),
        started_at=step.started_at,
        completed_at=step.finished_at,
        child_workflow_id=job_id if step.kind == "workflow" else None,
        fan_out=step.fan_out,
    )


def _declared(graph: Graph) -> InnerWorkflow:
    timeout = None if graph.timeout is None else max(1, round(graph.timeout))
    return InnerWorkflow(graph.name, list(map(_step, graph.steps)), graph.context, graph.metadata, timeout)


def _step(node: Node) -> Step:
    fan_out: Any = node.fan_out
    return Step(
        name=node.name,
        task_name="" if node.workflow else node.spec.task,
        depends_on=node.after,
        payload=node.args,
        metadata=node.metadata,
        config=None if node.workflow else describe_spec(node.spec),
        queue=None if node.workflow else node.spec.queue,
        on_failure=node.on_failure,
        on_success="continue",
        when=node.when,
        # A fan-out over a literal list, which only the library can declare, has no path.
        fan_out=fan_out and FanOut(".".join(fan_out.path or ()), fan_out.item, fan_out.max_items),
        workflow=_declared(node.workflow) if node.workflow else None,
    )
