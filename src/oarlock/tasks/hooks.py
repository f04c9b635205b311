"""The application's code around a worker's life and around each attempt."""

import asyncio
import inspect
import logging
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar

from oarlock.background import in_thread, suppress_and_log
from oarlock.model.errors import ConfigurationError
from oarlock.telemetry import tracing
from oarlock.telemetry.events import EventKind, Events, JobEvent, about_attempt, check_kinds

log = logging.getLogger("oarlock")

Subscriber = TypeVar("Subscriber", bound=Callable[[JobEvent], Any])


class Hooks:
    def __init__(self) -> None:
        self.startup: list[Callable[[], Any]] = []
        self.shutdown: list[Callable[[], Any]] = []
        # Each takes the running job and gives a context manager, sync or async. The first is outermost.
        self.middleware: list[Callable[[Any], Any]] = []
        self.events = Events()

    def on(self, kinds: Sequence[EventKind]) -> Callable[[Subscriber], Subscriber]:
        check_kinds(kinds)

        def subscribe(function: Subscriber) -> Subscriber:
            self.events.subscribe(kinds, function)
            if "started" in self.events.subscribers:
                self.put_outermost(self._announce_start)
            return function

        return subscribe

    def put_outermost(self, wrap: Callable[[Any], Any]) -> None:
        """Telemetry is middleware, so that an attempt pays nothing for it while it is off."""
        if wrap not in self.middleware:
            self.middleware = [wrap, *self.middleware]

    @contextmanager
    def _announce_start(self, job: Any) -> Iterator[None]:
        self.events.emit([about_attempt("started", job._claim)])
        yield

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
    if otel := tracing.instruments():  # only now, as a start-up hook may have set it up
        hooks.put_outermost(otel.process)
    hooks.events.loop = asyncio.get_running_loop()
    try:
        yield
    finally:
        if hooks.events.subscribers:
            await in_thread(hooks.events.flush)
        hooks.events.loop = None
        if otel:
            with suppress_and_log("sending telemetry"):
                await in_thread(otel.flush)
        for hook in reversed(hooks.shutdown):
            try:
                await _call(hook)
            except Exception:
                log.exception("A shutdown hook failed")


async def _call(hook: Callable[[], Any]) -> None:
    if inspect.isawaitable(result := hook()):
        await result
