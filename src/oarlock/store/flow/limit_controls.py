"""What an operator sees of limits, and does to them."""

import msgspec

from oarlock.model.errors import InvalidJob
from oarlock.model.limits import SEPARATOR, Bound
from oarlock.model.records import LimitInfo
from oarlock.store.database import hints
from oarlock.store.database.operation import Op, query, ring
from oarlock.store.flow import limiters
from oarlock.store.flow.limiters import Limiter, Override


def override(limit_id: str, bounds: Override) -> Op[None]:
    limiter = yield from _lock(limit_id)
    if limiter.declared and limiter.declared.ordered and bounds.concurrency not in (None, 1):
        raise InvalidJob(f"{limiter.declared.name} is ordered, so it runs one job at a time")
    yield from _store(limit_id, msgspec.to_builtins(limiter.override or {}) | msgspec.to_builtins(bounds))


def reset(limit_id: str) -> Op[bool]:
    limiter = yield from _lock(limit_id)
    yield from _store(limit_id, None)
    return limiter.override is not None


def describe(prefix: str, tenant: str | None, count: int) -> Op[list[LimitInfo]]:
    where = {"prefix": prefix, "any_tenant": tenant is None, "tenant": tenant or "", "separator": SEPARATOR}
    found = yield query("describe_limiters", **where, count=count)
    described = []
    for *row, running, blocked, head in found:
        limiter = limiters.from_row(*row)
        owner, _, name = limiter.id.rpartition(SEPARATOR)
        bound = msgspec.structs.asdict(limiter.effective(limiter.declared or Bound(name)))
        del bound["shared"]
        described.append(
            LimitInfo(
                **bound,
                tenant=owner or None,
                overridden=limiter.override is not None,
                running=int(running),
                blocked=int(blocked),
                head=head,
            )
        )
    return described


def _lock(limit_id: str) -> Op[Limiter]:
    return limiters.from_row(*(yield query("await_limiter", id=limit_id))[0])


def _store(limit_id: str, bounds: dict[str, float] | None) -> Op[None]:
    yield query("override_limiter", id=limit_id, override=bounds and msgspec.json.encode(bounds).decode())
    yield from hints.leave(("limit", limit_id))
    yield from ring("work")
