"""Reading declared workflows and their steps."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Any, Literal, NamedTuple, TypedDict, cast, get_args

import msgspec

from oarlock.model import checks, codec, graphs, job_meta
from oarlock.model.graphs import Graph, Node, OnFailure
from oarlock.model.records import FINAL_STATES, moment
from oarlock.model.secrets.encryption import UNREADABLE, Keyring
from oarlock.store.database.operation import Op, Rows, dialect, query
from oarlock.store.jobs.remote_leases import statuses
from oarlock.store.jobs.selection import Selection
from oarlock.store.reports import pagination
from oarlock.store.reports.pagination import ALL_JOBS, Window

Status = Literal["created", "running", "completed", "failed", "partially_failed", "cancelled"]
StepStatus = Literal["pending", "running", "completed", "failed", "cancelled", "skipped"]

_WITH_STATUS = {
    "created": "finished_at is null and coalesce(blocked_on, '') <> 'steps'",
    "running": "finished_at is null and blocked_on = 'steps'",
    "completed": "stored_state = 'completed'",
    "failed": "stored_state = 'failed' and reason <> 'partially_failed'",
    "partially_failed": "stored_state = 'failed' and reason = 'partially_failed'",
    "cancelled": "stored_state = 'cancelled'",
}
_PENDING: Any = ("pending", None, None, None, 0, None, None, 0, 0)


class FanOutInfo(msgspec.Struct, frozen=True):
    """How many of a fan-out's jobs there are, and how many have completed or failed."""

    total: int
    completed: int
    failed: int


class StepInfo(msgspec.Struct, frozen=True, kw_only=True):
    """One step. `job_id` is that of its job or inner workflow; a fan-out has `fan_out` instead."""

    name: str
    kind: Literal["job", "fan_out", "workflow"]
    task: str | None
    after: list[str]
    on_failure: OnFailure
    when: dict[str, Any] | None
    metadata: dict[str, Any]
    status: StepStatus
    job_id: int | None = None
    fan_out: FanOutInfo | None = None
    error: str | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None
    always: bool = False
    # The task that undoes it.
    undo: str | None = None


class WorkflowInfo(msgspec.Struct, frozen=True, kw_only=True):
    """A workflow as it was when it was read. `context` is the one it began with, and the results so far."""

    id: int
    name: str
    tenant: str | None
    status: Status
    error: str | None
    steps: list[StepInfo]
    context: dict[str, Any]
    metadata: dict[str, Any]
    timeout: float | None
    retries: int
    parent_id: int | None
    parent_step: str | None
    created_at: datetime
    started_at: datetime | None
    deadline_at: datetime | None
    finished_at: datetime | None
    # The workflow that undoes this one's steps, and the reverse.
    undo_id: int | None = None
    undo_of: int | None = None


class WorkflowFilter(TypedDict, total=False):
    """Selects the workflows that match every field given."""

    status: Status | None
    tenant: str | None
    parent_id: int | None
    created_after: datetime | None
    created_before: datetime | None


class WorkflowRow(NamedTuple):
    info: WorkflowInfo
    graph: Graph
    # By the name of each step that has begun.
    first_jobs: dict[str, int | None]


def status_of(state: str, blocked_on: str | None, reason: str | None) -> Status:
    """A workflow's status, from its job. `_WITH_STATUS` is the same rule in SQL."""
    if state not in FINAL_STATES:
        return "running" if blocked_on == "steps" else "created"
    return cast(Status, reason if reason == "partially_failed" else state)


def selecting(filters: Mapping[str, Any], *ids: int) -> Selection:
    for field in filters:
        checks.choice("a filter", field, WorkflowFilter.__annotations__)
    selection = Selection({field: value for field, value in filters.items() if field != "status"})
    selection.conditions.append("{@is_workflow}")
    if ids:
        selection.add("ids", ids)
    if (status := filters.get("status")) is not None:
        selection.conditions.append(_WITH_STATUS[checks.choice("status", status, get_args(Status))])
    return selection


def read(selection: Selection, window: Window) -> Op[list[WorkflowInfo]]:
    found = yield from pagination.rows(ALL_JOBS, "{@workflow_columns}", selection, window)
    return [row.info for row in (yield from _describe(found))]


def page_of_rows(selection: Selection, window: Window) -> Op[tuple[list[WorkflowRow], int | None]]:
    """For the HTTP API: see `pagination.page`."""
    found, total = yield from pagination.page(ALL_JOBS, "{@workflow_columns}", selection, window)
    return (yield from _describe(found)), total


def versions(ids: Collection[int]) -> Op[dict[int, object]]:
    """For each workflow, a value that changes when it or a step does, or when one of its jobs ends."""
    parts: defaultdict[int, set[object]] = defaultdict(set)
    for statement in ("step_versions", "ended_children"):
        for workflow_id, *part in (yield query(statement, ids=list(ids))):
            parts[workflow_id].add(tuple(part))
    return {i: (standing, parts[i]) for i, standing in (yield from statuses(ids)).items()}


def step_states(workflow_ids: list[int]) -> Op[defaultdict[int, Counter[str]]]:
    states: defaultdict[int, Counter[str]] = defaultdict(Counter)
    for workflow_id, _, state, _ in (yield query("step_versions", ids=workflow_ids)):
        states[workflow_id][state] += 1
    return states


def job_range(workflow_id: int, step: str) -> Op[range]:
    """The ids among which the workflow's children are those of this step, in its latest run."""
    for first, last in (yield query("job_range_of_step", id=workflow_id, name=step)):
        return range(first, last + 1)
    return range(1, 1)


def _describe(found: Rows) -> Op[list[WorkflowRow]]:
    if not found:
        return []
    ids = [row[0] for row in found]
    runs = dict((yield query("workflow_runs", ids=ids)))
    steps: defaultdict[int, dict[str, Any]] = defaultdict(dict)
    for workflow_id, name, *step in (yield query("described_steps", ids=ids)):
        steps[workflow_id][name] = step
    keyring = (yield from dialect()).keyring
    return [_workflow(row, runs.get(row[0], 0), steps[row[0]], keyring) for row in found]


def _workflow(row: Any, runs: int, steps: dict[str, Any], keyring: Keyring) -> WorkflowRow:
    job_id, tenant, state, blocked_on, reason, args, last_error, parent_id, meta, *times = row
    created_at, started_at, finished_at = times
    cipher = keyring.cipher(meta, for_display=True)
    declared = graphs.load_graph(cipher.decrypt_args(args)) if cipher.has_key else Graph(UNREADABLE, [])
    last_error, notes = cipher.decrypt_text(last_error), job_meta.read(meta)
    for step in steps.values():
        step[1:3] = cipher.decrypt_value(step[1]), cipher.decrypt_text(step[2])
    results = {
        node.name: codec.peek(found[1])
        for node in declared.steps
        if (found := steps.get(node.name)) and found[1]
    }
    info = WorkflowInfo(
        id=job_id,
        name=declared.name,
        tenant=tenant or None,
        status=status_of(state, blocked_on, reason),
        error=last_error.partition(": ")[2] if state == "failed" and last_error else None,
        steps=[_step(node, steps.get(node.name), finished_at) for node in declared.steps],
        context={name: codec.peek(bytes(value).decode()) for name, value in declared.context.items()}
        | results,
        metadata=declared.metadata,
        timeout=declared.timeout,
        retries=max(runs - 1, 0),
        parent_id=parent_id,
        parent_step=notes.get("workflow_step"),
        undo_id=notes.get("undo_job"),
        undo_of=notes.get("undo_of"),
        created_at=moment(created_at),
        started_at=moment(started_at),
        deadline_at=moment(started_at + declared.timeout) if started_at and declared.timeout else None,
        finished_at=moment(finished_at),
    )
    first_jobs = {name: first_job for name, (_, _, _, first_job, *_) in steps.items()}
    return WorkflowRow(info, declared, first_jobs)


def _step(node: Node, stored: Any, workflow_finished_at: float | None) -> StepInfo:
    state, _, error, first_job, jobs, started_at, finished_at, completed, failed = stored or _PENDING
    if state in ("pending", "running") and workflow_finished_at is not None:
        state, finished_at = "cancelled", workflow_finished_at
    return StepInfo(
        name=node.name,
        kind="workflow" if node.workflow else "fan_out" if node.fan_out else "job",
        task=None if node.workflow else node.spec.task,
        after=node.after,
        on_failure=node.on_failure,
        when=node.when,
        metadata=node.metadata,
        status="skipped" if state == "unmet" else state,
        job_id=None if node.fan_out else first_job,
        fan_out=FanOutInfo(jobs, completed, failed)
        if node.fan_out and (jobs or state == "completed")
        else None,
        error=error,
        always=node.always,
        undo=node.undo.spec.task if node.undo else None,
        started_at=moment(started_at),
        finished_at=moment(finished_at),
    )
