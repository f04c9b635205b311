"""Keys after enqueue: who follows whom, and who is superseded."""

from collections import defaultdict

from oarlock.model.limits import SEPARATOR
from oarlock.store.database import hints
from oarlock.store.database.operation import Op, column, for_each, query
from oarlock.store.jobs import finalize
from oarlock.store.jobs.finalize import Ending


def put_in_order(subjects: set[str]) -> Op[set[str]]:
    """Bring each key to one job in front, and at most one behind it if that one is underway.

    Gives the keys to try again.
    """
    if not subjects:
        return set()
    holders = yield from _holders(subjects)
    superseded: dict[int, str] = {}
    released: dict[int, str] = {}
    for subject, jobs in holders.items():
        behind = sorted(job_id for job_id, _, blocked_on in jobs if blocked_on == "key")
        if behind:
            front = [(job_id, underway) for job_id, underway, blocked_on in jobs if blocked_on != "key"]
            superseded |= dict.fromkeys(behind[:-1] + [i for i, underway in front if not underway], subject)
            if not front:
                released[behind[-1]] = subject

    wanted = superseded | released
    locked = yield from finalize.lock(wanted)
    again = {subject for job_id, subject in wanted.items() if job_id not in locked}
    # A job that was claimed since it was read leaves a hint of its own when it stops.
    idle = [locked[i] for i in superseded.keys() & locked.keys() if locked[i].lease is None]
    yield from finalize.end([Ending(job, "cancelled", "superseded") for job in idle if not job.suspended])
    if ids := [i for i in released.keys() & locked.keys() if locked[i].blocked_on == "key"]:
        yield from hints.leave(*hints.about_lanes((yield from column("unblock", ids=ids))))
    return again | (yield from _forget(subjects - holders.keys()))


def _names(subjects: set[str]) -> list[str]:
    return [subject.partition(SEPARATOR)[2] for subject in subjects]


def _holders(subjects: set[str]) -> Op[dict[str, list[tuple[int, bool, str | None]]]]:
    holders = defaultdict(list)
    for tenant, key, job_id, underway, blocked_on in (yield query("jobs_with_keys", keys=_names(subjects))):
        if (subject := hints.about_key(tenant, key)[1]) in subjects:
            holders[subject].append((job_id, underway, blocked_on))
    return dict(holders)


def _forget(subjects: set[str]) -> Op[set[str]]:
    """Delete the rows of keys that no job holds. Gives those that a producer has locked."""

    def found_by(statement: str) -> Op[set[str]]:
        return subjects & {
            hints.about_key(*row)[1] for row in (yield query(statement, keys=_names(subjects)))
        }

    if not subjects or not (stored := (yield from found_by("key_rows"))):
        return set()
    locked = yield from found_by("lock_key_rows")
    # Read again under the lock: a producer may have just committed a new holder.
    unused = locked - (yield from _holders(locked)).keys()
    pairs = (subject.split(SEPARATOR) for subject in unused)
    yield from for_each("drop_key", [{"tenant": tenant, "key": key} for tenant, key in pairs])
    return stored - locked
