"""Deleting all that is stored about one tenant. `Tenants.erase` calls these operations in order."""

from collections import Counter

import msgspec

from oarlock.model import codec, job_meta
from oarlock.model.limits import SEPARATOR
from oarlock.store.database.operation import Op, column, for_each, notify, query
from oarlock.store.flow import lanes
from oarlock.store.jobs import finalize
from oarlock.store.jobs.finalize import Ending

BATCH = 500


class Erasure(msgspec.Struct, frozen=True):
    """What an erasure removed, or would remove. `jobs` is by state, and `counts` are rows of throughput."""

    jobs: dict[str, int]
    schedules: int
    limits: int
    pauses: int
    stream_values: int
    subscriptions: int
    counts: int


def take_stock(tenant: str, spans: list[int]) -> Op[Erasure]:
    jobs: Counter[str] = Counter()
    for state, count in (yield query("tenant_jobs_by_state", tenant=tenant)):
        jobs[state] += count
    [(schedules, limits, pauses, values)] = yield query(
        "tenant_leftovers", tenant=tenant, prefix=tenant + SEPARATOR
    )
    [(counts,)] = yield query("tenant_rollups", tenant=tenant, spans=spans)
    return Erasure(
        dict(jobs), schedules, limits, pauses, values, len((yield from _subscriptions(tenant))), counts
    )


def stop_producing(tenant: str) -> Op[None]:
    yield query("erase_schedules", tenant=tenant)
    for event, task in (yield from _subscriptions(tenant)):
        yield query("erase_subscription", event=event, task=task)


def ask_to_stop(tenant: str) -> Op[bool]:
    """Tell the workers of the tenant's running jobs to stop them. Says whether any is running."""
    running = yield from column("tenant_live_jobs", tenant=tenant, running=True, count=100 * BATCH)
    locked = (yield from finalize.lock(running)).values()
    if untold := [job for job in locked if "erased" not in job_meta.read(job.meta)]:
        yield query("mark_cancelling", ids=[job.id for job in untold])
        # `erased` keeps the cancellation from starting the job's undos.
        marked = [{"id": job.id, "meta": job_meta.changed(job.meta, erased=True)} for job in untold]
        yield from for_each("set_meta", marked)
        yield from notify("cancel")
    return bool(running)


def delete_live(tenant: str, *, running: bool) -> Op[tuple[int, int]]:
    """Gives how many jobs it met, and how many of those it could lock and delete."""
    ids = yield from column("tenant_live_jobs", tenant=tenant, running=running, count=BATCH)
    locked = yield from finalize.lock(ids)
    if jobs := [job for job in locked.values() if running or job.lease is None]:
        ended = [job.id for job in jobs]
        yield query("delete_checkpoints", ids=ended)
        yield from finalize.end([Ending(job, "cancelled", "deleted") for job in jobs])
        yield from finalize.purge(ended)
        yield query("erase_audit_of_jobs", ids=ended)
    return len(ids), len(jobs)


def delete_ended(tenant: str) -> Op[tuple[int, int]]:
    ids = yield from column("tenant_ended_jobs", tenant=tenant, count=BATCH)
    yield query("erase_audit_of_jobs", ids=ids)
    return len(ids), (yield from finalize.purge((yield from column("lock_history", ids=ids))))


def delete_the_rest(tenant: str, spans: list[int]) -> Op[None]:
    for rows in ("keys", "lanes", "hints", "pauses", "rollups", "audit", "limits"):
        yield query(f"erase_{rows}", tenant=tenant, prefix=tenant + SEPARATOR, spans=spans)


def announce_latecomers(tenant: str) -> Op[None]:
    """A job that was enqueued during the erasure may have lost its lane's marker."""
    yield from lanes.announce(
        (yield from column("tenant_live_jobs", tenant=tenant, running=False, count=100 * BATCH))
    )


def _subscriptions(tenant: str) -> Op[list[tuple[str, str]]]:
    found = yield query("subscriptions")
    return [(event, task) for event, task, options in found if codec.peek(options).get("tenant") == tenant]
