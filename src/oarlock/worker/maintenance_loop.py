"""Maintenance that needs no leader: fire schedules, expire jobs, prune history."""

import threading
import time
from collections.abc import Callable, Sequence

from oarlock.background import start_loop, suppress_and_log
from oarlock.model.declarations.versions import Published
from oarlock.store.database.database import BACKGROUND_TIMEOUT, Database
from oarlock.store.database.operation import Op, now
from oarlock.store.fetching import maintenance
from oarlock.store.fetching.positions import Sweep
from oarlock.store.flow import declarations, limits
from oarlock.store.workflows import deadlocks
from oarlock.worker.scheduler import Scheduler

INTERVAL = 1.0
# Maintenance with a backlog runs for only this share of the time, so that it does not slow claims.
DUTY_CYCLE = 0.2
# All limits are read this often, or less often if that would take more than this share of the time.
FULL_SCAN_INTERVAL = 5.0
FULL_SCAN_SHARE = 0.01


class _MaintenanceTask:
    def __init__(self, do: Callable[[float], Op[bool]]) -> None:
        self._do = do
        self._sweep = Sweep()

    def run(self) -> Op[bool]:
        sweep = self._sweep
        rescan = sweep.rescan_due()
        moment, started = (yield from now()), time.monotonic()
        more = yield from self._do(0.0 if rescan else sweep.since)
        if more:
            sweep.since = 0.0 if rescan else sweep.since
        elif rescan:
            sweep.rescanned(moment, [], time.monotonic() - started)
        else:
            sweep.caught_up(moment)
        return more


class _FullScan:
    def __init__(self, do: Callable[[], Op[None]]) -> None:
        self._do = do
        self._due = 0.0

    def run(self) -> Op[bool]:
        if (started := time.monotonic()) >= self._due:
            yield from self._do()
            self._due = started + max(FULL_SCAN_INTERVAL, (time.monotonic() - started) / FULL_SCAN_SHARE)
        return False


class MaintenanceLoop:
    def __init__(
        self, database: Database, scheduler: Scheduler | None = None, published: Sequence[Published] = ()
    ) -> None:
        self._database = database
        self._scheduler = scheduler or Scheduler(database)
        self._tasks: list[_MaintenanceTask | _FullScan] = [
            *map(_MaintenanceTask, (maintenance.expire, maintenance.prune)),
            *map(_FullScan, (limits.audit, limits.wake_stalled, limits.forget_idle)),
            _FullScan(deadlocks.break_stalled_lines),
        ]
        if published:
            self._tasks.append(_FullScan(lambda: declarations.publish(published)))
        self._stopping = threading.Event()
        self._scheduling: threading.Thread | None = None

    def stop(self) -> None:
        self._stopping.set()

    def run(self) -> None:
        if self._scheduling is None:  # a thread of its own, so that a long prune makes no schedule late
            self._scheduling = start_loop("scheduler", lambda: self._scheduler.run(self._stopping))
        pause = 0.0
        while not self._stopping.wait(pause):
            started, more = time.monotonic(), False
            for task in self._tasks:
                with suppress_and_log("expiring and pruning jobs"):
                    more |= self._database.run(task.run(), timeout=BACKGROUND_TIMEOUT)
            with suppress_and_log("tidying the database"):
                self._database.housekeep()
            pause = (time.monotonic() - started) * (1 / DUTY_CYCLE - 1) if more else INTERVAL
