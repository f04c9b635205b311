"""Reading limits and the jobs that they block, a bounded number at a time."""

from oarlock.model.limits import SEPARATOR
from oarlock.model.records import LimitInfo
from oarlock.store.database.operation import Op, query
from oarlock.store.flow.limits import info_of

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
    return [
        info_of(*row)
        for row in (
            yield query("limits_between", first=first, last=last, count=count, most=MAX_BLOCKED_COUNTED)
        )
    ]
