"""`Registry`: the declared tasks and schedules."""

from collections.abc import Callable, Coroutine, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar, Unpack, overload

from oarlock.client.client import Client, unreserved
from oarlock.client.schedules import RuleLike, ScheduleOptions, Target, define
from oarlock.model import checks
from oarlock.model.errors import InvalidJob
from oarlock.model.options import Options
from oarlock.model.recurrence.definition import Definition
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
    """Declaring needs no database. Enqueueing and running need an App to have set `_binding`."""

    def __init__(self) -> None:
        self._binding = Binding()
        # By name and by alias.
        self._tasks: dict[str, Task[..., Any, Any]] = {}
        # By tenant and name.
        self._schedules: dict[tuple[str, str], Definition] = {}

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

    def schedule(self, name: str, rule: RuleLike, call: Target, **options: Unpack[ScheduleOptions]) -> None:
        """Declare a schedule. It is checked now, and stored by each of this app's workers as it starts."""
        definition = define(name, rule, call, options)
        if self._schedules.setdefault((definition.tenant, definition.name), definition) != definition:
            raise InvalidJob(f"two schedules are named {name!r}")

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
        self._tasks.update(dict.fromkeys(names, task))
        return task
