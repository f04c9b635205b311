"""One thread claims for all the lease requests of a server, so an idle long poll costs nothing."""

import math
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from oarlock.background import log_retried_error, suppress_and_log
from oarlock.model.claims import Claim, Outcome, Scope, unstarted
from oarlock.model.errors import DatabaseUnavailable
from oarlock.store.database.database import BACKGROUND_TIMEOUT, Database
from oarlock.store.database.listener import Backoff
from oarlock.store.fetching.claimer import Claimer
from oarlock.store.fetching.maintenance import EXPIRED
from oarlock.store.fetching.scanner import Scanner
from oarlock.store.jobs import leases, remote_leases
from oarlock.store.jobs.outcomes import settle
from oarlock.store.jobs.remote_leases import Details

MAX_CLAIM = 1000
# Jobs leased within this many seconds of each other, with the same `lease_secs`, share a lease row.
LEASE_SHARING = 0.25
# Every wake-up reaches every server. After this many rounds in a row that served no poll, a server leaves
# `EMPTY_ROUND_GAP` seconds between rounds.
EMPTY_ROUNDS_ALLOWED = 8
EMPTY_ROUND_GAP = 0.025
FORGET_SCOPE_AFTER = 60.0
# How long the claims for one scope may go on while other scopes' polls wait.
MAX_CLAIM_SECONDS = 1.0

Leased = list[tuple[Claim, Details]]


@dataclass(eq=False)
class Poll:
    """A request for jobs. Cancelling `answer` withdraws it."""

    scope: Scope
    count: int
    seconds: int
    # True for a long poll, which waits if no job is ready.
    waits: bool
    answer: Future[Leased] = field(default_factory=Future)
    arrived_at: float = field(default_factory=time.monotonic)


class _Deadline(NamedTuple):
    lease: int
    opened_at: float


class Deadlines:
    """Opens lease rows that last at least the given seconds from now, sharing recent ones."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._open: dict[int, _Deadline] = {}

    def lasting(self, seconds: int) -> _Deadline:
        now = time.monotonic()
        deadline = self._open.get(seconds)
        if deadline is None or now - deadline.opened_at > LEASE_SHARING:
            lease = self._database.run(
                leases.open_lease("remote", seconds + 2 * LEASE_SHARING), timeout=BACKGROUND_TIMEOUT
            )
            deadline = self._open[seconds] = _Deadline(lease, now)
        return deadline

    def extend(self, claims: dict[int, int], seconds: int) -> list[int]:
        try:
            return self._database.run(
                remote_leases.extend(claims, self.lasting(seconds).lease), timeout=BACKGROUND_TIMEOUT
            )
        except DatabaseUnavailable:
            self.forget()
            raise

    def forget(self) -> None:
        self._open.clear()


def _first_claims(claimer: Claimer, lease: int, wanted: int, until: float) -> list[Claim]:
    """Repeat a claim that is empty only because it set aside a paused tenant's jobs or blocked lanes."""
    while not (claims := claimer.claim(lease, wanted)):
        if claimer.scanner.next_due > 0 or time.monotonic() > until:
            break
    return claims


class Dispatcher:
    """Answers polls. Its loop also promotes due jobs and handles hints, even if nobody is polling."""

    def __init__(self, database: Database, deadlines: Deadlines) -> None:
        self._database = database
        self._deadlines = deadlines
        self._scanner = Scanner(database, Scope())
        self._claimers: dict[Scope, tuple[Claimer, float]] = {}
        self._lock = threading.Lock()
        # Each scope's polls, in order of arrival.
        self._polls: dict[Scope, dict[Poll, None]] = {}
        self._no_wait_polls: set[Poll] = set()
        self._with_work: set[str] = set()
        self._wake = threading.Event()
        self._asked = threading.Event()
        self._stopping = False

    def submit(self, poll: Poll) -> None:
        with self._lock:
            self._polls.setdefault(poll.scope, {})[poll] = None
            if not poll.waits:
                self._no_wait_polls.add(poll)
        poll.answer.add_done_callback(lambda _: self._withdraw(poll))
        if not poll.waits or self._wake.is_set() or self._has_work(poll.scope):
            self._asked.set()
            self._wake.set()

    def wake(self) -> None:
        """Called after this server enqueues, so that its polls need not wait for the database's wake-up."""
        if self._polls:
            self._wake.set()

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()

    def run(self) -> None:
        backoff, empty_rounds = Backoff(), 0
        with suppress_and_log("starting"):  # a SQLite file must exist before it can be watched
            self._database.ensure_schema(BACKGROUND_TIMEOUT)
        with self._database.listener.subscribed("work", self._wake.set):
            while not self._stopping:
                self._asked.clear()
                began, due = time.monotonic(), math.inf
                try:
                    served = self._round(began)
                    due = self._scanner.next_due
                except Exception as error:
                    served = False
                    self._fail(error, began)
                if served:
                    empty_rounds = 0
                    backoff.reset()
                    if any(map(self._has_work, list(self._polls))):
                        continue
                empty_rounds += 1
                backoff.wait(self._wake, max(due - time.monotonic(), 0.001))
                if empty_rounds > EMPTY_ROUNDS_ALLOWED:
                    self._asked.wait(began + EMPTY_ROUND_GAP - time.monotonic())

    def _round(self, began: float) -> bool:
        self._with_work = self._scanner.queues_with_work()
        candidates = [scope for scope in list(self._polls) if self._scanner.lags or self._has_work(scope)]
        served = set(filter(self._serve, candidates))
        with self._lock:
            unserved = [
                poll for poll in self._no_wait_polls if poll.arrived_at <= began and poll.scope not in served
            ]
        for poll in unserved:
            self._answer(poll, [])
        self._claimers = {
            scope: kept for scope, kept in self._claimers.items() if began - kept[1] < FORGET_SCOPE_AFTER
        }
        return bool(served)

    def _has_work(self, scope: Scope) -> bool:
        return not self._with_work.isdisjoint(scope.queues or ())

    def _serve(self, scope: Scope) -> bool:
        """Claim for the scope's oldest poll and others with the same `seconds`. False if nothing came."""
        with self._lock:
            waiting = list(self._polls.get(scope, ()))
        polls, wanted = [], 0
        for poll in waiting:
            if poll.seconds == waiting[0].seconds and wanted + poll.count <= MAX_CLAIM:
                polls.append(poll)
                wanted += poll.count
        claims = self._claim(scope, wanted, polls[0].seconds) if polls else []
        if not claims:
            return False
        outcomes = [
            Outcome(claim, "failed", failure=EXPIRED, reason="expired")
            for claim in claims
            if claim.expires_at and claim.expires_at <= claim.claimed_at
        ]
        expired = {outcome.claim.id for outcome in outcomes}
        found = self._database.run(remote_leases.details(claims), timeout=BACKGROUND_TIMEOUT)
        leased = [(c, found[c.id]) for c in claims if c.id in found and c.id not in expired]
        for poll in polls:
            if leased and self._answer(poll, leased[: poll.count]):
                del leased[: poll.count]
        # Release the jobs left over because polls were withdrawn during the claim.
        outcomes += [unstarted(claim) for claim, _ in leased]
        if outcomes:
            self._database.run(settle(outcomes), timeout=BACKGROUND_TIMEOUT)
        return True

    def _claim(self, scope: Scope, wanted: int, seconds: int) -> list[Claim]:
        claimer = self._claimers[scope][0] if scope in self._claimers else Claimer(self._database, scope)
        self._claimers[scope] = claimer, time.monotonic()
        lease, opened_at = self._deadlines.lasting(seconds)
        until = time.monotonic() + MAX_CLAIM_SECONDS
        claims = more = _first_claims(claimer, lease, wanted, until)
        # One claim serves one priority of one kind of lane.
        while more and claimer.expects_more and len(claims) < wanted and time.monotonic() < until:
            more = claimer.claim(lease, wanted - len(claims))
            claims = claims + more
        # A slow claim has used up some of the lease, so move the jobs to one that lasts `seconds` from now.
        if claims and time.monotonic() > opened_at + 2 * LEASE_SHARING:
            held = set(self._deadlines.extend({claim.id: claim.number for claim in claims}, seconds))
            claims = [claim for claim in claims if claim.id in held]
        return claims

    def _answer(self, poll: Poll, answer: Leased | Exception) -> bool:
        """False if the poll was withdrawn or has been answered."""
        if poll.answer.done() or not poll.answer.set_running_or_notify_cancel():
            return False
        if isinstance(answer, Exception):
            poll.answer.set_exception(answer)
        else:
            poll.answer.set_result(answer)
        return True

    def _withdraw(self, poll: Poll) -> None:
        with self._lock:
            self._no_wait_polls.discard(poll)
            del self._polls[poll.scope][poll]
            if not self._polls[poll.scope]:
                del self._polls[poll.scope]

    def _fail(self, error: Exception, began: float) -> None:
        """Fail the polls that came before the round began. For later ones the database may be back."""
        log_retried_error("leasing", error)
        self._deadlines.forget()
        with self._lock:
            waiting = [poll for polls in self._polls.values() for poll in polls if poll.arrived_at <= began]
        for poll in waiting:
            self._answer(poll, DatabaseUnavailable(str(error)))
