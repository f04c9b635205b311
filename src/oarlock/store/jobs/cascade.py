"""Cancelling the descendants of a job that was cancelled, or of a workflow that ended early."""

from collections.abc import Collection

from oarlock.store.database.operation import Op, column
from oarlock.store.jobs import controls

BATCH = 5000
REASON = "parent_cancelled"


def cancel_descendants(parents: Collection[int]) -> Op[bool]:
    """Gives whether every descendant was reached. Each cancelled child leaves a hint about its own."""
    if not (yield from _cancel_children(list(parents))):
        return False
    # A child that has ended may have left its own running. After a mere failure they are left to run.
    ended = yield from column("cancelled_among", ids=list(parents))
    while ended := ended and (yield from column("ended_children_with_children", ids=ended)):
        if not (yield from _cancel_children(ended)):
            return False
    return True


def _cancel_children(parents: list[int]) -> Op[bool]:
    children = yield from column("children_left_behind", ids=parents, count=BATCH)
    if not children:
        return True
    done, busy = yield from controls.cancel(children, REASON)
    if done:
        yield from _cancel_children(done)
    return not busy and len(children) < BATCH


def cancel_children(parents: set[str]) -> Op[set[str]]:
    """The handler of `cancel_children` hints."""
    return set() if (yield from cancel_descendants([int(parent) for parent in parents])) else parents
