"""Limits outside the claim: giving places back by hint, auditing the counters, and what operators do.

A claim checks and counts limits: see `claim_from_lanes` in each database's folder. A limit's row is locked
only within one statement, so a transaction that may stay open leaves a hint, which `wake` acts on.
"""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

import msgspec

from oarlock.model.checks import LATEST_TIMESTAMP
from oarlock.model.errors import InvalidJob
from oarlock.model.limits import SEPARATOR, Bound, Override, bounds_by_identity, load_bound
from oarlock.model.records import LimitInfo, moment
from oarlock.store.database import hints
from oarlock.store.database.operation import Op, column, dialect, notify, now, query

log = logging.getLogger("oarlock")

BATCH = 1000
# An idle limit keeps its row this long. Under an old snapshot, looking for a row that is gone would read
# every version that it ever had.
LINGER = 10.0
# By then the hint that should have opened a limit's lanes is overdue.
STALLED_AFTER = 5.0
MAX_FORGOTTEN = 500_000
MAX_JOBS_SEARCHED = 50_000
# The `paused_until` of a pause that has no end.
FOR_GOOD = float(LATEST_TIMESTAMP)


class _Row(NamedTuple):
    id: str
    bound: str | None = None
    override: str | None = None
    paused_until: float = 0.0


class Release(NamedTuple):
    """The `cost` of jobs of one claim that no longer run under a limit, and the `refund` to its rate."""

    limit_id: str
    claimed_at: float
    cost: int
    refund: int


decode_releases = msgspec.json.Decoder(list[Release]).decode


def release_hints(
    stopped: Iterable[tuple[str, str | None, float | None]], keeping: str | None = None
) -> list[hints.Hint]:
    """For jobs that stop running, as (tenant, flow, when it was claimed if it never started).

    What the flow `keeping` costs is not released.
    """
    costs: Counter[tuple[str, float | None]] = Counter()
    for tenant, flow, claimed_at in stopped:
        for limit_id, bound in bounds_by_identity(flow, tenant).items():
            kept = bounds_by_identity(keeping, tenant).get(limit_id)
            if not kept or kept.cost < bound.cost:
                costs[limit_id, claimed_at] += bound.cost - (kept.cost if kept else 0)
    return _as_hints([Release(i, at or 0, cost, cost if at else 0) for (i, at), cost in costs.items()])


def correction_hints(
    tenant: str, flow: str | None, claimed_at: float, name: str, used: int, counted: int | None = None
) -> list[hints.Hint]:
    """For a running job that `used` another amount of a rate than was `counted`, at first its cost."""
    for limit_id, bound in bounds_by_identity(flow, tenant).items():
        if bound.name == name:
            return _as_hints(
                [Release(limit_id, claimed_at, 0, (bound.cost if counted is None else counted) - used)]
            )
    raise InvalidJob(
        f"the job is not running under a limit named {name!r}. A step's limit is held only inside that step"
    )


def wake(since: float) -> Op[bool]:
    """Act on due `release` and `limit` hints, in one procedure. Says whether there may be more."""
    return (yield from (yield from dialect()).wake_limits(since, BATCH))


def forget_idle() -> Op[None]:
    """Delete idle limits' rows. It reads all of `limiter`, as an index would slow every claim and finish."""
    if (yield query("any_idle_limit", linger=LINGER)):  # so that an idle SQLite worker takes no write lock
        yield query("forget_idle_limits", linger=LINGER, count=MAX_FORGOTTEN)


def wake_stalled() -> Op[None]:
    """Wake unused limits that keep lanes closed with no hint due, as a step back of the clock may cause."""
    if stalled := (yield from column("stalled_limits", grace=STALLED_AFTER, count=BATCH)):
        log.warning(
            "Waking %d limits that hold jobs back for no reason, such as %r", len(stalled), stalled[0]
        )
        yield from hints.leave(*(("limit", limit_id) for limit_id in stalled))
        yield from notify("work")


def miscounts() -> Op[dict[str, int]]:
    """For each miscounted limit, its counter less the cost of its running jobs and pending releases."""
    excess: Counter[str] = Counter()
    for kind, text, tenant, count in (yield query("limit_counts")):
        if kind == "counter":
            excess[text] += count
        elif kind == "jobs":
            excess.subtract({i: count * bound.cost for i, bound in bounds_by_identity(text, tenant).items()})
        else:
            for release in decode_releases(text):
                excess[release.limit_id] -= release.cost
    return {limit_id: count for limit_id, count in excess.items() if count}


def audit() -> Op[None]:
    """Correct the counters that a worker of version 1, or a row deleted by hand, has left wrong."""
    if not (yield query("any_limit_in_use")) or not (yield from miscounts()):
        return
    yield query("lock_audit")  # or two auditors would each make the correction
    if excess := (yield from miscounts()):
        log.info("Correcting the count of running jobs of %d limits", len(excess))
        yield from hints.leave(*_as_hints([Release(i, 0, count, 0) for i, count in excess.items()]))
        yield from notify("work")


def override(limit_id: str, bounds: Override) -> Op[bool]:
    """Says whether any job is known to use the limit."""
    row = (yield from _lock([limit_id]))[limit_id]
    if row.bound and load_bound(row.bound).ordered and bounds.concurrency not in (None, 1):
        raise InvalidJob(f"{load_bound(row.bound).name} is ordered, so it runs one job at a time")
    fields = msgspec.json.decode(row.override or "{}") | msgspec.to_builtins(bounds)
    yield from _store(row._replace(override=msgspec.json.encode(fields).decode()))
    return bool(row.bound) or (yield from _is_named_by_a_job(limit_id))


def reset(limit_id: str) -> Op[bool]:
    row = (yield from _lock([limit_id]))[limit_id]
    if row.override:
        yield from _store(row._replace(override=None))
    return row.override is not None


def pause(limit_id: str, until: float | None) -> Op[bool]:
    """Replaces any earlier pause. Says whether any job is known to use the limit."""
    row = (yield from _lock([limit_id]))[limit_id]
    yield from _store(
        row._replace(paused_until=FOR_GOOD if until is None else until), timed=until is not None
    )
    return bool(row.bound) or (yield from _is_named_by_a_job(limit_id))


def extend_pauses(ends: dict[str, float]) -> Op[None]:
    """Pause each limit until its time in `ends`, unless it is already paused for longer."""
    for row in (yield from _lock(ends)).values() if ends else ():
        if ends[row.id] > row.paused_until:
            yield from _store(row._replace(paused_until=ends[row.id]), timed=True)


def resume(limit_id: str) -> Op[bool]:
    row = (yield from _lock([limit_id]))[limit_id]
    if was_paused := row.paused_until > (yield from now()):
        yield from _store(row._replace(paused_until=0))
    return was_paused


def describe(prefix: str, tenant: str | None, count: int) -> Op[list[LimitInfo]]:
    where = {"prefix": prefix, "any_tenant": tenant is None, "tenant": tenant or "", "separator": SEPARATOR}
    return [info_of(*row) for row in (yield query("describe_limits", **where, count=count))]


def info_of(
    limit_id: str,
    stored: str | None,
    override: str | None,
    running: int,
    paused_until: float | None,
    head: int | None,
    blocked: int,
) -> LimitInfo:
    owner, _, name = limit_id.rpartition(SEPARATOR)
    bound = (load_bound(stored) if stored else Bound(name)).overridden(override)
    return LimitInfo(
        **{field: getattr(bound, field) for field in ("name", "concurrency", "rate", "per", "ordered")},
        tenant=owner or None,
        overridden=bool(override),
        running=running,
        blocked=blocked,
        head=head,
        paused=paused_until is not None,
        paused_until=None if paused_until == FOR_GOOD else moment(paused_until),
    )


def _as_hints(releases: list[Release]) -> list[hints.Hint]:
    return [("release", msgspec.json.encode(releases).decode())] if releases else []


def _lock(ids: Collection[str]) -> Op[dict[str, _Row]]:
    found = {row[0]: _Row(*row) for row in (yield query("lock_limits", ids=list(ids)))}
    return {limit_id: found.get(limit_id) or _Row(limit_id) for limit_id in ids}


def _store(row: _Row, *, timed: bool = False) -> Op[None]:
    if not (yield query("change_limit", **row._asdict())):
        yield query("add_limit", **row._asdict())
    yield from hints.leave(
        ("limit", row.id), delay=max(row.paused_until - (yield from now()), 0) if timed else 0
    )
    yield from notify("work")


def _is_named_by_a_job(limit_id: str) -> Op[bool]:
    """Search the newest jobs for a limit whose row has no `bound`, as no recent claim has used it."""
    name = '{"name":' + msgspec.json.encode(limit_id.rpartition(SEPARATOR)[2]).decode() + ","
    pattern = "%" + re.sub(r"[!%_]", r"!\g<0>", name) + "%"
    found = yield query("flows_like", pattern=pattern, count=MAX_JOBS_SEARCHED)
    return any(limit_id in bounds_by_identity(flow, tenant) for flow, tenant in found)
