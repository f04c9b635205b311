"""`app.workflows`: finding, cancelling and retrying declared workflows."""

import builtins
import time
from collections.abc import Callable, Mapping
from typing import Any, Unpack

from oarlock.client import bulk
from oarlock.client.client import Manager
from oarlock.client.diagram import mermaid
from oarlock.client.job import Job
from oarlock.model import checks
from oarlock.model.checks import MAX_ID
from oarlock.model.errors import JobNotFound
from oarlock.store.database.database import BACKGROUND_TIMEOUT, Database
from oarlock.store.database.deadline import to_thread
from oarlock.store.database.operation import Op, T
from oarlock.store.jobs import cascade
from oarlock.store.reports import job_search, workflow_reads
from oarlock.store.reports.pagination import Window
from oarlock.store.reports.workflow_reads import WorkflowFilter, WorkflowInfo
from oarlock.store.workflows import graphs

MAX_LISTED = 1000


ADVANCE_PAUSE = 0.002
ADVANCE_PATIENCE = 0.5


def advance_once_unlocked(database: Database, advance: Callable[[set[T]], Op[set[T]]], ids: set[T]) -> None:
    """Wait briefly for a process that has a workflow locked, so that the next read shows it advanced."""
    deadline = time.monotonic() + ADVANCE_PATIENCE
    while ids and time.monotonic() < deadline:
        if ids := database.run(advance(ids), timeout=BACKGROUND_TIMEOUT):
            time.sleep(ADVANCE_PAUSE)


class Workflows(Manager):
    """A workflow's id is that of the job `app.start` gave. An id of anything else raises JobNotFound."""

    def get(self, workflow_id: int) -> WorkflowInfo:
        return self._database.run(_one(workflow_id))

    async def aget(self, workflow_id: int) -> WorkflowInfo:
        return await self._database.arun(_one(workflow_id))

    def list(
        self,
        *,
        limit: int = 100,
        after: int | None = None,
        offset: int = 0,
        oldest_first: bool = False,
        **filters: Unpack[WorkflowFilter],
    ) -> list[WorkflowInfo]:
        """The newest matching workflows. For the next page, pass the last id as `after`."""
        return self._database.run(_page(filters, limit, after, offset, oldest_first))

    async def alist(
        self,
        *,
        limit: int = 100,
        after: int | None = None,
        offset: int = 0,
        oldest_first: bool = False,
        **filters: Unpack[WorkflowFilter],
    ) -> builtins.list[WorkflowInfo]:
        return await self._database.arun(_page(filters, limit, after, offset, oldest_first))

    def count(self, **filters: Unpack[WorkflowFilter]) -> int:
        return self._database.run(job_search.count(workflow_reads.selecting(filters)))

    async def acount(self, **filters: Unpack[WorkflowFilter]) -> int:
        return await self._database.arun(job_search.count(workflow_reads.selecting(filters)))

    def cancel(self, workflow_id: int) -> bool:
        """Cancel a workflow and its unfinished steps. False if it had already ended."""
        cancelled = self._handle(workflow_id).cancel()
        if cancelled:  # without this, the steps would wait for a worker's maintenance
            self._database.run(cascade.cancel_descendants([workflow_id]))
        return cancelled

    async def acancel(self, workflow_id: int) -> bool:
        return await to_thread(self.cancel, workflow_id)

    def retry(self, workflow_id: int, *, from_step: str | None = None) -> bool:
        """Run the steps that did not complete again. False unless it had failed or been cancelled."""
        job = self._handle(workflow_id)
        if from_step is None:
            retried = bulk.retry(self._database, {"ids": [workflow_id], "state": ["failed", "cancelled"]}) > 0
        else:
            retried = job.retry(from_step=from_step)
        if retried:
            advance_once_unlocked(self._database, graphs.advance, {workflow_id})
        return retried

    async def aretry(self, workflow_id: int, *, from_step: str | None = None) -> bool:
        return await to_thread(self.retry, workflow_id, from_step=from_step)

    def diagram(self, workflow_id: int, *, states: bool = True) -> str:
        """The graph in Mermaid's notation."""
        return mermaid(self.get(workflow_id), states=states)

    async def adiagram(self, workflow_id: int, *, states: bool = True) -> str:
        return mermaid(await self.aget(workflow_id), states=states)

    def _handle(self, workflow_id: int) -> Job[Any]:
        if not self._database.run(job_search.count(workflow_reads.selecting({}, workflow_id))):
            raise JobNotFound(workflow_id)
        return Job(self._client, workflow_id, created=False)


def _one(workflow_id: int) -> Op[WorkflowInfo]:
    for info in (yield from workflow_reads.read(workflow_reads.selecting({}, workflow_id), Window(1))):
        return info
    raise JobNotFound(workflow_id)


def _page(
    filters: Mapping[str, Any], limit: int, after: int | None, offset: int, oldest_first: bool
) -> Op[list[WorkflowInfo]]:
    selection = workflow_reads.selecting(filters)
    window = Window(
        checks.integer("limit", limit, 1, MAX_LISTED),
        offset=checks.integer("offset", offset, 0, MAX_ID),
        past=None if after is None else checks.integer("after", after, 0, MAX_ID),
        oldest_first=oldest_first,
    )
    return workflow_reads.read(selection, window)
