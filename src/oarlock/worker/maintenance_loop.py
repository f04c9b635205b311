"""What any process may do for all: firing schedules, expiring jobs and pruning the history."""

import threading
import time
from collections.abc import Callable

from oarlock.store.database.database import BACKGROUND_TIMEOUT, Database
from oarlock.store.database.operation import Op, now
from oarlock.store.fetching import maintenance
from oarlock.store.jobs.positions import Sweep
from oarlock.worker.scheduler import Scheduler
from oarlock.worker.threads import riding_out, start_thread

INTERVAL = 1.0
# A backlog of chores gets this share of the time, so that it does not slow claims.
DUTY = 0.2


class _Chore:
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


class Upkeep:
    def __init__(self, database: Database, scheduler: Scheduler | None = None) -> None:
        self._database = database
        self._scheduler = scheduler or Scheduler(database)
        self._chores = [_Chore(maintenance.expire), _Chore(maintenance.prune)]
        self._stopping = threading.Event()

    def stop(self) -> None:
        self._stopping.set()

    def run(self) -> None:
        # On a thread of its own, so that a backlog of chores makes no schedule late.
        start_thread("scheduler", lambda: self._scheduler.run(self._stopping))
        pause = 0.0
        while not self._stopping.wait(pause):
            started, more = time.monotonic(), False
            for chore in self._chores:
                with riding_out("doing upkeep"):
                    more |= self._database.run(chore.run(), timeout=BACKGROUND_TIMEOUT)
            with riding_out("tidying the database"):
                self._database.tidy()
            pause = (time.monotonic() - started) * (1 / DUTY - 1) if more else INTERVAL
