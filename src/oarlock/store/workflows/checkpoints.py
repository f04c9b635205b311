"""The saved steps, sleeps and waits of durable tasks.

Every write is fenced by the job's claim, and is safe to repeat if the database's answer was lost.
"""

import hashlib
from typing import Literal, NamedTuple

import msgspec

from oarlock.model import codec
from oarlock.model.claims import Claim
from oarlock.model.limits import SEPARATOR
from oarlock.store.database.operation import Op, cipher_of, dialect, now, query
from oarlock.store.jobs import outcomes, results
from oarlock.store.jobs.results import Ended

Kind = Literal[
    "step", "retrying", "failed", "spawn", "sleep", "waiting", "signalled", "timed_out", "gather", "patch"
]
# These hold times and ids, and no data of the job's.
_NEVER_ENCRYPTED = ("spawn", "sleep", "waiting", "timed_out", "gather", "patch")


class Checkpoint(NamedTuple):
    """`value` is JSON: a step's result or error, a child's id, when a wait ends, or a signal's value."""

    kind: Kind
    value: str
    # Orders a job's checkpoints by when they were saved. Those of schema 1 have none.
    position: int | None = None
    undo: Literal["pending", "done"] | None = None


class Gathering(NamedTuple):
    # None while some of the jobs are unfinished. A job that does not exist is left out.
    endings: dict[int, Ended | None] | None
    # Whether an awaited job is not a child. Its ending leaves no `child_ended` hint, so the caller must poll.
    unannounced: bool = False


def load(claim: Claim, parent_id: int) -> Op[tuple[dict[str, Checkpoint], dict[int, Ended]]]:
    """A job's checkpoints, and how the children of `parent_id` have ended."""
    keyring, saved, endings = (yield from dialect()).keyring, {}, {}
    cipher = keyring.cipher(claim.meta)
    for name, kind, value, position, undo_or_state, *ending in (
        yield query("checkpoints", id=claim.id, parent=parent_id)
    ):
        if kind:
            saved[name] = Checkpoint(kind, cipher.decrypt_value(value), position, undo_or_state)
        else:
            endings[int(name)] = results.ended(keyring, undo_or_state, value, *ending)
    return saved, endings


def read(claim: Claim, name: str) -> Op[Checkpoint | None]:
    for kind, value, *rest in (yield query("checkpoint", id=claim.id, name=name)):
        return Checkpoint(kind, (yield from cipher_of(claim.meta)).decrypt_value(value), *rest)
    return None


def save(claim: Claim, name: str, checkpoint: Checkpoint) -> Op[Checkpoint]:
    fields = checkpoint._asdict()
    if claim.meta and checkpoint.kind not in _NEVER_ENCRYPTED:
        fields["value"] = (yield from cipher_of(claim.meta)).encrypt_value(checkpoint.value)
    saved = yield query("save_checkpoint", id=claim.id, claim=claim.number, name=name, **fields)
    if not saved or not saved[0][0]:
        raise outcomes.claim_lost(claim)
    if checkpoint.undo:
        yield query("mark_underway", id=claim.id)
    if claim.crashes:  # a job that saves progress between crashes must not fail as a poison job
        yield query("forgive_crashes", id=claim.id)
    return checkpoint


def save_all(claim: Claim, named: list[tuple[str, Checkpoint]]) -> Op[None]:
    for name, checkpoint in named:
        yield from save(claim, name, checkpoint)


def forget(claim: Claim, name: str) -> Op[None]:
    yield from outcomes.lock_claimed(claim)
    yield query("forget_checkpoints", id=claim.id, names=[name])


def position_of(job_id: int, step: str) -> Op[int | None]:
    """Of the step's first checkpoint, be that a failure. None if the job has none of that name."""
    positions = []
    for name in step, failure_name(step, 1):
        positions += [row[2] or 0 for row in (yield query("checkpoint", id=job_id, name=name))]
    return min(positions, default=None)


def rewind(job_id: int, step: str, position: int) -> Op[None]:
    """Delete a step's checkpoint and those saved after it."""
    yield query("rewind_checkpoints", id=job_id, position=position, names=[step, failure_name(step, 1)])


def failure_name(step: str, number: int) -> str:
    """The name of the checkpoint that holds the nth failure of a step which the task went on from."""
    return f"{step}{SEPARATOR}{number}"


def begin_sleep(
    claim: Claim, name: str, seconds: float, until: float | None, position: int
) -> Op[Checkpoint]:
    end = (yield from now()) + seconds if until is None else until
    return (yield from save(claim, name, Checkpoint("sleep", repr(end), position)))


def save_once(claim: Claim, name: str, make: Op[Checkpoint], position: int) -> Op[Checkpoint]:
    """Run `make` and save its checkpoint in one transaction, unless an earlier try already committed."""
    found = yield from _lock_and_read(claim, name)
    return found or (yield from save(claim, name, (yield from make)._replace(position=position)))


def take_signal(claim: Claim, name: str, signal: str, timeout: float | None, position: int) -> Op[Checkpoint]:
    """Consume the oldest signal of that name sent before the deadline, or else start or time out the wait."""
    found = yield from _lock_and_read(claim, name)
    if found and found.kind != "waiting":
        return found
    moment = yield from now()
    deadline = msgspec.json.decode(found.value) if found else None if timeout is None else moment + timeout
    for signal_id, sent_at, value in (yield query("first_signal", id=claim.id, name=signal)):
        if deadline is None or sent_at <= deadline:
            yield query("consume_signal", id=claim.id, name=signal, signal_id=signal_id)
            value = (yield from cipher_of(claim.meta)).decrypt_value(value)
            return (yield from save(claim, name, Checkpoint("signalled", value, position)))
    if deadline is not None and deadline <= moment:
        return (yield from save(claim, name, Checkpoint("timed_out", "null", position)))
    return found or (yield from save(claim, name, Checkpoint("waiting", codec.encode(deadline), position)))


def gather(claim: Claim, ids: list[int], name: str, position: int) -> Op[Gathering]:
    """The endings of the jobs if all have ended. Otherwise records which of them the claimed job awaits."""
    live = yield query("live_with_parents", ids=ids)
    if not live:
        endings = yield from results.endings_of(ids)
        # A job may have been retried between the two reads, and so be unfinished again.
        return (
            Gathering(endings) if all(endings.values()) else (yield from gather(claim, ids, name, position))
        )
    # This checkpoint only shows `patched` how far the run got.
    yield from save(claim, name, Checkpoint("gather", "null", position))
    yield query("delete_awaited", ids=[claim.id])
    yield query("await_jobs", id=claim.id, ids=[(job_id,) for job_id, _ in live])
    return Gathering(None, any(parent_id != claim.id for _, parent_id in live))


def _lock_and_read(claim: Claim, name: str) -> Op[Checkpoint | None]:
    yield from outcomes.lock_claimed(claim)
    return (yield from read(claim, name))


def patch_name(patch: str) -> str:
    return f"{patch}{SEPARATOR}patch"


def undo_name(step: str) -> str:
    return f"{step}{SEPARATOR}undo"


def gather_name(ids: list[int]) -> str:
    return SEPARATOR + hashlib.sha256(codec.encode(ids).encode()).hexdigest()[:32]
