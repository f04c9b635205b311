"""Runs the maintenance that makes jobs ready, and finds a scope's streams. Used by one thread at a time."""

import math
import time

from oarlock.background import start_thread, suppress_and_log
from oarlock.model.claims import Scan, Scope
from oarlock.model.errors import DatabaseUnavailable
from oarlock.store.database.database import BACKGROUND_TIMEOUT, Database
from oarlock.store.database.operation import Op, T, rows
from oarlock.store.fetching import maintenance
from oarlock.store.fetching.positions import Positions, Sweep
from oarlock.store.flow import lanes, limits

# A scan from the head of the indexes that costs more than this runs beside the claims, not between them.
CHEAP_SCAN = 0.01


class Scanner:
    def __init__(self, database: Database, scope: Scope) -> None:
        self._database = database
        self._scope = scope
        self._sweep = Sweep()
        self._rescanning = False
        self._rescanned: tuple[Scan, float] | None = None
        self.labels = lanes.label_filter(scope, database.dialect.keyring.ids)
        self.plain = Positions()
        self.lanes = Positions()
        # On the monotonic clock, as is the time when a delayed job or a hint next falls due.
        self.scanned_at = -math.inf
        self.next_due = math.inf

    @property
    def lags(self) -> bool:
        """Whether rescans have become so slow that it learns of new streams only seconds late."""
        return self._database.remote and self._sweep.cost >= CHEAP_SCAN

    @property
    def rest(self) -> float:
        """How long to go between scans from the head."""
        return self._sweep.rest

    @property
    def cost(self) -> float:
        """How long a scan keeps claims waiting. On SQLite that grows with the number of streams."""
        return 0.0 if self.lags else self._sweep.cost

    @property
    def deferred(self) -> int:
        """How many streams with work are held back, as a claim reads only `MAX_STREAMS`."""
        return self.plain.deferred + self.lanes.deferred

    def look_again_in(self, seconds: float) -> None:
        self.next_due = min(self.next_due, time.monotonic() + seconds)

    def queues_with_work(self) -> set[str]:
        self.scan()
        queues = self.plain.queues() | self.lanes.queues()
        if queues:
            queues -= {queue for queue, tenant in self._run(rows("pauses")) if not tenant}
        return queues

    def scan(self) -> None:
        """Promote due jobs, act on due hints, and learn where the work is."""
        scan = self._scan()
        for _ in range(3):  # acting on one hint may leave another
            if not self._maintain(scan):
                break
            scan = self._scan()
        due = min((at for at in (scan.next_due, scan.next_hint) if at is not None), default=math.inf)
        self.scanned_at = time.monotonic()
        self.next_due = self.scanned_at + due - scan.now

    def _run(self, op: Op[T], *, single: bool = False) -> T:
        return self._database.run(op, single=single, timeout=BACKGROUND_TIMEOUT)

    def _scan(self) -> Scan:
        if self._rescanned:
            (found, cost), self._rescanned = self._rescanned, None
            self._rewind(found, cost)
        if not self.lags:
            return self._rewind(*self._scan_from_head())
        if self._sweep.rescan_due() and not (self._rescanning or self._rescanned):
            self._rescanning = True
            try:
                start_thread("rescan", self._rescan)
            except RuntimeError:  # the system has no thread to spare
                self._rescan()
        return self._run(self._database.dialect.scan(self._sweep.since, None, self.labels))

    def _scan_from_head(self) -> tuple[Scan, float]:
        def timed() -> Op[tuple[Scan, float]]:  # inside the operation, so that connecting is not counted
            started = time.monotonic()
            scan = yield from self._database.dialect.scan(0.0, self._scope, self.labels)
            return scan, time.monotonic() - started

        return self._run(timed())

    def _rescan(self) -> None:
        try:
            with suppress_and_log("looking for jobs"):
                self._rescanned = self._scan_from_head()
        finally:
            self._rescanning = False

    def _rewind(self, scan: Scan, cost: float) -> Scan:
        scope, remember = self._scope, self._database.remote
        for positions, heads in (self.plain, [] if scope.labels else scan.plain), (self.lanes, scan.lanes):
            served = [head for head in heads if scope.serves(head.queue) and scope.knows(head.task)]
            positions.rewind(served, remember=remember)
        self._sweep.rescanned(scan.now, [scan.next_due, scan.next_hint], cost)
        return scan

    def _maintain(self, scan: Scan) -> bool:
        """Says whether anything was due."""
        since, more = self._sweep.since, []
        if scan.next_due is not None and scan.next_due <= scan.now:
            more.append(self._run(maintenance.promote(since)))
        if scan.other_hints_due:
            try:
                more.append(self._run(maintenance.reconcile(since)))
            except DatabaseUnavailable:
                raise
            except Exception:
                more.append(maintenance.reconcile_singly(self._run, since))
        if scan.limit_hints_due:
            more.append(True)
            # A limit that stays locked must not keep plain jobs waiting.
            with suppress_and_log("opening lanes"):
                more[-1] = self._run(limits.wake(since), single=True)
        if not any(more):
            self._sweep.caught_up(scan.now)
        return bool(more)
