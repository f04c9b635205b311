"""Claiming from lanes: groups take turns, and every limit is applied under its lock."""

import math
import time
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import Any, NamedTuple

from oarlock.flow import bounds_by_identity, load_flow
from oarlock.store import hints, lanes, limiters
from oarlock.store.claim import Claim, Scope
from oarlock.store.lanes import CONTENDED_REST as CONTENDED_REST
from oarlock.store.lanes import RESTING, Lane
from oarlock.store.limiters import Limiter
from oarlock.store.operation import Op, column, now, query
from oarlock.store.taking import take

MAX_LANES = 250
# Up to this many jobs are chosen from as many lanes, which keeps the order exact. A larger claim
# is for quick jobs, and reads only the lanes that it expects to need.
EXACT_CLAIM = 32
# How long a lane is set aside when a producer has its jobs.
LOCKED_REST = 0.25
# A job that starts late has spent its place in a rate's window for nothing. So a long window gives
# this share of itself as slack, up to a limit in seconds.
SLACK_SHARE = 0.01
MAX_SLACK = 10.0


@dataclass
class Turn:
    """Where one worker stands in a queue's round of groups. Jobs with no group are the group ""."""

    group: str = ""
    # How many more jobs that group may have before the next one's turn.
    credit: int = 1
    # Whether the last claim reached the end of the round.
    completed_round: bool = False
    # How many jobs a lane could give at the last claim, on average.
    lane_yield: float = 1.0


class Request(NamedTuple):
    lease: int
    wanted: int
    # How many of them can start at once. Only those may be counted against a rate.
    slots: int
    # How long a job counted against a rate may take to start.
    slack: float


def openness(queue: str, scope: Scope, paused_tenants: list[str]) -> dict[str, Any]:
    """The parameters that say which of a queue's lanes a claimer may serve."""
    labels = [(lanes.delimited(label), label in scope.labels) for label in scope.labels | scope.except_labels]
    return {
        "queue": queue,
        "any_task": scope.tasks is None,
        "tasks": list(scope.tasks or ()),
        "no_pauses": not paused_tenants,
        "paused_tenants": paused_tenants,
        "no_labels": not labels,
        "labels": labels,
    }


def claim_from_lanes(request: Request, where: dict[str, Any], turn: Turn) -> Op[tuple[list[Claim], bool]]:
    """Claim at the queue and rank in `where`. Also says whether any lane could be examined."""
    breadth = _breadth(request.wanted, turn)
    groups = yield from _groups_in_turn(where, turn, breadth)
    if not groups:
        return [], False
    each = max(1, breadth // len(groups))
    found = yield query("lock_lanes_of_groups", **where, groups=[(group,) for group in groups], count=each)
    if not found:
        turn.group, turn.credit = groups[-1], 0
        return [], False
    served = [_Served(Lane(*row)) for row in found]
    locked = yield from limiters.lock({i for lane in served for i in lane.bounds}, create=True)
    asked_at = time.monotonic()
    moment = yield from now()
    for lane in served:
        lane.measure(locked, moment, request.slack)
    depth = yield from _read_jobs(served, request.wanted)

    chosen = _choose(served, groups, turn, request, where["rank"])
    claimed_at, claims = yield from take(request.lease, list(chosen))
    giving = [lane for lane in served if lane.taken]
    for lane in giving:
        for limit_id, bound in lane.bounds.items():
            locked[limit_id].admit(bound, lane.taken, moment, lane.slack or 0.0)
    yield from limiters.record_lanes(locked, {(i, lane.lane.id) for lane in giving for i in lane.bounds})
    yield from _put_back(served, locked, moment, saw_all=len(served) < breadth)
    yield from limiters.save(locked.values())
    offered = [min(lane.room, 2 * depth if len(lane.jobs) == depth else len(lane.jobs)) for lane in served]
    turn.lane_yield = (sum(offered) if len(chosen) == request.wanted else len(chosen)) / len(served)

    by_id = {claim.id: claim for claim in claims}
    for job_id, lane in chosen.items():
        claim = by_id[job_id]
        claim.claimed_at = claimed_at
        claim.start_by = lane.slack and asked_at + lane.slack
    return [by_id[job_id] for job_id in chosen], True


class _Served:
    """A locked lane, and what this claim has learnt of it."""

    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self.weight = load_flow(lane.flow).weight
        self.bounds = bounds_by_identity(lane.flow, lane.tenant)
        self.line: str | None = None
        # How many jobs each of its limits can admit, from this lane and others together.
        self.rooms: list[tuple[str, int]] = []
        self.room = limiters.UNLIMITED
        # How long its jobs may take to start, if they are under a rate.
        self.slack: float | None = None
        # The (rank, due time, id) of its first jobs, which are locked.
        self.jobs: list[tuple[int, float, int]] = []
        self.taken = 0

    def measure(self, locked: dict[str, Limiter], moment: float, least_slack: float) -> None:
        for limit_id, bound in self.bounds.items():
            limiter = locked.get(limit_id)
            room = limiter.room(bound, moment) if limiter else 0
            self.rooms.append((limit_id, room))
            self.room = min(self.room, room)
            if bound.ordered:
                self.line = limit_id
            if limiter and (per := limiter.effective(bound).per):
                self.slack = max(least_slack, min(per * SLACK_SHARE, self.slack or MAX_SLACK))


def _breadth(wanted: int, turn: Turn) -> int:
    """How many lanes to look at. After a claim that found only blocked lanes, as many as can be."""
    if not turn.lane_yield:
        return MAX_LANES
    return min(max(min(wanted, EXACT_CLAIM), math.ceil(wanted / max(turn.lane_yield, 1))), MAX_LANES)


def _groups_in_turn(where: dict[str, Any], turn: Turn, count: int) -> Op[list[str]]:
    # No name holds a control character, so nothing sorts between a name and this.
    first = turn.group if turn.credit > 0 else turn.group + "\x01"
    groups: list[str] = yield from column("groups_in_turn", **where, first=first, count=count)
    turn.completed_round = len(groups) < count
    if turn.completed_round and first:
        again = yield from column("groups_in_turn", **where, first="", count=count - len(groups))
        groups += [group for group in again if group not in groups]
    return groups


def _read_jobs(served: list[_Served], count: int) -> Op[int]:
    """Lock the first jobs of each lane that has room. Gives how many it asked each for."""
    by_id = {each.lane.id: each for each in served if each.room}
    depth = 1
    if unordered := [each for each in by_id.values() if each.line is None]:
        weights = [each.weight for each in unordered]
        share = math.ceil(count * max(weights) / sum(weights))
        depth = min(count, max(each.room for each in unordered), count if count <= EXACT_CLAIM else share)
        found = yield query("lock_lane_jobs", lanes=[(each.lane.id,) for each in unordered], count=depth)
        for row in sorted(found):
            by_id[row[0]].jobs.append(row[1:])
    if heads := (yield from limiters.line_heads({each.line for each in by_id.values() if each.line})):
        for job_id, state, lane_id, run_at in (yield query("lock_line_heads", ids=list(heads.values()))):
            if state == "ready" and lane_id in by_id:
                # The head goes next whatever its own priority, so it takes the rank of its lane.
                by_id[lane_id].jobs.append((by_id[lane_id].lane.rank, run_at, job_id))
    return depth


def _choose(
    served: list[_Served], groups: list[str], turn: Turn, request: Request, rank: int
) -> dict[int, _Served]:
    """Deal jobs to the groups in turn, each group's earliest first."""
    offers: dict[str, list[tuple[float, int, _Served]]] = {group: [] for group in groups}
    for each in served:
        offers[each.lane.group] += [(at, job_id, each) for best, at, job_id in each.jobs if best <= rank]
    for offer in offers.values():
        offer.sort(reverse=True)
    chosen: dict[int, _Served] = {}
    admitted: defaultdict[str, int] = defaultdict(int)
    slots = request.slots
    waiting = deque(groups)
    while waiting and len(chosen) < request.wanted:
        group = waiting.popleft()
        offer = offers[group]
        if group != turn.group or turn.credit <= 0:
            turn.group, turn.credit = group, offer[-1][2].weight if offer else 0
        while offer and turn.credit > 0 and len(chosen) < request.wanted:
            _, job_id, each = offer.pop()
            if (each.slack and slots <= 0) or any(admitted[i] >= room for i, room in each.rooms):
                continue
            for limit_id in each.bounds:
                admitted[limit_id] += 1
            if each.slack:
                slots -= 1
            chosen[job_id] = each
            each.taken += 1
            turn.credit -= 1
        if offer:
            waiting.append(group)
        elif len(chosen) < request.wanted:
            turn.credit = 0
    return chosen


def _put_back(served: list[_Served], locked: dict[str, Limiter], moment: float, *, saw_all: bool) -> Op[None]:
    """Record where each lane now stands: gone, open, or waiting for a limit."""
    heads = {row[0]: row[1:] for row in (yield query("lane_places", lanes=[(e.lane.id,) for e in served]))}
    timers: dict[hints.Hint, float] = {}
    changed = []
    for each in served:
        lane, full = each.lane, None
        for limit_id, bound in each.bounds.items():
            if limiter := locked.get(limit_id):
                limiter.note(bound)
                # While other lanes wait their turn, this one's jobs may well end before it is next served.
                if (saw_all or not each.taken) and not full and not limiter.room(bound, moment):
                    full = limiter
        if lane.id not in heads:
            if not each.taken:  # no job's ending will come to clear a limiter that was just made
                timers |= {("limit", limit_id): 0.0 for limit_id in each.bounds}
            continue
        before = lane.rank, lane.turn_at, None
        lane.rank, due = heads[lane.id]
        lane.turn_at = max(due, moment if each.taken else lane.turn_at) if lane.group else due
        if full:
            lane.gate = full.id
            if (delay := full.seconds_until_rate_allows(each.bounds[full.id], moment)) is not None:
                timers["limit", full.id] = delay
        elif not each.bounds.keys() <= locked.keys():
            lane.gate, timers["lane", lane.id] = RESTING, CONTENDED_REST
        elif not each.jobs:
            lane.gate = each.line or RESTING
            if each.line is None or (yield from _head_is_locked(each)):
                timers["lane", lane.id] = LOCKED_REST
        if (lane.rank, lane.turn_at, lane.gate) != before:
            changed.append(lane)
    yield from lanes.save(changed)
    if emptied := [each.lane.id for each in served if each.lane.id not in heads]:
        yield query("drop_lanes", ids=emptied)
    yield from hints.leave_timed(timers)


def _head_is_locked(each: _Served) -> Op[bool]:
    """Whether the line's head is ready in this very lane, and so was passed over for its lock alone."""
    heads = yield from limiters.line_heads([each.line] if each.line else [])
    return [tuple(row) for row in (yield query("lanes_of_jobs", ids=list(heads.values())))] == [
        ("ready", each.lane.id)
    ]
