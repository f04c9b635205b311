"""Bounded reads of what lies behind a job, a limit or a workflow, for people to look at."""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

import msgspec

from oarlock.model import codec
from oarlock.model.limits import SEPARATOR, Bound
from oarlock.model.records import JobInfo, LimitInfo
from oarlock.store.database.operation import Op, column, query
from oarlock.store.flow import limiters
from oarlock.store.reports import reads

# The jobs behind a limit are counted up to this.
MOST_BLOCKED = 1000
MOST_LOOKED_AT = 2000
LONGEST_VALUE = 10_000
_LAST_CHARACTER = "\U0010ffff"


class SavedStep(NamedTuple):
    name: str
    kind: str
    value: Any
    too_long: bool


def jobs(ids: list[int]) -> Op[list[JobInfo]]:
    """The newest first."""
    yield query("pin_plans")
    return (yield from reads.jobs(reads.Selection({"ids": ids}), len(ids)))


def saved_steps(job_id: int, count: int) -> Op[list[SavedStep]]:
    found = yield query("checkpoints_shown", id=job_id, longest=LONGEST_VALUE, count=count)
    return [SavedStep(name, kind, codec.peek(value), value is None) for name, kind, value in found]


def is_suspended(job_id: int) -> Op[bool]:
    return bool((yield query("is_suspended", id=job_id)))


def awaited(job_id: int, count: int) -> Op[list[int]]:
    """The unfinished jobs that it gathers."""
    return (yield from column("awaited_shown", id=job_id, count=count))


def key_holders(key: str, tenant: str | None) -> Op[list[int]]:
    found = yield query("jobs_with_keys", keys=[key])
    return [i for owner, _, i, _, blocked_on in found if owner == (tenant or "") and blocked_on != "key"]


def pauses(queue: str) -> Op[set[str]]:
    """The tenants that a queue is paused for. An empty name stands for all."""
    return {tenant for name, tenant in (yield query("pauses")) if name == queue}


def is_remote(lease: int) -> Op[bool]:
    return (yield from column("lease_kind", id=lease)) == ["remote"]


def queues_leased_remotely() -> Op[set[str]]:
    yield query("pin_plans")
    return set((yield from column("queues_leased_remotely", count=MOST_LOOKED_AT))) - {None}


def limit(identity: str) -> Op[LimitInfo | None]:
    found = yield from _limits(identity, identity, 1)
    return found[0] if found else None


def limits(prefix: str, start: str, count: int) -> Op[list[LimitInfo]]:
    """Those whose identities have the prefix, in their order, from `start` on."""
    return _limits(max(prefix, start), prefix + _LAST_CHARACTER, count)


def failed_line_heads(prefix: str) -> Op[dict[int, str]]:
    """The failed jobs that hold up ordered limits, with the limits' names."""
    yield query("pin_plans")
    found = yield query(
        "failed_line_heads", first=prefix, last=prefix + _LAST_CHARACTER, count=MOST_LOOKED_AT
    )
    return {head: identity.rpartition(SEPARATOR)[2] for identity, head in found}


def step_states(workflow_ids: list[int]) -> Op[defaultdict[int, Counter[str]]]:
    states: defaultdict[int, Counter[str]] = defaultdict(Counter)
    for workflow_id, _, state, _ in (yield query("step_marks", ids=workflow_ids)):
        states[workflow_id][state] += 1
    return states


def _limits(first: str, last: str, count: int) -> Op[list[LimitInfo]]:
    yield query("pin_plans")
    found = [
        limiters.from_row(*row)
        for row in (yield query("limiters_between", first=first, last=last, count=count))
    ]
    heads = dict((yield query("line_heads", limits=[(limiter.id,) for limiter in found])))
    running: Counter[str] = Counter()
    for identity, _, jobs in (yield query("count_running", ids=list(heads))):
        running[identity] += jobs
    described = []
    for limiter in found:
        lanes = yield from column("lanes_behind_limit", id=limiter.id, count=MOST_BLOCKED)
        blocked = (yield query("count_in_lanes", lanes=lanes, count=MOST_BLOCKED))[0][0] if lanes else 0
        owner, _, name = limiter.id.rpartition(SEPARATOR)
        bound = limiter.effective(limiter.declared or Bound(name))
        use = {"running": running[limiter.id], "blocked": blocked, "head": heads[limiter.id]}
        fields = msgspec.structs.asdict(bound) | use | {"overridden": limiter.override is not None}
        described.append(msgspec.convert(fields | {"tenant": owner or None}, LimitInfo))
    return described
