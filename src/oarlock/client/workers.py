"""`app.workers`: the worker processes that hold a lease."""

import builtins

from oarlock.client.client import Manager
from oarlock.model.records import WorkerInfo
from oarlock.store.reports import worker_reads


class Workers(Manager):
    def list(self) -> list[WorkerInfo]:
        """Every worker process that holds a lease."""
        return self._database.run(worker_reads.workers())

    async def alist(self) -> builtins.list[WorkerInfo]:
        return await self._database.arun(worker_reads.workers())
