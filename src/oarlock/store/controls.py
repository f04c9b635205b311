"""What an operator or an application does to jobs: cancel, retry and delete."""

from collections.abc import Collection
from typing import NamedTuple

from oarlock.store import endings, hints, keys
from oarlock.store.endings import Ending
from oarlock.store.operation import Op, column, query, ring


class Changed(NamedTuple):
    done: list[int]
    # Locked by another transaction, and to be tried again.
    busy: list[int]


def cancel(ids: Collection[int], reason: str = "requested") -> Op[Changed]:
    """End waiting jobs, and tell the workers of running ones. A remote worker cannot be told."""
    locked = yield from endings.lock(ids)
    leases = [job.lease for job in locked.values() if job.lease is not None]
    remote = set((yield from column("remote_leases", ids=leases))) if leases else set()
    running = {job.id for job in locked.values() if job.lease is not None and job.lease not in remote}
    yield from endings.end(
        [Ending(job, "cancelled", reason) for job in locked.values() if job.id not in running]
    )
    if running:
        yield query("mark_cancelling", ids=list(running))
        yield from ring("cancel")
    return Changed(list(locked), (yield from _live_among(set(ids) - locked.keys())))


def cancel_children(parents: set[str]) -> Op[set[str]]:
    children = yield from column("live_children", ids=[int(parent) for parent in parents])
    busy = (yield from cancel(children, "parent cancelled")).busy if children else []
    return parents if busy else set()


def retry(ids: Collection[int]) -> Op[Changed]:
    """Run failed and cancelled jobs again with fresh attempts, and scheduled ones now."""
    found = [row for row in (yield query("finished_among", ids=list(ids))) if row[1] != "completed"]
    superseded = yield from _superseded([(key, tenant, job_id) for job_id, _, tenant, key in found if key])
    finished = [row for row in (yield query("lock_history", ids=list(ids))) if row[1] != "completed"]
    revived = [row[0] for row in finished]
    lanes: list[str | None] = []
    if revived:
        lanes += yield from column("revive", ids=revived)
        yield query("delete_history", ids=revived)
        yield query("delete_progress", ids=revived)
        if places := endings.places_in_lines((row[0], row[2], row[4]) for row in finished):
            yield query("join_lines", places=places)
        losers = yield from endings.lock(superseded.intersection(revived))
        yield from endings.end([Ending(job, "cancelled", "superseded") for job in losers.values()])

    others = set(ids) - {row[0] for row in found}
    live = yield from endings.lock(others - set(revived))
    if scheduled := [job.id for job in live.values() if job.state == "scheduled"]:
        lanes += yield from column("run_now", ids=scheduled)
    about_keys = [hints.about_key(tenant, key) for _, _, tenant, key, *_ in finished if key]
    yield from hints.leave(*about_keys, *hints.about_lanes(lanes))
    yield from keys.put_in_order({subject for _, subject in about_keys})
    yield from ring("work")
    busy = [row[0] for row in found if row[0] not in revived]
    return Changed([job_id for job_id in revived if job_id not in superseded] + scheduled, busy)


def _superseded(keyed: list[tuple[str, str, int]]) -> Op[set[int]]:
    """Take the keys of jobs about to be revived. Gives the jobs whose key has a waiting or newer holder."""
    if not keyed:
        return set()
    for key, tenant, job_id in sorted(keyed):  # the order in which producers take them
        yield query("claim_key", tenant=tenant, key=key, job_id=job_id)
    holders = yield query("jobs_with_keys", keys=[key for key, _, _ in keyed])
    waiting = {(key, tenant) for tenant, key, _, underway, _ in holders if not underway}
    newest = {(key, tenant): job_id for key, tenant, job_id in sorted(keyed)}
    return {i for key, tenant, i in keyed if (key, tenant) in waiting or i != newest[key, tenant]}


def delete(ids: Collection[int]) -> Op[Changed]:
    """Delete jobs that are not running. A waiting job is cancelled first, which frees what it held."""
    live = yield from endings.lock(ids)
    waiting = [job for job in live.values() if job.lease is None]
    yield from endings.end([Ending(job, "cancelled", "deleted") for job in waiting])
    finished = yield from column("lock_history", ids=list(ids))
    yield from endings.purge(finished)
    done = set(finished) | {job.id for job in waiting}
    unseen = set(ids) - live.keys() - done
    return Changed(list(done), (yield from column("existing_jobs", ids=list(unseen))) if unseen else [])


def _live_among(ids: set[int]) -> Op[list[int]]:
    return (yield from column("current_claims", ids=list(ids))) if ids else []
