"""Keeping stored schedules in step with those that running workers declare.

A worker only ever vouches for its own declarations. It cannot tell a schedule that left its code from
one that belongs to another version or application, so a schedule that nobody vouches for goes dormant.
"""

from collections.abc import Sequence

from oarlock.model.recurrence.definition import Definition
from oarlock.store.database.operation import Op, for_each, now, query
from oarlock.store.schedules.schedules import LAPSE, Stored

# How often a worker vouches. It writes only if no other has in the last half of that time.
RENEWAL = LAPSE / 3
_REMEMBERED_VERSIONS = 128


def declare(definitions: Sequence[Definition], *, starting: bool) -> Op[None]:
    """Only a starting worker creates a schedule, or takes over one that was made at run time."""
    wanted = {(each.tenant, each.name): each for each in definitions}
    at = yield from now()
    stale = []
    missing = dict(wanted)
    names = [name for _, name in wanted]
    found = yield query("declarations_by_name", names=names)
    for tenant, name, schedule_id, fingerprint, replaced, declared_at in found:
        own = missing.pop((tenant, name), None)
        if own and _should_write(own, fingerprint, replaced, declared_at, at, starting):
            stale.append(schedule_id)

    # In one order, so that two starting workers cannot deadlock.
    for key in sorted(missing) if starting else ():
        new = Stored(missing[key], 0, at, declared_at=at, fingerprint=missing[key].fingerprint)
        new.start_from(at)
        yield query("insert_schedule", **new.values)

    changed = []
    lock = "lock_schedules" if starting else "lock_free_schedules"  # a start has no second chance
    for stored in map(Stored.of, (yield query(lock, ids=stale)) if stale else ()):
        own = wanted[stored.definition.tenant, stored.definition.name]
        if _should_write(own, stored.fingerprint, stored.replaced, stored.declared_at, at, starting):
            _adopt(stored, own, at)
            changed.append(stored.values)
    yield from for_each("redefine_schedule", changed)


def _should_write(
    own: Definition,
    fingerprint: str | None,
    replaced: str,
    declared_at: float | None,
    at: float,
    starting: bool,
) -> bool:
    if declared_at is None:
        return starting
    if fingerprint == own.fingerprint:
        return declared_at + RENEWAL / 2 < at
    # A version that was replaced comes back only once its successor's workers are gone.
    return own.fingerprint not in replaced.split() or declared_at + LAPSE < at


def _adopt(stored: Stored, own: Definition, at: float) -> None:
    # Another process may have found it dormant just after `at` was read.
    put_to_sleep = stored.wake_at is None and stored.due_at is not None and not stored.paused
    if put_to_sleep or stored.is_dormant(at):
        stored.missed_until, stored.wake_at = at, None if stored.paused else stored.due_at
    if stored.definition != own:
        replaced = stored.replaced.split()
        if stored.fingerprint not in (None, own.fingerprint, *replaced) and own.fingerprint not in replaced:
            stored.replaced = " ".join([*replaced, str(stored.fingerprint)][-_REMEMBERED_VERSIONS:])
        stored.redefine(own, at)
    stored.declared_at, stored.fingerprint = at, own.fingerprint
