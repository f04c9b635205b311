"""Enqueueing the jobs of due schedules. They commit with the next `due_at`, so none fires twice."""

import time
from functools import lru_cache
from typing import NamedTuple

import msgspec

from oarlock.model.records import Spec
from oarlock.model.recurrence import Rule
from oarlock.model.recurrence.definition import Occurrence
from oarlock.store.database.operation import Op, column, dialect, for_each, query
from oarlock.store.schedules.schedules import UNREADABLE, Stored

# A batch ends at whichever of these it reaches first.
BATCH = 500
BATCH_JOBS = 2000
BATCH_BYTES = 8 * 1024 * 1024
BATCH_SECONDS = 0.25
# An occurrence up to this many seconds before `watched_from` is fired late, whatever `catch_up` says.
GRACE = 5.0
# A broken schedule is tried again, since the fault may lie with one machine's time zones or version.
BROKEN_DELAY = 60.0
KEY_DELAY = 0.5


class Fired(NamedTuple):
    # How many due schedules were handled.
    schedules: int
    # The name and error of each schedule that has just become unreadable.
    broken: list[tuple[str, str]]


class _Plan(NamedTuple):
    """The jobs to enqueue for a schedule, and its row as it will be afterwards."""

    stored: Stored
    jobs: list[tuple[Spec, str]]


def lock_due(since: float, now: float) -> Op[list[tuple[int, int]]]:
    return (yield query("lock_due_schedules", since=since, until=now, count=BATCH))


def fire_due(since: float, now: float, watched_from: float) -> Op[Fired]:
    """Fire a batch. What was due before `watched_from`, when this scheduler started, counts as missed."""
    return (yield from _fire((yield from lock_due(since, now)), now, watched_from))


def fire_one(schedule_id: int, now: float, watched_from: float) -> Op[Fired]:
    return (
        yield from _fire((yield query("lock_due_schedule", id=schedule_id, until=now)), now, watched_from)
    )


def flag(schedule_id: int, error: str) -> Op[None]:
    """Mark a schedule as broken, and try it again after `BROKEN_DELAY`."""
    yield query("flag_schedule", id=schedule_id, error=error, delay=BROKEN_DELAY)


def _fire(locked: list[tuple[int, int]], now: float, watched_from: float) -> Op[Fired]:
    ids, room = [], BATCH_BYTES
    for schedule_id, size in locked:
        ids.append(schedule_id)
        if (room := room - size) <= 0:
            break
    if not ids:
        return Fired(0, [])
    due = {stored.id: stored for stored in map(Stored.of, (yield query("schedules_by_id", ids=ids)))}
    last_jobs = [stored.last_job_id for stored in due.values() if stored.last_job_id]
    unfinished = set((yield from column("unfinished_among", ids=last_jobs)))

    plans, broken = [], []
    jobs_left, room, deadline = BATCH_JOBS, BATCH_BYTES, time.monotonic() + BATCH_SECONDS
    for stored in map(due.__getitem__, ids):
        size = len(stored.definition.args) + 1
        most = max(1, min(jobs_left, room // size))
        try:
            plan = _plan(stored, now, watched_from, most, busy=stored.last_job_id in unfinished)
        except UNREADABLE as error:
            if stored.error != str(error):
                broken.append((stored.definition.name, str(error)))
            plan = _Plan(msgspec.structs.replace(stored, error=str(error), wake_at=now + BROKEN_DELAY), [])
        plans.append(plan)
        jobs_left, room = jobs_left - len(plan.jobs), room - size * len(plan.jobs)
        if jobs_left <= 0 or room <= 0 or time.monotonic() > deadline:
            break

    if not (yield from _lock_keys(plans)):
        for number, plan in enumerate(plans):
            if not (yield from _lock_keys([plan])):
                plans[number] = _Plan(
                    msgspec.structs.replace(due[plan.stored.id], wake_at=now + KEY_DELAY), []
                )
    if jobs := [job for plan in plans for job in plan.jobs]:
        placed, enqueued = (yield from (yield from dialect()).put(jobs)), 0
        for stored, own in plans:
            if own:
                enqueued += len(own)
                stored.last_job_id, stored.last_filed_at = placed[enqueued - 1][0], now
    yield from for_each("advance_schedule", [plan.stored.values for plan in plans])
    return Fired(len(plans), broken)


def _plan(stored: Stored, now: float, watched_from: float, most: int, *, busy: bool) -> _Plan:
    stored, due = msgspec.structs.replace(stored), stored.due_at
    if due is None or due > now or stored.is_dormant(now):
        stored.wake_at = None if stored.is_dormant(now) else due
        return _Plan(stored, [])
    rule, policy = stored.rule, stored.definition.read_policy()
    if stored.error:
        stored.missed_until, stored.error = now, None
    elif due < watched_from - GRACE:
        stored.missed_until = max(stored.missed_until, watched_from)
    stored.missed_until = min(stored.missed_until, now)
    following = _following(rule, due)
    if due > stored.missed_until and (following is None or following > now):
        owed = [Occurrence(due, False)]
    else:
        wanted = BATCH_JOBS if policy.overlap == "skip" else most + 1
        owed, following = policy.owed(rule, due, stored.missed_until, now, wanted), rule.after(now)
    if policy.overlap == "skip":
        kept = [] if busy else owed[-1:]
        stored.skipped, owed = stored.skipped + len(owed) - len(kept), kept
    # What does not fit in this batch stays due.
    stored.due_at = stored.wake_at = owed.pop().due_at if len(owed) > most else following
    if owed:
        stored.last_due_at = owed[-1].due_at
    return _Plan(stored, stored.definition.jobs(stored.id, owed))


@lru_cache(maxsize=1024)
def _following(rule: Rule, due: float) -> int | None:
    """The next occurrence. Cached, as schedules that are due together mostly share a rule."""
    return rule.after(due)


def _lock_keys(plans: list[_Plan]) -> Op[bool]:
    """Lock the jobs' keys without waiting, so that one open transaction cannot stall every schedule."""
    keyed = [spec for plan in plans for spec, _ in plan.jobs if spec.key or spec.idempotency_key]
    return not keyed or bool((yield query("try_lock_keys", specs=keyed))[0][0])
