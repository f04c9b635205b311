"""Limits outside the claim: giving places back by hint, auditing the counters, and what operators do.

A claim checks and counts limits: see `claim_from_lanes` in each database's folder. A limit's row is locked
only within one statement, so a transaction that may stay open leaves a hint, which `wake` acts on.
"""

import logging
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from oarlock.model.errors import InvalidJob
from oarlock.model.limits import SEPARATOR, Bound, Override, bounds_by_identity, load_bound
from oarlock.model.records import LimitInfo
from oarlock.store.database import hints
from oarlock.store.database.operation import Op, dialect, notify, query

log = logging.getLogger("oarlock")

BATCH = 1000
# An idle limit keeps its row this long. Under an old snapshot, looking for a row that is gone would read
# every version that it ever had.
LINGER = 10.0
MAX_FORGOTTEN = 500_000


class Release(NamedTuple):
    """Jobs of one claim that no longer run under a limit. The `unstarted` ones give their rate back too."""

    limit_id: str
    claimed_at: float
    jobs: int
    unstarted: int


decode_releases = msgspec.json.Decoder(list[Release]).decode


def release_hints(
    stopped: Iterable[tuple[str, str | None, float | None]], keeping: str | None = None
) -> list[hints.Hint]:
    """For jobs that stop running, as (tenant, flow, when it was claimed if it never started).

    The limits of the flow `keeping` are not released.
    """
    counts = Counter(
        (limit_id, claimed_at)
        for tenant, flow, claimed_at in stopped
        for limit_id in bounds_by_identity(flow, tenant)
        if limit_id not in bounds_by_identity(keeping, tenant)
    )
    return _as_hints([Release(i, at or 0, jobs, jobs if at else 0) for (i, at), jobs in counts.items()])


def wake(since: float) -> Op[bool]:
    """Act on due `release` and `limit` hints, in one procedure. Says whether there may be more."""
    return (yield from (yield from dialect()).wake_limits(since, BATCH))


def forget_idle() -> Op[None]:
    """Like `audit` it reads all of `limiter`, as an index for it would cost every claim and every finish."""
    if (yield query("any_idle_limit", linger=LINGER)):  # so that an idle SQLite worker takes no write lock
        yield query("forget_idle_limits", linger=LINGER, count=MAX_FORGOTTEN)


def miscounts() -> Op[dict[str, int]]:
    """By how much each limit's counter exceeds the jobs that it stands for."""
    excess: Counter[str] = Counter()
    for kind, text, tenant, count in (yield query("limit_counts")):
        if kind == "counter":
            excess[text] += count
        elif kind == "jobs":
            excess.subtract(dict.fromkeys(bounds_by_identity(text, tenant), count))
        else:
            for release in decode_releases(text):
                excess[release.limit_id] -= release.jobs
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


def override(limit_id: str, bounds: Override) -> Op[None]:
    declared, earlier = yield from _lock(limit_id)
    if declared and declared.ordered and bounds.concurrency not in (None, 1):
        raise InvalidJob(f"{declared.name} is ordered, so it runs one job at a time")
    fields = msgspec.json.decode(earlier or "{}") | msgspec.to_builtins(bounds)
    yield from _store(limit_id, msgspec.json.encode(fields).decode())


def reset(limit_id: str) -> Op[bool]:
    _, earlier = yield from _lock(limit_id)
    if earlier:
        yield from _store(limit_id, None)
    return earlier is not None


def describe(prefix: str, tenant: str | None, count: int) -> Op[list[LimitInfo]]:
    where = {"prefix": prefix, "any_tenant": tenant is None, "tenant": tenant or "", "separator": SEPARATOR}
    return [info_of(*row) for row in (yield query("describe_limits", **where, count=count))]


def info_of(
    limit_id: str, bound: str | None, override: str | None, running: int, head: int | None, blocked: int
) -> LimitInfo:
    owner, _, name = limit_id.rpartition(SEPARATOR)
    fields = msgspec.structs.asdict((load_bound(bound) if bound else Bound(name)).overridden(override))
    del fields["shared"]
    return LimitInfo(
        **fields, tenant=owner or None, overridden=bool(override), running=running, blocked=blocked, head=head
    )


def _as_hints(releases: list[Release]) -> list[hints.Hint]:
    return [("release", msgspec.json.encode(releases).decode())] if releases else []


def _lock(limit_id: str) -> Op[tuple[Bound | None, str | None]]:
    for bound, override in (yield query("lock_limit", id=limit_id)):
        return load_bound(bound) if bound else None, override
    return None, None


def _store(limit_id: str, override: str | None) -> Op[None]:
    if not (yield query("override_limit", id=limit_id, override=override)):
        yield query("add_overridden_limit", id=limit_id, override=override)
    yield from hints.leave(("limit", limit_id))
    yield from notify("work")
