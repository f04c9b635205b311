"""Jobs as the HTTP API returns them."""

from datetime import datetime
from typing import Any, Literal, cast

import msgspec

from oarlock.model import codec
from oarlock.model.claims import Claim
from oarlock.model.codec import load_fields
from oarlock.model.limits import OnFailure, load_flow
from oarlock.model.records import WAITING_STATES, State, moment
from oarlock.server.api.ids import to_uuid
from oarlock.server.api.job_config import Config, describe_config
from oarlock.store.jobs.remote_leases import Details
from oarlock.store.reports.job_reads import JobRow

Status = Literal["pending", "running", "retrying", "completed", "failed", "cancelled"]
Object = dict[str, Any]

# The type of the errors that remote workers report.
REMOTE_ERROR = "RemoteError"


class JobLimit(msgspec.Struct, omit_defaults=True):
    name: str
    concurrency: int | None = None
    rate: int | None = None
    per_secs: float | None = None
    ordered: bool = False
    shared: bool = False
    cost: int = 1
    on_failure: OnFailure = "hold"


class Job(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    id: str
    queue_name: str
    task_name: str
    status: Status
    config: Config
    payload: Object
    created_at: datetime
    scheduled_at: datetime
    retry_count: int
    delivery_count: int
    result: Object | None = None
    metadata: Object | None = None
    error_message: str | None = None
    started_at: datetime | None = None
    completed_at: datetime | None = None
    next_retry_at: datetime | None = None
    tenant_id: str | None = None
    idempotency_key: str | None = None
    workflow_id: str | None = None
    workflow_step_id: str | None = None
    # The fields below are Oarlock's additions to QueueFlow's protocol.
    state: State
    blocked_on: str | None = None
    reason: str | None = None
    progress: Any = None
    key: str | None = None
    group: str | None = None
    labels: list[str] | None = None
    limits: list[JobLimit] | None = None
    # The end of the timed pause that keeps the job waiting.
    blocked_until: datetime | None = None
    snoozes: int = 0
    encrypted: bool = False
    job_set_id: str | None = None
    # The job that undoes this one's steps, and the reverse.
    undo_job_id: str | None = None
    undo_of: str | None = None


def status_of(state: str, attempts: int) -> Status:
    if state in WAITING_STATES:
        return "retrying" if attempts else "pending"
    return cast(Status, state)


def as_object(stored: str | None) -> Object | None:
    """Stored JSON, passed on unparsed. The protocol's clients take only objects, so the rest is wrapped."""
    if stored is None or stored == "null":
        return None
    return cast(Object, msgspec.Raw(stored if stored.lstrip().startswith("{") else f'{{"value":{stored}}}'))


def error_text(last_error: str | None) -> str | None:
    return last_error and last_error.removeprefix(f"{REMOTE_ERROR}: ")


def show_job(row: JobRow) -> Job:
    # A job with `cancelling` set can only end as cancelled, so it is shown as such already.
    status = "cancelled" if row.cancelling else status_of(row.state, row.attempts)
    awaited_retry = status == "retrying" or (status == "cancelled" and row.run_at > (row.started_at or 0))
    flow = load_flow(row.flow)
    job = Job(
        id=to_uuid(row.id),
        queue_name=row.queue,
        task_name=row.task,
        status=status,
        config=describe_config(-row.rank, row.retry, row.timeout),
        payload=as_object(row.args) or {},
        created_at=moment(row.created_at),
        scheduled_at=moment(row.run_at),
        retry_count=row.attempts if awaited_retry else max(0, row.attempts - 1),
        delivery_count=row.attempts + row.crashes,
        result=as_object(row.result),
        error_message=_why_cancelled(row.reason) if status == "cancelled" else error_text(row.last_error),
        started_at=moment(row.started_at),
        completed_at=moment(row.finished_at),
        next_retry_at=moment(row.run_at) if status == "retrying" else None,
        tenant_id=row.tenant or None,
        state=cast(State, row.state),
        blocked_on=row.blocked_on,
        reason=row.reason,
        progress=codec.peek(row.progress),
        key=row.key,
        group=flow.group or None,
        labels=list(flow.labels) or None,
        limits=[JobLimit(*msgspec.structs.astuple(bound)) for bound in flow.limits] or None,
        blocked_until=moment(row.blocked_until),
    )
    return _with_origin(job, row.meta, row.parent_id, row.args) if row.meta else job


def show_leased(claim: Claim, details: Details) -> Job:
    job = Job(
        id=to_uuid(claim.id),
        queue_name=claim.queue,
        task_name=claim.task,
        status="running",
        config=describe_config(-claim.rank, details.retry, claim.timeout),
        payload=as_object(claim.args) or {},
        created_at=moment(details.created_at),
        scheduled_at=moment(claim.run_at),
        retry_count=claim.attempt - 1,
        delivery_count=claim.attempt + claim.crashes,
        error_message=error_text(details.last_error),
        started_at=moment(claim.claimed_at),
        tenant_id=claim.tenant or None,
        state="running",
    )
    return _with_origin(job, claim.meta, claim.parent_id, claim.args) if claim.meta else job


def _why_cancelled(reason: str | None) -> str:
    return "cancelled by user" if reason in (None, "requested") else f"cancelled: {reason}"


def _with_origin(job: Job, stored_meta: str, parent_id: int | None, args: str) -> Job:
    meta = msgspec.json.decode(stored_meta)
    metadata = meta.get("trace", {}) | meta.get("metadata", {})
    if source := meta.get("replay_of"):  # a replay inherits the fields tested below, which no longer apply
        metadata |= {"replayed_from_job": to_uuid(source), "replayed_from_dead_letter": source}
    elif source := meta.get("dead_letter_of"):
        metadata |= {"dead_letter_of": to_uuid(source), "source_queue": meta["source_queue"]}
    elif run := meta.get("schedule"):
        cron_id = to_uuid(run["id"])
        metadata |= {"cron_id": cron_id, "cron_name": run["name"], "cron_due_at": moment(run["due_at"])}
        job.idempotency_key = f"cron:{cron_id}:{int(run['due_at'])}"
    elif parent_id and "workflow_step" in meta:
        job.workflow_id, job.workflow_step_id = to_uuid(parent_id), meta["workflow_step"]
        if "fan_out_total" in meta:
            metadata |= {
                "fan_out_index": load_fields(args).get("_index"),
                "fan_out_total": meta["fan_out_total"],
            }
    else:
        job.idempotency_key = meta.get("idempotency_key")
    job.metadata, job.snoozes, job.encrypted = metadata, meta.get("snoozes", 0), "encrypted" in meta
    job.job_set_id, job.undo_job_id, job.undo_of = (
        to_uuid(meta[field]) if field in meta else None for field in ("job_set", "undo_job", "undo_of")
    )
    return job
