"""Breaking cycles of waits, as a database breaks a deadlock: after it has formed, and at one job's expense.

Two transactions can each add half of a cycle, so refusing a wait where it begins would not be enough. Each
leaves a hint instead, and the later hint sees the whole. `break_stalled_lines` finds what no hint announces,
such as a cycle that closes when a line gets a new head.
"""

import logging
from collections.abc import Collection

from oarlock.model.claims import Failure
from oarlock.model.limits import SEPARATOR
from oarlock.store.database import hints
from oarlock.store.database.operation import Op, column, notify, query
from oarlock.store.jobs import finalize
from oarlock.store.jobs.finalize import Ending, Locked
from oarlock.store.workflows import wait_graph
from oarlock.store.workflows.wait_graph import Cycle

log = logging.getLogger("oarlock")

REASON = "deadlock"
LOCKED_DELAY = 0.05


def break_at_jobs(subjects: set[str]) -> Op[set[str]]:
    """For jobs that have just begun to wait for others."""
    yield from _break_behind((yield from column("suspects_among", ids=list(map(int, subjects)))))
    return set()


def break_at_keys(subjects: set[str]) -> Op[set[str]]:
    keys = [subject.partition(SEPARATOR)[::2] for subject in subjects]
    yield from _break_behind((yield from column("suspects_of_keys", keys=keys)))
    return set()


def break_stalled_lines() -> Op[None]:
    yield from _break_behind((yield from column("blocked_line_heads")))


def _break_behind(ids: Collection[int]) -> Op[None]:
    for cycle in (yield from wait_graph.cycles_behind(ids)):
        members = [wait.job_id for wait in cycle]
        locked = yield from finalize.lock(members)
        is_broken = len(locked) == len(members) and (yield from wait_graph.still_holds(cycle))
        if is_broken:
            yield from _break(cycle, locked)
        # Look again even if it is broken, as its jobs may be in another cycle.
        yield from hints.leave(
            *(("waiting", str(i)) for i in members), delay=0 if is_broken else LOCKED_DELAY
        )
        yield from notify("work")


def _break(cycle: Cycle, jobs: dict[int, Locked]) -> Op[None]:
    for wait in cycle:
        if wait.kind == "line" and jobs[wait.job_id].claim and jobs[wait.on].blocked_on == "key":
            # The head was retried after this job had passed it, so there is no order left to keep between
            # them. `keys.put_in_order` puts it back in the line.
            log.info("Job %d leaves its line until its key is free: %s", wait.on, wait_graph.describe(cycle))
            yield query("leave_line", limit_id=wait.limit_id, job_id=wait.on)
            yield from hints.leave(("limit", wait.limit_id))
            return
    # The newest gatherer has done the least, and those above it can catch its failure.
    victim = max(cycle, key=lambda wait: (wait.kind == "gather", wait.kind == "line", wait.job_id))
    at = cycle.index(victim)
    waits = wait_graph.describe(cycle[at:] + cycle[:at])
    failure = Failure("Deadlock", f"this wait could never end: {waits}")
    log.warning("Failing job %d, as %s", victim.job_id, failure.message)
    yield from finalize.end([Ending(jobs[victim.job_id], "failed", REASON, failure=failure)])
