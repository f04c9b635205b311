"""The parent process of `oarlock worker`: it starts children, renews their leases and replaces dead ones.

It runs no tasks, so a task that holds the GIL or blocks the event loop cannot delay a renewal.
"""

import logging
import math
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

from oarlock.background import start_loop
from oarlock.model.errors import ConfigurationError
from oarlock.tasks.registry import Registry
from oarlock.telemetry.events import JobEvent, from_feed
from oarlock.worker import child
from oarlock.worker.heartbeat import Heartbeat, Lease, shared_deadline
from oarlock.worker.processes import spawning, subprocesses
from oarlock.worker.run_loop import FLUSH_SECONDS, UNWIND_SECONDS
from oarlock.worker.settings import WorkerSettings

log = logging.getLogger("oarlock")

# How long past the grace period a child may take to stop its jobs, save outcomes and run shutdown hooks.
KILL_AFTER_SECONDS = UNWIND_SECONDS + FLUSH_SECONDS + 2.0
MAX_RESTART_DELAY = 10.0
MAX_EVENTS = 10_000


class _Child:
    def __init__(self, start: child.Start) -> None:
        with tempfile.TemporaryFile() as shared:
            shared.truncate(8)
            self.valid_until = shared_deadline(shared.fileno())
            self.process, self.connection = spawning.spawn(child.__name__, [shared.fileno()])
        self.lease: Lease | None = None
        self.being_replaced = False
        self.exiting: child.Exiting | None = None
        self.startup_error: str | None = None
        self.kill_at = math.inf
        self.send(start)

    @property
    def ready(self) -> bool:
        return self.lease is not None and not (self.being_replaced or self.exiting or self.lease.suspended)

    def send(self, message: object) -> None:
        with suppress(OSError):  # the child has died, and `_poll_child` will see that
            self.connection.send_bytes(msgspec.msgpack.encode(message))

    def can_send(self) -> bool:
        if self.connection.closed:
            return False
        poller = select.poll()
        poller.register(self.connection, select.POLLOUT)
        return bool(poller.poll(0))

    def receive(self) -> list[child.Message]:
        messages = []
        try:
            while not self.connection.closed and self.connection.poll():
                messages.append(msgspec.msgpack.decode(self.connection.recv_bytes(), type=child.Message))
        except (EOFError, OSError):
            self.connection.close()
        return messages

    def check_suspended(self) -> None:
        """Stop renewing the lease of a child under SIGSTOP, so that its jobs pass to other workers."""
        if self.lease and hasattr(os, "waitid"):
            with suppress(ChildProcessError):
                if change := os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WCONTINUED | os.WNOHANG):
                    self.lease.suspended = change.si_code == os.CLD_STOPPED


class Supervisor:
    def __init__(self, registry: Registry, target: str, settings: WorkerSettings, processes: int) -> None:
        self._start = child.Start(spawning.parent_state(registry._client), target, settings)
        self._heartbeat = Heartbeat(registry._client._database, settings.lease)
        self._wanted = processes
        self._children: list[_Child] = []
        self._signals = self._signals_handled = 0
        self._has_been_ready = False
        self._restart_delay = self._restart_at = 0.0
        self._fatal: str | None = None
        # Events about a dead child's jobs. They are relayed to a live child, which calls the subscribers.
        self._events: deque[JobEvent] = deque(maxlen=MAX_EVENTS)
        if registry._hooks.events.subscribers:
            registry._client._database.dialect.on_events = lambda committed: self._events.extend(
                from_feed(committed)
            )

    @property
    def ready(self) -> bool:
        ready = any(each.ready for each in self._children)
        return ready and self._heartbeat.connected and not self._signals

    def run(self) -> None:
        """Call on the main thread. Returns once the children have drained or a signal has stopped them."""
        wakeup_reader, wakeup_writer = socket.socketpair()
        wakeup_writer.setblocking(False)
        signal.set_wakeup_fd(wakeup_writer.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._count_signal)
        start_loop("heartbeat", self._heartbeat.run)
        while self._wanted or self._children:
            self._start_children()
            connections = [each.connection for each in self._children if not each.connection.closed]
            if wakeup_reader in wait([wakeup_reader, *connections], timeout=0.5):
                wakeup_reader.recv(1024)
            self._handle_signals()
            for each in list(self._children):
                self._poll_child(each)
            self._relay_events()
        if not self._heartbeat.wait_until_closed(FLUSH_SECONDS):
            log.warning("The database did not answer; this worker's jobs return when its lease runs out")
        self._heartbeat.stop()
        signal.set_wakeup_fd(-1)
        if self._fatal:
            raise ConfigurationError(self._fatal)

    def _relay_events(self) -> None:
        if recipient := next((each for each in self._children if each.ready), None):
            # A child stuck holding the GIL reads nothing, and writing to its full socket would block us.
            while self._events and recipient.can_send():
                recipient.send(self._events.popleft())

    def _count_signal(self, *_: object) -> None:
        self._signals += 1

    def _handle_signals(self) -> None:
        if self._signals > self._signals_handled:
            self._signals_handled = self._signals
            grace = self._start.settings.grace if self._signals == 1 else 0.0
            if grace:
                log.info("Stopping: running jobs have %g s. Signal again to hand them back now", grace)
            self._stop_children(grace)

    def _stop_children(self, grace: float) -> None:
        self._wanted = 0
        for each in self._children:
            each.send(grace)
            each.kill_at = min(each.kill_at, time.monotonic() + grace + KILL_AFTER_SECONDS)

    def _start_children(self) -> None:
        missing = self._wanted - sum(not each.being_replaced for each in self._children)
        if time.monotonic() >= self._restart_at:
            self._children += [_Child(self._start) for _ in range(missing)]

    def _poll_child(self, each: _Child) -> None:
        exited = each.process.poll() is not None  # before `receive`, or a last message could be missed
        for message in each.receive():
            match message:
                case child.Ready(lease):
                    each.lease = Lease(lease, each.valid_until)
                    self._heartbeat.start_renewing(each.lease)
                    self._has_been_ready, self._restart_delay = True, 0.0
                    log.info("Worker %d is ready (pid %d)", lease, each.process.pid)
                case child.ReplacementRequest():
                    each.being_replaced = True
                case child.Exiting():
                    each.exiting = message
                    # Shutdown hooks get the grace period, unless `unsaved` outcomes are waiting for the exit.
                    grace = 0.0 if message.unsaved else self._start.settings.grace
                    each.kill_at = min(each.kill_at, time.monotonic() + grace + KILL_AFTER_SECONDS)
                case child.StartupFailed(reason, fatal=True):
                    self._fatal = reason
                    self._stop_children(0.0)
                case child.StartupFailed(reason):
                    each.startup_error = reason
        if exited:
            self._handle_exit(each)
        elif time.monotonic() > each.kill_at:
            subprocesses.kill_tree(each.process)
        else:
            each.check_suspended()

    def _handle_exit(self, each: _Child) -> None:
        self._children.remove(each)
        each.connection.close()
        expected = each.exiting is not None or time.monotonic() > each.kill_at
        exit_failure = None if expected else spawning.exit_failure(each.process.returncode)
        if each.lease:
            if exit_failure:
                log.warning("Worker %d died: %s", each.lease.id, exit_failure.message)
            self._heartbeat.give_up(each.lease.id, each.exiting.unsaved if each.exiting else [], exit_failure)
            if each.exiting and each.exiting.drained:
                self._wanted = max(0, self._wanted - 1)
        elif self._wanted:
            reason = (
                each.startup_error or f"the worker could not start: {exit_failure and exit_failure.message}"
            )
            if self._has_been_ready:
                self._restart_delay = min(2 * self._restart_delay or 0.25, MAX_RESTART_DELAY)
                self._restart_at = time.monotonic() + self._restart_delay
                log.error("%s; trying again in %g s", reason, self._restart_delay)
            else:
                self._fatal = reason
                self._stop_children(0.0)
