"""The state of the queues, for pages and scrapes that ask again and again."""

import threading
import time
from collections import OrderedDict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field

from oarlock.model.errors import DatabaseUnavailable
from oarlock.model.records import QueueInfo
from oarlock.store.database.database import BACKGROUND_TIMEOUT, Database
from oarlock.store.reports import depths, queue_reads
from oarlock.store.reports.depths import Depths

# A count that takes less than this is made afresh each time.
CHEAP = 0.05
# A dearer one is followed by this many times its own length of rest, up to the limit.
REST_FACTOR = 20
MAX_REST = 60.0
# For this long after the rest, it is still the answer while the next is being made.
GRACE = 20.0
MAX_TENANTS = 1000


@dataclass
class _Memory:
    counting: threading.Lock = field(default_factory=threading.Lock)
    last: Depths | None = None
    fresh_until: float = 0.0
    usable_until: float = 0.0
    last_cost: float = 0.0


class QueueStats:
    """Reuses counts that were dear, so that no number of readers takes much of the database's time.

    Pauses and workers are always current. Safe to share between threads.
    """

    def __init__(self, database: Database, budget: int = depths.QUICK) -> None:
        self._database = database
        self._budget = budget
        self._memories: OrderedDict[str | None, _Memory] = OrderedDict()
        self._lock = threading.Lock()

    def queues(self, tenant: str | None = None, also: Collection[str] = ()) -> list[QueueInfo]:
        """Blocks. A count means "at least" if its state is in `capped`. `also` is listed even if empty."""
        return self._database.run(
            queue_reads.describe_queues(self._depths(tenant), tenant, also), timeout=BACKGROUND_TIMEOUT
        )

    def _depths(self, tenant: str | None) -> Depths:
        with self._lock:
            memory = self._memories[tenant] = self._memories.pop(tenant, _Memory())
            if len(self._memories) > MAX_TENANTS:
                self._memories.popitem(last=False)
        if memory.last and time.monotonic() < memory.usable_until:
            if time.monotonic() > memory.fresh_until and memory.counting.acquire(blocking=False):
                threading.Thread(target=self._recount, args=(memory, tenant), daemon=True).start()
            return memory.last
        with memory.counting:
            if memory.last and time.monotonic() < memory.usable_until:
                return memory.last
            return self._count(memory, tenant)

    def _recount(self, memory: _Memory, tenant: str | None) -> None:
        try:
            with suppress(DatabaseUnavailable):  # a reader meets it once the last count is too old
                self._count(memory, tenant)
        finally:
            memory.counting.release()

    def _count(self, memory: _Memory, tenant: str | None) -> Depths:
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
        # A small count is slow only by accident, unless dead rows make it so every time.
        dear = min(cost, cost if counted.jobs.total() >= 10_000 else memory.last_cost) >= CHEAP
        memory.last, memory.last_cost = counted, cost
        memory.fresh_until = ended + min(cost * REST_FACTOR, MAX_REST)
        memory.usable_until = memory.fresh_until + GRACE if dear else 0.0
        return counted
