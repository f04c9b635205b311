"""The process that runs no tasks: it starts children, renews their leases and replaces the dead."""

import logging
import math
import mmap
import os
import select
import signal
import socket
import tempfile
import time
from collections import deque
from contextlib import suppress
from multiprocessing.connection import wait

import msgspec

from oarlock.background import start_thread
from oarlock.model.errors import ConfigurationError
from oarlock.tasks.registry import Registry
from oarlock.telemetry.events import JobEvent, from_news
from oarlock.worker import child, spawning
from oarlock.worker.heartbeat import Heartbeat, Lease
from oarlock.worker.run_loop import FLUSH_SECONDS, UNWIND_SECONDS
from oarlock.worker.settings import WorkerSettings

log = logging.getLogger("oarlock")

# How long past the grace period a child may take to unwind, save and run its hooks.
LAST_CALL = UNWIND_SECONDS + FLUSH_SECONDS + 2.0
MAX_RESTART_DELAY = 10.0
MAX_EVENTS = 10_000


class _Child:
    def __init__(self, orders: child.Orders) -> None:
        with tempfile.TemporaryFile() as shared:
            shared.truncate(8)
            self.valid_until = memoryview(mmap.mmap(shared.fileno(), 8)).cast("d")
            self.process, self.line = spawning.spawn(child.__name__, [shared.fileno()])
        self.lease: Lease | None = None
        self.retiring = False
        self.parting: child.Parting | None = None
        self.broken: str | None = None
        self.kill_at = math.inf
        self.send(orders)

    @property
    def working(self) -> bool:
        return self.lease is not None and not (self.retiring or self.parting or self.lease.suspended)

    def send(self, message: object) -> None:
        with suppress(OSError):  # it has died, which the supervisor is about to notice
            self.line.send_bytes(msgspec.msgpack.encode(message))

    def has_room(self) -> bool:
        if self.line.closed:
            return False
        poller = select.poll()
        poller.register(self.line, select.POLLOUT)
        return bool(poller.poll(0))

    def receive(self) -> list[child.Message]:
        messages = []
        try:
            while not self.line.closed and self.line.poll():
                messages.append(msgspec.msgpack.decode(self.line.recv_bytes(), type=child.Message))
        except (EOFError, OSError):
            self.line.close()
        return messages

    def note_stops(self) -> None:
        if self.lease and hasattr(os, "waitid"):
            with suppress(ChildProcessError):
                if change := os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WCONTINUED | os.WNOHANG):
                    self.lease.suspended = change.si_code == os.CLD_STOPPED


class Supervisor:
    def __init__(self, registry: Registry, target: str, settings: WorkerSettings, processes: int) -> None:
        self._orders = child.Orders(spawning.inheritance(registry._client), target, settings)
        self._heartbeat = Heartbeat(registry._client._database, settings.lease)
        self._wanted = processes
        self._children: list[_Child] = []
        self._signals = self._signals_handled = 0
        self._has_worked = False
        self._restart_delay = self._restart_at = 0.0
        self._fatal: str | None = None
        # What became of a dead child's jobs. Subscribers are the application's code, so a child calls them.
        self._events: deque[JobEvent] = deque(maxlen=MAX_EVENTS)
        if registry._hooks.events.subscribers:
            registry._client._database.dialect.on_news = lambda news: self._events.extend(from_news(news))

    @property
    def ready(self) -> bool:
        working = any(each.working for each in self._children)
        return working and self._heartbeat.connected and not self._signals

    def run(self) -> None:
        """Call on the main thread. Returns once the children have drained or a signal has stopped them."""
        alarm, bell = socket.socketpair()
        bell.setblocking(False)
        signal.set_wakeup_fd(bell.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._count_signal)
        start_thread("heartbeat", self._heartbeat.run)
        while self._wanted or self._children:
            self._start_children()
            lines = [each.line for each in self._children if not each.line.closed]
            if alarm in wait([alarm, *lines], timeout=0.5):
                alarm.recv(1024)
            self._obey_signals()
            for each in list(self._children):
                self._attend(each)
            self._relay_events()
        deadline = time.monotonic() + FLUSH_SECONDS
        while not self._heartbeat.has_closed_all and time.monotonic() < deadline:
            time.sleep(0.005)
        if not self._heartbeat.has_closed_all:
            log.warning("The database did not answer; this worker's jobs return when its lease runs out")
        self._heartbeat.stop()
        signal.set_wakeup_fd(-1)
        if self._fatal:
            raise ConfigurationError(self._fatal)

    def _relay_events(self) -> None:
        if listener := next((each for each in self._children if each.working), None):
            # A child that holds the GIL reads nothing, and a write to a full line would block.
            while self._events and listener.has_room():
                listener.send(self._events.popleft())

    def _count_signal(self, *_: object) -> None:
        self._signals += 1

    def _obey_signals(self) -> None:
        if self._signals > self._signals_handled:
            self._signals_handled = self._signals
            grace = self._orders.settings.grace if self._signals == 1 else 0.0
            if grace:
                log.info("Stopping: running jobs have %g s. Signal again to hand them back now", grace)
            self._stop_children(grace)

    def _stop_children(self, grace: float) -> None:
        self._wanted = 0
        for each in self._children:
            each.send(grace)
            each.kill_at = min(each.kill_at, time.monotonic() + grace + LAST_CALL)

    def _start_children(self) -> None:
        missing = self._wanted - sum(not each.retiring for each in self._children)
        if time.monotonic() >= self._restart_at:
            self._children += [_Child(self._orders) for _ in range(missing)]

    def _attend(self, each: _Child) -> None:
        exited = each.process.poll() is not None  # before reading, so that no last message is missed
        for message in each.receive():
            match message:
                case child.Working(lease):
                    each.lease = Lease(lease, each.valid_until)
                    self._heartbeat.start_renewing(each.lease)
                    self._has_worked, self._restart_delay = True, 0.0
                    log.info("Worker %d is ready (pid %d)", lease, each.process.pid)
                case child.Retiring():
                    each.retiring = True
                case child.Parting():
                    each.parting = message
                    # Shutdown hooks may take their time, unless outcomes are waiting for the exit.
                    grace = 0.0 if message.unsaved else self._orders.settings.grace
                    each.kill_at = min(each.kill_at, time.monotonic() + grace + LAST_CALL)
                case child.Broken(reason):
                    each.broken = reason
        if exited:
            self._bury(each)
        elif time.monotonic() > each.kill_at:
            each.process.kill()
        else:
            each.note_stops()

    def _bury(self, each: _Child) -> None:
        self._children.remove(each)
        each.line.close()
        expected = each.parting is not None or time.monotonic() > each.kill_at
        death = None if expected else spawning.death(each.process.returncode)
        if each.lease:
            if death:
                log.warning("Worker %d died: %s", each.lease.id, death.message)
            self._heartbeat.give_up(each.lease.id, each.parting.unsaved if each.parting else [], death)
            if each.parting and each.parting.drained:
                self._wanted = max(0, self._wanted - 1)
        elif self._wanted:
            reason = each.broken or f"the worker could not start: {death and death.message}"
            if self._has_worked:
                self._restart_delay = min(2 * self._restart_delay or 0.25, MAX_RESTART_DELAY)
                self._restart_at = time.monotonic() + self._restart_delay
                log.error("%s; trying again in %g s", reason, self._restart_delay)
            else:
                self._fatal = reason
                self._stop_children(0.0)
