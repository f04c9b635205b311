"""Claims the next jobs for one scope, from plain streams and from lanes. Used by one thread at a time."""

import math
import time
from collections import defaultdict
from dataclasses import dataclass
from operator import attrgetter

from oarlock.model.claims import LOWEST_RANK, Claim, Failure, LaneRequest, Outcome, Scope, unstarted
from oarlock.model.errors import ConfigurationError, DatabaseLocked
from oarlock.store.database.database import BACKGROUND_TIMEOUT, Database
from oarlock.store.database.operation import Op, T, column, query
from oarlock.store.fetching import maintenance
from oarlock.store.fetching.scanner import Scanner
from oarlock.store.flow import lanes, pauses
from oarlock.store.jobs.outcomes import settle

# With a backlog, how often to look for work of a higher priority.
BUSY_SCAN_INTERVAL = 0.01
# However claims are going, the last scan is never older than this, or than so many times its own cost.
MAX_SCAN_AGE = 0.1
MAX_AGE_IN_SCANS = 4
MAX_LARGE_ARGUMENTS = 32
# How long a job under a rate limit may take to start: while the rate binds, and while it is far from binding.
MIN_START_SLACK = 0.025
AMPLE_START_SLACK = 0.5
# A drain waits for a rate limit that will have room this soon.
DRAIN_HORIZON = 10.0
# How soon to come back for lanes that another worker has locked: at first, and while that keeps happening.
CONTENDED_PAUSE = 0.005
MAX_CONTENDED_PAUSE = 0.1
MAX_LANES = 500
# Among many groups, one gets about this many jobs before the next has its turn.
MAX_JOBS_PER_LANE = 16

_IN_ORDER = attrgetter("rank", "run_at", "id")
# Where a claim takes its jobs from: the lanes of the named queue, or None for the plain jobs of all queues.
Source = str | None


@dataclass
class _Round:
    """Where this claimer stands among a queue's groups. Jobs with no group are the group ""."""

    group: str = ""
    # How many more jobs that group may have before the next one's turn.
    credit: int = 1
    # How many jobs the next claim can expect of each lane.
    jobs_per_lane: float = 1.0
    # Having found the lanes locked, it leaves them alone for `pause`, which ends at `paused_until`.
    pause: float = 0.0
    paused_until: float = 0.0


class Claimer:
    def __init__(self, database: Database, scope: Scope) -> None:
        self._database = database
        self._scope = scope
        self.scanner = Scanner(database, scope)
        self.wake_ups_are_throttled = database.remote
        # Whether the last claim may have left jobs that can be claimed at once.
        self.expects_more = False
        # Set by a caller whose next claim follows no wake-up, and so will most likely find nothing.
        self.is_polling = False
        self._rounds: defaultdict[str, _Round] = defaultdict(_Round)
        self._tried_at: dict[Source, float] = {}
        self._last_source: Source = None
        self._found_nothing = False
        self._slack = MIN_START_SLACK

    def claim(self, lease: int, count: int, slots: int | None = None) -> list[Claim]:
        """Up to `count` jobs, in the order to start them. There are free `slots` for so many, or for all."""
        scanner, slots = self.scanner, count if slots is None else slots
        now = time.monotonic()
        age, claims = now - scanner.scanned_at, []
        if self.expects_more:
            rest = max(BUSY_SCAN_INTERVAL, min(scanner.rest, MAX_SCAN_AGE), MAX_AGE_IN_SCANS * scanner.cost)
            if age < rest:
                claims = self._claim_best(lease, count, slots)
        elif self._database.remote and not self.is_polling and slots > 1:  # noqa: SIM102
            # After a wake-up, trying the last source first saves a round trip. With room for more than one
            # job, little depends on which arrival is taken first.
            if now < scanner.next_due and (age < MAX_SCAN_AGE or self._found_nothing):
                claims = self._claim_from(self._last_source, lease, count, slots)
        if not claims:
            scanner.scan()
            claims = self._claim_best(lease, count, slots)
        self.expects_more = bool(claims and self._ranks())
        self._found_nothing, self.is_polling = not claims, False
        return claims

    def missed_a_start(self) -> None:
        """A job under a rate limit could not start in time: allow the next ones longer."""
        self._slack = min(2 * self._slack, BACKGROUND_TIMEOUT)

    def has_pending_work(self) -> bool:
        """Whether anything this scope could run is ready, running, or about to be."""
        return self._run(self._pending_work())

    def _run(self, op: Op[T], *, single: bool = False) -> T:
        return self._database.run(op, single=single, timeout=BACKGROUND_TIMEOUT)

    def _ranks(self, *, or_empty: bool = False) -> dict[Source, int]:
        """The best rank that each source has to offer."""
        ranks: dict[Source, int] = dict(self.scanner.lanes.best_ranks(or_empty=or_empty).items())
        if plain := self.scanner.plain.best_ranks(or_empty=or_empty):
            ranks[None] = min(plain.values())
        return ranks

    def _claim_best(self, lease: int, count: int, slots: int) -> list[Claim]:
        """Serve the best priority on offer. Sources that offer the same one take turns."""
        while True:
            # While scans lag, only a claim can tell that a stream is no longer empty.
            ranks, deferred = self._ranks(or_empty=self.scanner.lags), self.scanner.deferred
            for source in sorted(ranks, key=lambda source: (ranks[source], self._tried_at.get(source, 0.0))):
                if claims := self._claim_from(source, lease, count, slots):
                    return claims
            if self.scanner.deferred >= deferred:  # no stream has taken an empty one's place
                return []

    def _claim_from(self, source: Source, lease: int, count: int, slots: int) -> list[Claim]:
        rank_limit = min(
            (rank for other, rank in self._ranks().items() if other != source), default=LOWEST_RANK
        )
        self._tried_at[source] = time.monotonic()
        if source is None:
            claims = self._claim_plain(lease, count, rank_limit)
        else:
            claims = self._claim_from_lanes(source, lease, count, slots, rank_limit)
        if claims:
            self._last_source = source
        claims = self._with_arguments(claims)
        return self._decrypted(claims) if self._database.dialect.keyring.ids else claims

    def _claim_plain(self, lease: int, count: int, rank_limit: int) -> list[Claim]:
        positions = self.scanner.plain
        if not (streams := positions.streams(rank_limit, count)):
            return []
        claimed = self._run(self._database.dialect.claim_plain(lease, streams, count), single=True)
        claims = sorted(claimed.claims, key=_IN_ORDER)
        reached = claims[-1:] if len(streams) == 1 else claims
        places = {claim.source: _IN_ORDER(claim) for claim in reached}
        positions.advance(streams, places, claimed.now, has_more=claimed.has_more)
        return self._run(self._without_paused(claims)) if claimed.tenants_paused and claims else claims

    def _claim_from_lanes(
        self, queue: str, lease: int, count: int, slots: int, rank_limit: int
    ) -> list[Claim]:
        scanner, turn = self.scanner, self._rounds[queue]
        if (pause := turn.paused_until - time.monotonic()) > 0:
            scanner.look_again_in(pause)
            return []
        breadth = min(math.ceil(count / turn.jobs_per_lane), MAX_LANES)
        if not (streams := scanner.lanes.streams(rank_limit, max(breadth, 32) + 1, queue)):
            return []
        # The jobs beyond the free slots are about 0.1 s of work,
        # of which half a slack's worth can start in time.
        prompt = max(1, slots + int((count - slots) * self._slack / 0.2))
        ample_slack = max(AMPLE_START_SLACK, 2 * self._slack)
        request = LaneRequest(
            lease, count, prompt, breadth, rank_limit, turn.group, turn.credit, self._slack, ample_slack
        )
        asked_at = time.monotonic()
        try:
            now, claims, report = self._run(
                self._database.dialect.claim_from_lanes(request, streams, scanner.labels), single=True
            )
        except DatabaseLocked:
            scanner.look_again_in(CONTENDED_PAUSE)
            return []
        for claim in claims:
            claim.task, slack, _ = report.lanes[claim.source]
            claim.queue, claim.claimed_at, claim.in_lane = queue, now, True
            claim.start_by = slack and asked_at + slack
        if report.group is not None:
            turn.group, turn.credit = report.group, report.credit
        if report.lanes:
            # A quarter more than this time, in case the lanes have it and their limits allow it.
            room = sum(max(room, 0) for _, _, room in report.lanes)
            expected = min(min(1.25 * len(claims), room) / len(report.lanes), MAX_JOBS_PER_LANE)
            turn.jobs_per_lane = max(expected, turn.jobs_per_lane / 8, 1 / MAX_LANES)
        if any(slack for _, slack, _ in report.lanes):
            self._slack = max(MIN_START_SLACK, 0.98 * self._slack)

        heads = {stream: (rank, opened_at, 0) for stream, rank, opened_at in report.heads}
        contended = bool(heads) and not report.lanes
        scanner.lanes.advance(streams, heads, now, has_more=report.has_more or contended, complete=True)
        for task, rank in report.reranked:
            scanner.lanes.add(queue, task, rank, now)
        if report.refused:
            self._run(lanes.set_aside(report.refused, scanner.labels))
        if report.wake_at:
            scanner.look_again_in(report.wake_at - now)
        if contended:
            turn.pause = min(max(2 * turn.pause, CONTENDED_PAUSE), MAX_CONTENDED_PAUSE)
            turn.paused_until = time.monotonic() + turn.pause
            scanner.look_again_in(turn.pause)
        else:
            turn.pause /= 2
            if report.has_more and not claims:
                scanner.look_again_in(-math.inf)
        return claims

    def _without_paused(self, claims: list[Claim]) -> Op[list[Claim]]:
        """Move a paused tenant's plain jobs to a lane, where later claims pass over them all at once."""
        held = yield from pauses.current()
        paused: defaultdict[tuple[str, str, str, int], list[Claim]] = defaultdict(list)
        for claim in claims:
            if claim.tenant and held & pauses.covering(claim.queue, claim.tenant):
                paused[claim.queue, claim.task, claim.tenant, claim.rank].append(claim)
        for (queue, task, tenant, rank), alike in paused.items():
            lane = lanes.lane_of(queue, task, tenant, "")
            yield from settle([unstarted(claim) for claim in alike])
            # More are likely behind these, and a worker with few slots would move only a few at a time.
            where = {"queue": queue, "task": task, "tenant": tenant, "rank": rank, "run_at": alike[0].run_at}
            count = len(claims) + maintenance.BATCH
            yield from lanes.announce(
                (yield from column("move_followers_to_lane", **where, lane=lane, count=count))
            )
            self.scanner.look_again_in(-math.inf)
        return [
            claim for claim in claims if (claim.queue, claim.task, claim.tenant, claim.rank) not in paused
        ]

    def _with_arguments(self, claims: list[Claim]) -> list[Claim]:
        large = [claim for claim in claims if not claim.args]
        if not large:
            return claims
        self._run(_fetch_arguments(large[:MAX_LARGE_ARGUMENTS], large[MAX_LARGE_ARGUMENTS:]))
        self.scanner.scanned_at = -math.inf
        self.scanner.look_again_in(-math.inf)
        return [claim for claim in claims if claim.args]

    def _decrypted(self, claims: list[Claim]) -> list[Claim]:
        keyring, unreadable = self._database.dialect.keyring, {}
        for claim in claims:
            try:
                claim.args = keyring.cipher(claim.meta).decrypt_args(claim.args)
            except ConfigurationError as error:
                failure = Failure("InvalidJob", str(error))
                unreadable[claim] = Outcome(claim, "failed", failure=failure, reason="invalid_arguments")
        if unreadable:
            self._run(settle(list(unreadable.values())))
            self.scanner.look_again_in(-math.inf)
        return [claim for claim in claims if claim not in unreadable]

    def _pending_work(self) -> Op[bool]:
        scope = self._scope
        held = yield from pauses.current()
        for queue, task, tenant, flow, lane, state in (yield query("pending_work", horizon=DRAIN_HORIZON)):
            ours = (
                scope.serves(queue) and scope.knows(task) and lanes.may_serve(lane, flow, self.scanner.labels)
            )
            paused = state == "ready" and held & pauses.covering(queue, tenant)
            if state == "hint" or (ours and not paused):
                return True
        return False


def _fetch_arguments(wanted: list[Claim], surplus: list[Claim]) -> Op[None]:
    found = dict((yield query("arguments_of", ids=[claim.id for claim in wanted])))
    for claim in wanted:
        claim.args = found.get(claim.id, "")
    if surplus:
        yield from settle([unstarted(claim) for claim in surplus])
