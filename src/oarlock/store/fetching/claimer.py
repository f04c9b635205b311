"""Finds and claims the next jobs for one scope. Used by one thread at a time."""

import math
import time
from functools import partial
from operator import attrgetter

import msgspec

from oarlock.model.claims import Claim, Outcome, Scope
from oarlock.model.limits import load_flow
from oarlock.store.database.database import BACKGROUND_TIMEOUT, Database
from oarlock.store.database.operation import Op, T, for_each, query
from oarlock.store.fetching import maintenance
from oarlock.store.fetching.rescanner import Surveyor
from oarlock.store.flow import lane_claim
from oarlock.store.flow.lane_claim import Request, Turn
from oarlock.store.flow.lanes import lane_identity
from oarlock.store.jobs.outcomes import settle

# With a backlog, how often to look for work of a higher priority.
BUSY_SURVEY_INTERVAL = 0.01
# However claims are going, a survey is never older than this.
MAX_SURVEY_AGE = 0.1
MAX_LARGE_ARGUMENTS = 32
MIN_START_SLACK = 0.025
# A drain waits for a rate limit that will have room this soon.
DRAIN_HORIZON = 10.0

_IN_ORDER = attrgetter("rank", "run_at", "id")


class Claimer:
    def __init__(self, database: Database, scope: Scope) -> None:
        self._database = database
        self._scope = scope
        self.surveyor = Surveyor(database, scope)
        self.wake_ups_are_throttled = database.remote
        self._turns: dict[str | None, Turn] = {}
        self._served_at: dict[str | None, float] = {}
        # Whether the last claim may have left jobs that can be claimed at once.
        self.expects_more = False
        self._found_nothing = False
        self._slack = MIN_START_SLACK

    def claim(self, lease: int, count: int, slots: int | None = None) -> list[Claim]:
        """Up to `count` jobs, in the order to start them, of which `slots` can start at once."""
        request = Request(lease, count, count if slots is None else slots, self._slack)
        now = time.monotonic()
        age = now - self.surveyor.surveyed_at
        if self.expects_more:
            # A lap's claims are small, so a survey between each two would take much of its time.
            lapping = any(queue in self.surveyor.lanes for queue, turn in self._turns.items() if turn.lap)
            rest = math.inf if lapping else self.surveyor.rest
            informed = age < max(BUSY_SURVEY_INTERVAL, min(rest, MAX_SURVEY_AGE))
        else:
            # After a wake-up, trying the known streams first saves a round trip. With room for
            # more than one job, little depends on which arrival is taken first.
            hasty = self._database.remote and request.slots > 1 and not self.surveyor.lanes
            informed = (
                hasty and (age < MAX_SURVEY_AGE or self._found_nothing) and now < self.surveyor.next_due
            )
        claims = self._take(request) if informed else []
        if not claims:
            self.surveyor.look_around()
            # Where the survey was too dear to list the streams, only a claim can tell that they are empty.
            if self.surveyor.lanes or self.surveyor.positions.best_rank() is not None or self.surveyor.lags:
                claims = self._take(request)
        self.expects_more = len(claims) >= count or bool(claims and self.surveyor.lanes)
        self._found_nothing = not claims
        return claims

    def missed_a_start(self) -> None:
        """A job under a rate limit could not start in time: allow the next ones longer."""
        self._slack = min(2 * self._slack, BACKGROUND_TIMEOUT)

    def has_pending_work(self) -> bool:
        """Whether anything this scope could run is ready, running, or about to be."""
        return self._run(self._pending_work())

    def _run(self, op: Op[T], *, single: bool = False) -> T:
        return self._database.run(op, single=single, timeout=BACKGROUND_TIMEOUT)

    def _take(self, request: Request) -> list[Claim]:
        """Serve the best priority on offer. Queues with lanes, and the plain jobs (None), take turns."""
        sources: list[tuple[int, str | None]] = [
            (where["rank"], queue) for queue, where in self.surveyor.lanes.items()
        ]
        if (rank := self.surveyor.positions.best_rank()) is not None or not sources:
            sources.append((rank or 0, None))
        sources.sort(key=lambda source: (source[0], self._served_at.get(source[1], 0.0)))
        for n, (_, queue) in enumerate(sources):
            if queue is None:
                claims = self._take_plain(request, sources[n + 1][0] if n + 1 < len(sources) else math.inf)
                self._served_at[None] = time.monotonic()
            else:
                claims = self._take_from_lanes(request, queue)
            if claims:
                return self._with_arguments(claims)
        return []

    def _take_plain(self, request: Request, worst_rank: float) -> list[Claim]:
        streams = self.surveyor.positions.streams(worst_rank)
        if not streams:
            return []
        op = self._database.dialect.claim(request.lease, streams, request.wanted)
        now, claims, tenants_paused = self._run(op, single=True)
        claims.sort(key=_IN_ORDER)
        for claim in claims:
            claim.claimed_at = now
        self.surveyor.positions.advance(streams, claims, now, exhausted=len(claims) < request.wanted)
        return self._run(self._without_paused(claims)) if tenants_paused and claims else claims

    def _take_from_lanes(self, request: Request, queue: str) -> list[Claim]:
        turn = self._turns.setdefault(queue, Turn())
        where = self.surveyor.lanes[queue]
        ordinary = partial(lane_claim.claim_from_lanes, request, where, turn)
        lap = turn.lap
        if lap and lap.set_aside and (claims := self._run(ordinary())[0]):
            return claims
        if lap and not lap.over:
            self._served_at[queue] = time.monotonic()
            if claims := lap.claim(partial(self._run, single=True), request.lease, request.wanted, where):
                return claims
        claims, examined = self._run(ordinary())
        if turn.completed_round or not claims:
            self._served_at[queue] = time.monotonic()
        if not claims:
            # Lanes were put right, or another worker has them. Either way, others may be open.
            self.surveyor.next_due = (
                0.0 if examined else min(self.surveyor.next_due, time.monotonic() + lane_claim.CONTENDED_REST)
            )
        elif any(claim.start_by for claim in claims):
            self._slack = max(MIN_START_SLACK, 0.98 * self._slack)
        return claims

    def _without_paused(self, claims: list[Claim]) -> Op[list[Claim]]:
        """Move a paused tenant's jobs to a lane, where later claims pass over them all at once."""
        pauses = {tuple(row) for row in (yield query("pauses"))}
        paused = {
            claim.id: claim for claim in claims if claim.tenant and (claim.queue, claim.tenant) in pauses
        }
        if paused:
            moves = [
                msgspec.structs.asdict(c)
                | {"claim": c.number, "lane": lane_identity(c.queue, c.task, c.tenant, "")}
                for c in paused.values()
            ]
            yield from for_each("move_to_lane", moves)
            yield from settle([Outcome(claim, "released") for claim in paused.values()])
            # More are likely behind these, and a worker with few slots would move only a few at a time.
            for move in {(move["lane"], move["rank"]): move for move in moves}.values():
                yield query("move_followers_to_lane", **move, count=maintenance.BATCH)
            self.surveyor.next_due = 0.0
        return [claim for claim in claims if claim.id not in paused]

    def _with_arguments(self, claims: list[Claim]) -> list[Claim]:
        large = [claim for claim in claims if not claim.args]
        if not large:
            return claims
        self._run(_fetch_arguments(large[:MAX_LARGE_ARGUMENTS], large[MAX_LARGE_ARGUMENTS:]))
        self.surveyor.surveyed_at = -math.inf
        return [claim for claim in claims if claim.args]

    def _pending_work(self) -> Op[bool]:
        scope = self._scope
        pauses = {tuple(row) for row in (yield query("pauses"))}
        for queue, task, tenant, flow, state in (yield query("pending_work", horizon=DRAIN_HORIZON)):
            labels = set(load_flow(flow).labels)
            ours = scope.serves(queue) and scope.knows(task) and scope.labels <= labels
            paused = state == "ready" and not pauses.isdisjoint({(queue, ""), (queue, tenant)})
            if state == "hint" or (ours and labels.isdisjoint(scope.except_labels) and not paused):
                return True
        return False


def _fetch_arguments(wanted: list[Claim], surplus: list[Claim]) -> Op[None]:
    found = dict((yield query("arguments_of", ids=[claim.id for claim in wanted])))
    for claim in wanted:
        claim.args = found.get(claim.id, "")
    if surplus:
        yield from settle([Outcome(claim, "released") for claim in surplus])
