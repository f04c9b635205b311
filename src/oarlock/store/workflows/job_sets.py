"""Job sets. A set is a job that no worker claims, and its members are its children.

It is blocked on OPEN until it is closed, and then on MEMBERS until the last of them has ended. Its callbacks
are enqueued in the transaction that ends it, and so exactly once.
"""

from collections.abc import Collection
from typing import NamedTuple

import msgspec

from oarlock.model import codec, graphs
from oarlock.model.claims import Failure
from oarlock.model.errors import InvalidJob, JobNotFound
from oarlock.model.records import JobSetCounts, Spec
from oarlock.store.database import hints
from oarlock.store.database.operation import Op, cipher_of, dialect, notify, query
from oarlock.store.jobs import finalize
from oarlock.store.jobs.finalize import Ending
from oarlock.store.workflows.graphs import KEY_WAIT

OPEN = "open"
MEMBERS = "members"
SPEC = Spec(task=graphs.JOB_SET_TASK, queue=graphs.WORKFLOW_SPEC.queue, blocked_on=OPEN, dead_letter="")


class Callback(msgspec.Struct):
    spec: Spec
    args: msgspec.Raw


class Definition(msgspec.Struct, omit_defaults=True):
    """A set's arguments."""

    name: str | None = None
    on_end: Callback | None = None
    on_success: Callback | None = None


class _Ended(NamedTuple):
    id: int
    tenant: str
    args: str
    meta: str | None


def create(spec: Spec, definition: Definition) -> Op[int]:
    [(set_id, _)] = yield from (yield from dialect()).put([(spec, codec.encode(definition))])
    yield query("open_job_set", id=set_id)
    return set_id


def admit(ids: Collection[int]) -> Op[dict[int, str]]:
    """Keep these sets from ending until this transaction has added its jobs, and give their tenants."""
    tenants = dict((yield query("hold_job_sets", ids=list(ids))))
    if ended := set(ids) - tenants.keys():
        raise InvalidJob(f"job set {min(ended)} has ended, or does not exist")
    return tenants


def close(set_id: int) -> Op[bool]:
    """False if it was closed already."""
    if not (yield query("close_job_set", id=set_id)):
        yield from tenant_of(set_id)
        return False
    yield from hints.leave(("child_ended", str(set_id)))
    yield from notify("work")
    return True


def tenant_of(set_id: int) -> Op[str]:
    for tenant, _, _ in (yield query("job_set_state", id=set_id)):
        return str(tenant)
    raise JobNotFound(set_id)


def counts(set_id: int) -> Op[JobSetCounts]:
    for _, state, blocked_on in (yield query("job_set_state", id=set_id)):
        by_state = dict((yield query("count_members", id=set_id)))
        running, waiting = by_state.pop("running", 0), by_state.pop("waiting", 0)
        status = {OPEN: "open", MEMBERS: "closed"}.get(blocked_on, state)
        total = running + waiting + sum(by_state.values())
        return JobSetCounts(status=status, total=total, waiting=waiting, running=running, **by_state)
    raise JobNotFound(set_id)


def follow_endings(parents: set[str]) -> Op[set[str]]:
    """End the closed sets that have no unfinished member, and complete failed ones whose members now have."""
    again = set()
    for set_id, has_failed in (yield query("job_sets_to_check", ids=list(map(int, parents)))):
        if not (yield query("any_live_child", id=set_id)) and not (
            yield from _conclude(set_id, bool(has_failed))
        ):
            again.add(str(set_id))
    return again


def _conclude(set_id: int, has_failed: bool) -> Op[bool]:
    """False if the set is locked, as it is while a transaction that adds to it is open."""
    job = None if has_failed else (yield from finalize.lock([set_id])).get(set_id)
    found = yield query("lock_failed_job_set" if has_failed else "closed_job_set", id=set_id)
    if not found or not (job or has_failed):
        return not (yield query("job_sets_to_check", ids=[set_id]))
    stored = _Ended(*found[0])
    cipher = yield from cipher_of(stored.meta)
    if not cipher.has_key:
        yield from hints.leave(("child_ended", str(set_id)), delay=KEY_WAIT)
        return True
    # One statement, under the lock: a member may have been added or retried since the first look.
    [(any_live, unsuccessful)] = yield query("job_set_outcome", id=set_id)
    if any_live:
        return True
    definition = msgspec.json.decode(cipher.decrypt_args(stored.args), type=Definition)
    callbacks = [None if has_failed else definition.on_end, None if unsuccessful else definition.on_success]
    jobs = [
        (graphs.in_tenant(each.spec, stored.tenant).with_meta(job_set=set_id), bytes(each.args).decode())
        for each in callbacks
        if each
    ]
    if jobs:
        yield from (yield from dialect()).put(jobs)
    if job and unsuccessful:
        failure = Failure("MemberFailed", f"job {unsuccessful} did not complete")
        yield from finalize.end([Ending(job, "failed", "member_failed", failure=failure)])
    elif job:
        yield from finalize.end([Ending(job, "completed")])
    elif not unsuccessful:
        yield query("complete_failed_job_set", id=set_id)
    return True
