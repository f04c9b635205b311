"""`app.queues`."""

import builtins
from typing import TYPE_CHECKING

from oarlock.records import QueueInfo
from oarlock.store import reads

if TYPE_CHECKING:
    from oarlock.app import App


class Queues:
    def __init__(self, app: "App") -> None:
        self._app = app

    def list(self, *, tenant: str | None = None) -> list[QueueInfo]:
        """Every queue that has unfinished or failed jobs, stored defaults or a pause."""
        return self._app._database.run(reads.queues(tenant))

    async def alist(self, *, tenant: str | None = None) -> builtins.list[QueueInfo]:
        return await self._app._database.arun(reads.queues(tenant))
