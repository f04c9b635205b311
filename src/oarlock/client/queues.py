"""`app.queues`: counts, pauses and stored defaults."""

import builtins
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Unpack

from oarlock.client.client import Manager
from oarlock.model import checks
from oarlock.model.errors import InvalidJob
from oarlock.model.options import check_option
from oarlock.model.records import PauseInfo, QueueDefaults, QueueInfo
from oarlock.store.database.operation import Op, now
from oarlock.store.flow import pauses, queues
from oarlock.store.reports import queue_reads


class Queues(Manager):
    def list(self, *, tenant: str | None = None) -> list[QueueInfo]:
        """Every queue that has unfinished or failed jobs, stored defaults or a pause."""
        return self._database.run(queue_reads.queues(tenant and checks.name("tenant", tenant)))

    async def alist(self, *, tenant: str | None = None) -> builtins.list[QueueInfo]:
        return await self._database.arun(queue_reads.queues(tenant and checks.name("tenant", tenant)))

    def pause(
        self,
        name: str,
        tenant: str | None = None,
        *,
        duration: checks.Duration | None = None,
        until: datetime | None = None,
    ) -> bool:
        """Have workers claim no more of the queue's jobs, or of one tenant's, for a time or until `resume`.

        It replaces an earlier pause, and gives False if that was the same.
        """
        return self._database.run(pause(*_queue_and_tenant(name, tenant), duration, until))

    async def apause(
        self,
        name: str,
        tenant: str | None = None,
        *,
        duration: checks.Duration | None = None,
        until: datetime | None = None,
    ) -> bool:
        return await self._database.arun(pause(*_queue_and_tenant(name, tenant), duration, until))

    def pauses(self) -> builtins.list[PauseInfo]:
        """The pauses of queues and of tenants that are in force."""
        return self._database.run(pauses.describe())

    async def apauses(self) -> builtins.list[PauseInfo]:
        return await self._database.arun(pauses.describe())

    def resume(self, name: str, tenant: str | None = None) -> bool:
        """Lift the pause that was made with the same arguments. False if there was none."""
        return self._database.run(pauses.resume(*_queue_and_tenant(name, tenant)))

    async def aresume(self, name: str, tenant: str | None = None) -> bool:
        return await self._database.arun(pauses.resume(*_queue_and_tenant(name, tenant)))

    def configure(self, name: str, **defaults: Unpack[QueueDefaults]) -> QueueDefaults:
        """Store defaults for jobs enqueued from now on. None clears one. Gives all that the queue has."""
        return self._database.run(_configure(name, defaults))

    async def aconfigure(self, name: str, **defaults: Unpack[QueueDefaults]) -> QueueDefaults:
        return await self._database.arun(_configure(name, defaults))


def end_of_pause(duration: checks.Duration | None, until: datetime | None) -> Op[float | None]:
    if duration is not None and until is not None:
        raise InvalidJob("give a pause a duration or until, not both")
    if duration is not None:
        return checks.positive_duration("duration", duration) + (yield from now())
    if until is not None and checks.timestamp("until", until) <= (yield from now()):
        raise InvalidJob(f"until is in the past: {until.isoformat()}")
    return None if until is None else until.timestamp()


def pause(
    queue: str,
    tenant: str,
    duration: checks.Duration | None,
    until: datetime | None,
    *,
    by_tenant: bool = False,
) -> Op[bool]:
    return (
        yield from pauses.pause(
            queue, tenant, (yield from end_of_pause(duration, until)), by_tenant=by_tenant
        )
    )


def _queue_and_tenant(name: str, tenant: str | None) -> tuple[str, str]:
    return checks.name("a queue", name), "" if tenant is None else checks.name("tenant", tenant)


def _configure(name: str, defaults: Mapping[str, Any]) -> Op[QueueDefaults]:
    checked = {}
    for option, value in defaults.items():
        checks.choice("a queue's default", option, queues.DEFAULTS)
        if option == "expires" and value is not None:
            checks.positive_duration(option, value)  # `check_option` would also take a datetime
        checked[option] = check_option(option, value)
    return queues.configure(checks.name("a queue", name), checked)
