"""Maintenance that needs no leader: act on hints, promote, expire and prune. Each says if there is more."""

import logging
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from oarlock.model.claims import Failure
from oarlock.model.errors import DatabaseUnavailable
from oarlock.store.database import hints
from oarlock.store.database.operation import Op, column, notify, query, rows
from oarlock.store.flow import lanes, pauses
from oarlock.store.jobs import cascade, controls, finalize, keys, leases
from oarlock.store.jobs.finalize import Ending, Locked
from oarlock.store.workflows import deadlocks, graph_undos, graphs, job_sets, suspensions

log = logging.getLogger("oarlock")

BATCH = 1000
# How soon a hint is tried again when what it concerns is locked.
RETRY_DELAY = 0.05
FAULT_DELAY = 30.0
EXPIRED = Failure("Expired", "the job did not start before it expired")


def _serve_lanes(subjects: set[str]) -> Op[set[str]]:
    """Start ready workflows. Producers of version 1 also leave these hints for other lanes."""
    heads = yield query("lane_heads", lanes=[(lane,) for lane in subjects])
    yield from lanes.announce([job_id for _, job_id, is_workflow in heads if not is_workflow])
    return (yield from graphs.start_ready([lane for lane, _, is_workflow in heads if is_workflow]))


# A handler takes subjects, never waits for a lock, and gives back those it must try again.
HANDLERS: list[tuple[str, Callable[[set[str]], Op[set[str]]]]] = [
    ("lane", _serve_lanes),
    ("key", keys.put_in_order),
    ("pause_over", pauses.lift_ended),
    ("lease", leases.recover),
    ("remote_lease", partial(leases.recover, remote=True)),
    ("cancel", controls.cancel_marked),
    ("dead_letter", finalize.copy_failed_in_sql),
    ("cancel_children", cascade.cancel_children),
    ("child_ended", graphs.follow_endings),
    ("child_ended", job_sets.follow_endings),
    ("undo", graph_undos.start),
    ("deadline", graphs.enforce_deadlines),
    ("child_ended", suspensions.wake_gathering),
    ("suspended", suspensions.wake_gathering),
    ("suspended", suspensions.wake_awaiting_signal),
    ("signalled", suspensions.wake_signalled),
    ("suspension_due", suspensions.wake_due),
    ("child_ended", finalize.adopt_orphans),
    # Last, as those above may end a wait.
    ("key", deadlocks.break_at_keys),
    ("suspended", deadlocks.break_at_jobs),
    ("waiting", deadlocks.break_at_jobs),
]


def reconcile(since: float) -> Op[bool]:
    taken = yield query("take_hints", since=since, count=BATCH)
    yield from _act_on(taken)
    return len(taken) == BATCH


def reconcile_singly(run: Callable[[Op[Any]], Any], since: float) -> bool:
    """For when a batch has raised. The hints to blame are put off, so that they hold up no other."""

    def reconcile_one(hint_id: int) -> Op[None]:
        yield from _act_on((yield query("take_hint", id=hint_id)))

    due = run(rows("due_hints", since=since, count=BATCH))
    for hint_id, kind, subject in due:
        try:
            run(reconcile_one(hint_id))
        except DatabaseUnavailable:
            raise
        except Exception:
            log.exception("Cannot act on the %s hint %r; trying again in %g s", kind, subject, FAULT_DELAY)
            run(rows("put_off_hint", id=hint_id, delay=FAULT_DELAY))
    return len(due) == BATCH


def _act_on(taken: list[hints.Hint]) -> Op[None]:
    subjects = defaultdict(set)
    for kind, subject in taken:
        subjects[kind].add(subject)
    again: list[hints.Hint] = []
    for kind, handle in HANDLERS:
        if kind in subjects:
            again += [(kind, subject) for subject in (yield from handle(subjects[kind]))]
    yield from hints.leave(*again, delay=RETRY_DELAY)
    # A newer version left these, and one of its workers will know what they mean.
    unknown = subjects.keys() - {kind for kind, _ in HANDLERS}
    yield from hints.leave(*((kind, each) for kind in unknown for each in subjects[kind]), delay=1.0)
    if taken:
        yield from notify("work")


def promote(since: float) -> Op[bool]:
    promoted = yield query("promote_due", since=since, count=BATCH)
    if promoted:
        yield from lanes.announce([job_id for job_id, lane in promoted if lane])
        yield from notify("work")
    return len(promoted) == BATCH


def expire(since: float) -> Op[bool]:
    if not (yield query("any_expired", since=since)):  # so that an idle SQLite worker takes no write lock
        return False
    jobs = [Locked(*row) for row in (yield query("lock_expired", since=since, count=BATCH))]
    yield from finalize.end([Ending(job, "failed", "expired", failure=EXPIRED) for job in jobs])
    return len(jobs) == BATCH


def prune(since: float) -> Op[bool]:
    if not (yield query("any_prunable", since=since)):
        return False
    return (
        yield from finalize.purge((yield from column("lock_prunable", since=since, count=BATCH)))
    ) == BATCH
