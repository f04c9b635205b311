"""`app.subscriptions`: which tasks an event enqueues."""

import builtins
from collections.abc import Mapping
from typing import Any, Protocol, Unpack, runtime_checkable

import msgspec

from oarlock.client.client import Manager
from oarlock.model import checks, codec
from oarlock.model.json_options import to_plain
from oarlock.model.options import Options
from oarlock.model.records import Subscription
from oarlock.store.database.operation import Op, query


@runtime_checkable
class _Task(Protocol):
    name: str

    def using(self, **options: Unpack[Options]) -> object: ...

    def bind(self, *args: Any, **kwargs: Any) -> object: ...


Subscriber = _Task | str


class Subscriptions(Manager):
    def add(self, event: str, task: Subscriber, **options: Unpack[Options]) -> None:
        """Enqueue the task, with these options, whenever the event is published. A repeat replaces them."""
        self._database.run(_add(event, task, options))

    async def aadd(self, event: str, task: Subscriber, **options: Unpack[Options]) -> None:
        await self._database.arun(_add(event, task, options))

    def remove(self, event: str, task: Subscriber) -> bool:
        return self._database.run(_remove(event, task))

    async def aremove(self, event: str, task: Subscriber) -> bool:
        return await self._database.arun(_remove(event, task))

    def list(self) -> list[Subscription]:
        return self._database.run(_list())

    async def alist(self) -> builtins.list[Subscription]:
        return await self._database.arun(_list())


def _names(event: str, task: Subscriber) -> dict[str, str]:
    name = task.name if isinstance(task, _Task) else task
    return {"event": checks.name("an event", event), "task": checks.name("a task's name", name)}


def _add(event: str, task: Subscriber, options: Mapping[str, Any]) -> Op[None]:
    plain = to_plain(options)
    if isinstance(task, _Task):
        task.using(**options)  # refuses what does not go with the declaration
    yield query("subscribe", **_names(event, task), options=codec.encode(plain))


def _remove(event: str, task: Subscriber) -> Op[bool]:
    return bool((yield query("unsubscribe", **_names(event, task))))


def _list() -> Op[list[Subscription]]:
    found = yield query("subscriptions")
    return [Subscription(event, task, msgspec.json.decode(options)) for event, task, options in found]
