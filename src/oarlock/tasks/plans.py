"""Each durable call is written once for sync and async tasks, as a `Plan`: a generator of requests, which
`DurableRunner` executes.
"""

import asyncio
import threading
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, TypeVar

from oarlock.background import on_event_loop
from oarlock.store.database.operation import Op

T = TypeVar("T")


class RunOp(NamedTuple):
    """Run a store operation. `make` is called again for each retry during an outage."""

    make: Callable[[], Op[Any]]
    tx: object = None
    single: bool = False
    # Whether it must go through even if the task is being cancelled.
    shielded: bool = False
    # Whether doing it twice does no harm, as a retry may.
    repeatable: bool = True


class CallStep(NamedTuple):
    """Call a step's function."""

    function: Callable[[], Any]
    timeout: float | None = None
    is_async: bool = False


class Pause(NamedTuple):
    seconds: float


Plan = Generator[RunOp | CallStep | Pause, Any, T]

Branch = asyncio.Task[Any] | threading.Thread


def current_branch() -> Branch:
    """The asyncio task or the thread that is making a durable call."""
    return (on_event_loop() and asyncio.current_task()) or threading.current_thread()
