"""Checking and closing Django's connections around each job, as Django does around each request."""

import functools
import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, nullcontext
from typing import Any

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.core.cache import close_caches
from django.db import connections, reset_queries

from oarlock.tasks.batch import BatchTask
from oarlock.tasks.running_job import RunningJob


class JobConnections:
    def __init__(self) -> None:
        # A test's connections, which its jobs use in place of their own.
        self._shared: list[Any] = []

    def start_worker(self) -> None:
        """Turn on health checks, as a kept or pooled connection may die while a worker idles for hours."""
        if not self._shared:
            for database in connections.settings.values():
                database["CONN_HEALTH_CHECKS"] = True

    def around_job(self, job: RunningJob) -> Any:
        if isinstance(job._task, BatchTask):
            return nullcontext()
        return self._around_async() if job._task._is_async else self._around_sync()

    def around_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For a batch function. Its thread ends with the call, so its connections must be closed."""

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            self._begin()
            try:
                return self.around_hidden_coroutine(function)(*args, **kwargs)
            finally:
                self._end_thread()

        @functools.wraps(function)
        async def acall(*args: Any, **kwargs: Any) -> Any:
            async with self._around_async():
                return await function(*args, **kwargs)

        return acall if inspect.iscoroutinefunction(function) else call

    def around_hidden_coroutine(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A sync decorator can hide an `async def`, whose body then runs outside the middleware."""

        async def awaited(coroutine: Any) -> Any:
            async with self._around_async():
                return await coroutine

        def call(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            return awaited(result) if inspect.iscoroutine(result) else result

        return call

    @contextmanager
    def sharing(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(setattr, self, "_shared", self._shared)
            self._shared = connections.all()
            for connection in self._shared:
                connection.inc_thread_sharing()
                stack.callback(connection.dec_thread_sharing)
            yield

    @contextmanager
    def _around_sync(self) -> Iterator[None]:
        self._begin()
        try:
            yield
        finally:
            self._end()

    @asynccontextmanager
    async def _around_async(self) -> AsyncIterator[None]:
        # This gives each job its own sync thread. Otherwise all ORM calls would queue for one connection.
        async with ThreadSensitiveContext():
            if self._shared:
                await sync_to_async(self._begin)()
            try:
                yield
            finally:
                await sync_to_async(self._end_thread)()

    def _begin(self) -> None:
        for connection in self._shared:
            connections[connection.alias] = connection
        for connection in self._own():
            connection.close_if_unusable_or_obsolete()

    def _end(self) -> None:
        for connection in self._own():
            connection.close_if_unusable_or_obsolete()
            if connection.in_atomic_block:  # left open by the job; the next job must not join it
                del connections[connection.alias]
        if not self._shared:
            reset_queries()  # with DEBUG, Django keeps every query
        close_caches()

    def _end_thread(self) -> None:
        for connection in self._own():
            connection.close()
        close_caches()

    def _own(self) -> list[Any]:
        return [each for each in connections.all(initialized_only=True) if each not in self._shared]
