"""Per-tenant quotas on requests a second, on waiting jobs and on how often a schedule fires."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from oarlock.client.schedules import check_interval, parse_rule
from oarlock.server.errors import HttpError
from oarlock.server.settings import EVERY_TENANT

# How long a count of waiting jobs is used. It misses the jobs that other servers and producers add.
RECOUNT_INTERVAL = 1.0


def quota_of(quotas: Mapping[str, int], tenant: str) -> int | None:
    return quotas.get(tenant, quotas.get(EVERY_TENANT)) if tenant else None


def check_waiting(waiting: int, jobs: int, most: int, *, retry_after: float | None = None) -> None:
    if waiting + jobs > most:
        message = f"{jobs} more would be over this tenant's quota of {most} waiting jobs"
        raise HttpError(429, message, retry_after=retry_after)


def check_rule(intervals: Mapping[str, int], tenant: str | None, rule: str, tz: str) -> None:
    """Refuse a rule that fires too often. `tenant` is the caller's, so an operator has no minimum."""
    check_interval(parse_rule(rule, tz), quota_of(intervals, tenant or ""))


class RequestRates:
    """A token bucket for each tenant, which holds one second's worth."""

    def __init__(self, per_second: Mapping[str, int]) -> None:
        self._per_second = per_second
        self._buckets: dict[str, tuple[float, float]] = {}

    def spend(self, tenant: str) -> None:
        if (rate := quota_of(self._per_second, tenant)) is None:
            return
        now = time.monotonic()
        tokens, counted_at = self._buckets.get(tenant, (rate, now))
        tokens = min(rate, tokens + (now - counted_at) * rate)
        if tokens < 1:
            message = f"over this tenant's quota of {rate} requests a second"
            raise HttpError(429, message, retry_after=(1 - tokens) / rate)
        self._buckets[tenant] = tokens - 1, now


@dataclass
class _Backlog:
    # The last count plus the jobs reserved here since, so this server's own requests cannot exceed the quota.
    estimate: int = 0
    uncommitted: int = 0
    counted_at: float = -math.inf
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class WaitingJobs:
    def __init__(self, most: Mapping[str, int], count: Callable[[str, int], Awaitable[int]]) -> None:
        self._most = most
        self._count = count
        self._backlogs: defaultdict[str, _Backlog] = defaultdict(_Backlog)

    @asynccontextmanager
    async def reserve(self, tenant: str, jobs: int) -> AsyncIterator[None]:
        """Count `jobs` against the tenant's quota while the block enqueues them, or raise a 429."""
        if (most := quota_of(self._most, tenant)) is None:
            yield
            return
        backlog, arrived_at = self._backlogs[tenant], time.monotonic()
        async with backlog.lock:
            stale = arrived_at - backlog.counted_at > RECOUNT_INTERVAL
            if stale or (backlog.estimate + jobs > most and backlog.counted_at < arrived_at):
                asked_at, uncommitted = time.monotonic(), backlog.uncommitted
                backlog.estimate = uncommitted + await self._count(tenant, most)
                backlog.counted_at = asked_at
            check_waiting(backlog.estimate, jobs, most, retry_after=RECOUNT_INTERVAL)
            backlog.estimate += jobs
            backlog.uncommitted += jobs
        try:
            yield
        finally:
            backlog.uncommitted -= jobs
