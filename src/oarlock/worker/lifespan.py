"""Running an App's start-up and shutdown hooks around a worker process's jobs."""

import asyncio
import inspect
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from oarlock.background import in_thread, suppress_and_log
from oarlock.tasks.hooks import Hooks
from oarlock.telemetry import tracing

log = logging.getLogger("oarlock")


@asynccontextmanager
async def lifespan(hooks: Hooks) -> AsyncIterator[None]:
    for hook in hooks.startup:
        await _call(hook)
    if otel := tracing.instruments():  # after the hooks, as one may have set up OpenTelemetry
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
