"""The application's code around a worker's life and around each attempt."""

import inspect
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from oarlock.errors import ConfigurationError

log = logging.getLogger("oarlock")


class Hooks:
    def __init__(self) -> None:
        self.startup: list[Callable[[], Any]] = []
        self.shutdown: list[Callable[[], Any]] = []
        # Each takes the running job and gives a context manager, sync or async. The first is outermost.
        self.middleware: list[Callable[[Any], Any]] = []

    def add_middleware(self, function: Callable[..., Any]) -> None:
        if inspect.isasyncgenfunction(function):
            self.middleware.append(asynccontextmanager(function))
        elif inspect.isgeneratorfunction(function):
            self.middleware.append(contextmanager(function))
        else:
            raise ConfigurationError(
                "middleware must be a generator function that takes the job and yields once"
            )


@asynccontextmanager
async def hooked(hooks: Hooks) -> AsyncIterator[None]:
    for hook in hooks.startup:
        await _call(hook)
    try:
        yield
    finally:
        for hook in reversed(hooks.shutdown):
            try:
                await _call(hook)
            except Exception:
                log.exception("A shutdown hook failed")


async def _call(hook: Callable[[], Any]) -> None:
    if inspect.isawaitable(result := hook()):
        await result
