"""Calling a task inside its middleware and dependencies, either of which may be sync or async."""

import asyncio
import contextvars
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterator, Mapping
from concurrent.futures import Future
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    contextmanager,
)
from functools import partial
from typing import Any

from oarlock.model.attempt import running_job
from oarlock.model.control_flow import Suspended, contents_of
from oarlock.model.dependencies import Dependency, dependencies_of
from oarlock.model.errors import ConfigurationError

# Has `failures.describe` leave this module's frames out of a stored traceback.
HIDDEN_FROM_TRACEBACKS = True

# Yields context managers, receives what each gives on entry, and returns the arguments that it supplies.
Setup = Generator[Any, Any, dict[str, Any]]
Overrides = Mapping[Callable[..., Any], Callable[..., Any]]


def supplying(
    dependencies: Mapping[str, Dependency], overrides: Overrides, supplied: dict[object, Any] | None = None
) -> Setup:
    """A dependency that several parameters name is called once, and `supplied` holds its value."""
    supplied = {} if supplied is None else supplied
    arguments = {}
    for name, (declared, use_cache) in dependencies.items():
        if not use_cache or declared not in supplied:
            supplier = overrides.get(declared, declared)
            call = partial(supplier, **(yield from supplying(dependencies_of(supplier), overrides, supplied)))
            supplied[declared] = yield from _value_of(supplier, call)
        arguments[name] = supplied[declared]
    return arguments


def _value_of(supplier: Callable[..., Any], call: Callable[[], Any]) -> Generator[Any, Any, Any]:
    value = call()
    if inspect.isgenerator(value):
        return (yield contextmanager(lambda: value)())
    if inspect.isasyncgen(value):
        return (yield asynccontextmanager(lambda: value)())
    if inspect.iscoroutine(value):
        return (yield _awaiting(value))
    declared = inspect.unwrap(supplier)  # a generator under @contextmanager has given its manager
    is_manager = inspect.isgeneratorfunction(declared) or inspect.isasyncgenfunction(declared)
    return (yield value) if is_manager else value


@asynccontextmanager
async def _awaiting(value: Awaitable[Any]) -> AsyncIterator[Any]:
    yield await value


def call_within(setup: Setup, call: Callable[..., Any], loop: asyncio.AbstractEventLoop | None) -> Any:
    """Call from a thread. Async managers run on `loop`."""
    with _suspension_as_normal_exit() as hold_back, ExitStack() as stack:
        value = None
        while True:
            try:
                manager = setup.send(value)
            except StopIteration as done:
                arguments = done.value
                break
            is_async = isinstance(manager, AbstractAsyncContextManager)
            value = stack.enter_context(_entered_on(loop, manager) if is_async else manager)
        with hold_back:
            return call(**arguments)


async def acall_within(setup: Setup, call: Callable[..., Awaitable[Any]]) -> Any:
    with _suspension_as_normal_exit() as hold_back:
        async with AsyncExitStack() as stack:
            value = None
            while True:
                try:
                    manager = setup.send(value)
                except StopIteration as done:
                    arguments = done.value
                    break
                is_async = isinstance(manager, AbstractAsyncContextManager)
                value = await stack.enter_async_context(manager) if is_async else stack.enter_context(manager)
            with hold_back:
                return await call(**arguments)


@contextmanager
def _suspension_as_normal_exit() -> Iterator[ExitStack]:
    """Yields a manager that holds a suspension back until this one exits.

    A manager that saw the suspension would roll back the writes of steps whose checkpoints are kept.
    """
    held: list[BaseException] = []

    def hold(kind: object, error: BaseException | None, frames: object) -> bool:
        job = running_job.get()
        has_failed = job and job._outcome and job._outcome.kind == "failed"
        if error and not has_failed and any(isinstance(each, Suspended) for each in contents_of(error)):
            held.append(error)
        return bool(held)

    hold_back = ExitStack()
    hold_back.push(hold)
    try:
        yield hold_back
    except BaseException:
        if held and (job := running_job.get()):
            job._outcome = None  # a manager failed to commit, which the suspension must not hide
        raise
    if held:
        raise held[0]


@contextmanager
def _entered_on(loop: asyncio.AbstractEventLoop | None, manager: Any) -> Iterator[Any]:
    """Use an async manager from a thread. Each side sees the context variables that the other sets."""
    if loop is None:
        raise ConfigurationError("an async dependency of a def task needs a worker or a Sandbox to run it")
    entered: Future[tuple[Any, contextvars.Context]] = Future()
    leaving: Future[tuple[Any, contextvars.Context]] = Future()
    left: Future[tuple[Any, contextvars.Context]] = Future()

    async def enter_and_leave() -> None:
        # One asyncio task does both, as a ContextVar's token and a cancel scope require.
        answer = entered
        try:
            entered.set_result((await manager.__aenter__(), contextvars.copy_context()))
            answer = left
            try:
                error, context = await asyncio.shield(asyncio.wrap_future(leaving))
                _adopt(context)
            except asyncio.CancelledError as cancelled:
                error = type(cancelled), cancelled, cancelled.__traceback__
            left.set_result((await manager.__aexit__(*error), contextvars.copy_context()))
        except BaseException as raised:
            answer.set_exception(raised)

    def leave(*error: Any) -> Any:
        leaving.set_result((error, contextvars.copy_context()))
        swallowed, context = left.result()
        _adopt(context)
        return swallowed

    asyncio.run_coroutine_threadsafe(enter_and_leave(), loop)
    value, context = entered.result()
    _adopt(context)
    with ExitStack() as stack:
        stack.push(leave)
        yield value


def _adopt(context: contextvars.Context) -> None:
    for variable, value in context.items():
        variable.set(value)
