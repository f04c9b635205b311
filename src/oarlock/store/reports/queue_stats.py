"""Cached queue depths, for dashboard pages, API calls and metrics scrapes that repeat often."""

import threading
import time
from collections import OrderedDict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field

from oarlock.background import start_thread
from oarlock.model.errors import DatabaseUnavailable
from oarlock.model.records import QueueInfo
from oarlock.store.database.database import BACKGROUND_TIMEOUT, Database
from oarlock.store.reports import depths, queue_reads
from oarlock.store.reports.depths import Depths

# A count that is quicker than this is not cached.
CHEAP_SECONDS = 0.05
# A slower count stays fresh for `REST_FACTOR` times its own duration, up to `MAX_REST` seconds.
REST_FACTOR = 20
MAX_REST = 60.0
# For this long after it stops being fresh, a count is still served while a thread makes the next.
GRACE = 20.0
MAX_TENANTS = 1000


@dataclass
class _CachedCount:
    counting: threading.Lock = field(default_factory=threading.Lock)
    last: Depths | None = None
    fresh_until: float = 0.0
    usable_until: float = 0.0
    last_cost: float = 0.0


class QueueStats:
    """Caches expensive counts, so that no number of readers takes much of the database's time.

    Pauses and workers are never cached. Safe to share between threads.
    """

    def __init__(self, database: Database, budget: int = depths.QUICK) -> None:
        self._database = database
        self._budget = budget
        self._cache: OrderedDict[str | None, _CachedCount] = OrderedDict()
        self._lock = threading.Lock()

    def queues(self, tenant: str | None = None, also: Collection[str] = ()) -> list[QueueInfo]:
        """Blocks. A count is a lower bound if its state is in `capped`. `also` is listed even if empty."""
        return self._database.run(
            queue_reads.describe_queues(self._depths(tenant), tenant, also), timeout=BACKGROUND_TIMEOUT
        )

    def _depths(self, tenant: str | None) -> Depths:
        with self._lock:
            cached = self._cache[tenant] = self._cache.pop(tenant, _CachedCount())
            if len(self._cache) > MAX_TENANTS:
                self._cache.popitem(last=False)
        if cached.last and time.monotonic() < cached.usable_until:
            if time.monotonic() > cached.fresh_until and cached.counting.acquire(blocking=False):
                start_thread("recount", lambda: self._recount(cached, tenant))
            return cached.last
        with cached.counting:
            if cached.last and time.monotonic() < cached.usable_until:
                return cached.last
            return self._count(cached, tenant)

    def _recount(self, cached: _CachedCount, tenant: str | None) -> None:
        try:
            with suppress(DatabaseUnavailable):  # readers get the error themselves after `usable_until`
                self._count(cached, tenant)
        finally:
            cached.counting.release()

    def _count(self, cached: _CachedCount, tenant: str | None) -> Depths:
        self._database.ensure_schema(BACKGROUND_TIMEOUT)
        began = time.monotonic()
        try:
            counted = self._database.run(depths.count(tenant, self._budget), timeout=BACKGROUND_TIMEOUT)
        except DatabaseUnavailable:
            if self._budget <= depths.QUICK:
                raise
            # It may have been a statement timeout, and lower caps are better than no figures.
            counted = self._database.run(depths.count(tenant, depths.QUICK), timeout=BACKGROUND_TIMEOUT)
        ended = time.monotonic()
        cost = ended - began
        # One slow count of few jobs is an accident. Two in a row mean dead rows, and are worth caching.
        expensive = min(cost, cost if counted.jobs.total() >= 10_000 else cached.last_cost) >= CHEAP_SECONDS
        cached.last, cached.last_cost = counted, cost
        cached.fresh_until = ended + min(cost * REST_FACTOR, MAX_REST)
        cached.usable_until = cached.fresh_until + GRACE if expensive else 0.0
        return counted
