"""`app.tenants`: pausing a tenant in every queue, and erasing one."""

import asyncio
import time
from collections.abc import Callable
from datetime import datetime
from functools import partial

from oarlock.client import queues
from oarlock.client.client import Manager
from oarlock.model import checks
from oarlock.model.errors import DatabaseUnavailable
from oarlock.store.database.database import DEFAULT_TIMEOUT
from oarlock.store.database.operation import Op, rows
from oarlock.store.flow import limits, pauses
from oarlock.store.jobs import erasure
from oarlock.store.jobs.erasure import Erasure
from oarlock.store.reports import rollups
from oarlock.telemetry import meter

# How long running jobs get to stop. One that runs on is deleted all the same, and can then save nothing.
STOP_SECONDS = 3.0
_POLL_INTERVAL = 0.05
_SPANS = [grid.span for grid in rollups.GRIDS.values()]


class Tenants(Manager):
    def pause(
        self, name: str, *, duration: checks.Duration | None = None, until: datetime | None = None
    ) -> bool:
        """As `queues.pause`, for the tenant's jobs in every queue."""
        return self._database.run(queues.pause("", checks.name("tenant", name), duration, until))

    async def apause(
        self, name: str, *, duration: checks.Duration | None = None, until: datetime | None = None
    ) -> bool:
        return await self._database.arun(queues.pause("", checks.name("tenant", name), duration, until))

    def resume(self, name: str) -> bool:
        """Lift what `pause` did. The tenant's pauses in single queues stay."""
        return self._database.run(pauses.resume("", checks.name("tenant", name)))

    async def aresume(self, name: str) -> bool:
        return await self._database.arun(pauses.resume("", checks.name("tenant", name)))

    def erase(self, name: str, *, dry_run: bool = False) -> Erasure:
        """Delete the tenant's jobs in every state, and all else that names it. No undo runs.

        If it is interrupted, call it again.
        """
        run, tenant = self._database.run, checks.name("tenant", name)
        stock = run(erasure.take_stock(tenant, _SPANS))
        if dry_run:
            return stock
        run(erasure.stop_producing(tenant))
        # When workers will have saved their counts of the tenant's last jobs, which must be deleted too.
        counted_at = time.monotonic()
        if stock.jobs.get("running") or run(
            rows("tenant_ended_lately", tenant=tenant, seconds=meter.INTERVAL)
        ):
            counted_at += meter.INTERVAL + 0.5
        self._delete_all(partial(erasure.delete_live, tenant, running=False))
        deadline = time.monotonic() + STOP_SECONDS
        while run(erasure.ask_to_stop(tenant)) and time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL)
            counted_at = time.monotonic() + meter.INTERVAL + 0.5
        self._delete_all(partial(erasure.delete_live, tenant, running=True))
        self._delete_all(partial(erasure.delete_live, tenant, running=False))  # enqueued by running jobs
        self._delete_all(partial(erasure.delete_ended, tenant))
        if run(rows("live_workers")):
            time.sleep(max(counted_at - time.monotonic(), 0))
        # A hint or a tally can name several tenants and so cannot be deleted. Processing it removes it.
        while run(limits.wake(0), single=True) or run(rollups.save({}, {})):
            pass
        run(erasure.delete_the_rest(tenant, _SPANS))
        run(erasure.announce_latecomers(tenant))
        return stock

    async def aerase(self, name: str, *, dry_run: bool = False) -> Erasure:
        return await asyncio.to_thread(self.erase, name, dry_run=dry_run)

    def _delete_all(self, delete_some: Callable[[], Op[tuple[int, int]]]) -> None:
        deadline = time.monotonic() + DEFAULT_TIMEOUT
        while True:
            met, deleted = self._database.run(delete_some())
            if met == deleted < erasure.BATCH:
                return
            if deleted:
                deadline = time.monotonic() + DEFAULT_TIMEOUT
            elif time.monotonic() > deadline:
                raise DatabaseUnavailable(f"{met} of the tenant's jobs stayed locked by another transaction")
            else:
                time.sleep(_POLL_INTERVAL)
