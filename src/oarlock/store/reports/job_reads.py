"""Reading jobs whose ids are known. `job_search` finds the ids."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

import msgspec

from oarlock.model import codec
from oarlock.model.limits import Limit, load_flow
from oarlock.model.records import JobError, JobInfo, moment
from oarlock.model.retry import load_retry
from oarlock.store.database.operation import Op, column, query
from oarlock.store.jobs import keys
from oarlock.store.jobs.remote_leases import standings
from oarlock.store.jobs.selection import Selection
from oarlock.store.jobs.shared_context import SharedContexts

# A saved step's value is left out if its JSON is longer than this.
LONGEST_VALUE = 10_000


class SavedStep(NamedTuple):
    name: str
    kind: str
    value: Any
    too_long: bool


class JobRow(NamedTuple):
    """A job with its JSON left as text, which the HTTP API sends on without parsing."""

    id: int
    task: str
    queue: str
    tenant: str
    state: str
    blocked_on: str | None
    reason: str | None
    cancelling: bool
    args: str
    result: str | None
    rank: int
    attempts: int
    crashes: int
    last_error: str | None
    retry: str | None
    timeout: float | None
    key: str | None
    flow: str | None
    parent_id: int | None
    meta: str | None
    created_at: float
    run_at: float
    started_at: float | None
    finished_at: float | None
    progress: str | None


ROW_COLUMNS = ", ".join(JobRow._fields[:-1])


def by_id(ids: list[int]) -> Op[list[JobInfo]]:
    """The jobs that exist, newest first."""
    yield query("pin_plans")
    found = yield from Selection({"ids": ids}).select("{@info_columns}", "order by id desc")
    return (yield from describe(found))


def describe(rows: list[Any]) -> Op[list[JobInfo]]:
    """Build `JobInfo`s from rows of `info_columns`, with their errors and progress."""
    if not rows:
        return []
    ids = [row[0] for row in rows]
    errors = defaultdict(list)
    for job_id, attempt, at, *text in (yield query("errors_of", ids=ids)):
        errors[job_id].append(JobError(attempt, moment(at), *text))
    progress = dict((yield query("progress_of", ids=ids)))
    return [_info(row, errors[row[0]], progress.get(row[0])) for row in rows]


def _info(row: Any, errors: list[JobError], progress: str | None) -> JobInfo:
    job_id, task, queue, tenant, state, blocked_on, reason, cancelling, args, result, rank, *rest = row
    attempts, crashes, last_error, retry, timeout, key, stored_flow, parent_id, lease, meta, *times = rest
    created_at, run_at, expires_at, started_at, finished_at = times
    flow, notes = load_flow(stored_flow), codec.peek(meta) or {}
    replay_id, replayed_at = notes.pop("replay_id", None), notes.pop("replayed_at", None)
    return JobInfo(
        id=job_id,
        task=task,
        queue=queue,
        tenant=tenant or None,
        state=state,
        blocked_on=blocked_on,
        reason=reason,
        cancelling=bool(cancelling),
        args=codec.peek(args),
        result=codec.peek(result),
        progress=codec.peek(progress),
        priority=-rank,
        attempts=attempts,
        crashes=crashes,
        last_error=last_error,
        errors=errors,
        retry=load_retry(retry),
        timeout=timeout,
        key=key,
        limits=[Limit(**msgspec.structs.asdict(bound)) for bound in flow.limits],
        group=flow.group or None,
        labels=list(flow.labels),
        parent_id=parent_id,
        worker_id=lease,
        meta=notes,
        created_at=moment(created_at),
        run_at=moment(run_at),
        expires_at=moment(expires_at),
        started_at=moment(started_at),
        finished_at=moment(finished_at),
        replay_id=replay_id,
        replayed_at=moment(replayed_at),
    )


def as_rows(found: list[Any]) -> Op[list[JobRow]]:
    """Add the progress and any shared `_context` to rows of `ROW_COLUMNS`."""
    progress = dict((yield query("progress_of", ids=[row[0] for row in found]))) if found else {}
    contexts, rows = SharedContexts(), []
    for row in (JobRow._make([*values, progress.get(values[0])]) for values in found):
        rows.append(row._replace(args=(yield from contexts.add_to(row.args, row.parent_id, row.meta))))
    return rows


def versions(ids: Collection[int]) -> Op[dict[int, object]]:
    """For each job, a value that changes when its state or its progress does."""
    found = yield from standings(ids)
    progress = dict((yield query("progress_of", ids=list(ids))))
    return {job_id: (standing, progress.get(job_id)) for job_id, standing in found.items()}


def newest_id() -> Op[int]:
    return int(max(job_id or 0 for job_id in (yield query("newest_ids"))[0]))


def holder_of(key: str, tenant: str | None) -> Op[int | None]:
    """The newest unfinished job with this key. One that is blocked on the key comes before its holder."""
    holders = yield from _holders(key, tenant)
    return max((job.is_successor, job.id) for job in holders)[1] if holders else None


def key_holders(key: str, tenant: str | None) -> Op[list[int]]:
    """The unfinished jobs that have this key and are not blocked on it."""
    return [job.id for job in (yield from _holders(key, tenant)) if not job.is_successor]


def _holders(key: str, tenant: str | None) -> Op[list[keys.Holder]]:
    return (yield from keys.holders([(tenant or "", key)])).get((tenant or "", key), [])


def saved_steps(job_id: int, count: int) -> Op[list[SavedStep]]:
    found = yield query("checkpoints_shown", id=job_id, longest=LONGEST_VALUE, count=count)
    return [SavedStep(name, kind, codec.peek(value), value is None) for name, kind, value in found]


def is_suspended(job_id: int) -> Op[bool]:
    return bool((yield query("is_suspended", id=job_id)))


def awaited(job_id: int, count: int) -> Op[list[int]]:
    """The unfinished jobs that this job's `gather` waits for."""
    return (yield from column("awaited_shown", id=job_id, count=count))
