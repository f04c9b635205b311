"""Reading limits and the jobs that they block, a bounded number at a time."""

from collections import Counter

import msgspec

from oarlock.model.limits import SEPARATOR, Bound
from oarlock.model.records import LimitInfo
from oarlock.store.database.operation import Op, column, query
from oarlock.store.flow import limiters

# The jobs behind a limit are counted up to this.
MAX_BLOCKED_COUNTED = 1000
MAX_LIMITS_READ = 2000
_LAST_CHARACTER = "\U0010ffff"


def limit(identity: str) -> Op[LimitInfo | None]:
    found = yield from _limits(identity, identity, 1)
    return found[0] if found else None


def limits(prefix: str, start: str, count: int) -> Op[list[LimitInfo]]:
    """The limits whose identities have the prefix, in order of identity, from `start` on."""
    return _limits(max(prefix, start), prefix + _LAST_CHARACTER, count)


def failed_line_heads(prefix: str) -> Op[dict[int, str]]:
    """The failed jobs that hold up ordered limits, with the limits' names."""
    yield query("pin_plans")
    found = yield query(
        "failed_line_heads", first=prefix, last=prefix + _LAST_CHARACTER, count=MAX_LIMITS_READ
    )
    return {head: identity.rpartition(SEPARATOR)[2] for identity, head in found}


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
        lanes = yield from column("lanes_behind_limit", id=limiter.id, count=MAX_BLOCKED_COUNTED)
        blocked = (
            (yield query("count_in_lanes", lanes=lanes, count=MAX_BLOCKED_COUNTED))[0][0] if lanes else 0
        )
        owner, _, name = limiter.id.rpartition(SEPARATOR)
        bound = limiter.effective(limiter.declared or Bound(name))
        use = {"running": running[limiter.id], "blocked": blocked, "head": heads[limiter.id]}
        fields = msgspec.structs.asdict(bound) | use | {"overridden": limiter.override is not None}
        described.append(msgspec.convert(fields | {"tenant": owner or None}, LimitInfo))
    return described
