"""The thread that renews this process's leases, closes them, and reaps the expired leases of dead workers."""

import logging
import mmap
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from oarlock.background import suppress_and_log
from oarlock.model.claims import Failure, Outcome
from oarlock.model.errors import DatabaseUnavailable
from oarlock.store.database.database import Connection, Database
from oarlock.store.database.operation import Op, T
from oarlock.store.jobs import leases

log = logging.getLogger("oarlock")

# The value of `Lease.valid_until` once a reaper has taken the lease.
LOST = -1.0
# However short the lease, a handshake must have time to finish.
MIN_CONNECT_TIMEOUT = 2.0


def shared_deadline(file: int = -1) -> "memoryview[float]":
    """One float for `Lease.valid_until`. Processes that map the same file of 8 bytes share it."""
    return memoryview(mmap.mmap(file, 8)).cast("d")


@dataclass
class Lease:
    """`valid_until[0]` is a time on the monotonic clock, or LOST once the lease has been reaped."""

    id: int
    valid_until: "memoryview[float]"
    # Set while the worker's process is under SIGSTOP. The lease is then left to expire.
    suspended: bool = False


class Heartbeat:
    """Has a connection of its own, so that no other work can delay a renewal."""

    def __init__(self, database: Database, period: float) -> None:
        self._database = database
        self._period = period
        self._leases: dict[int, Lease] = {}
        self._closing: deque[tuple[int, Sequence[Outcome], Failure | None]] = deque()
        self._interval = min(leases.MAX_RENEWAL_INTERVAL, period / 5)
        self._reaper = leases.Reaper(self._interval)
        self._connection: Connection | None = None
        self._wake = threading.Event()
        self._stopping = False
        # Whether the last renewal reached the database.
        self.connected = False

    def start_renewing(self, lease: Lease) -> None:
        self._leases[lease.id] = lease

    def give_up(self, lease: int, unsaved: Sequence[Outcome], death: Failure | None = None) -> None:
        self._leases.pop(lease, None)
        self._closing.append((lease, unsaved, death))
        self._wake.set()

    def wait_until_closed(self, timeout: float) -> bool:
        """Wait for the leases passed to `give_up` to be closed in the database. False on a timeout."""
        deadline = time.monotonic() + timeout
        while self._closing and time.monotonic() < deadline:
            time.sleep(0.005)
        return not self._closing

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()

    def run(self) -> None:
        while not self._stopping:
            with suppress_and_log("renewing leases"):
                self._renew()
                self._close_given_up()
                for lease in self._run(self._reaper.reap()):
                    log.warning("Worker %d stopped renewing its lease; its jobs go back to the queue", lease)
            self._wake.wait(self._interval)
            self._wake.clear()
        if self._connection:
            self._connection.close()

    def _renew(self) -> None:
        renewed = [lease for lease in list(self._leases.values()) if not lease.suspended]
        # A lease being closed is renewed too, or a reaper could take it with its outcomes unsaved.
        ids = [lease.id for lease in renewed] + [closing[0] for closing in self._closing.copy()]
        asked_at = time.monotonic()
        try:
            moment, alive = self._run(leases.renew(ids))
        except Exception as error:
            self.connected = False
            # On SQLite, a lock that blocks renewal blocks every reaper too, so the leases still hold.
            if isinstance(error, DatabaseUnavailable) and not self._database.remote:
                for lease in renewed:
                    if lease.valid_until[0] != LOST:
                        lease.valid_until[0] = time.monotonic() + self._period
            raise
        self.connected = True
        self._reaper.saw_writable(moment)
        for lease in renewed:
            lease.valid_until[0] = asked_at + self._period if lease.id in alive else LOST

    def _close_given_up(self) -> None:
        while self._closing:
            self._run(leases.close(*self._closing[0]), timeout=self._period)
            self._closing.popleft()

    def _run(self, op: Op[T], timeout: float | None = None) -> T:
        timeout = timeout or self._period / 3
        self._database.ensure_schema(timeout)
        if self._connection is None or not self._connection.usable():
            if self._connection:
                self._connection.close()
            self._connection = self._database.connect(max(timeout, MIN_CONNECT_TIMEOUT))
        return self._database.run_on(self._connection, op, timeout=timeout)
