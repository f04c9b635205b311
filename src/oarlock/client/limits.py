"""`app.limits`: seeing limits at work, and changing their bounds at run time."""

import builtins

from oarlock.client.client import Manager
from oarlock.model import checks
from oarlock.model.errors import InvalidJob
from oarlock.model.limits import Limit, Override, limit_identity
from oarlock.model.records import LimitInfo
from oarlock.store.database.operation import Op
from oarlock.store.flow import limits

MAX_LISTED = 10_000


class Limits(Manager):
    """Give `tenant` for the limit of a tenant's jobs, unless that limit is `shared`."""

    def list(self, *, prefix: str = "", tenant: str | None = None, limit: int = 1000) -> list[LimitInfo]:
        """The limits that are overridden, or that workers are applying now, by tenant and name."""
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
        """Put these bounds in place of those that jobs declare, until `reset`. Others stay as they are."""
        self._database.run(_set(name, concurrency, rate, per, tenant))

    async def aset(
        self,
        name: str,
        *,
        concurrency: int | None = None,
        rate: int | None = None,
        per: checks.Duration | None = None,
        tenant: str | None = None,
    ) -> None:
        await self._database.arun(_set(name, concurrency, rate, per, tenant))

    def reset(self, name: str, *, tenant: str | None = None) -> bool:
        """Go back to the bounds that jobs declare. False if none had been set."""
        return self._database.run(limits.reset(_identity(name, tenant)))

    async def areset(self, name: str, *, tenant: str | None = None) -> bool:
        return await self._database.arun(limits.reset(_identity(name, tenant)))


def _identity(name: str, tenant: str | None) -> str:
    owner = "" if tenant is None else checks.name("tenant", tenant)
    return limit_identity(checks.name("a limit's name", name), owner)


def _list(prefix: str, tenant: str | None, limit: int) -> Op[list[LimitInfo]]:
    return limits.describe(
        prefix and checks.name("prefix", prefix),
        tenant and checks.name("tenant", tenant),
        checks.integer("limit", limit, 1, MAX_LISTED),
    )


def _set(
    name: str, concurrency: int | None, rate: int | None, per: checks.Duration | None, tenant: str | None
) -> Op[None]:
    if concurrency is None and rate is None:
        raise InvalidJob("give a concurrency or a rate to set")
    bounds = Limit(name, concurrency=concurrency, rate=rate, per=per)
    return limits.override(_identity(name, tenant), Override(bounds.concurrency, bounds.rate, bounds.per))
