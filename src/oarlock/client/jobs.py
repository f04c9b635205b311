"""`app.jobs`: finding jobs, and changing them singly or in bulk."""

import asyncio
import builtins
import time
from collections.abc import Collection, Mapping
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

from oarlock.client.job import Job
from oarlock.model import checks
from oarlock.model.errors import DatabaseUnavailable, InvalidJob
from oarlock.model.options import Settings
from oarlock.model.records import FINAL_STATES, WAITING_STATES, JobFilter, JobInfo
from oarlock.store.database.database import DEFAULT_TIMEOUT
from oarlock.store.database.operation import Op
from oarlock.store.jobs import controls, dead_letters
from oarlock.store.jobs.controls import Change
from oarlock.store.jobs.selection import MAX_ID, Selection
from oarlock.store.reports import job_reads, job_search

if TYPE_CHECKING:
    from oarlock.app import App

BATCH = 500
MAX_LISTED = 10_000


class Jobs:
    """A bulk change goes through the matching jobs in batches, oldest first, and gives how many it changed.

    With `dry_run` it changes nothing, and gives how many it would.
    """

    def __init__(self, app: "App") -> None:
        self._app = app

    def handle(self, job_id: int) -> Job[Any]:
        """The handle on a job whose id you kept."""
        return Job(self._app, checks.integer("a job id", job_id, 1, MAX_ID), created=False)

    def find(self, key: str, *, tenant: str | None = None) -> Job[Any] | None:
        """The unfinished job that holds a key: the waiting one, if there is also one running."""
        return self._app._database.run(self._holder(key, tenant))

    async def afind(self, key: str, *, tenant: str | None = None) -> Job[Any] | None:
        return await self._app._database.arun(self._holder(key, tenant))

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
        return self._app._database.run(job_search.count(Selection(filters)))

    async def acount(self, **filters: Unpack[JobFilter]) -> int:
        return await self._app._database.arun(job_search.count(Selection(filters)))

    def cancel(self, *, dry_run: bool = False, **filters: Unpack[JobFilter]) -> int:
        return self._change(controls.cancel, _select(filters, [*WAITING_STATES, "running"]), dry_run)

    async def acancel(self, *, dry_run: bool = False, **filters: Unpack[JobFilter]) -> int:
        return await asyncio.to_thread(self.cancel, dry_run=dry_run, **filters)

    def retry(self, *, dry_run: bool = False, **filters: Unpack[JobFilter]) -> int:
        """Run failed jobs again. Cancelled and scheduled ones too, if `ids` or `state` selects them."""
        named = filters.get("ids") is not None or filters.get("state") is not None
        selection = _select(filters, ["failed", "cancelled", "scheduled"] if named else ["failed"])
        selection.add("replayed", False)
        if dry_run:
            return self._app._database.run(job_search.count(selection))
        # It takes keys before it locks jobs, as producers do, so the jobs cannot be locked for it.
        return self._in_batches(partial(controls.retry_selected, selection), selection)

    async def aretry(self, *, dry_run: bool = False, **filters: Unpack[JobFilter]) -> int:
        return await asyncio.to_thread(self.retry, dry_run=dry_run, **filters)

    def delete(self, *, dry_run: bool = False, **filters: Unpack[JobFilter]) -> int:
        """Delete jobs and their records. Running jobs are left alone."""
        return self._change(controls.delete, _select(filters, [*WAITING_STATES, *FINAL_STATES]), dry_run)

    async def adelete(self, *, dry_run: bool = False, **filters: Unpack[JobFilter]) -> int:
        return await asyncio.to_thread(self.delete, dry_run=dry_run, **filters)

    def update(
        self,
        *,
        args: Mapping[str, Any] | None = None,
        priority: int | None = None,
        delay: checks.Duration | None = None,
        run_at: datetime | None = None,
        dry_run: bool = False,
        **filters: Unpack[JobFilter],
    ) -> int:
        """Give jobs that have not started other arguments, another priority or another time."""
        given = Settings().overridden({"priority": priority, "delay": delay, "run_at": run_at}).values
        if args is None and not given:
            raise InvalidJob("give args, priority, delay or run_at to say what to change")
        selection, stored = _select(filters, WAITING_STATES), None
        selection.conditions.append("{@is_editable}")
        if args is not None:
            selection.conditions.append("not ({@is_workflow})")  # whose arguments are its graph
            for (task,) in self._app._database.run(selection.select("distinct task")):
                stored = self._app.bind(task, args)._args  # refuses what a declared task could not take
        change = partial(
            controls.update,
            args=stored,
            priority=priority,
            delay=given.get("delay"),
            run_at=given.get("run_at"),
        )
        return self._change(change, selection, dry_run)

    async def aupdate(
        self,
        *,
        args: Mapping[str, Any] | None = None,
        priority: int | None = None,
        delay: checks.Duration | None = None,
        run_at: datetime | None = None,
        dry_run: bool = False,
        **filters: Unpack[JobFilter],
    ) -> int:
        return await asyncio.to_thread(
            self.update, args=args, priority=priority, delay=delay, run_at=run_at, dry_run=dry_run, **filters
        )

    def replay(self, *, to: str | None = None, dry_run: bool = False, **filters: Unpack[JobFilter]) -> int:
        """Enqueue a new job for each failed one, in its queue or in `to`. A job is replayed only once."""
        selection = _select(filters, ["failed"])
        selection.add("replayed", False)
        return self._change(partial(dead_letters.replay, to=_destination(to)), selection, dry_run)

    async def areplay(
        self, *, to: str | None = None, dry_run: bool = False, **filters: Unpack[JobFilter]
    ) -> int:
        return await asyncio.to_thread(self.replay, to=to, dry_run=dry_run, **filters)

    def redrive(self, *, to: str | None = None, dry_run: bool = False, **filters: Unpack[JobFilter]) -> int:
        """Move the copies that wait in a dead-letter queue back to where they failed, or to `to`."""
        selection, to = _select(filters, WAITING_STATES), _destination(to)
        selection.conditions.append("{@is_dead_letter_copy}")
        if dry_run:
            return self._in_batches(partial(dead_letters.preview_redrive, selection), selection)
        return self._change(partial(dead_letters.redrive, to=to), selection, dry_run=False)

    async def aredrive(
        self, *, to: str | None = None, dry_run: bool = False, **filters: Unpack[JobFilter]
    ) -> int:
        return await asyncio.to_thread(self.redrive, to=to, dry_run=dry_run, **filters)

    def fail_unknown(self, *, dry_run: bool = False, **filters: Unpack[JobFilter]) -> int:
        """Fail the waiting jobs of a `task` that no longer exists. Refused while a live worker has it."""
        task = filters.get("task")
        if task is None:
            raise InvalidJob("give the task that no longer exists")
        selection = _select(filters, WAITING_STATES)
        for worker in self._app.workers.list():
            if worker.alive and task in worker.tasks:
                raise InvalidJob(f"{task} is not unknown: worker {worker.id} on {worker.host} declares it")
        return self._change(dead_letters.fail_unknown, selection, dry_run)

    async def afail_unknown(self, *, dry_run: bool = False, **filters: Unpack[JobFilter]) -> int:
        return await asyncio.to_thread(self.fail_unknown, dry_run=dry_run, **filters)

    def _holder(self, key: str, tenant: str | None) -> Op[Job[Any] | None]:
        job_id = yield from job_reads.holder_of(
            checks.key("key", key), tenant and checks.name("tenant", tenant)
        )
        return None if job_id is None else self.handle(job_id)

    def _change(self, change: Change, selection: Selection, dry_run: bool) -> int:
        if dry_run:
            return self._app._database.run(job_search.count(selection))
        return self._in_batches(partial(controls.if_selected, change, selection), selection)

    def _in_batches(self, change: Change, selection: Selection) -> int:
        database = self._app._database
        # Jobs enqueued from now on are not meant, or a busy queue would never let this end.
        newest = database.run(job_reads.newest_id())
        changed, after = 0, -MAX_ID
        while ids := [i for i in database.run(job_search.ids_after(selection, after, BATCH)) if i <= newest]:
            after, deadline = ids[-1], time.monotonic() + DEFAULT_TIMEOUT
            while ids:
                done, ids = database.run(change(ids))
                changed += len(done)
                if ids and time.monotonic() > deadline:
                    raise DatabaseUnavailable(f"job {ids[0]} stayed locked by another transaction")
                if ids:
                    time.sleep(0.02)
        return changed


def _select(filters: Mapping[str, Any], states: Collection[str]) -> Selection:
    if all(value is None for value in filters.values()):
        raise InvalidJob("give at least one filter, such as state=, to say which jobs you mean")
    selection = Selection(filters)
    selection.add("state", states)
    return selection


def _destination(queue: str | None) -> str | None:
    return None if queue is None else checks.name("to", queue)


def _page(filters: Mapping[str, Any], limit: int, before: int | None) -> Op[list[JobInfo]]:
    before = MAX_ID if before is None else checks.integer("before", before, 0, MAX_ID)
    return job_search.newest(Selection(filters), checks.integer("limit", limit, 1, MAX_LISTED), before)
