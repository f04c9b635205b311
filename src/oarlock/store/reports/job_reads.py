"""Reading jobs whose ids are known. `job_search` finds the ids."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

import msgspec

from oarlock.model import codec
from oarlock.model.checks import MAX_INTEGER
from oarlock.model.errors import JobNotFound
from oarlock.model.limits import SEPARATOR, Limit, load_flow
from oarlock.model.records import WAITING_STATES, CheckpointInfo, JobError, JobInfo, StreamEntry, moment
from oarlock.model.retry import load_retry
from oarlock.model.secrets.encryption import Cipher
from oarlock.store.database.operation import Op, cipher_of, column, dialect, query
from oarlock.store.flow import pauses
from oarlock.store.jobs import keys
from oarlock.store.jobs.remote_leases import statuses
from oarlock.store.jobs.selection import Selection
from oarlock.store.jobs.shared_context import SharedContexts

# Shown in place of a checkpoint's value that is longer than the reader asked for.
TOO_LONG = "[too long to show]"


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
    progress: str | None = None
    blocked_until: float | None = None


ROW_COLUMNS = ", ".join(JobRow._fields[:-2])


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
    keyring, errors = (yield from dialect()).keyring, defaultdict(list)
    ciphers = {row[0]: keyring.cipher(row[20], for_display=True) for row in rows}  # by its meta
    for job_id, attempt, at, kind, *texts in (yield query("errors_of", ids=ids)):
        errors[job_id].append(JobError(attempt, moment(at), kind, *map(ciphers[job_id].decrypt_text, texts)))
    progress = dict((yield query("progress_of", ids=ids)))
    # The queue, tenant and flow of each job whose state is a waiting one.
    places = {row[0]: (row[2], row[3], row[17]) for row in rows if row[4] in WAITING_STATES}
    ends = yield from pauses.ends_for(set(places.values()))
    until = {job_id: ends.get(place) for job_id, place in places.items()}
    return [
        _info(row, errors[row[0]], progress.get(row[0]), ciphers[row[0]], until.get(row[0])) for row in rows
    ]


def _info(
    row: Any, errors: list[JobError], progress: str | None, cipher: Cipher, paused_until: float | None
) -> JobInfo:
    job_id, task, queue, tenant, state, blocked_on, reason, cancelling, args, result, rank, *rest = row
    attempts, crashes, last_error, retry, timeout, key, stored_flow, parent_id, lease, meta, *times = rest
    created_at, run_at, expires_at, started_at, finished_at = times
    flow, notes = load_flow(stored_flow), codec.peek(meta) or {}
    replay_id, replayed_at = notes.pop("replay_id", None), notes.pop("replayed_at", None)
    notes.pop("copy_id", None)
    return JobInfo(
        id=job_id,
        task=task,
        queue=queue,
        tenant=tenant or None,
        state=state,
        blocked_on=blocked_on,
        reason=reason,
        cancelling=bool(cancelling),
        args=codec.peek(cipher.decrypt_args(args)),
        result=codec.peek(cipher.decrypt_value(result)),
        progress=codec.peek(cipher.decrypt_value(progress)),
        priority=-rank,
        attempts=attempts,
        crashes=crashes,
        last_error=cipher.decrypt_text(last_error),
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
        snoozes=notes.pop("snoozes", 0),
        blocked_until=moment(paused_until),
        undo_id=notes.pop("undo_job", None),
        undo_of=notes.pop("undo_of", None),
        job_set=notes.pop("job_set", None),
        encrypted=bool(notes.pop("encrypted", None)),
    )


def as_rows(found: list[Any]) -> Op[list[JobRow]]:
    """Add the progress, the end of a pause and any shared `_context` to rows of `ROW_COLUMNS`."""
    progress = dict((yield query("progress_of", ids=[row[0] for row in found]))) if found else {}
    contexts, rows = SharedContexts(), []
    stored = [JobRow(*values) for values in found]
    places = {row.id: (row.queue, row.tenant, row.flow) for row in stored if row.state in WAITING_STATES}
    ends = yield from pauses.ends_for(set(places.values()))
    for row in stored:
        cipher = yield from cipher_of(row.meta, for_display=True)
        rows.append(
            row._replace(
                args=(yield from contexts.add_to(cipher.decrypt_args(row.args), row.parent_id, row.meta)),
                result=cipher.decrypt_value(row.result),
                progress=cipher.decrypt_value(progress.get(row.id)),
                blocked_until=ends.get(places[row.id]) if row.id in places else None,
                last_error=cipher.decrypt_text(row.last_error),
            )
        )
    return rows


def versions(ids: Collection[int]) -> Op[dict[int, object]]:
    """For each job, a value that changes when its state, its progress or its stream does."""
    found = yield from statuses(ids)
    progress = dict((yield query("progress_of", ids=list(ids))))
    lengths = dict((yield query("stream_lengths", ids=[(job_id,) for job_id in ids])))
    return {job_id: (status, progress.get(job_id), lengths[job_id]) for job_id, status in found.items()}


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


def checkpoints(
    job_id: int, count: int = MAX_INTEGER, longest: int = MAX_INTEGER
) -> Op[list[CheckpointInfo]]:
    """In the order in which they were saved."""
    if not (job := (yield query("meta_of", ids=[job_id]))):
        raise JobNotFound(job_id)
    cipher, listed = (yield from cipher_of(job[0][1], for_display=True)), []
    for stored_name, kind, value, at, undo in (
        yield query("checkpoints_listed", id=job_id, longest=longest, count=count)
    ):
        name, *suffixes = stored_name.split(SEPARATOR)
        if name:  # those of `gather` have none
            kind = "undone" if (kind, suffixes) == ("step", ["undo"]) else kind
            shown = TOO_LONG if value is None else codec.peek(cipher.decrypt_value(value))
            listed.append(CheckpointInfo(name, kind, shown, moment(at), undo))
    return listed


def stream_tail(job_id: int, count: int, longest: int) -> Op[list[StreamEntry]]:
    """The last values of a job's stream, in order."""
    if not (found := (yield query("stream_tail", id=job_id, count=count, longest=longest))):
        return []
    if not (job := (yield query("meta_of", ids=[job_id]))):
        raise JobNotFound(job_id)
    cipher = yield from cipher_of(job[0][1], for_display=True)
    return [
        StreamEntry(offset, run, TOO_LONG if value is None else codec.peek(cipher.decrypt_value(value)))
        for offset, run, value in reversed(found)
    ]


def is_suspended(job_id: int) -> Op[bool]:
    return bool((yield query("is_suspended", id=job_id)))


def has_retrying_step(job_id: int) -> Op[bool]:
    return bool((yield query("has_retrying_step", id=job_id)))


def awaited(job_id: int, count: int) -> Op[list[int]]:
    """The unfinished jobs that this job's `gather` waits for."""
    return (yield from column("awaited_shown", id=job_id, count=count))
