"""`app.jobs`: finding jobs, and changing them singly or in bulk."""

import builtins
from collections.abc import Mapping
from datetime import datetime
from functools import partial
from typing import Any, Unpack

from oarlock.client import bulk
from oarlock.client.client import Manager
from oarlock.client.job import Job
from oarlock.model import checks
from oarlock.model.checks import MAX_ID
from oarlock.model.errors import InvalidJob
from oarlock.model.options import Settings
from oarlock.model.records import FINAL_STATES, WAITING_STATES, JobFilter, JobInfo
from oarlock.store.database.deadline import to_thread
from oarlock.store.database.operation import Op
from oarlock.store.jobs import controls, dead_letters
from oarlock.store.jobs.selection import Selection
from oarlock.store.reports import job_reads, job_search, retry_obstacles, worker_reads

MAX_LISTED = 10_000


class Jobs(Manager):
    """A bulk change goes through the matching jobs in batches, oldest first, and returns how many it changed.

    With `dry_run` it changes nothing, and returns how many it would.
    """

    def handle(self, job_id: int) -> Job[Any]:
        """The handle on a job whose id you kept."""
        return Job(self._client, checks.integer("a job id", job_id, 1, MAX_ID), created=False)

    def find(self, key: str, *, tenant: str | None = None) -> Job[Any] | None:
        """The unfinished job that holds a key: the waiting one, if there is also one running."""
        return self._database.run(self._holder(key, tenant))

    async def afind(self, key: str, *, tenant: str | None = None) -> Job[Any] | None:
        return await self._database.arun(self._holder(key, tenant))

    def list(
        self, *, limit: int = 100, before: int | None = None, **filters: Unpack[JobFilter]
    ) -> list[JobInfo]:
        """The newest matching jobs. For the next page, pass the last id as `before`."""
        return self._database.run(_page(filters, limit, before))

    async def alist(
        self, *, limit: int = 100, before: int | None = None, **filters: Unpack[JobFilter]
    ) -> builtins.list[JobInfo]:
        return await self._database.arun(_page(filters, limit, before))

    def count(self, **filters: Unpack[JobFilter]) -> int:
        return self._database.run(job_search.count(Selection(filters)))

    async def acount(self, **filters: Unpack[JobFilter]) -> int:
        return await self._database.arun(job_search.count(Selection(filters)))

    def cancel(self, *, dry_run: bool = False, **filters: Unpack[JobFilter]) -> int:
        return bulk.cancel(self._database, filters, dry_run)

    async def acancel(self, *, dry_run: bool = False, **filters: Unpack[JobFilter]) -> int:
        return await to_thread(self.cancel, dry_run=dry_run, **filters)

    def retry(self, *, dry_run: bool = False, **filters: Unpack[JobFilter]) -> int:
        """Run failed jobs again. Cancelled and scheduled ones too, if `ids` or `state` selects them."""
        return bulk.retry(self._database, filters, dry_run)

    async def aretry(self, *, dry_run: bool = False, **filters: Unpack[JobFilter]) -> int:
        return await to_thread(self.retry, dry_run=dry_run, **filters)

    def retry_obstacles(self, **filters: Unpack[JobFilter]) -> dict[int, str]:
        """Why `retry` with these filters leaves jobs as they are, by id, among the oldest 10,000."""
        return self._database.run(retry_obstacles.among(bulk.to_retry(filters), MAX_LISTED))

    async def aretry_obstacles(self, **filters: Unpack[JobFilter]) -> dict[int, str]:
        return await self._database.arun(retry_obstacles.among(bulk.to_retry(filters), MAX_LISTED))

    def delete(self, *, dry_run: bool = False, **filters: Unpack[JobFilter]) -> int:
        """Delete jobs and their records. Running jobs are left alone."""
        return bulk.apply(
            self._database,
            controls.delete,
            bulk.select(filters, [*WAITING_STATES, *FINAL_STATES]),
            "deleted",
            dry_run,
        )

    async def adelete(self, *, dry_run: bool = False, **filters: Unpack[JobFilter]) -> int:
        return await to_thread(self.delete, dry_run=dry_run, **filters)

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
        selection, stored = bulk.select(filters, WAITING_STATES), None
        selection.conditions.append("{@is_editable}")
        if args is not None:
            selection.conditions.append("not ({@is_workflow})")  # a workflow's args hold its graph
            for (task,) in self._database.run(selection.select("distinct task")):
                stored = self._client.bind(task, args)._args  # refuses what a declared task could not take
        change = partial(
            controls.update,
            args=stored,
            priority=priority,
            delay=given.get("delay"),
            run_at=given.get("run_at"),
        )
        return bulk.apply(self._database, change, selection, "edited", dry_run)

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
        return await to_thread(
            self.update, args=args, priority=priority, delay=delay, run_at=run_at, dry_run=dry_run, **filters
        )

    def replay(self, *, to: str | None = None, dry_run: bool = False, **filters: Unpack[JobFilter]) -> int:
        """Enqueue a new job for each failed one, in its queue or in `to`. A job is replayed only once."""
        selection = bulk.select(filters, ["failed"])
        selection.add("replayed", False)
        return bulk.apply(
            self._database, partial(dead_letters.replay, to=_destination(to)), selection, "replayed", dry_run
        )

    async def areplay(
        self, *, to: str | None = None, dry_run: bool = False, **filters: Unpack[JobFilter]
    ) -> int:
        return await to_thread(self.replay, to=to, dry_run=dry_run, **filters)

    def redrive(self, *, to: str | None = None, dry_run: bool = False, **filters: Unpack[JobFilter]) -> int:
        """Move the copies that wait in a dead-letter queue back to where they failed, or to `to`."""
        selection, to = bulk.select(filters, WAITING_STATES), _destination(to)
        selection.conditions.append("{@is_dead_letter_copy}")
        if dry_run:
            return bulk.in_batches(
                self._database, partial(dead_letters.preview_redrive, selection), selection, None
            )
        return bulk.apply(
            self._database, partial(dead_letters.redrive, to=to), selection, "redriven", dry_run=False
        )

    async def aredrive(
        self, *, to: str | None = None, dry_run: bool = False, **filters: Unpack[JobFilter]
    ) -> int:
        return await to_thread(self.redrive, to=to, dry_run=dry_run, **filters)

    def fail_unknown(self, *, dry_run: bool = False, **filters: Unpack[JobFilter]) -> int:
        """Fail the waiting jobs of a `task` that no longer exists. Refused while a live worker has it."""
        task = filters.get("task")
        if task is None:
            raise InvalidJob("give the task that no longer exists")
        selection = bulk.select(filters, WAITING_STATES)
        for worker in self._database.run(worker_reads.workers()):
            if worker.alive and task in worker.tasks:
                raise InvalidJob(f"{task} is not unknown: worker {worker.id} on {worker.host} declares it")
        return bulk.apply(self._database, dead_letters.fail_unknown, selection, "failed", dry_run)

    async def afail_unknown(self, *, dry_run: bool = False, **filters: Unpack[JobFilter]) -> int:
        return await to_thread(self.fail_unknown, dry_run=dry_run, **filters)

    def _holder(self, key: str, tenant: str | None) -> Op[Job[Any] | None]:
        job_id = yield from job_reads.holder_of(
            checks.key("key", key), tenant and checks.name("tenant", tenant)
        )
        return None if job_id is None else self.handle(job_id)


def _destination(queue: str | None) -> str | None:
    return None if queue is None else checks.name("to", queue)


def _page(filters: Mapping[str, Any], limit: int, before: int | None) -> Op[list[JobInfo]]:
    before = MAX_ID if before is None else checks.integer("before", before, 0, MAX_ID)
    return job_search.newest(Selection(filters), checks.integer("limit", limit, 1, MAX_LISTED), before)
