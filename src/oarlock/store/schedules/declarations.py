"""Keeping stored schedules in step with those that running workers declare in code.

A worker renews `declared_at` on its own schedules and never deletes any other. It cannot tell a schedule that
was removed from its code from one that belongs to another version or application. So a schedule that no
worker renews for `LAPSE` seconds stops firing: it is dormant.
"""

from collections.abc import Sequence

from oarlock.model.recurrence.definition import Definition
from oarlock.store.database.operation import Op, dialect, for_each, now, query
from oarlock.store.schedules.schedules import LAPSE, Stored

# How often a worker renews `declared_at`. It skips the write if another did so in the last half of that time.
RENEWAL = LAPSE / 3
_REMEMBERED_VERSIONS = 128


def declare(definitions: Sequence[Definition], *, starting: bool) -> Op[None]:
    """Renew or redefine schedules. Only if `starting` does it create one, or adopt one made at run time."""
    keyring = (yield from dialect()).keyring
    wanted = {(each.tenant, each.name): each.encrypted(keyring) for each in definitions}
    at = yield from now()
    stale = []
    missing = dict(wanted)
    names = [name for _, name in wanted]
    found = yield query("declarations_by_name", names=names)
    for tenant, name, schedule_id, fingerprint, replaced, declared_at in found:
        own = missing.pop((tenant, name), None)
        if own and _should_write(own, fingerprint, replaced, declared_at, at, starting):
            stale.append(schedule_id)

    # Inserted in sorted order, so that two starting workers cannot deadlock.
    for key in sorted(missing) if starting else ():
        new = Stored(missing[key], 0, at, declared_at=at, fingerprint=missing[key].fingerprint)
        new.start_from(at)
        yield query("insert_schedule", **new.values)

    changed = []
    # A starting worker waits for locked rows, as no later call is `starting` and so none could adopt them.
    lock = "lock_schedules" if starting else "lock_free_schedules"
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
    # In a rolling deploy old workers must not undo the new definition. A fingerprint in `replaced` is written
    # again only once the workers of its successor have stopped renewing.
    return own.fingerprint not in replaced.split() or declared_at + LAPSE < at


def _adopt(stored: Stored, own: Definition, at: float) -> None:
    # `firing` in another process may have found the schedule dormant,
    # and cleared `wake_at`, after `at` was read.
    was_marked_dormant = stored.wake_at is None and stored.due_at is not None and not stored.paused
    if was_marked_dormant or stored.is_dormant(at):
        stored.missed_until, stored.wake_at = at, None if stored.paused else stored.due_at
    if stored.definition != own:
        replaced = stored.replaced.split()
        if stored.fingerprint not in (None, own.fingerprint, *replaced) and own.fingerprint not in replaced:
            stored.replaced = " ".join([*replaced, str(stored.fingerprint)][-_REMEMBERED_VERSIONS:])
        stored.redefine(own, at)
    stored.declared_at, stored.fingerprint = at, own.fingerprint
