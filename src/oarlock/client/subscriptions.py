"""`app.subscriptions`: which tasks an event enqueues."""

import builtins
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Unpack

import msgspec

from oarlock.client.job import Job
from oarlock.model import checks
from oarlock.model.json_options import from_plain, to_plain
from oarlock.model.options import Options
from oarlock.model.records import Subscription
from oarlock.store.database.operation import Op, query
from oarlock.tasks.task import Task
from oarlock.telemetry import tracing

if TYPE_CHECKING:
    from oarlock.app import App

Subscriber = Task[..., Any, Any] | str


class Subscriptions:
    def __init__(self, app: "App") -> None:
        self._app = app

    def add(self, event: str, task: Subscriber, **options: Unpack[Options]) -> None:
        """Enqueue the task, with these options, whenever the event is published. A repeat replaces them."""
        self._app._database.run(_add(event, task, options))

    async def aadd(self, event: str, task: Subscriber, **options: Unpack[Options]) -> None:
        await self._app._database.arun(_add(event, task, options))

    def remove(self, event: str, task: Subscriber) -> bool:
        return self._app._database.run(_remove(event, task))

    async def aremove(self, event: str, task: Subscriber) -> bool:
        return await self._app._database.arun(_remove(event, task))

    def list(self) -> list[Subscription]:
        return self._app._database.run(_read("subscriptions"))

    async def alist(self) -> builtins.list[Subscription]:
        return await self._app._database.arun(_read("subscriptions"))

    def _publish(
        self, event: str, args: Mapping[str, Any] | None, tenant: str | None
    ) -> Op[builtins.list[Job[Any]]]:
        # Outside the generator, so that bad input is refused before any SQL runs, subscribers or none.
        self._app.bind(f"event {checks.name('an event', event)}"[:60], args, tenant=tenant)
        trace = tracing.current()  # here, as the operation may run on another thread

        def fan_out() -> Op[builtins.list[Job[Any]]]:
            calls = [
                self._app.bind(
                    each.task, args, **from_plain(each.options | ({"tenant": tenant} if tenant else {}))
                )
                for each in (yield from _read("subscriptions_to", event=event))
            ]
            return (yield from self._app._put([tracing.continuing(calls, trace)] if calls else []))

        return fan_out()


def _names(event: str, task: Subscriber) -> dict[str, str]:
    name = task.name if isinstance(task, Task) else task
    return {"event": checks.name("an event", event), "task": checks.name("a task's name", name)}


def _add(event: str, task: Subscriber, options: Mapping[str, Any]) -> Op[None]:
    plain = to_plain(options)
    if isinstance(task, Task):
        task.using(**options)  # refuses what does not go with the declaration
    yield query("subscribe", **_names(event, task), options=msgspec.json.encode(plain).decode())


def _remove(event: str, task: Subscriber) -> Op[bool]:
    return bool((yield query("unsubscribe", **_names(event, task))))


def _read(statement: str, **parameters: str) -> Op[list[Subscription]]:
    found = yield query(statement, **parameters)
    return [Subscription(event, task, msgspec.json.decode(options)) for event, task, options in found]
