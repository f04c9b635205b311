"""What an operator or an application does to jobs: cancel, retry, update and delete."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from oarlock.model import job_meta
from oarlock.store.database import hints
from oarlock.store.database.operation import Op, column, dialect, for_each, notify, now, query
from oarlock.store.flow import lanes
from oarlock.store.jobs import finalize, keys, undos
from oarlock.store.jobs.finalize import Ending
from oarlock.store.jobs.selection import Selection


class Changed(NamedTuple):
    done: list[int]
    # Locked by another transaction, and to be tried again.
    busy: list[int]


Change = Callable[[Collection[int]], Op[Changed]]


def if_selected(change: Change, selection: Selection, ids: Collection[int]) -> Op[Changed]:
    """Change the jobs that still match once they are locked. One may have started since it was chosen."""
    locked = {*(yield from finalize.lock(ids)), *(yield from column("lock_history", ids=list(ids)))}
    matching = set((yield from selection.among(ids)))
    done, busy = yield from change(matching & locked)
    return Changed(done, [*busy, *(matching - locked)])


def update(
    ids: Collection[int], args: str | None, priority: int | None, delay: float | None, run_at: float | None
) -> Op[Changed]:
    """Edit jobs that are locked, and wait to start."""
    if delay is not None:
        run_at = (yield from now()) + delay
    rank = None if priority is None else -priority
    yield query("update_waiting", ids=list(ids), rank=rank, run_at=run_at)
    if args is not None:
        keyring, jobs = (yield from dialect()).keyring, (yield from finalize.lock(ids)).values()
        stored = [
            {"id": job.id, "args": keyring.cipher(job.meta).encrypt_args(args, job.append)} for job in jobs
        ]
        yield from for_each("set_arguments", stored)
    yield from lanes.announce(ids)
    yield from notify("work")
    return Changed(list(ids), [])


def cancel(ids: Collection[int], reason: str = "requested") -> Op[Changed]:
    """End waiting jobs, and tell the workers of running ones. A remote worker cannot be told."""
    locked = yield from finalize.lock(ids)
    leases = [job.lease for job in locked.values() if job.lease is not None]
    remote = set((yield from column("remote_leases", ids=leases))) if leases else set()
    running = {job.id for job in locked.values() if job.lease is not None and job.lease not in remote}
    yield from finalize.end(
        [Ending(job, "cancelled", reason) for job in locked.values() if job.id not in running]
    )
    if running:
        yield query("mark_cancelling", ids=list(running))
        yield from notify("cancel")
    return Changed(list(locked), (yield from _live_among(set(ids) - locked.keys())))


def cancel_marked(subjects: set[str]) -> Op[set[str]]:
    """Finish what a cancel from SQL began. A job that has ended and been retried since has lost its mark."""
    ids = set(map(int, subjects))
    locked = yield from finalize.lock(ids)
    yield from cancel([job.id for job in locked.values() if job.cancelling])
    return set(map(str, (yield from _live_among(ids - locked.keys()))))


def retry(selection: Selection, ids: Collection[int]) -> Op[Changed]:
    """Run failed and cancelled jobs again with fresh attempts, and scheduled ones now.

    A job whose key has a waiting job stays as it is, and so does one whose key a newer job of `ids` takes,
    or whose steps are still to be undone.
    """
    ids = yield from selection.among(ids)
    found = [row for row in (yield query("finished_among", ids=list(ids))) if row[1] != "completed"]
    keyed = [(key, tenant, job_id) for job_id, _, tenant, key in found if key]
    kept = yield from _take_keys(keyed)  # the jobs to leave as they are
    # Lock only `found`: a job that has ended since then has not had its key taken.
    locked = yield query("lock_history", ids=[row[0] for row in found])
    # Checked again under the lock, or a scheduled job that has just been cancelled would be revived.
    kept |= {row[0] for row in found} - set((yield from selection.among([row[0] for row in found])))
    kept |= set((yield from column("never_retried_among", ids=[row[0] for row in found])))
    kept |= yield from undos.unfinished([row[0] for row in found])
    finished = [row for row in locked if row[1] != "completed" and row[0] not in kept]
    revived = [row[0] for row in finished]
    if revived:
        yield from _withdraw_ending(revived)
        for statement in ("revive", "delete_history", "delete_progress"):
            yield query(statement, ids=revived)
        yield from undos.forget_undone(revived)
        if places := finalize.places_in_lines((row[0], row[2], row[4]) for row in finished):
            yield query("join_lines", places=places)
            children = {row[0] for row in finished if row[5]}  # whose parents may be gathering them still
            yield from hints.leave(*(("waiting", str(job_id)) for _, job_id in places if job_id in children))

    live = yield from finalize.lock(set(ids) - {row[0] for row in found})
    if scheduled := [job.id for job in live.values() if job.state == "scheduled"]:
        yield query("run_now", ids=scheduled)
    yield from lanes.announce(revived + scheduled)
    about_keys = [hints.about_key(tenant, key) for key, tenant, _ in keyed]
    yield from hints.leave(*about_keys)
    yield from keys.put_in_order({subject for _, subject in about_keys})
    yield from notify("work")
    return Changed(revived + scheduled, list({row[0] for row in found} - kept.union(revived)))


def _withdraw_ending(ids: list[int]) -> Op[None]:
    """Remove what jobs that are about to be revived have from their last ending."""
    metas = {job_id: meta for job_id, meta, _ in (yield query("meta_of", ids=ids))}
    yield from finalize.withdraw_copies(metas.values())
    changes = [
        {"id": job_id, "meta": job_meta.changed(meta, copy_id=None, ran_to_end=None)}
        for job_id, meta in metas.items()
        if job_meta.pick(meta, "copy_id", "ran_to_end")
    ]
    yield from for_each("set_history_meta", changes)


def _take_keys(keyed: list[tuple[str, str, int]]) -> Op[set[int]]:
    """Lock the keys of jobs about to be revived. Gives the jobs whose key has a waiting or newer holder."""
    if not keyed:
        return set()
    for key, tenant, job_id in sorted(keyed):  # the order in which producers take them
        yield query("claim_key", tenant=tenant, key=key, job_id=job_id)
    holders = yield from keys.holders({(tenant, key) for key, tenant, _ in keyed})
    waiting = {(key, tenant) for (tenant, key), jobs in holders.items() if not all(j.underway for j in jobs)}
    newest = {(key, tenant): job_id for key, tenant, job_id in sorted(keyed)}
    return {i for key, tenant, i in keyed if (key, tenant) in waiting or i != newest[key, tenant]}


def delete(ids: Collection[int]) -> Op[Changed]:
    """Delete jobs that are not running. A waiting job is cancelled first, which frees what it held."""
    live = yield from finalize.lock(ids)
    waiting = [job for job in live.values() if job.lease is None]
    yield from finalize.end([Ending(job, "cancelled", "deleted") for job in waiting])
    finished = yield from column("lock_history", ids=list(ids))
    yield from finalize.purge(finished)
    done = set(finished) | {job.id for job in waiting}
    unseen = set(ids) - live.keys() - done
    return Changed(list(done), (yield from column("existing_jobs", ids=list(unseen))) if unseen else [])


def _live_among(ids: set[int]) -> Op[list[int]]:
    return (yield from column("current_claims", ids=list(ids))) if ids else []
