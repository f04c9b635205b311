"""The loop that fires schedules. Every worker and HTTP server runs one, with no leader among them."""

import logging
import math
import threading
import time
from collections.abc import Sequence

from oarlock.background import suppress_and_log
from oarlock.model.errors import DatabaseUnavailable
from oarlock.model.recurrence.definition import Definition
from oarlock.store.database.database import BACKGROUND_TIMEOUT, Database
from oarlock.store.database.operation import Op, T, now, query
from oarlock.store.fetching.positions import Sweep
from oarlock.store.schedules import declarations, firing
from oarlock.tasks.registry import Registry
from oarlock.worker.settings import WorkerSettings

log = logging.getLogger("oarlock")

# The longest that a new schedule goes unnoticed.
POLL_INTERVAL = 0.7
# The pause when another process has locked the due schedules.
CONTENDED_PAUSE = 0.05
# The pause between batches, which gives SQLite's other writers a turn.
BATCH_PAUSE = 0.002


class Scheduler:
    def __init__(
        self, database: Database, declared: Sequence[Definition] = (), *, once: bool = False
    ) -> None:
        """With `once`, it fires only in `prepare`, so that a draining worker comes to an end."""
        self._database = database
        self._declared = declared
        self._once = once
        self._sweep = Sweep()
        # These three are times on the database's clock.
        self._declared_at = self._seen_at = self._watched_from = -math.inf

    @classmethod
    def of_worker(cls, registry: Registry, settings: WorkerSettings) -> "Scheduler":
        declared = list(registry._schedules.values())
        if settings.crontab:
            from oarlock.tasks.crontab import parse_crontab

            declared += parse_crontab(registry, settings.crontab)
        return cls(registry._client._database, declared, once=settings.drain)

    def prepare(self) -> None:
        """Before a worker's first claim: store the declared schedules and, with `once`, fire those due."""
        if self._declared and self._declared_at == -math.inf:
            self._declare(self._run(now()), starting=True)
        if self._once:
            start, wake_at = self._look()
            while wake_at <= start and self._fire(0.0, start):
                pass

    def run(self, stopping: threading.Event) -> None:
        pause = 0.0
        while not stopping.wait(pause):
            pause = POLL_INTERVAL
            with suppress_and_log("firing schedules"):
                pause = self.turn()

    def turn(self) -> float:
        """Fire one batch, if any is due. Returns how long to wait before the next turn."""
        moment, wake_at = self._look()
        if self._declared and abs(moment - self._declared_at) > declarations.RENEWAL:
            self._declare(moment, starting=False)
            return 0.0
        if self._once:
            return POLL_INTERVAL
        if wake_at > moment:
            return min(wake_at - moment + 0.001, POLL_INTERVAL)
        return BATCH_PAUSE if self._fire(wake_at, moment) else CONTENDED_PAUSE

    def _run(self, op: Op[T]) -> T:
        return self._database.run(op, timeout=BACKGROUND_TIMEOUT)

    def _declare(self, moment: float, *, starting: bool) -> None:
        self._run(declarations.declare(self._declared, starting=starting))
        self._declared_at = moment

    def _look(self) -> tuple[float, float]:
        moment, wake_at = self._run(self._first_wake())
        # After a gap in polling, the occurrences before `_watched_from` count as missed.
        if not 0 <= moment - self._seen_at <= firing.GRACE:
            self._watched_from = moment
        self._seen_at = moment
        return moment, math.inf if wake_at is None else wake_at

    def _first_wake(self) -> Op[tuple[float, float | None]]:
        sweep = self._sweep
        rescan, started = sweep.rescan_due(), time.monotonic()
        [(moment, wake_at)] = yield query("first_wake", since=0.0 if rescan else sweep.since)
        if rescan:
            sweep.rescanned(moment, [wake_at], time.monotonic() - started)
        elif wake_at is None or wake_at > moment:
            sweep.caught_up(moment)
        return moment, wake_at

    def _fire(self, since: float, moment: float) -> int:
        try:
            return self._report(self._run(firing.fire_due(since, moment, self._watched_from)))
        except DatabaseUnavailable:
            raise
        except Exception:
            # The database refused some schedule's job. Taken one at a time, the others still fire.
            due = self._run(firing.lock_due(since, moment))
            return sum(self._fire_alone(schedule_id, moment) for schedule_id, _ in due)

    def _fire_alone(self, schedule_id: int, moment: float) -> int:
        try:
            return self._report(self._run(firing.fire_one(schedule_id, moment, self._watched_from)))
        except DatabaseUnavailable:
            raise
        except Exception as error:
            log.error("Schedule %d is broken, and files no job: %r", schedule_id, error)
            self._run(firing.flag(schedule_id, ascii(error)[:1000]))
            return 1

    def _report(self, fired: firing.Fired) -> int:
        for name, error in fired.broken:
            log.error("Schedule %r is broken, and files no job: %s", name, error)
        return fired.schedules
