"""Reading limits and the jobs that they block, a bounded number at a time."""

from collections import defaultdict
from datetime import datetime

from oarlock.model.limits import SEPARATOR, limit_identity
from oarlock.model.records import LimitInfo, moment
from oarlock.store.database.operation import Op, query
from oarlock.store.flow.limits import info_of

# The jobs behind a limit are counted up to this.
MAX_BLOCKED_COUNTED = 1000
MAX_LIMITS_READ = 2000
MAX_LANES_READ = 5000
MAX_TIMERS_READ = 20_000
_LAST_CHARACTER = "\U0010ffff"


def limit(identity: str) -> Op[LimitInfo | None]:
    found = yield from _limits(identity, identity, "", 1)
    return found[0] if found else None


def limits(tenant: str | None, prefix: str, start: str, count: int) -> Op[list[LimitInfo]]:
    """The limits of one tenant or of all whose names have the prefix, in order of identity from `start`."""
    common = limit_identity(prefix, tenant) if tenant else ""
    return _limits(max(common, start), common + _LAST_CHARACTER, prefix, count)


def gates(tenant: str | None) -> Op[dict[str, list[str]]]:
    """By queue, the identities of the limits that have closed its lanes, or those of one tenant."""
    yield query("pin_plans")
    found = defaultdict(list)
    for queue, identity in (yield query("gates_by_queue", tenant=tenant or "", count=MAX_LANES_READ)):
        found[queue].append(identity)
    return dict(found)


def next_start(identity: str) -> Op[datetime | None]:
    """When a full rate limit has room again, which is when its timer is set for."""
    [(at,)] = yield query("limit_timer", id=identity, count=MAX_TIMERS_READ)
    return None if at is None else moment(float(at))


def failed_line_heads(prefix: str) -> Op[dict[int, str]]:
    """The failed jobs that hold up ordered limits, with the limits' names."""
    yield query("pin_plans")
    found = yield query(
        "failed_line_heads", first=prefix, last=prefix + _LAST_CHARACTER, count=MAX_LIMITS_READ
    )
    return {head: identity.rpartition(SEPARATOR)[2] for identity, head in found}


def _limits(first: str, last: str, prefix: str, count: int) -> Op[list[LimitInfo]]:
    yield query("pin_plans")
    found = yield query(
        "limits_between", first=first, last=last, prefix=prefix, count=count, most=MAX_BLOCKED_COUNTED
    )
    return [info_of(*row) for row in found]
