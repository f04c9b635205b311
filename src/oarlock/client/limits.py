"""`app.limits`: seeing limits at work, and changing their bounds or pausing them at run time."""

import builtins
import logging
from datetime import datetime

from oarlock.client.client import Manager
from oarlock.client.queues import end_of_pause
from oarlock.model import checks
from oarlock.model.errors import InvalidJob
from oarlock.model.limits import Limit, Override, limit_identity
from oarlock.model.records import LimitInfo
from oarlock.store.database.operation import Op
from oarlock.store.flow import limits

log = logging.getLogger("oarlock")

MAX_LISTED = 10_000


class Limits(Manager):
    """Give `tenant` for the limit of a tenant's jobs, unless that limit is `shared`."""

    def list(self, *, prefix: str = "", tenant: str | None = None, limit: int = 1000) -> list[LimitInfo]:
        """The limits that are overridden or paused, or that workers are applying now, by tenant and name."""
        return self._database.run(_list(prefix, tenant, limit))

    async def alist(
        self, *, prefix: str = "", tenant: str | None = None, limit: int = 1000
    ) -> builtins.list[LimitInfo]:
        return await self._database.arun(_list(prefix, tenant, limit))

    def set(
        self,
        name: str,
        *,
        concurrency: int | None = None,
        rate: int | None = None,
        per: checks.Duration | None = None,
        tenant: str | None = None,
    ) -> None:
        """Put these bounds in place of those that jobs declare, until `reset`. Others stay as they are.

        If no job is known to use the limit it is still set, but this logs a warning.
        """
        self._database.run(set_bounds(name, concurrency, rate, per, tenant))

    async def aset(
        self,
        name: str,
        *,
        concurrency: int | None = None,
        rate: int | None = None,
        per: checks.Duration | None = None,
        tenant: str | None = None,
    ) -> None:
        await self._database.arun(set_bounds(name, concurrency, rate, per, tenant))

    def reset(self, name: str, *, tenant: str | None = None) -> bool:
        """Go back to the bounds that jobs declare. False if none had been set."""
        return self._database.run(limits.reset(_identity(name, tenant)))

    async def areset(self, name: str, *, tenant: str | None = None) -> bool:
        return await self._database.arun(limits.reset(_identity(name, tenant)))

    def pause(
        self,
        name: str,
        *,
        tenant: str | None = None,
        duration: checks.Duration | None = None,
        until: datetime | None = None,
    ) -> bool:
        """Start no more jobs under the limit, for a time or until `resume`.

        If no job is known to use the limit it is still paused, but this logs a warning and gives False.
        """
        return self._database.run(_pause(name, tenant, duration, until))

    async def apause(
        self,
        name: str,
        *,
        tenant: str | None = None,
        duration: checks.Duration | None = None,
        until: datetime | None = None,
    ) -> bool:
        return await self._database.arun(_pause(name, tenant, duration, until))

    def resume(self, name: str, *, tenant: str | None = None) -> bool:
        """False if the limit was not paused."""
        return self._database.run(limits.resume(_identity(name, tenant)))

    async def aresume(self, name: str, *, tenant: str | None = None) -> bool:
        return await self._database.arun(limits.resume(_identity(name, tenant)))


def unused_limit_warning(name: str, tenant: str | None) -> str:
    if tenant is None:
        return f"No job is known to use the limit {name!r}. If its jobs have a tenant, name that too."
    return f"No job of {tenant!r} is known to use the limit {name!r}. If it is shared, name no tenant."


def _warning_if_unused(change: Op[bool], name: str, tenant: str | None) -> Op[bool]:
    if not (is_used := (yield from change)):
        log.warning("%s", unused_limit_warning(name, tenant))
    return is_used


def _pause(
    name: str, tenant: str | None, duration: checks.Duration | None, until: datetime | None
) -> Op[bool]:
    limit_id, end = _identity(name, tenant), (yield from end_of_pause(duration, until))
    return (yield from _warning_if_unused(limits.pause(limit_id, end), name, tenant))


def _identity(name: str, tenant: str | None) -> str:
    owner = "" if tenant is None else checks.name("tenant", tenant)
    return limit_identity(checks.name("a limit's name", name), owner)


def _list(prefix: str, tenant: str | None, limit: int) -> Op[list[LimitInfo]]:
    return limits.describe(
        prefix and checks.name("prefix", prefix),
        tenant and checks.name("tenant", tenant),
        checks.integer("limit", limit, 1, MAX_LISTED),
    )


def set_bounds(
    name: str, concurrency: int | None, rate: int | None, per: checks.Duration | None, tenant: str | None
) -> Op[bool]:
    """Gives whether any job is known to use the limit."""
    if concurrency is None and rate is None:
        raise InvalidJob("give a concurrency or a rate to set")
    bounds = Limit(name, concurrency=concurrency, rate=rate, per=per)
    change = limits.override(_identity(name, tenant), Override(bounds.concurrency, bounds.rate, bounds.per))
    return _warning_if_unused(change, name, tenant)
