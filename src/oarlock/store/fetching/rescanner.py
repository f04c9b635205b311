"""Does the chores that are due, and learns where a scope's work is. Used by one thread at a time."""

import math
import threading
import time
from contextlib import suppress
from typing import Any

from oarlock.model.claims import Scope, Survey
from oarlock.model.errors import DatabaseUnavailable
from oarlock.store.database.database import BACKGROUND_TIMEOUT, Database
from oarlock.store.database.operation import Op, T, column, query, rows
from oarlock.store.fetching import maintenance
from oarlock.store.flow import lane_claim
from oarlock.store.jobs.positions import Positions, Sweep

# A full survey that costs more than this runs beside the claims instead of between them.
CHEAP_SURVEY = 0.01


class Surveyor:
    def __init__(self, database: Database, scope: Scope) -> None:
        self._database = database
        self._scope = scope
        self._sweep = Sweep()
        self._rescan: threading.Thread | None = None
        self._rescanned: tuple[Survey, float] | None = None
        self.positions = Positions()
        self.plain_queues: set[str] = set()
        # For each queue with lanes to serve, the parameters that select them and their best rank.
        self.lanes: dict[str, dict[str, Any]] = {}
        # On the monotonic clock, as is the time when a delayed job or a timer next falls due.
        self.surveyed_at = -math.inf
        self.next_due = math.inf

    @property
    def lags(self) -> bool:
        """Whether rescans have become so dear that it learns of new streams only seconds late."""
        return self._database.remote and self._sweep.cost >= CHEAP_SURVEY

    @property
    def rest(self) -> float:
        """How long to go between full surveys."""
        return self._sweep.rest

    def queues_with_work(self) -> set[str]:
        self.look_around()
        queues = self.plain_queues | self.lanes.keys()
        if queues:
            queues -= {queue for queue, tenant in self._run(rows("pauses")) if not tenant}
        return queues

    def look_around(self) -> None:
        """Do the chores that are due, and learn where the work is."""
        survey = self._survey()
        for _ in range(3):  # a chore may leave a hint for the next
            if not self._do_chores(survey):
                break
            survey = self._survey()
        due = min((at for at in (survey.next_due, survey.next_hint) if at is not None), default=math.inf)
        self.surveyed_at = time.monotonic()
        self.next_due = self.surveyed_at + due - survey.now
        self.lanes = self._run(self._find_lanes()) if survey.has_lanes else {}

    def _run(self, op: Op[T]) -> T:
        return self._database.run(op, timeout=BACKGROUND_TIMEOUT)

    def _survey(self) -> Survey:
        if self._rescanned:
            (found, cost), self._rescanned, self._rescan = self._rescanned, None, None
            self._absorb(found, cost)
        if not self.lags:
            return self._absorb(*self._full_survey())
        if self._sweep.rescan_due() and self._rescan is None:
            self._rescan = threading.Thread(target=self._survey_aside, name="oarlock-rescan", daemon=True)
            self._rescan.start()
        return self._run(self._database.dialect.survey(self._sweep.since, streams=False))

    def _full_survey(self) -> tuple[Survey, float]:
        def timed() -> Op[tuple[Survey, float]]:  # inside the operation, so that connecting is not counted
            started = time.monotonic()
            return (yield from self._database.dialect.survey(0.0, streams=True)), time.monotonic() - started

        return self._run(timed())

    def _survey_aside(self) -> None:
        with suppress(DatabaseUnavailable):
            self._rescanned = self._full_survey()
            return
        self._rescan = None

    def _absorb(self, survey: Survey, cost: float) -> Survey:
        serves, knows = self._scope.serves, self._scope.knows
        heads = [stream for stream in survey.streams if serves(stream.queue) and knows(stream.task)]
        self.plain_queues = {head.queue for head in heads}
        self.positions.rewind([] if self._scope.labels else heads, remember=self._database.remote)
        self._sweep.rescanned(survey.now, [survey.next_due, survey.next_hint], cost)
        return survey

    def _do_chores(self, survey: Survey) -> bool:
        since, more = self._sweep.since, []
        if survey.next_due is not None and survey.next_due <= survey.now:
            more.append(self._run(maintenance.promote(since)))
        if survey.next_hint is not None and survey.next_hint <= survey.now:
            try:
                more.append(self._run(maintenance.reconcile(since)))
            except DatabaseUnavailable:
                raise
            except Exception:
                more.append(maintenance.reconcile_singly(self._run, since))
        if not any(more):
            self._sweep.caught_up(survey.now)
        return bool(more)

    def _find_lanes(self) -> Op[dict[str, dict[str, Any]]]:
        pauses = yield query("pauses")
        found = {}
        for queue in filter(self._scope.serves, (yield from column("queues_with_open_lanes"))):
            paused = [tenant for name, tenant in pauses if name == queue]
            where = lane_claim.openness(queue, self._scope, paused)
            if "" not in paused and (best := (yield from column("best_open_rank", **where))):
                found[queue] = where | {"rank": best[0]}
        return found
