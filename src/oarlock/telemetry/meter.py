"""Counting attempts in memory, and adding the counts to the database's rollups every few seconds."""

import threading
import time
from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Sequence

from oarlock.background import suppress_and_log
from oarlock.model.attempt import UNCOMMITTED
from oarlock.model.claims import Outcome
from oarlock.model.errors import DatabaseLocked
from oarlock.store.database.database import BACKGROUND_TIMEOUT, Database
from oarlock.store.jobs.outcomes import COMPLETED, Verdict
from oarlock.store.reports import rollups
from oarlock.store.reports.rollups import Figures

# The histograms' upper bounds, in seconds. Stored totals are named after them.
BOUNDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600, float("inf"))

INTERVAL = 2.0
# A save is slow with thousands of tenants, so the next waits this many times as long as it took.
PAUSE_FACTOR = 100
MAX_PAUSE = 30.0
# With no counts of its own, a meter still saves the tallies left by other processes at this interval.
IDLE_INTERVAL = 10.0
PRUNE_INTERVAL = 120.0
SAVES_AT_STOP = 5

TenantQueue = tuple[str, str]


def bucket(histogram: str, bound: float) -> str:
    """The measure that counts the attempts between this bound and the one before."""
    return f"{histogram}:{bound:g}"


def is_completion(outcome: Outcome, verdict: Verdict) -> bool:
    """Includes a job that used `complete(tx=...)`, whose outcome arrives later and is found stale."""
    return verdict.state == "completed" or (verdict.state == "stale" and outcome.failure == UNCOMMITTED)


class Meter:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = threading.Lock()
        # Start delays and durations. `count` only appends, and `_sum_up` aggregates off the hot path.
        self._samples: defaultdict[TenantQueue, tuple[list[float], list[float]]] = defaultdict(
            lambda: ([], [])
        )
        self._incomplete: defaultdict[TenantQueue, int] = defaultdict(int)
        self._figures: defaultdict[TenantQueue, Figures] = defaultdict(Figures)
        self._buckets: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._stopping = threading.Event()

    def count(self, outcomes: Sequence[Outcome], verdicts: Sequence[Verdict]) -> None:
        """Take note of outcomes that have been saved. Safe from any thread."""
        with self._lock:
            if verdicts.count(COMPLETED) < len(verdicts):
                outcomes = self._attempts_among(outcomes, verdicts)
            samples = self._samples
            tenant = queue = None
            for outcome in outcomes:
                claim = outcome.claim
                if claim.queue != queue or claim.tenant != tenant:
                    tenant, queue = claim.tenant, claim.queue
                    delays, durations = samples[tenant, queue]
                delays.append(claim.claimed_at - claim.run_at)
                durations.append(outcome.seconds)

    def _attempts_among(self, outcomes: Sequence[Outcome], verdicts: Sequence[Verdict]) -> list[Outcome]:
        attempts = []
        for outcome, verdict in zip(outcomes, verdicts, strict=True):
            if is_completion(outcome, verdict):
                attempts.append(outcome)
            elif outcome.seconds and verdict.state != "stale":  # with no duration, it never began
                attempts.append(outcome)
                self._incomplete[outcome.claim.tenant, outcome.claim.queue] += 1
        return attempts

    def stop(self) -> None:
        """Have `run` save what is left, and return."""
        self._stopping.set()

    def run(self) -> None:
        save_at = look_at = 0.0
        costs = deque([0.0], maxlen=2)
        prune_at = time.monotonic() + IDLE_INTERVAL
        while not self._stopping.wait(INTERVAL):
            self._sum_up()
            with suppress_and_log("saving metrics"):
                began = time.monotonic()
                if began >= (save_at if self._figures else look_at):
                    more = self._save()
                    # Use the quicker of the last two saves, so that one stall causes no long pause.
                    costs.append(time.monotonic() - began)
                    save_at = began + min(MAX_PAUSE, min(costs) * PAUSE_FACTOR)
                    look_at = 0.0 if more else began + IDLE_INTERVAL
                if began >= prune_at and not self._database.run(rollups.prune(), timeout=BACKGROUND_TIMEOUT):
                    prune_at = began + PRUNE_INTERVAL
        self._sum_up()
        with suppress_and_log("saving metrics"):
            for _ in range(SAVES_AT_STOP):
                # With nothing to save, a stop does not wait on a database that may be gone.
                if self._figures:
                    self._save()

    def _sum_up(self) -> None:
        with self._lock:
            samples, incomplete = self._samples.copy(), self._incomplete.copy()
            self._samples.clear()
            self._incomplete.clear()
        for key, (delays, durations) in samples.items():
            delay_sum, delay_max = self._add_to_histogram(key[1], "delay", delays)
            duration_sum, duration_max = self._add_to_histogram(key[1], "duration", durations)
            figures = Figures(
                completed=len(delays) - incomplete[key],
                timed=len(delays),
                delay_sum=delay_sum,
                delay_max=delay_max,
                duration_sum=duration_sum,
                duration_max=duration_max,
            )
            self._figures[key].add(figures)

    def _add_to_histogram(self, queue: str, histogram: str, values: list[float]) -> tuple[float, float]:
        """Return the sum and the maximum, floored at zero in case the clock was set back."""
        # At high throughput most values fall in the first bucket, so skip sorting those.
        first = BOUNDS[0]
        longer = sorted([value for value in values if value > first])
        self._buckets[queue, bucket(histogram, first)] += len(values) - len(longer)
        below = 0
        while below < len(longer):
            bound = BOUNDS[bisect_left(BOUNDS, longer[below])]
            within = bisect_right(longer, bound)
            self._buckets[queue, bucket(histogram, bound)] += within - below
            below = within
        return max(0.0, sum(values)), longer[-1] if longer else max(0.0, max(values))

    def _save(self) -> bool:
        """Return whether there is more to save."""
        try:
            if not self._figures and not self._database.run(
                rollups.has_tallies(), timeout=BACKGROUND_TIMEOUT
            ):
                return False
            more = self._database.run(rollups.save(self._figures, self._buckets), timeout=BACKGROUND_TIMEOUT)
        except DatabaseLocked:
            return True
        self._figures.clear()
        self._buckets.clear()
        return more
