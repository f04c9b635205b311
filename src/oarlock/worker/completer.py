"""The thread that saves outcomes in batches, and tracks each claim until its outcome is saved."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from operator import attrgetter

from oarlock.background import log_retried_error
from oarlock.model.claims import Claim, Failure, Outcome, unstarted
from oarlock.model.errors import DatabaseUnavailable, InvalidJob
from oarlock.store.database.database import BACKGROUND_TIMEOUT, Database
from oarlock.store.jobs import leases
from oarlock.store.jobs.outcomes import BUSY, Verdict, save

MAX_BATCH = 4000
MAX_BATCH_BYTES = 16 * 1024 * 1024
# The `Fetcher` pauses while more outcomes than this are unsaved.
MAX_PENDING = 2 * MAX_BATCH
# A save is put off for up to MAX_LINGER seconds while more than PLENTY claims wait for a slot.
MAX_LINGER = 0.05
PLENTY = 100
BUSY_PAUSE = 0.05
ERROR_PAUSE = 0.5
# A claim statement whose reply was lost may still commit for this long.
LATE_COMMIT_SECONDS = 60.0

_TICK = 0.005
_CLAIM = attrgetter("claim")
_RESULT = attrgetter("result")
Saved = Callable[[Sequence[Outcome], Sequence[Verdict]], None]


class Completer:
    """Sends all pending outcomes as soon as the previous batch is saved, and retries through an outage."""

    def __init__(self, database: Database, lease: int, on_saved: Saved, deploy_window: float) -> None:
        self._database = database
        self._lease = lease
        self._on_saved = on_saved
        self.count_waiting: Callable[[], int] = lambda: 0
        self.hand_back_waiting: Callable[[], object] = lambda: None
        # The last outcome that asked for a pause. A claim begun before it was saved may break the pause.
        self.last_pausing: Outcome | None = None
        self._deploy_window = deploy_window
        self._held: set[Claim] = set()
        self._claiming = threading.Lock()
        self._unconfirmed_until = 0.0
        self._pending: deque[Outcome] = deque()
        self._sending: list[Outcome] = []
        self._busy: list[Outcome] = []
        self._wake = threading.Event()
        self._stopping = False

    @property
    def backed_up(self) -> bool:
        return len(self._pending) > MAX_PENDING

    @property
    def holds_nothing(self) -> bool:
        return not self._held

    @property
    def all_saved(self) -> bool:
        return not (self._pending or self._sending or self._busy)

    @contextmanager
    def claiming(self) -> Iterator[int]:
        """Hold this from a claim until `hold`, or `release_orphans` could hand the new jobs back."""
        with self._claiming:
            yield self._lease

    def hold(self, claims: list[Claim]) -> None:
        self._held.update(claims)

    def report(self, outcome: Outcome) -> None:
        if outcome.misfit:
            outcome.misfit.deploy_window = self._deploy_window
        self._pending.append(outcome)
        if outcome.pauses:
            self.last_pausing = outcome
            self.hand_back_waiting()
        if not self._wake.is_set():
            self._wake.set()

    def release(self, claims: list[Claim]) -> None:
        for claim in claims:
            self.report(unstarted(claim))

    def await_saving(self, claims: list[Claim], timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while not (self._stopping or self._held.isdisjoint(claims)) and time.monotonic() < deadline:
            time.sleep(_TICK)

    def note_unconfirmed_claim(self) -> None:
        """A claim statement raised but may have committed, so `release_orphans` must look for its jobs."""
        self._unconfirmed_until = time.monotonic() + LATE_COMMIT_SECONDS

    def release_orphans(self) -> None:
        """Hand back the jobs that the database has under this lease and this process never received."""
        if unconfirmed_until := self._unconfirmed_until:
            began = time.monotonic()
            with self._claiming:
                known = {(claim.id, claim.number) for claim in self._held.copy()}
                held = self._database.run(leases.held_by(self._lease), timeout=BACKGROUND_TIMEOUT)
            orphans = [claim for claim in held if (claim.id, claim.number) not in known]
            self.hold(orphans)
            self.release(orphans)
            # Cleared only by a check that began after the deadline, as an outage can delay every check.
            if began > unconfirmed_until == self._unconfirmed_until:
                self._unconfirmed_until = 0.0

    def stop(self) -> list[Outcome]:
        """Gives the outcomes that may not have been saved."""
        self._stopping = True
        self._wake.set()
        return [*self._pending.copy(), *self._sending, *self._busy]

    def run(self) -> None:
        while not self._stopping:
            if not self._pending and not self._sending:
                self._wake.wait(BUSY_PAUSE if self._busy else None)
                self._wake.clear()
            self._linger()
            self._fill_batch()
            try:
                self._save(self._sending)
                self._sending = []
            except Exception as error:
                log_retried_error("saving outcomes", error)
                if not isinstance(error, DatabaseUnavailable):
                    self._save_singly()
                time.sleep(ERROR_PAUSE)

    def _linger(self) -> None:
        """While many claims wait for a slot, nothing needs what a save frees, and larger saves cost less."""
        deadline = time.monotonic() + MAX_LINGER
        while (
            self.count_waiting() > PLENTY
            and len(self._pending) < MAX_BATCH // 2
            and time.monotonic() < deadline
        ):
            time.sleep(_TICK)

    def _fill_batch(self) -> None:
        if self._sending:
            return
        batch = list(islice(self._pending.copy(), MAX_BATCH))
        while sum(map(len, map(_RESULT, batch))) > MAX_BATCH_BYTES and len(batch) > 1:
            del batch[len(batch) // 2 :]
        # Fill `_sending` before emptying `_pending`, or a concurrent `stop` would miss these outcomes.
        self._sending, self._busy = self._busy + batch, []
        for _ in batch:
            self._pending.popleft()

    def _save(self, batch: list[Outcome]) -> None:
        for outcomes, verdicts in save(self._database, batch):
            if BUSY in verdicts:
                self._busy += [
                    each for each, verdict in zip(outcomes, verdicts, strict=True) if verdict is BUSY
                ]
                outcomes = [
                    each for each, verdict in zip(outcomes, verdicts, strict=True) if verdict is not BUSY
                ]
                verdicts = [verdict for verdict in verdicts if verdict is not BUSY]
            self._on_saved(outcomes, verdicts)
            self._held.difference_update(map(_CLAIM, outcomes))
            if len(outcomes) < len(batch):
                # If the next commit fails, only the outcomes that are still unsaved may be sent again.
                self._sending = [each for each in self._sending if each.claim in self._held]

    def _save_singly(self) -> None:
        """After the database refused a batch, keep one job's bad content from blocking the others."""
        batch, self._sending = self._sending, []
        for outcome in batch:
            try:
                self._save([outcome])
            except DatabaseUnavailable:
                self._busy.append(outcome)
            except Exception as error:
                failure = Failure(
                    "InvalidResult", f"the database refused the outcome: {type(error).__name__}"
                )
                # SQLSTATE class 22 and these two blame the content. Other errors may be transient.
                refused = str(getattr(error, "sqlstate", "")).startswith("22") or isinstance(
                    error, UnicodeError | InvalidJob
                )
                self._busy.append(
                    Outcome(outcome.claim, "failed", failure=failure, reason="invalid_result")
                    if refused
                    else outcome
                )
        self._sending = []
