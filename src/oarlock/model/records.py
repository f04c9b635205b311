"""Plain records: what is enqueued, and the snapshots that reads return."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Literal, TypedDict, overload

import msgspec

from oarlock.model import codec
from oarlock.model.checks import Duration
from oarlock.model.limits import Limit
from oarlock.model.retry import Retry

State = Literal["scheduled", "ready", "blocked", "running", "completed", "failed", "cancelled"]
WAITING_STATES = ("scheduled", "ready", "blocked")
FINAL_STATES = ("completed", "failed", "cancelled")


class Spec(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """Everything about a new job but its arguments. None leaves a value to the queue's defaults."""

    task: str
    queue: str = "default"
    tenant: str = ""
    priority: int | None = None
    delay: float | None = None
    run_at: float | None = None
    expires: float | None = None
    expires_at: float | None = None
    timeout: float | None = None
    retention: float | None = None
    retry: str | None = None
    dead_letter: str | None = None
    key: str | None = None
    on_conflict: str | None = None
    key_while: str | None = None
    append: str | None = None
    # The size limit of the arguments after `append` has added to them.
    max_bytes: int | None = None
    max_wait: float | None = None
    throttle: float | None = None
    idempotency_key: str | None = None
    flow: str | None = None
    line: str | None = None
    parent_id: int | None = None
    blocked_on: str | None = None
    meta: str | None = None

    def with_meta(self, **fields: object) -> "Spec":
        meta = codec.encode({**codec.load_fields(self.meta or "{}"), **fields})
        return msgspec.structs.replace(self, meta=meta)

    def within(self, max_bytes: int) -> "Spec":
        return msgspec.structs.replace(self, max_bytes=max_bytes) if self.append else self


class JobError(msgspec.Struct, frozen=True):
    """Why one attempt did not complete."""

    attempt: int
    at: datetime
    type: str
    message: str
    traceback: str | None


class JobInfo(msgspec.Struct, frozen=True, kw_only=True):
    """A job as it was when it was read. Arguments, result and progress are plain JSON values."""

    id: int
    task: str
    queue: str
    tenant: str | None
    state: State
    blocked_on: str | None
    reason: str | None
    cancelling: bool
    args: Any
    result: Any
    progress: Any
    priority: int
    attempts: int
    crashes: int
    last_error: str | None
    errors: list[JobError]
    retry: Retry
    timeout: float | None
    key: str | None
    limits: list[Limit]
    group: str | None
    labels: list[str]
    parent_id: int | None
    worker_id: int | None
    meta: dict[str, Any]
    created_at: datetime
    run_at: datetime
    expires_at: datetime | None
    started_at: datetime | None
    finished_at: datetime | None
    # The job that took over this failed one's work, and when: its replay, or its workflow on being retried.
    replay_id: int | None = None
    replayed_at: datetime | None = None
    snoozes: int = 0
    # The end of the timed pause that keeps it waiting.
    blocked_until: datetime | None = None
    # The job that undoes this one's steps, and the reverse.
    undo_id: int | None = None
    undo_of: int | None = None
    job_set: int | None = None
    encrypted: bool = False


class CheckpointInfo(msgspec.Struct, frozen=True):
    """What a durable task has saved under one name. `value` is plain JSON."""

    name: str
    # A step is "step", "retrying" or "failed", and a `wait_for` is "waiting", "signalled" or "timed_out".
    # The others are "spawn", "sleep", "patch" and, in the job that undoes another, "undone".
    kind: str
    value: Any
    saved_at: datetime | None
    # For a step that has an undo: "pending" until that has run, and then "done".
    undo: str | None = None


class StreamEntry(msgspec.Struct, frozen=True):
    """A value of a job's stream. `run` goes up where the task began again work that had written values."""

    offset: int
    run: int
    value: Any


class JobSetCounts(msgspec.Struct, frozen=True, kw_only=True):
    """A job set's members by state. `status` is "open", "closed", or how the set has ended."""

    status: str
    total: int
    waiting: int = 0
    running: int = 0
    completed: int = 0
    failed: int = 0
    cancelled: int = 0


class JobFilter(TypedDict, total=False):
    """Selects the jobs that match every field given."""

    ids: Sequence[int] | None
    state: State | Sequence[State] | None
    queue: str | None
    task: str | None
    tenant: str | None
    key: str | None
    label: str | None
    reason: str | None
    replayed: bool | None
    parent_id: int | None
    # The id of the schedule that filed it.
    schedule: int | None
    created_after: datetime | None
    created_before: datetime | None
    finished_before: datetime | None


class QueueDefaults(TypedDict, total=False):
    """The options that a queue can supply to jobs that do not give them."""

    priority: int | None
    retry: Retry | None
    timeout: Duration | None
    # Counted from when the job is due.
    expires: Duration | None
    retention: Duration | None
    dead_letter: str | None


class QueueInfo(msgspec.Struct, frozen=True, kw_only=True):
    """A queue's unfinished and failed jobs, and who serves it."""

    name: str
    paused: bool
    ready: int
    scheduled: int
    blocked: int
    running: int
    failed: int
    oldest_ready_age: float | None
    workers: int
    unserved_tasks: list[str]
    paused_tenants: list[str]
    defaults: QueueDefaults
    # The states whose counts were cut short, and so mean "at least".
    capped: list[State] = []
    # How many of the failed jobs have been replayed.
    replayed: int = 0
    # When `paused` ends, if it is a timed pause.
    paused_until: datetime | None = None


class LimitInfo(msgspec.Struct, frozen=True, kw_only=True):
    """A limit that is in use, paused or overridden, with the bounds in force."""

    name: str
    tenant: str | None
    concurrency: int | None
    rate: int | None
    per: float | None
    ordered: bool
    overridden: bool
    # Each running job counts as its cost.
    running: int
    blocked: int
    # The job that an ordered limit runs next, or is held up by.
    head: int | None
    paused: bool = False
    # None for a pause that lasts until it is lifted.
    paused_until: datetime | None = None


class PauseInfo(msgspec.Struct, frozen=True):
    """A pause of a queue, a tenant, or one tenant's jobs in a queue. `until` is None if it has no end."""

    queue: str | None
    tenant: str | None
    until: datetime | None
    # The tenant made it, and so may lift it.
    by_tenant: bool


class Subscription(msgspec.Struct, frozen=True):
    """`options` are plain JSON values."""

    event: str
    task: str
    options: dict[str, Any]


class WorkerInfo(msgspec.Struct, frozen=True, kw_only=True):
    """A worker process, as its lease describes it. `queues` is None if it serves them all."""

    id: int
    host: str
    pid: int
    queues: list[str] | None
    tasks: list[str]
    concurrency: int
    running: int
    alive: bool
    started_at: datetime
    seen_at: datetime


@overload
def moment(timestamp: float) -> datetime: ...
@overload
def moment(timestamp: float | None) -> datetime | None: ...
def moment(timestamp: float | None) -> datetime | None:
    return None if timestamp is None else datetime.fromtimestamp(timestamp, UTC)
