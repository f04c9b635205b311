"""Waking jobs that are suspended on a signal or on other jobs.

A job may be on its way to suspension when what it waits for happens. Both leave a hint, so the
later of the two finds the job blocked and the wait over.
"""

from collections.abc import Collection

from oarlock.model.errors import JobNotFound
from oarlock.store.database import hints
from oarlock.store.database.operation import Op, column, for_each, query, ring
from oarlock.store.jobs import finalize, results
from oarlock.store.jobs.finalize import Locked

# What a suspended job is blocked on. The second is followed by the signal's name.
CHILDREN = "children"
SIGNAL = "signal:"


def send_signal(job_id: int, name: str, value: str) -> Op[bool]:
    """Takes no lock on the job, so a sender's open transaction holds nothing up."""
    found = yield from results.endings_of([job_id])
    if job_id not in found:
        raise JobNotFound(job_id)
    if found[job_id] is not None:
        return False
    yield query("send_signal", id=job_id, name=name, value=value)
    yield from hints.leave(("signalled", str(job_id)))
    yield from ring("work")
    return True


def wake_signalled(subjects: set[str]) -> Op[set[str]]:
    """Any signal wakes a job that waits for one: its code may since have come to expect another name."""
    ids = set(map(int, subjects))
    if gone := ids - set((yield from column("existing_jobs", ids=list(ids)))):
        yield query("delete_signals", ids=list(gone))
    jobs, again = yield from _lock_suspended(subjects, SIGNAL)
    yield from _wake(jobs)
    return again


def wake_awaiting_signal(subjects: set[str]) -> Op[set[str]]:
    jobs, again = yield from _lock_suspended(subjects, SIGNAL)
    if waits := [(job.id, str(job.blocked_on).removeprefix(SIGNAL)) for job in jobs]:
        signalled = set((yield from column("with_signals", waits=waits)))
        yield from _wake([job for job in jobs if job.id in signalled])
    return again


def wake_gathering(subjects: set[str]) -> Op[set[str]]:
    jobs, again = yield from _lock_suspended(subjects, CHILDREN)
    if jobs:
        last_live = dict((yield query("last_awaited_still_live", ids=[(job.id,) for job in jobs])))
        # Those found to have ended are not looked at again, so the cost of a child does not grow.
        passed = [{"id": job_id, "last": last or 0} for job_id, last in last_live.items()]
        yield from for_each("stop_awaiting_after", passed)
        yield from _wake([job for job in jobs if last_live[job.id] is None])
    return again


def wake_due(subjects: set[str]) -> Op[set[str]]:
    jobs, again = yield from finalize.lock_at_claims(subjects)
    yield from _wake([job for job in jobs if _waits_for(job.blocked_on, SIGNAL, CHILDREN)])
    return again


def _waits_for(blocked_on: str | None, *kinds: str) -> bool:
    return blocked_on is not None and blocked_on.startswith(kinds)


def _lock_suspended(subjects: set[str], kind: str) -> Op[tuple[list[Locked], set[str]]]:
    """The jobs suspended on this kind of thing, and the subjects to try again."""
    found = yield query("suspended_among", ids=list(map(int, subjects)))
    ids = {job_id for job_id, blocked_on in found if _waits_for(blocked_on, kind)}
    locked = yield from finalize.lock(ids)
    jobs = [job for job in locked.values() if _waits_for(job.blocked_on, kind)]
    return jobs, set(map(str, ids - locked.keys()))


def _wake(jobs: Collection[Locked]) -> Op[None]:
    if jobs:
        lanes = yield from column("wake_jobs", ids=[job.id for job in jobs])
        yield from hints.leave(*hints.about_lanes(lanes))
