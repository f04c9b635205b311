"""The thread that claims jobs for one `Slots`, and prefetches while jobs are quick."""

import math
import threading
import time
from collections.abc import Callable

from oarlock.background import log_retried_error
from oarlock.model.claims import Claim
from oarlock.store.database.listener import POLL_INTERVAL, Backoff
from oarlock.store.fetching.claimer import Claimer
from oarlock.worker.completer import Completer
from oarlock.worker.slots import Slots

MAX_CLAIM = 2000
# Claim this many seconds' worth of quick jobs beyond the free slots.
PREFETCH_SECONDS = 0.1
# Or the work of this many claims' time, if that is more. Half of it is claimed at once, so while the
# database is what holds the jobs up, each claim is twice the last, and larger claims cost less for each job.
PREFETCH_CLAIMS = 4
# Claims that wait longer for a slot are released, so that an idle worker can run them.
MAX_SLOT_WAIT = 0.25
HAND_BACK_WAIT = 2.0
HELD_BACK_PAUSE = 0.05
ERROR_PAUSE = 0.5
# Every notification wakes every worker. After this many empty claims in a row, a fetcher leaves
# EMPTY_CLAIM_GAP between claims, so that idle workers do not load the database.
MAX_EMPTY_CLAIMS = 8
EMPTY_CLAIM_GAP = 0.025


class Fetcher:
    def __init__(
        self, claimer: Claimer, slots: Slots, completer: Completer, may_claim: Callable[[], bool]
    ) -> None:
        self.claimer = claimer
        self.slots = slots
        self.wake = threading.Event()
        # When a claim last came back empty, or None if the last one did not.
        self.empty_since: float | None = None
        self._completer = completer
        self._may_claim = may_claim
        self._stopping = False
        self._backoff = Backoff(throttled=claimer.wake_ups_are_throttled)
        self._empty_claims = 0
        self._received_at = self._measured_at = self._looked_at = time.monotonic()
        self._claim_seconds = 0.0
        self._recent_finishes = 0.0
        self._finishes_seen = 0

    def stop(self) -> None:
        self._stopping = True
        self.slots.hand_back()
        self.wake.set()
        self.slots.has_room.set()

    def run(self) -> None:
        while not self._stopping:
            try:
                self._fetch_once()
            except Exception as error:
                self._completer.note_unconfirmed_claim()
                if not self._stopping:  # during shutdown, a claim may fail because the lease is closed
                    log_retried_error("claiming", error)
                self.wake.wait(ERROR_PAUSE)
                self.wake.clear()
        self.slots.hand_back()

    def _fetch_once(self) -> None:
        slots = self.slots
        slots.has_room.clear()
        prefetch = self._prefetch_count()
        if slots.waiting and time.monotonic() - self._received_at > MAX_SLOT_WAIT + 2 * self._claim_seconds:
            # Wait until the release is saved, or the next claim would take newer jobs before these.
            self._completer.await_saving(slots.hand_back(), HAND_BACK_WAIT)
            prefetch, self._recent_finishes = 0, 0.0
        slots.low_water = prefetch // 2
        waiting, free_slots = len(slots.waiting), slots.free_slots
        wanted = min(free_slots + prefetch - waiting, MAX_CLAIM)
        if self._completer.backed_up or not self._may_claim():
            slots.hand_back()
            time.sleep(HELD_BACK_PAUSE)
        elif wanted <= 0 or waiting > slots.low_water:
            self._await_room()
        elif claims := self._claim(wanted, free_slots):
            self.empty_since, self._empty_claims = None, 0
            self._backoff.reset()
            if len(claims) < wanted and not self.claimer.expects_more:
                self._await_work()
        else:
            self.empty_since = self.empty_since or time.monotonic()
            self._empty_claims += 1
            self._await_work()

    def _prefetch_count(self) -> int:
        """How many claims to hold beyond the free slots: a decaying count of recent quick finishes."""
        now, finishes = time.monotonic(), self.slots.quick_finishes
        horizon = max(PREFETCH_SECONDS, PREFETCH_CLAIMS * self._claim_seconds)
        self._recent_finishes = (
            self._recent_finishes * math.exp((self._measured_at - now) / horizon)
            + finishes
            - self._finishes_seen
        )
        self._measured_at, self._finishes_seen = now, finishes
        return min(int(self._recent_finishes), 2 * MAX_CLAIM) if self._recent_finishes >= 2 else 0

    def _claim(self, wanted: int, free_slots: int) -> list[Claim]:
        if self.slots.missed_a_start:
            self.slots.missed_a_start = False
            self.claimer.missed_a_start()
        if pausing := self._completer.last_pausing:
            self._completer.await_saving([pausing.claim], HAND_BACK_WAIT)
        started = time.monotonic()
        with self._completer.claiming() as lease:
            claims = self.claimer.claim(lease, wanted, free_slots)
            self._completer.hold(claims)
        self._looked_at = time.monotonic()
        if claims:
            self._claim_seconds = min(self._looked_at - started, MAX_SLOT_WAIT)
            self._received_at = self._looked_at
            if self._stopping or self._completer.last_pausing is not pausing:
                self._completer.release(claims)
            else:
                self.slots.accept(claims)
        return claims

    def _await_room(self) -> None:
        self.slots.has_room.wait(MAX_SLOT_WAIT / 2 if self.slots.waiting else POLL_INTERVAL)
        if time.monotonic() - self._looked_at > POLL_INTERVAL:
            # With no free slot nothing claims, and due jobs would go on showing as scheduled.
            self.claimer.scanner.scan()
            self._looked_at = time.monotonic()

    def _await_work(self) -> None:
        due = self.claimer.scanner.next_due - time.monotonic()
        if self._empty_claims > MAX_EMPTY_CLAIMS:
            due = max(due, EMPTY_CLAIM_GAP)
        at_most = min(due, MAX_SLOT_WAIT / 2) if self.slots.waiting else due
        self.claimer.is_polling = not self._backoff.wait(self.wake, at_most)
        if self._empty_claims > MAX_EMPTY_CLAIMS:
            time.sleep(max(0.0, self._looked_at + EMPTY_CLAIM_GAP - time.monotonic()))
