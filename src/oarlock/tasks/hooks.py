"""The functions that an App registers: start-up and shutdown hooks, middleware and event subscribers."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar

from oarlock.model.errors import ConfigurationError
from oarlock.telemetry.events import EventKind, Events, JobEvent, about_attempt, check_kinds

Subscriber = TypeVar("Subscriber", bound=Callable[[JobEvent], Any])


class Hooks:
    def __init__(self, events: Events) -> None:
        self.startup: list[Callable[[], Any]] = []
        self.shutdown: list[Callable[[], Any]] = []
        # Each takes the running job and returns a context manager, sync or async. The first is outermost.
        self.middleware: list[Callable[[Any], Any]] = []
        self.dependency_overrides: dict[Callable[..., Any], Callable[..., Any]] = {}
        self.events = events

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
