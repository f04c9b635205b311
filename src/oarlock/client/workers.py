"""`app.workers`."""

import builtins
from typing import TYPE_CHECKING

from oarlock.model.records import WorkerInfo
from oarlock.store.reports import worker_reads

if TYPE_CHECKING:
    from oarlock.app import App


class Workers:
    def __init__(self, app: "App") -> None:
        self._app = app

    def list(self) -> list[WorkerInfo]:
        """Every worker process that holds a lease."""
        return self._app._database.run(worker_reads.workers())

    async def alist(self) -> builtins.list[WorkerInfo]:
        return await self._app._database.arun(worker_reads.workers())
