"""Cancelling the descendants of a job that was cancelled, or of a workflow that ended early."""

from collections.abc import Collection

from oarlock.store.database.operation import Op, column
from oarlock.store.jobs import controls

BATCH = 5000
REASON = "parent_cancelled"


def cancel_descendants(parents: Collection[int]) -> Op[bool]:
    """Gives whether every child was reached. Each cancelled child leaves a hint about its own."""
    children = yield from column("children_left_behind", ids=list(parents), count=BATCH)
    if not children:
        return True
    done, busy = yield from controls.cancel(children, REASON)
    if done:
        yield from cancel_descendants(done)
    return not busy and len(children) < BATCH


def cancel_children(parents: set[str]) -> Op[set[str]]:
    return set() if (yield from cancel_descendants([int(parent) for parent in parents])) else parents
