"""`app.jobs`: finding jobs, and changing them singly or in bulk."""

import asyncio
import builtins
import time
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, Unpack

from oarlock import checks
from oarlock.errors import DatabaseUnavailable, InvalidJob
from oarlock.job import Job
from oarlock.records import FINAL_STATES, JobFilter, JobInfo
from oarlock.store import controls, reads
from oarlock.store.controls import Changed
from oarlock.store.database import DEFAULT_TIMEOUT
from oarlock.store.operation import Op
from oarlock.store.reads import MAX_ID, Selection

if TYPE_CHECKING:
    from oarlock.app import App

BATCH = 500
MAX_LISTED = 10_000
_WAITING = ("scheduled", "ready", "blocked")


class Jobs:
    """A bulk change goes through the matching jobs in batches, oldest first, and gives how many it changed.

    With `dry_run` it changes nothing, and gives how many it would.
    """

    def __init__(self, app: "App") -> None:
        self._app = app

    def handle(self, job_id: int) -> Job[Any]:
        """The handle on a job whose id you kept."""
        return Job(self._app, checks.integer("a job id", job_id, 1, MAX_ID), created=False)

    def list(
        self, *, limit: int = 100, before: int | None = None, **filters: Unpack[JobFilter]
    ) -> list[JobInfo]:
        """The newest matching jobs. For the next page, pass the last id as `before`."""
        return self._app._database.run(_page(filters, limit, before))

    async def alist(
        self, *, limit: int = 100, before: int | None = None, **filters: Unpack[JobFilter]
    ) -> builtins.list[JobInfo]:
        return await self._app._database.arun(_page(filters, limit, before))

    def count(self, **filters: Unpack[JobFilter]) -> int:
        return self._app._database.run(reads.count(Selection(filters)))

    async def acount(self, **filters: Unpack[JobFilter]) -> int:
        return await self._app._database.arun(reads.count(Selection(filters)))

    def cancel(self, *, dry_run: bool = False, **filters: Unpack[JobFilter]) -> int:
        return self._change(controls.cancel, filters, [*_WAITING, "running"], dry_run)

    async def acancel(self, *, dry_run: bool = False, **filters: Unpack[JobFilter]) -> int:
        return await asyncio.to_thread(self.cancel, dry_run=dry_run, **filters)

    def retry(self, *, dry_run: bool = False, **filters: Unpack[JobFilter]) -> int:
        """Run failed jobs again. Cancelled and scheduled ones too, if `ids` or `state` selects them."""
        named = filters.get("ids") is not None or filters.get("state") is not None
        states = ["failed", "cancelled", "scheduled"] if named else ["failed"]
        return self._change(controls.retry, filters, states, dry_run)

    async def aretry(self, *, dry_run: bool = False, **filters: Unpack[JobFilter]) -> int:
        return await asyncio.to_thread(self.retry, dry_run=dry_run, **filters)

    def delete(self, *, dry_run: bool = False, **filters: Unpack[JobFilter]) -> int:
        """Delete jobs and their records. Running jobs are left alone."""
        return self._change(controls.delete, filters, [*_WAITING, *FINAL_STATES], dry_run)

    async def adelete(self, *, dry_run: bool = False, **filters: Unpack[JobFilter]) -> int:
        return await asyncio.to_thread(self.delete, dry_run=dry_run, **filters)

    def _change(
        self,
        change: Callable[[Collection[int]], Op[Changed]],
        filters: Mapping[str, Any],
        states: builtins.list[str],
        dry_run: bool,
    ) -> int:
        if all(value is None for value in filters.values()):
            raise InvalidJob("give at least one filter, such as state=, to say which jobs you mean")
        selection = Selection(filters)
        selection.add("state", states)
        database = self._app._database
        if dry_run:
            return database.run(reads.count(selection))
        # Jobs enqueued from now on are not meant, or a busy queue would never let this end.
        newest = database.run(reads.newest_id())
        changed, after = 0, -MAX_ID
        while ids := [i for i in database.run(reads.ids_after(selection, after, BATCH)) if i <= newest]:
            after, deadline = ids[-1], time.monotonic() + DEFAULT_TIMEOUT
            while ids:
                done, ids = database.run(change(ids))
                changed += len(done)
                if ids and time.monotonic() > deadline:
                    raise DatabaseUnavailable(f"job {ids[0]} stayed locked by another transaction")
                if ids:
                    time.sleep(0.02)
        return changed


def _page(filters: Mapping[str, Any], limit: int, before: int | None) -> Op[list[JobInfo]]:
    before = MAX_ID if before is None else checks.integer("before", before, 0, MAX_ID)
    return reads.jobs(Selection(filters), checks.integer("limit", limit, 1, MAX_LISTED), before)
