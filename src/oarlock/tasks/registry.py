"""`Registry`: the declared tasks and schedules."""

import os
import sys
from collections.abc import Callable, Coroutine, Sequence
from copy import copy
from typing import Any, ParamSpec, Protocol, TypeVar, Unpack, overload

from oarlock.client.client import Client, unreserved
from oarlock.client.schedules import RuleLike, ScheduleOptions, Target, define
from oarlock.model import checks
from oarlock.model.declarations.versions import Published, published
from oarlock.model.errors import InvalidJob
from oarlock.model.options import Options
from oarlock.model.recurrence.definition import Definition
from oarlock.tasks import executables
from oarlock.tasks.batch import Batching, BatchTask, DeclareBatch
from oarlock.tasks.hooks import Hooks
from oarlock.tasks.task import Binding, RetryRule, Task

P = ParamSpec("P")
R = TypeVar("R")


class _Declare(Protocol):
    @overload
    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Task[P, R, Coroutine[Any, Any, R]]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Task[P, R]: ...


class Registry:
    """Tasks and schedules that are declared with no App at hand. `app.include(registry)` adds them to one."""

    def __init__(self) -> None:
        self._binding = Binding()
        self._shares_declarations = False
        # By name and by alias.
        self._tasks: dict[str, Task[..., Any, Any]] = {}
        # By tenant and name.
        self._schedules: dict[tuple[str, str], Definition] = {}
        self._includers: list[Registry] = []
        self._included: list[Registry] = []

    @overload
    def task(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Task[P, R, Coroutine[Any, Any, R]]: ...
    @overload
    def task(self, function: Callable[P, R], /) -> Task[P, R]: ...
    @overload
    def task(
        self,
        /,
        *,
        name: str | None = None,
        aliases: Sequence[str] = (),
        retry_on: RetryRule | None = None,
        **options: Unpack[Options],
    ) -> _Declare: ...
    def task(
        self,
        function: Callable[..., Any] | None = None,
        /,
        *,
        name: str | None = None,
        aliases: Sequence[str] = (),
        retry_on: RetryRule | None = None,
        **options: Unpack[Options],
    ) -> Any:
        """Declare a task. Jobs stored under one of its `aliases` run it too, which makes renaming safe."""

        def declare(function: Callable[..., Any]) -> Task[..., Any, Any]:
            if not callable(function):
                raise checks.refuse("what @app.task decorates", "a function (a name goes in name=)", function)
            return self._register(Task(self._binding, function, name, retry_on, options), aliases)

        return declare if function is None else declare(function)

    def executables(self, folder: str | os.PathLike[str], **options: Unpack[Options]) -> None:
        """Declare a task for each executable file in the folder, named by its path with no extension.

        The program reads `{"payload": ARGUMENTS}` from standard input, and exits with 0 for success.
        """
        for name, path in executables.find(folder).items():
            self._register(Task(self._binding, executables.runner(path), name, None, options), ())

    def schedule(self, name: str, rule: RuleLike, call: Target, **options: Unpack[ScheduleOptions]) -> None:
        """Declare a schedule. It is checked now, and stored by each of this app's workers as it starts."""
        self._register_schedule(define(name, rule, call, options))

    def include(self, registry: "Registry") -> None:
        """Add a registry's tasks and schedules, and those that it declares later.

        Its tasks enqueue through the App that included it last.
        """
        if not isinstance(registry, Registry) or isinstance(registry, Client) or self in registry._family():
            raise checks.refuse("what is included", "another Registry, which is not an App", registry)
        if registry not in self._included:
            for task in dict.fromkeys(registry._tasks.values()):
                self._adopt(task, [name for name, each in registry._tasks.items() if each is task][1:])
            for definition in registry._schedules.values():
                self._register_schedule(definition)
            self._included.append(registry)
            registry._includers.append(self)
        if self._binding.joined:
            for member in registry._family():
                member._binding.join(self._client, self._hooks)
                member._binding.included_by = sys._getframe(1).f_globals.get("__name__")

    def batch(
        self,
        *,
        size: int,
        wait: checks.Duration = 0.1,
        concurrency: int = 1,
        name: str | None = None,
        aliases: Sequence[str] = (),
        retry_on: RetryRule | None = None,
        **options: Unpack[Options],
    ) -> DeclareBatch:
        """Declare a task whose jobs hold one item each, and whose function takes a list of up to `size`.

        It returns None, or a list with a result or an exception for each item.
        """
        batching = Batching.checked(size, wait, concurrency)

        def declare(function: Callable[..., Any]) -> Any:
            return self._register(
                BatchTask(self._binding, function, name, retry_on, options, batching), aliases
            )

        return declare

    @property
    def _client(self) -> Client:
        return self._binding.client

    @property
    def _hooks(self) -> Hooks:
        return self._binding.hooks

    def _register(self, task: Task[..., Any, Any], aliases: Sequence[str]) -> Task[..., Any, Any]:
        if isinstance(aliases, str):
            raise checks.refuse("aliases", "a list of names", aliases)
        names = [task.name, *(checks.name("an alias", alias) for alias in aliases)]
        for name in map(unreserved, names):
            if name in self._tasks:
                raise InvalidJob(f"two tasks are named {name!r}: give one of them another name=")
        for includer in self._includers:
            includer._adopt(task, aliases)
        self._tasks.update(dict.fromkeys(names, task))
        return task

    def _adopt(self, task: Task[..., Any, Any], aliases: Sequence[str]) -> None:
        """Register a copy, so that this App's workers run it with this App's database and hooks."""
        own = task.using()
        own._binding, own._signature = self._binding, copy(task._signature)
        own._declared_in = task._declared_in or task._binding
        self._register(own, aliases)

    def _register_schedule(self, definition: Definition) -> None:
        if self._schedules.setdefault((definition.tenant, definition.name), definition) != definition:
            raise InvalidJob(f"two schedules are named {definition.name!r}")
        for includer in self._includers:
            includer._register_schedule(definition)

    def _published(self) -> list[Published]:
        rows = []
        for name, task in self._tasks.items():
            settings = task._settings
            if self._client._keyring.by_default and "encrypt" not in settings.values:
                settings = settings.overridden({"encrypt": True})
            rows.append(published(name, settings, task._signature))
        return rows

    def _family(self) -> list["Registry"]:
        """This registry, and those that it includes at any depth."""
        return [self, *(member for each in self._included for member in each._family())]
