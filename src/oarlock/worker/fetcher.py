"""The thread that keeps a crew supplied with claims."""

import math
import threading
import time
from collections.abc import Callable

from oarlock.model.claims import Claim
from oarlock.store.database.listener import POLL_INTERVAL, Backoff
from oarlock.store.fetching.claimer import Claimer
from oarlock.worker.completer import Ledger
from oarlock.worker.slots import QUICK, Crew
from oarlock.worker.threads import complain

MAX_CLAIM = 2000
# Quick jobs are claimed this many seconds ahead of a free slot.
HORIZON = 0.1
# Claims that have waited this long for a slot go back, for a worker that is idle.
HOARDING = 0.25
HAND_BACK_WAIT = 2.0
ERROR_PAUSE = 0.5
# Every wake-up reaches every worker. One that keeps finding nothing looks less often.
FRUITLESS_ALLOWED = 8
FRUITLESS_GAP = 0.025


class Intake:
    def __init__(self, claimer: Claimer, crew: Crew, ledger: Ledger, may_claim: Callable[[], bool]) -> None:
        self.claimer = claimer
        self.crew = crew
        self.wake = threading.Event()
        # When a claim last came back empty, or None if the last one did not.
        self.starved_since: float | None = None
        self._ledger = ledger
        self._may_claim = may_claim
        self._stopping = False
        self._backoff = Backoff(throttled=claimer.wake_ups_are_throttled)
        self._fruitless = 0
        self._fed_at = self._measured_at = self._looked_at = time.monotonic()
        self._claim_seconds = 0.0
        self._pace = 0.0
        self._finishes_seen = 0

    def stop(self) -> None:
        self._stopping = True
        self.crew.hand_back()
        self.wake.set()
        self.crew.has_room.set()

    def run(self) -> None:
        while not self._stopping:
            try:
                self._turn()
            except Exception as error:
                self._ledger.doubt()
                if not self._stopping:  # a claim under way may find that the lease was given up
                    complain("claiming", error)
                self.wake.wait(ERROR_PAUSE)
                self.wake.clear()
        self.crew.hand_back()

    def _turn(self) -> None:
        crew = self.crew
        crew.has_room.clear()
        ahead = self._ahead()
        if crew.waiting and time.monotonic() - self._fed_at > HOARDING + self._claim_seconds:
            # Until they are back in the queue, a claim would take later jobs ahead of them.
            self._ledger.await_saving(crew.hand_back(), HAND_BACK_WAIT)
            ahead, self._pace = 0, 0.0
        crew.low_water = ahead // 2
        waiting, slots = len(crew.waiting), crew.free_slots
        wanted = min(slots + ahead - waiting, MAX_CLAIM)
        if self._ledger.backed_up or not self._may_claim():
            crew.hand_back()
            time.sleep(QUICK)
        elif wanted <= 0 or waiting > crew.low_water:
            self._await_room()
        elif claims := self._claim(wanted, slots):
            self.starved_since, self._fruitless = None, 0
            self._backoff.reset()
            if len(claims) < wanted and not self.claimer.expects_more:
                self._await_work()
        else:
            self.starved_since = self.starved_since or time.monotonic()
            self._fruitless += 1
            self._await_work()

    def _ahead(self) -> int:
        """How many claims to hold beyond the free slots: what quick jobs got through just now."""
        now, finishes = time.monotonic(), self.crew.quick_finishes
        horizon = max(HORIZON, 2 * self._claim_seconds)
        self._pace = (
            self._pace * math.exp((self._measured_at - now) / horizon) + finishes - self._finishes_seen
        )
        self._measured_at, self._finishes_seen = now, finishes
        return min(int(self._pace), 2 * MAX_CLAIM) if self._pace >= 2 else 0

    def _claim(self, wanted: int, slots: int) -> list[Claim]:
        if self.crew.missed_a_start:
            self.crew.missed_a_start = False
            self.claimer.missed_a_start()
        started = time.monotonic()
        with self._ledger.claiming() as lease:
            claims = self.claimer.claim(lease, wanted, slots)
            self._ledger.hold(claims)
        self._looked_at = time.monotonic()
        if claims:
            self._claim_seconds = min(self._looked_at - started, HOARDING)
            self._fed_at = self._looked_at
            if self._stopping:
                self._ledger.release(claims)
            else:
                self.crew.accept(claims)
        return claims

    def _await_room(self) -> None:
        self.crew.has_room.wait(HOARDING / 2 if self.crew.waiting else POLL_INTERVAL)
        if time.monotonic() - self._looked_at > POLL_INTERVAL:
            # A full worker still promotes due jobs and acts on hints, so that states stay true.
            self.claimer.surveyor.look_around()
            self._looked_at = time.monotonic()

    def _await_work(self) -> None:
        due = self.claimer.surveyor.next_due - time.monotonic()
        if self._fruitless > FRUITLESS_ALLOWED:
            due = max(due, FRUITLESS_GAP)
        self._backoff.wait(self.wake, min(due, HOARDING / 2) if self.crew.waiting else due)
        if self._fruitless > FRUITLESS_ALLOWED:
            time.sleep(max(0.0, self._looked_at + FRUITLESS_GAP - time.monotonic()))
