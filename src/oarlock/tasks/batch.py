"""Declaring batch tasks, whose jobs hold one item each and whose function takes many items in one call."""

import functools
import inspect
import operator
import typing
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from itertools import islice
from types import UnionType
from typing import Any, NamedTuple, Protocol, TypeVar, overload

from oarlock.model import checks
from oarlock.model.attempt import running_batch
from oarlock.model.conversion.annotations import signature_of
from oarlock.model.dependencies import dependencies_of
from oarlock.model.errors import InvalidJob
from oarlock.model.options import Settings
from oarlock.model.signature import Signature
from oarlock.tasks.running_job import RunningJob, current
from oarlock.tasks.task import Binding, RetryRule, Task

T = TypeVar("T")
R = TypeVar("R")

MAX_SIZE = 10_000
MAX_CALLS = 100


def current_batch() -> list[RunningJob]:
    """The jobs of the call that is running here, in the order of its items."""
    return list(typing.cast(tuple[RunningJob, ...], running_batch.get()) or [current()])


class DeclareBatch(Protocol):
    @overload
    def __call__(
        self, function: Callable[[list[T]], Coroutine[Any, Any, None]], /
    ) -> Task[[T], None, Coroutine[Any, Any, None]]: ...
    @overload
    def __call__(
        self, function: Callable[[list[T]], Coroutine[Any, Any, Sequence[R | Exception]]], /
    ) -> Task[[T], R, Coroutine[Any, Any, R]]: ...
    @overload
    def __call__(self, function: Callable[[list[T]], None], /) -> Task[[T], None]: ...
    @overload
    def __call__(self, function: Callable[[list[T]], Sequence[R | Exception]], /) -> Task[[T], R]: ...


class Batching(NamedTuple):
    size: int
    wait: float
    # How many calls one worker process makes at once.
    concurrency: int

    @classmethod
    def checked(cls, size: int, wait: checks.Duration, concurrency: int) -> "Batching":
        return cls(
            checks.integer("size", size, 1, MAX_SIZE),
            checks.duration("wait", wait),
            checks.integer("concurrency", concurrency, 1, MAX_CALLS),
        )


class _ItemSignature(Signature):
    """A job holds one item of the list that the function takes, and gets one of the list it returns."""

    def __init__(self, task: str, function: Callable[..., Any]) -> None:
        super().__init__(task, function)
        self._is_wrapped = False

    @functools.cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        """Only the first. Any others are supplied by `Depends` or by a decorator."""
        return dict(islice(self._declared.items(), 1))

    def _resolve(self, annotation: object) -> Any:
        items = typing.get_args(_without(super()._resolve(annotation), type(None)))
        return _without(items[0], BaseException) if items else Any


class BatchTask(Task[..., Any, Any]):
    """`_batch_function` takes the list. `function` wraps it for one item, for direct calls and isolation."""

    _signature_type = _ItemSignature
    _is_batch = True

    def __init__(
        self,
        app: Binding,
        function: Callable[..., Any],
        name: str | None,
        retry_on: RetryRule | None,
        options: Mapping[str, object],
        batching: Batching,
    ) -> None:
        parameters = list(signature_of(function).parameters.values())
        is_supplied = hasattr(function, "__wrapped__") or all(
            parameter.name in dependencies_of(function) for parameter in parameters[1:]
        )
        if not (parameters and is_supplied) or parameters[0].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
            raise InvalidJob(f"{function.__qualname__} must take one parameter, a list, to be a batch task")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidJob(f"{function.__qualname__} is a generator: return a list of outcomes instead")
        self._batch_function = function
        self._batching = batching
        super().__init__(app, _for_one_item(function), name, retry_on, options)

    def _apply_settings(self, settings: Settings) -> None:
        if "executor" in settings.values:
            raise InvalidJob(f"{self.name} is a batch task, which cannot have an executor")
        if settings.values.get("timeout", float("inf")) <= self._batching.wait:
            raise InvalidJob(
                f"the timeout of {self.name} includes its wait for a batch, so it must be longer"
            )
        super()._apply_settings(settings)


def outcomes_of(returned: object, count: int) -> Sequence[Any]:
    """A result or an exception for each item."""
    if returned is None:
        return [None] * count
    if not isinstance(returned, list | tuple) or len(returned) != count:
        found = f"{len(returned)} of them" if isinstance(returned, list | tuple) else type(returned).__name__
        raise TypeError(f"a batch task must return None or a list of {count} outcomes, not {found}")
    return returned


def result_of(outcome: Any) -> Any:
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


def _for_one_item(function: Callable[..., Any]) -> Callable[..., Any]:
    first = next(iter(signature_of(function).parameters))

    def call_with_list(*args: Any, **kwargs: Any) -> Any:
        return function([args[0] if args else kwargs.pop(first)], *args[1:], **kwargs)

    async def only_result(returned: Awaitable[Any]) -> Any:
        return result_of(outcomes_of(await returned, 1)[0])

    def call(*args: Any, **kwargs: Any) -> Any:
        returned = call_with_list(*args, **kwargs)
        # A sync decorator on an `async def` returns its coroutine.
        return (
            only_result(returned) if inspect.iscoroutine(returned) else result_of(outcomes_of(returned, 1)[0])
        )

    async def acall(*args: Any, **kwargs: Any) -> Any:
        return await only_result(call_with_list(*args, **kwargs))

    return functools.wraps(function)(acall if inspect.iscoroutinefunction(function) else call)


def _without(annotation: Any, unwanted: type) -> Any:
    is_union = typing.get_origin(annotation) in (typing.Union, UnionType)
    members = typing.get_args(annotation) if is_union else [annotation]
    kept = [each for each in members if not (isinstance(each, type) and issubclass(each, unwanted))]
    return functools.reduce(operator.or_, kept) if kept else Any
