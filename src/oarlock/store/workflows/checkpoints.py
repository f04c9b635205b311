"""The saved steps, sleeps and waits of durable tasks.

Every write is fenced by the job's claim, and is safe to repeat if the database's answer was lost.
"""

from typing import Literal, NamedTuple

import msgspec

from oarlock.model import codec
from oarlock.model.claims import Claim
from oarlock.store.database.operation import Op, now, query
from oarlock.store.jobs import outcomes, results
from oarlock.store.jobs.results import Ended

Kind = Literal["step", "spawn", "sleep", "waiting", "signalled", "timed_out"]


class Checkpoint(NamedTuple):
    """`value` is JSON: a step's result, a child's id, when a sleep or a wait ends, or a signal's value."""

    kind: Kind
    value: str


class Gathering(NamedTuple):
    # None while some of the jobs are unfinished. A job that does not exist is left out.
    endings: dict[int, Ended | None] | None
    # Whether an awaited job is not a child. Its ending leaves no `child_ended` hint, so the caller must poll.
    unannounced: bool = False


def load(job_id: int) -> Op[dict[str, Checkpoint]]:
    return {name: Checkpoint(*saved) for name, *saved in (yield query("checkpoints", id=job_id))}


def read(job_id: int, name: str) -> Op[Checkpoint | None]:
    found = yield query("checkpoint", id=job_id, name=name)
    return Checkpoint(*found[0]) if found else None


def save(claim: Claim, name: str, checkpoint: Checkpoint) -> Op[Checkpoint]:
    saved = yield query("save_checkpoint", id=claim.id, claim=claim.number, name=name, **checkpoint._asdict())
    if not saved or not saved[0][0]:
        raise outcomes.claim_lost(claim)
    if claim.crashes:  # a job that saves progress between crashes must not fail as a poison job
        yield query("forgive_crashes", id=claim.id)
    return checkpoint


def begin_sleep(claim: Claim, name: str, seconds: float, until: float | None) -> Op[Checkpoint]:
    end = (yield from now()) + seconds if until is None else until
    return (yield from save(claim, name, Checkpoint("sleep", repr(end))))


def save_once(claim: Claim, name: str, make: Op[Checkpoint]) -> Op[Checkpoint]:
    """Run `make` and save its checkpoint in one transaction, unless an earlier try already committed."""
    found = yield from _lock_and_read(claim, name)
    return found or (yield from save(claim, name, (yield from make)))


def take_signal(claim: Claim, name: str, signal: str, timeout: float | None) -> Op[Checkpoint]:
    """Consume the oldest signal of that name sent before the deadline, or else start or time out the wait."""
    found = yield from _lock_and_read(claim, name)
    if found and found.kind != "waiting":
        return found
    moment = yield from now()
    deadline = msgspec.json.decode(found.value) if found else None if timeout is None else moment + timeout
    for signal_id, sent_at, value in (yield query("first_signal", id=claim.id, name=signal)):
        if deadline is None or sent_at <= deadline:
            yield query("consume_signal", id=claim.id, name=signal, signal_id=signal_id)
            return (yield from save(claim, name, Checkpoint("signalled", value)))
    if deadline is not None and deadline <= moment:
        return (yield from save(claim, name, Checkpoint("timed_out", "null")))
    return found or (yield from save(claim, name, Checkpoint("waiting", codec.encode(deadline))))


def gather(claim: Claim, ids: list[int]) -> Op[Gathering]:
    """The endings of the jobs if all have ended. Otherwise records which of them the claimed job awaits."""
    live = yield query("live_with_parents", ids=ids)
    if not live:
        endings = yield from results.endings_of(ids)
        # A job may have been retried between the two reads, and so be unfinished again.
        return Gathering(endings) if all(endings.values()) else (yield from gather(claim, ids))
    yield from outcomes.lock_claimed(claim)
    yield query("delete_awaited", ids=[claim.id])
    yield query("await_jobs", id=claim.id, ids=[(job_id,) for job_id, _ in live])
    return Gathering(None, any(parent_id != claim.id for _, parent_id in live))


def _lock_and_read(claim: Claim, name: str) -> Op[Checkpoint | None]:
    yield from outcomes.lock_claimed(claim)
    return (yield from read(claim.id, name))
