"""Wake-ups from other processes. One can be lost, so every subscriber also polls, with `Backoff`."""

import asyncio
import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from oarlock.background import start_loop
from oarlock.model.errors import OarlockError
from oarlock.store.database.operation import Topic

log = logging.getLogger("oarlock")

FIRST_PAUSE = 0.003
POLL_INTERVAL = 0.5
RECONNECT_DELAY = 1.0
# The connection stays open this long after the last subscriber leaves, so that a loop of waits reuses it.
LINGER = 2.0


class Listener(ABC):
    """One thread and one connection, which exist only while something is subscribed."""

    def __init__(self) -> None:
        # True while `listen` is connected and wake-ups are known to arrive.
        self.hearing = False
        self._cut_off = False
        self._subscribers: list[tuple[Topic, Callable[[], object]]] = []
        self._lock = threading.Lock()
        self._running = False
        self._last_left = 0.0

    @contextmanager
    def subscribed(self, topic: Topic, callback: Callable[[], object]) -> Iterator[None]:
        """The callback runs on the listener's thread and must not block."""
        with self._lock:
            if not self._running:
                start_loop("listener", self._run)
                self._running = True
            self._subscribers.append((topic, callback))
        try:
            yield
        finally:
            with self._lock:
                self._subscribers.remove((topic, callback))
                self._last_left = time.monotonic()

    def close_idle(self) -> None:
        """Cut `LINGER` short."""
        self._last_left = -LINGER

    @abstractmethod
    def listen(self) -> None:
        """Connect, then call `announce` for each wake-up until `wanted()` is false."""

    def connected(self) -> None:
        if self._cut_off:
            log.info("Wake-ups are back")
        self.hearing, self._cut_off = True, False

    def wanted(self) -> bool:
        return bool(self._subscribers) or time.monotonic() - self._last_left < LINGER

    def announce(self, topic: str | None = None) -> None:
        with self._lock:  # so that no callback runs after its subscriber has left
            for wanted, callback in self._subscribers:
                if topic in (None, wanted):
                    callback()

    def _run(self) -> None:
        while True:
            try:
                self.listen()
            except OarlockError as error:
                if self._subscribers and not self._cut_off:
                    self._cut_off = True
                    log.warning("Wake-ups are cut off, so polling takes over: %s", error)
                self.hearing = False
                time.sleep(RECONNECT_DELAY)
            with self._lock:
                if not self.wanted():
                    self._running = self.hearing = False
                    return


class Backoff:
    """A polling interval that is short just after a wake-up and grows to `POLL_INTERVAL`.

    Senders throttle wake-ups, so changes made just after one may send none of their own.
    """

    def __init__(self, *, throttled: bool = True) -> None:
        """Pass `throttled=False` if every change sends a wake-up, so that short intervals are needless."""
        self._pause = self._first_pause = FIRST_PAUSE if throttled else POLL_INTERVAL

    def reset(self) -> None:
        self._pause = self._first_pause

    def wait(self, wake: threading.Event, at_most: float = POLL_INTERVAL) -> bool:
        """Says whether it was woken."""
        woken = wake.wait(max(0.0, min(self._pause, at_most)))
        self._waited(wake if woken else None)
        return woken

    async def await_wake(self, wake: asyncio.Event, at_most: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(wake.wait(), max(0.0, min(self._pause, at_most)))
        self._waited(wake if wake.is_set() else None)

    def _waited(self, woken_by: threading.Event | asyncio.Event | None) -> None:
        if woken_by:
            woken_by.clear()
            self.reset()
        else:
            self._pause = min(4 * self._pause, POLL_INTERVAL)
