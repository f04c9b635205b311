"""Keys after enqueue: starting a key's successor, superseding a retry, and freeing the key."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import msgspec

from oarlock.model import job_meta
from oarlock.model.codec import DEFAULT_MAX_BYTES, load_fields
from oarlock.model.limits import SEPARATOR
from oarlock.store.database import hints
from oarlock.store.database.operation import Op, query
from oarlock.store.flow import lanes
from oarlock.store.jobs import finalize
from oarlock.store.jobs.finalize import Ending, Locked

# A tenant and a key.
Key = tuple[str, str]

_decode_items = msgspec.json.Decoder(list[msgspec.Raw]).decode


class Holder(NamedTuple):
    """An unfinished job with a key."""

    id: int
    # It is running, or suspended in the middle of its steps.
    underway: bool
    # It is blocked until the key's other job has ended.
    is_successor: bool


def holders(keys: Collection[Key]) -> Op[dict[Key, list[Holder]]]:
    found = defaultdict(list)
    for tenant, key, *holder in (yield query("key_holders", keys=list(keys))) if keys else ():
        found[tenant, key].append(Holder(*holder))
    return dict(found)


def put_in_order(subjects: set[str]) -> Op[set[str]]:
    """The handler of `key` hints. Leaves each key one job, and a successor only if that job must run first.

    Gives the subjects to try again, because another transaction has one of their rows locked.
    """
    keys = {(tenant, key) for tenant, _, key in (subject.partition(SEPARATOR) for subject in subjects)}
    found = yield from holders(keys)
    contested = {}
    for key, jobs in found.items():
        jobs.sort(key=lambda job: (job.is_successor, job.id))
        is_settled = len(jobs) == 2 and jobs[0].underway
        if jobs[-1].is_successor and not is_settled:
            contested[key] = jobs
    locked = yield from finalize.lock(
        [job.id for jobs in contested.values() for job in jobs if not job.underway]
    )
    again, superseded, unblocked = set(), [], []
    for key, jobs in contested.items():
        if not all(job.underway or job.id in locked for job in jobs):
            again.add(key)
            continue
        *earlier, successor = [locked[job.id] for job in jobs if not job.underway]
        if successor.blocked_on != "key":
            continue
        losers = []
        for job in reversed(earlier):
            # A job that was claimed since `holders` read it leaves a hint of its own when it stops.
            has_its_turn = job.lease is not None or job.suspended or job.handed_back
            if not has_its_turn and (yield from _pass_items(job, successor)):
                losers.append(job)
        superseded += losers
        if len(losers) == len(jobs) - 1:
            unblocked.append(successor)
    yield from finalize.end([Ending(job, "cancelled", "superseded") for job in superseded])
    if unblocked:
        yield query("unblock", ids=[job.id for job in unblocked])
        # One may have left its line to break a deadlock.
        if places := finalize.places_in_lines((job.id, job.tenant, job.flow) for job in unblocked):
            yield query("join_lines", places=places)
        yield from lanes.announce([job.id for job in unblocked if job.lane])
    again |= yield from _forget(keys - found.keys())
    return {hints.about_key(*key)[1] for key in again}


def _pass_items(job: Locked, successor: Locked) -> Op[bool]:
    """Put the items that were appended to `job` before its successor's. False if they cannot go there."""
    if not (field := successor.append or job.append):
        return True
    if _is_encrypted(job) and (
        job.append != field or successor.append != field or not _is_encrypted(successor)
    ):
        return False
    arguments = dict((yield query("arguments_of", ids=[job.id, successor.id])))
    try:
        earlier, later = load_fields(arguments[job.id]), load_fields(arguments[successor.id])
        if field not in earlier or not (items := _decode_items(earlier[field])):
            return True
        merged = msgspec.json.encode(later | {field: items + _decode_items(later[field])})
    except (msgspec.DecodeError, KeyError):
        return False
    if job.task != successor.task or len(merged) > DEFAULT_MAX_BYTES:
        return False
    yield query("set_arguments", id=successor.id, args=merged.decode())
    return True


def _is_encrypted(job: Locked) -> bool:
    return "encrypted" in job_meta.read(job.meta)


def _forget(keys: set[Key]) -> Op[set[Key]]:
    """Delete the rows of keys that no job holds. Gives those that a producer has locked."""
    if not keys or not (stored := {tuple(row) for row in (yield query("key_rows", keys=list(keys)))}):
        return set()
    locked = {tuple(row) for row in (yield query("lock_key_rows", keys=list(stored)))}
    # Read again under the lock: a producer may have just committed a new holder.
    yield query("drop_keys", keys=list(locked - (yield from holders(locked)).keys()))
    return stored - locked
