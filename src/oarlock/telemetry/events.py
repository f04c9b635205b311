"""Lifecycle events, delivered to subscribers on a separate thread so that a slow one delays no job."""

import asyncio
import atexit
import inspect
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from concurrent.futures import wait
from datetime import UTC, datetime
from typing import Any, Literal, Protocol, get_args

import msgspec

from oarlock.background import start_thread
from oarlock.model.claims import Claim
from oarlock.model.errors import ConfigurationError
from oarlock.model.records import JobError
from oarlock.store.jobs.event_feed import Change

log = logging.getLogger("oarlock")

EventKind = Literal["enqueued", "started", "completed", "retrying", "deferred", "failed", "cancelled"]
KINDS: tuple[EventKind, ...] = get_args(EventKind)

MAX_BACKLOG = 100_000
# How long a process that is stopping waits for its subscribers.
FLUSH_SECONDS = 3.0
WARNING_INTERVAL = 30.0


class JobEvent(msgspec.Struct, frozen=True, kw_only=True):
    """Something that has happened to a job."""

    kind: EventKind
    at: datetime
    job_id: int
    task: str
    queue: str
    tenant: str | None
    attempt: int
    # Why it failed or was cancelled, or what a deferred job waits for.
    reason: str | None = None
    error: JobError | None = None
    # Seconds until a job that is retrying or deferred runs again, if that is known.
    delay: float | None = None
    # Seconds that the attempt ran, if it completed or was deferred.
    duration: float | None = None


class _Subject(Protocol):
    @property
    def task(self) -> str: ...
    @property
    def queue(self) -> str: ...
    @property
    def tenant(self) -> str: ...


def event_about(kind: EventKind, job: _Subject, job_id: int, attempt: int, **details: Any) -> JobEvent:
    details.setdefault("at", datetime.now(UTC))
    details.update(task=job.task, queue=job.queue, tenant=job.tenant or None)
    return JobEvent(kind=kind, job_id=job_id, attempt=attempt, **details)


def about_attempt(kind: EventKind, claim: Claim, **details: Any) -> JobEvent:
    return event_about(kind, claim, claim.id, claim.attempt, **details)


def from_feed(committed: Iterable[Mapping[str, Sequence[Change]]]) -> list[JobEvent]:
    """The events for the retries and endings that the store reported in a committed transaction."""
    now, events = datetime.now(UTC), []
    for outcome, job, reason, failure, delay in (each for batch in committed for each in batch["events"]):
        kind: Any = "retrying" if outcome == "retried" else outcome
        error = (
            JobError(job.attempts, now, failure.type, failure.message, failure.traceback) if failure else None
        )
        details = {"at": now, "reason": reason, "error": error, "delay": delay}
        events.append(event_about(kind, job, job.id, job.attempts, **details))
    return events


class Events:
    """Calls subscribers one at a time and in order, on a thread that exists only while it has work."""

    def __init__(self) -> None:
        self.subscribers: dict[EventKind, list[Callable[[JobEvent], Any]]] = {}
        # The worker's loop. Async subscribers run on it, so they can use what start-up hooks opened.
        self.loop: asyncio.AbstractEventLoop | None = None
        self._warned_at = -WARNING_INTERVAL
        self._reset()

    def _reset(self) -> None:
        self._backlog: deque[JobEvent] = deque()
        self._lock = threading.Lock()
        self._idle = threading.Event()
        self._idle.set()

    def subscribe(self, kinds: Sequence[EventKind], function: Callable[[JobEvent], Any]) -> None:
        if not callable(function):
            raise ConfigurationError("a subscriber must be a function that takes the event")
        if not self.subscribers:
            atexit.register(self.flush)
            os.register_at_fork(after_in_child=self._reset)
        for kind in dict.fromkeys(kinds or KINDS):
            self.subscribers.setdefault(kind, []).append(function)

    def emit_committed(self, committed: list[Any]) -> None:
        if self.subscribers:
            self.emit(from_feed(committed))

    def emit(self, events: Iterable[JobEvent]) -> None:
        """Never blocks, and never raises."""
        if not (wanted := [event for event in events if event.kind in self.subscribers]):
            return
        with self._lock:
            room = MAX_BACKLOG - len(self._backlog)
            self._backlog += wanted[:room]
            if self._idle.is_set():
                self._idle.clear()
                try:
                    start_thread("events", self._deliver)
                except RuntimeError:  # the system has no thread to spare; the next event tries again
                    self._idle.set()
        if len(wanted) > room and time.monotonic() - self._warned_at > WARNING_INTERVAL:
            self._warned_at = time.monotonic()
            log.warning("Subscribers are %d events behind, so newer events are dropped", MAX_BACKLOG)

    def flush(self) -> None:
        if not self._idle.wait(FLUSH_SECONDS):
            log.warning("Subscribers did not finish in time, with %d events to go", len(self._backlog))

    def _deliver(self) -> None:
        while True:
            with self._lock:
                if not self._backlog:
                    return self._idle.set()
                event = self._backlog.popleft()
            for subscriber in self.subscribers[event.kind]:
                try:
                    if inspect.isawaitable(result := subscriber(event)):
                        self._await(result, event)
                except BaseException:
                    _log_subscriber_error(event)

    def _await(self, result: Awaitable[Any], event: JobEvent) -> None:
        async def guarded() -> None:
            try:
                await result
            except BaseException:  # SystemExit would stop the worker's loop
                _log_subscriber_error(event)

        if (loop := self.loop) is None:
            return asyncio.run(guarded())
        done = asyncio.run_coroutine_threadsafe(guarded(), loop)
        while not done.done() and not loop.is_closed():
            wait([done], timeout=0.1)
        return None


def check_kinds(kinds: Sequence[object]) -> None:
    for kind in kinds:
        if callable(kind):
            raise ConfigurationError('name the events, as in @app.on("failed"), or write @app.on() for all')
        if kind not in KINDS:
            raise ConfigurationError(f"there is no event {kind!r}: they are {', '.join(KINDS)}")


def _log_subscriber_error(event: JobEvent) -> None:
    log.exception("A subscriber raised on the event %r of job %d", event.kind, event.job_id)
