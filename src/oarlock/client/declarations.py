"""`app.declarations`: the options and argument schemas that applications have published for their tasks."""

import builtins
from collections.abc import Callable
from dataclasses import dataclass

from oarlock.client.client import Manager
from oarlock.model import checks
from oarlock.model.declarations.versions import Declaration, Published
from oarlock.store.flow import declarations


@dataclass(eq=False, repr=False)
class Declarations(Manager):
    _own: Callable[[], builtins.list[Published]]

    def list(self) -> list[Declaration]:
        """By task, with its newest version first. That is the one whose options apply."""
        return self._database.run(declarations.describe())

    async def alist(self) -> builtins.list[Declaration]:
        return await self._database.arun(declarations.describe())

    def publish(self) -> None:
        """Publish this app's tasks now, as each of its workers does if it has `share_declarations`."""
        self._database.run(declarations.publish(self._own()))

    async def apublish(self) -> None:
        await self._database.arun(declarations.publish(self._own()))

    def withdraw(self, task: str | None = None) -> int:
        """Remove one task's declarations, or all. Gives how many tasks had any."""
        return self._database.run(declarations.withdraw(task and checks.name("task", task)))

    async def awithdraw(self, task: str | None = None) -> int:
        return await self._database.arun(declarations.withdraw(task and checks.name("task", task)))
