"""Claiming from lanes: groups take turns, and every limit is applied under its lock."""

import heapq
import time
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

from oarlock.flow import Bound, load_flow
from oarlock.store import hints, lanes, limiters
from oarlock.store.claim import Claim, Scope
from oarlock.store.lanes import RESTING, Lane
from oarlock.store.limiters import Limiter
from oarlock.store.operation import Op, column, now, query
from oarlock.store.taking import take

MAX_LANES = 250
# How long a lane is set aside when another worker has its limit, or a producer has its jobs.
CONTENDED_REST = 0.01
LOCKED_REST = 0.25


@dataclass
class Turn:
    """Where one worker stands in a queue's round of groups. Jobs with no group are the group ""."""

    group: str = ""
    # How many more jobs that group may have before the next one's turn.
    credit: int = 1
    # Whether the last claim reached the end of the round.
    completed_round: bool = False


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
    groups = yield from _groups_in_turn(where, turn, min(request.wanted, MAX_LANES))
    if not groups:
        return [], False
    each = max(1, min(request.wanted, MAX_LANES) // len(groups))
    found = yield query("lock_lanes_of_groups", **where, groups=[(group,) for group in groups], count=each)
    if not found:
        turn.group, turn.credit = groups[-1], 0
        return [], False
    served = [_Served(Lane(*row)) for row in found]
    locked = yield from limiters.lock({i for lane in served for i in lane.bounds}, create=True)
    asked_at = time.monotonic()
    moment = yield from now()
    yield from _read_jobs(served, locked, moment, request.wanted)

    chosen, rated = _choose(served, groups, turn, request, where["rank"], locked, moment)
    claimed_at, claims = yield from take(request.lease, list(chosen))
    holds = [(limit_id, job_id) for job_id, lane in chosen.items() for limit_id in lane.bounds]
    if holds:
        yield query("add_holds", holds=holds)
    yield from _put_back(served, locked, moment)
    yield from limiters.save(locked.values())

    order = {job_id: n for n, job_id in enumerate(chosen)}
    for claim in claims:
        claim.claimed_at = claimed_at
        claim.start_by = asked_at + request.slack if claim.id in rated else None
    return sorted(claims, key=lambda claim: order[claim.id]), True


class _Served:
    """A locked lane, and what this claim has learnt of it."""

    def __init__(self, lane: Lane) -> None:
        flow = load_flow(lane.flow)
        self.lane = lane
        self.weight = flow.weight
        self.bounds: dict[str, Bound] = {bound.identity(lane.tenant): bound for bound in flow.limits}
        self.line = next((limit_id for limit_id, bound in self.bounds.items() if bound.ordered), None)
        self.jobs: deque[tuple[int, float, int]] = deque()
        self.had_jobs = False
        self.taken = 0

    def room(self, locked: dict[str, Limiter], moment: float) -> int:
        rooms = (locked[i].room(bound, moment) if i in locked else 0 for i, bound in self.bounds.items())
        return min(rooms, default=limiters.UNLIMITED)


def _groups_in_turn(where: dict[str, Any], turn: Turn, count: int) -> Op[list[str]]:
    # No name holds a control character, so nothing sorts between a name and this.
    first = turn.group if turn.credit > 0 else turn.group + "\x01"
    groups: list[str] = yield from column("groups_in_turn", **where, first=first, count=count)
    turn.completed_round = len(groups) < count
    if turn.completed_round and first:
        again = yield from column("groups_in_turn", **where, first="", count=count - len(groups))
        groups += [group for group in again if group not in groups]
    return groups


def _read_jobs(served: list[_Served], locked: dict[str, Limiter], moment: float, count: int) -> Op[None]:
    rooms = {each: room for each in served if (room := each.room(locked, moment))}
    by_id = {each.lane.id: each for each in rooms}
    if unordered := [each for each in rooms if each.line is None]:
        share = -(-count * max(each.weight for each in unordered) // sum(each.weight for each in unordered))
        deepest = min(count, max(rooms[each] for each in unordered), max(share, 8))
        found = yield query("lock_lane_jobs", lanes=[(each.lane.id,) for each in unordered], count=deepest)
        for lane_id, rank, run_at, job_id in sorted(found):
            by_id[lane_id].jobs.append((rank, run_at, job_id))
    if heads := (yield from limiters.line_heads({each.line for each in rooms if each.line})):
        for job_id, state, lane_id, run_at in (yield query("lock_line_heads", ids=list(heads.values()))):
            if state == "ready" and lane_id in by_id:
                # The head goes next whatever its own priority, so it takes the rank of its lane.
                by_id[lane_id].jobs.append((by_id[lane_id].lane.rank, run_at, job_id))
    for each in rooms:
        each.had_jobs = bool(each.jobs)


def _choose(
    served: list[_Served],
    groups: list[str],
    turn: Turn,
    request: Request,
    rank: int,
    locked: dict[str, Limiter],
    moment: float,
) -> tuple[dict[int, _Served], set[int]]:
    """Deal jobs to the groups in turn, each group's earliest first. Gives them, and those under a rate."""
    heaps: dict[str, list[tuple[float, int, _Served]]] = {group: [] for group in groups}
    for each in served:
        if each.jobs and each.jobs[0][0] <= rank:
            heapq.heappush(heaps[each.lane.group], (*each.jobs[0][1:], each))
    chosen: dict[int, _Served] = {}
    rated: set[int] = set()
    waiting = deque(groups)
    while waiting and len(chosen) < request.wanted:
        group = waiting.popleft()
        heap = heaps[group]
        if group != turn.group or turn.credit <= 0:
            turn.group, turn.credit = group, heap[0][2].weight if heap else 0
        while heap and turn.credit > 0 and len(chosen) < request.wanted:
            _, job_id, each = heapq.heappop(heap)
            has_rate = any(locked[i].effective(bound).rate for i, bound in each.bounds.items())
            if not each.room(locked, moment) or (has_rate and len(rated) >= request.slots):
                continue
            for limit_id, bound in each.bounds.items():
                if locked[limit_id].admit(bound, moment, request.slack):
                    rated.add(job_id)
            chosen[job_id] = each
            each.taken += 1
            turn.credit -= 1
            each.jobs.popleft()
            if each.jobs and each.jobs[0][0] <= rank:
                heapq.heappush(heap, (*each.jobs[0][1:], each))
        if heap:
            waiting.append(group)
        elif len(chosen) < request.wanted:
            turn.credit = 0
    return chosen, rated


def _put_back(served: list[_Served], locked: dict[str, Limiter], moment: float) -> Op[None]:
    """Record where each lane now stands: gone, open, or waiting for a limit."""
    remaining = yield from lanes.as_they_stand([each.lane.id for each in served])
    timers: dict[hints.Hint, float] = {}
    changed = []
    for each in served:
        for limit_id in each.bounds.keys() & locked.keys():
            locked[limit_id].note(each.bounds[limit_id])
        lane = remaining.get(each.lane.id)
        if lane is None:
            if not each.taken:  # no job's ending will come to clear a limiter that was just made
                timers |= {("limit", limit_id): 0.0 for limit_id in each.bounds}
            continue
        if lane.group:
            lane.turn_at = max(lane.turn_at, moment if each.taken else each.lane.turn_at)
        full = next(
            (i for i, b in each.bounds.items() if i in locked and not locked[i].room(b, moment)), None
        )
        if full is not None:
            lane.gate = full
            if (delay := locked[full].seconds_until_rate_allows(each.bounds[full], moment)) is not None:
                timers["limit", full] = delay
        elif not each.bounds.keys() <= locked.keys():
            lane.gate, timers["lane", lane.id] = RESTING, CONTENDED_REST
        elif not each.had_jobs:
            lane.gate = each.line or RESTING
            if each.line is None or (yield from _head_is_locked(each)):
                timers["lane", lane.id] = LOCKED_REST
        if lane != each.lane:
            changed.append(lane)
    if changed:
        yield query("save_lanes", lanes=changed)
    if emptied := [each.lane.id for each in served if each.lane.id not in remaining]:
        yield query("drop_lanes", ids=emptied)
    yield from hints.leave_timed(timers)


def _head_is_locked(each: _Served) -> Op[bool]:
    """Whether the line's head is ready in this very lane, and so was passed over for its lock alone."""
    heads = yield from limiters.line_heads([each.line] if each.line else [])
    return [tuple(row) for row in (yield query("lanes_of_jobs", ids=list(heads.values())))] == [
        ("ready", each.lane.id)
    ]
