"""Waking jobs that are suspended on a signal or on other jobs.

A signal may be sent, or a child may end, while the job's suspension is still being saved. The suspension and
the event each leave a hint, so the handler of the later hint finds the job blocked and its wait over.

Each `wake_` function handles one kind of hint. It takes the hints' subjects, and returns those to try again
because their job was locked.
"""

from collections.abc import Collection

from oarlock.model.errors import JobNotFound
from oarlock.store.database import hints
from oarlock.store.database.operation import Op, cipher_of, column, for_each, notify, query
from oarlock.store.flow import lanes
from oarlock.store.jobs import finalize
from oarlock.store.jobs.finalize import Locked

# Values of `blocked_on`. `SIGNAL` is followed by the signal's name.
CHILDREN = "children"
SIGNAL = "signal:"


def send_signal(job_id: int, name: str, value: str) -> Op[bool]:
    """Returns False if the job has ended. It does not lock the job, so an open transaction stalls nothing."""
    if not (found := (yield query("meta_of", ids=[job_id]))):
        raise JobNotFound(job_id)
    [(_, meta, has_ended)] = found
    if has_ended:
        return False
    yield query("send_signal", id=job_id, name=name, value=(yield from cipher_of(meta)).encrypt_value(value))
    yield from hints.leave(("signalled", str(job_id)))
    yield from notify("work")
    return True


def wake_signalled(subjects: set[str]) -> Op[set[str]]:
    """Wake jobs on a signal of any name, as a deploy may have changed the name that they wait for."""
    ids = set(map(int, subjects))
    if gone := ids - set((yield from column("existing_jobs", ids=list(ids)))):
        yield query("delete_signals", ids=list(gone))
    jobs, again = yield from _lock_suspended(subjects, SIGNAL)
    yield from _wake(jobs)
    return again


def wake_awaiting_signal(subjects: set[str]) -> Op[set[str]]:
    """Wake newly suspended jobs whose signal has already been sent."""
    jobs, again = yield from _lock_suspended(subjects, SIGNAL)
    if waits := [(job.id, str(job.blocked_on).removeprefix(SIGNAL)) for job in jobs]:
        signalled = set((yield from column("with_signals", waits=waits)))
        yield from _wake([job for job in jobs if job.id in signalled])
    return again


def wake_gathering(subjects: set[str]) -> Op[set[str]]:
    """Wake the jobs whose awaited jobs have all ended."""
    jobs, again = yield from _lock_suspended(subjects, CHILDREN)
    if jobs:
        last_live = dict((yield query("last_awaited_still_live", ids=[(job.id,) for job in jobs])))
        # `awaited` rows of ended jobs are deleted,
        # so that each child's ending costs the same however many there are.
        passed = [{"id": job_id, "last": last or 0} for job_id, last in last_live.items()]
        yield from for_each("stop_awaiting_after", passed)
        yield from _wake([job for job in jobs if last_live[job.id] is None])
    return again


def wake_due(subjects: set[str]) -> Op[set[str]]:
    """Wake the jobs whose wait has reached its timeout or its next poll."""
    jobs, again = yield from finalize.lock_at_claims(subjects)
    yield from _wake([job for job in jobs if _waits_for(job.blocked_on, SIGNAL, CHILDREN)])
    return again


def _waits_for(blocked_on: str | None, *kinds: str) -> bool:
    return blocked_on is not None and blocked_on.startswith(kinds)


def _lock_suspended(subjects: set[str], kind: str) -> Op[tuple[list[Locked], set[str]]]:
    """Lock the jobs whose `blocked_on` starts with `kind`. Also returns the subjects to try again."""
    found = yield query("suspended_among", ids=list(map(int, subjects)))
    ids = {job_id for job_id, blocked_on in found if _waits_for(blocked_on, kind)}
    locked = yield from finalize.lock(ids)
    jobs = [job for job in locked.values() if _waits_for(job.blocked_on, kind)]
    return jobs, set(map(str, ids - locked.keys()))


def _wake(jobs: Collection[Locked]) -> Op[None]:
    if jobs:
        yield query("wake_jobs", ids=[job.id for job in jobs])
        yield from lanes.announce([job.id for job in jobs if job.lane])
