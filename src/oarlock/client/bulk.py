"""Changing the jobs that a filter selects, in batches that each hold their locks briefly."""

import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from oarlock.model.checks import MAX_ID
from oarlock.model.errors import DatabaseUnavailable, InvalidJob
from oarlock.model.records import WAITING_STATES
from oarlock.store.access import audit
from oarlock.store.access.audit import Actor
from oarlock.store.database.database import DEFAULT_TIMEOUT, Database
from oarlock.store.database.operation import Op
from oarlock.store.jobs import controls, finalize
from oarlock.store.jobs.controls import Change, Changed
from oarlock.store.jobs.selection import Selection
from oarlock.store.reports import job_reads, job_search
from oarlock.store.workflows import checkpoints, graphs

BATCH = 500

_actor: ContextVar[Actor | None] = ContextVar("oarlock_actor", default=None)


@contextmanager
def acting_as(actor: Actor) -> Iterator[None]:
    """Record on each job that the block changes who changed it, in the transaction that does so."""
    token = _actor.set(actor)
    try:
        yield
    finally:
        _actor.reset(token)


def recorded(action: str | None, change: Op[Changed]) -> Op[Changed]:
    changed = yield from change
    if action and (actor := _actor.get()):
        yield from audit.record_on_jobs(actor, action, changed.done)
    return changed


def select(filters: Mapping[str, Any], states: Collection[str]) -> Selection:
    if all(value is None for value in filters.values()):
        raise InvalidJob("give at least one filter, such as state=, to say which jobs you mean")
    selection = Selection(filters)
    selection.add("state", states)
    return selection


def cancel(database: Database, filters: Mapping[str, Any], dry_run: bool = False) -> int:
    return apply(
        database, controls.cancel, select(filters, [*WAITING_STATES, "running"]), "cancelled", dry_run
    )


def to_retry(filters: Mapping[str, Any]) -> Selection:
    named = filters.get("ids") is not None or filters.get("state") is not None
    return select(filters, ["failed", "cancelled", "scheduled"] if named else ["failed"])


def retry(database: Database, filters: Mapping[str, Any], dry_run: bool = False) -> int:
    selection = to_retry(filters)
    selection.add("replayed", False)
    if dry_run:
        return database.run(job_search.count(selection))
    # Not through `apply`, which locks the jobs first: a retry must lock keys first, as producers do.
    return in_batches(database, partial(controls.retry, selection), selection, "retried")


def rerun(database: Database, job_id: int, step: str) -> int:
    """Retry one job that has ended, from a step of its task or of its graph."""
    selection = select({"ids": [job_id], "replayed": False}, ["failed", "cancelled"])

    def change(ids: Collection[int]) -> Op[Changed]:
        # Read first, as the retry forgets the steps that were undone and all after them.
        position = yield from checkpoints.position_of(job_id, step)
        changed = yield from controls.retry(selection, ids)
        if changed.done and (yield from finalize.lock([job_id]))[job_id].is_workflow:
            yield from graphs.mark_rerun(job_id, step)
        elif changed.done and position is not None:
            yield from checkpoints.rewind(job_id, step, position)
        elif changed.done:
            raise InvalidJob(
                f"job {job_id} has saved no step named {step!r}: a plain retry resumes where it failed"
            )
        return changed

    return in_batches(database, change, selection, "rerun from a step")


def apply(database: Database, change: Change, selection: Selection, action: str, dry_run: bool) -> int:
    if dry_run:
        return database.run(job_search.count(selection))
    return in_batches(database, partial(controls.if_selected, change, selection), selection, action)


def in_batches(database: Database, change: Change, selection: Selection, action: str | None) -> int:
    """Returns how many jobs changed. `action` is the audit log's word for the change, such as "retried"."""
    # Jobs above `newest` are left alone, or on a busy queue this loop would never end.
    newest = database.run(job_reads.newest_id())
    changed, after = 0, -MAX_ID
    while ids := [i for i in database.run(job_search.ids_after(selection, after, BATCH)) if i <= newest]:
        after, deadline = ids[-1], time.monotonic() + DEFAULT_TIMEOUT
        while ids:
            done, ids = database.run(recorded(action, change(ids)))
            changed += len(done)
            if ids and time.monotonic() > deadline:
                raise DatabaseUnavailable(f"job {ids[0]} stayed locked by another transaction")
            if ids:
                time.sleep(0.02)
    return changed
