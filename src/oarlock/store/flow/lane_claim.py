"""Claiming from lanes: groups take turns, and every limit is applied under its lock."""

import math
import time
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from itertools import zip_longest
from operator import attrgetter
from typing import Any, NamedTuple

from oarlock.model.claims import Claim, Scope
from oarlock.model.limits import bounds_by_identity, load_flow
from oarlock.store.database import hints
from oarlock.store.database.operation import Op, Rows, column, now, query
from oarlock.store.flow import lanes, limiters
from oarlock.store.flow.lanes import CONTENDED_REST as CONTENDED_REST
from oarlock.store.flow.lanes import RESTING, Lane
from oarlock.store.flow.laps import MAX_LANES, Lap
from oarlock.store.flow.limiters import Limiter
from oarlock.store.jobs.claim import take_at_once, take_quotas

# A group that has just arrived waits out the claim under way, so claims among groups are kept short.
MAX_AMONG_GROUPS = 400
# Up to this many jobs are chosen from as many lanes, which keeps the order exact. A larger claim
# is for quick jobs, and reads only the lanes that it expects to need.
EXACT_CLAIM = 32
# While no more rows than this are read, any one lane could fill the whole claim.
EXACT_READ = 256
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
    # Whether that group was the only one, which spares a look past it.
    alone: bool = False
    # How many jobs a lane could give at the last claim, on average.
    lane_yield: float = 1.0
    # Begun by a claim that finds many lanes, most of them fit for one.
    lap: Lap | None = None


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
    groups, found = yield from _lock_lanes(where, turn, breadth)
    if not found:
        return [], False
    if any(groups):
        request = request._replace(wanted=min(request.wanted, MAX_AMONG_GROUPS))
    served = [_Served(Lane(*row)) for row in found]
    limit_ids = [limit_id for lane in served for limit_id in lane.bounds]
    locked = yield from limiters.lock(set(limit_ids), create=True)
    asked_at = time.monotonic()
    moment = yield from now()
    for lane in served:
        lane.measure(locked, moment, request.slack)
    if len(set(limit_ids)) < len(limit_ids):
        _note_shared_limits(served, locked, moment)
    entangled = any(lane.rooms or lane.line or lane.slack for lane in served if lane.room)
    if entangled or request.wanted <= EXACT_CLAIM or request.wanted * len(served) <= EXACT_READ:
        claims = yield from _take_one_by_one(served, groups, turn, request, where["rank"], asked_at)
    else:
        claims = yield from _take_by_quota(served, turn, request, where["rank"])

    giving = [lane for lane in served if lane.taken]
    for lane in giving:
        for limit_id, bound in lane.bounds.items():
            locked[limit_id].admit(bound, lane.taken, moment, lane.slack or 0.0)
    yield from limiters.record_lanes(locked, {(i, lane.lane.id) for lane in giving for i in lane.bounds})
    crowded = bool(turn.lap) or len(served) >= breadth > EXACT_CLAIM
    yield from _put_back(served, locked, moment, crowded=crowded)
    if not turn.lap:
        offered = sum(min(lane.room, lane.found * (2 if lane.found >= lane.depth else 1)) for lane in served)
        turn.lane_yield = offered / len(served)
    if crowded and not any(groups):
        _prepare_lap(served, locked, turn, moment)
    yield from limiters.save(locked.values())
    for claim in claims:
        claim.claimed_at = moment
    return claims, True


class _Served:
    """A locked lane, and what this claim has learnt of it."""

    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self.weight = load_flow(lane.flow).weight
        self.bounds = bounds_by_identity(lane.flow, lane.tenant)
        self.line: str | None = None
        # How many jobs each limit that it shares can admit, from this lane and others together.
        self.rooms: list[tuple[str, int]] = []
        self.room = limiters.UNLIMITED
        # How long its jobs may take to start, if they are under a rate.
        self.slack: float | None = None
        # The (rank, due time, id) of its first jobs, which are locked.
        self.jobs: list[tuple[int, float, int]] = []
        # How many jobs were looked for, found and taken.
        self.depth = 0
        self.found = 0
        self.taken = 0

    def measure(self, locked: dict[str, Limiter], moment: float, least_slack: float) -> None:
        for limit_id, bound in self.bounds.items():
            if bound.ordered:
                self.line = limit_id
            if limiter := locked.get(limit_id):
                limiter.note(bound)
                self.room = min(self.room, limiter.room(bound, moment))
                if per := limiter.effective(bound).per:
                    self.slack = max(least_slack, min(per * SLACK_SHARE, self.slack or MAX_SLACK))
            else:
                self.room = 0


def _lock_lanes(where: dict[str, Any], turn: Turn, breadth: int) -> Op[tuple[list[str], Rows]]:
    """The groups to serve, in turn, and their lanes. During a lap, the lanes that it has set aside."""
    if lap := turn.lap:
        ids, lap.set_aside = lap.set_aside, []
        if ids:
            return [""], (yield query("lock_lanes_set_aside", **where, ids=ids, count=len(ids)))
        if not lap.over:
            return [], []
        turn.lap = None
    groups = yield from _groups_in_turn(where, turn, breadth)
    if not groups:
        return [], []
    count = max(1, breadth // len(groups))
    found = yield query("lock_lanes_of_groups", **where, groups=[(each,) for each in groups], count=count)
    if not found:
        turn.group, turn.credit = groups[-1], 0
    return groups, found


def _prepare_lap(served: list[_Served], locked: dict[str, Limiter], turn: Turn, moment: float) -> None:
    """Let laps serve those of the lanes that are fit for it, and begin one if most are."""
    uses = [(each, locked[i], bound) for each in served for i, bound in each.bounds.items() if i in locked]
    if any(each.rooms or limiter.lanes.keys() - {each.lane.id} for each, limiter, _ in uses):
        # Lanes that share a limit take turns only if they are served from the first.
        if turn.lap:
            turn.lap.over = True
        return
    fit = [
        limiter.allow_lap(each.lane.id, bound)
        for each, limiter, bound in uses
        if each.taken and len(each.bounds) == 1
    ]
    if turn.lap:
        turn.lap.over |= len(served) > EXACT_CLAIM and not any(fit)
    elif 2 * sum(fit) > len(served):
        turn.lap = Lap(share=math.ceil(turn.lane_yield), began=moment)


def _note_shared_limits(served: list[_Served], locked: dict[str, Limiter], moment: float) -> None:
    """Only a limit that another lane also uses can fill up before a lane's own room is spent."""
    ready = [each for each in served if each.room]
    users = Counter(limit_id for each in ready for limit_id in each.bounds)
    for each in ready:
        each.rooms = [(i, locked[i].room(bound, moment)) for i, bound in each.bounds.items() if users[i] > 1]


def _breadth(wanted: int, turn: Turn) -> int:
    """How many lanes to look at. After a claim that found only blocked lanes, as many as can be."""
    if not turn.lane_yield:
        return MAX_LANES
    return min(max(min(wanted, EXACT_CLAIM), math.ceil(wanted / max(turn.lane_yield, 1))), MAX_LANES)


def _groups_in_turn(where: dict[str, Any], turn: Turn, count: int) -> Op[list[str]]:
    # No name holds a control character, so nothing sorts between a name and this.
    first = turn.group if turn.credit > 0 or turn.alone else turn.group + "\x01"
    groups: list[str] = yield from column("groups_in_turn", **where, first=first, count=count)
    turn.completed_round = len(groups) < count
    if turn.completed_round and first:
        again = yield from column("groups_in_turn", **where, first="", count=count - len(groups))
        groups += [group for group in again if group not in groups]
    if turn.alone and groups != [turn.group]:
        turn.alone = False
        return (yield from _groups_in_turn(where, turn, count))
    turn.alone = groups == [turn.group] and count > 1
    return groups


def _take_by_quota(served: list[_Served], turn: Turn, request: Request, rank: int) -> Op[list[Claim]]:
    """Lanes that share no limit need no dealing: each is given its part of its group's share."""
    ready = [each for each in served if each.room]
    if not ready:
        return []
    lanes_of = Counter(each.lane.group for each in ready)
    rounds = max(1, request.wanted // sum({each.lane.group: each.weight for each in ready}.values()))
    left = request.wanted
    for each in ready:
        each.depth = min(each.room, left, math.ceil(rounds * each.weight / lanes_of[each.lane.group]))
        left -= each.depth
        if each.depth:
            turn.group, turn.credit = each.lane.group, 0
    by_lane = yield from take_quotas(request.lease, [(e.lane.id, e.depth) for e in ready if e.depth], rank)
    by_group: dict[str, list[Claim]] = {group: [] for group in lanes_of}
    for each in ready:
        taken = by_lane.get(each.lane.id, [])
        each.found = each.taken = len(taken)
        by_group[each.lane.group] += taken
    in_order = [sorted(claims, key=attrgetter("run_at", "id")) for claims in by_group.values()]
    return [claim for one_round in zip_longest(*in_order) for claim in one_round if claim]


def _take_one_by_one(
    served: list[_Served], groups: list[str], turn: Turn, request: Request, rank: int, asked_at: float
) -> Op[list[Claim]]:
    yield from _read_jobs(served, request.wanted)
    chosen = _choose(served, groups, turn, request, rank)
    by_id = {claim.id: claim for claim in (yield from take_at_once(request.lease, list(chosen)))}
    for job_id, lane in chosen.items():
        by_id[job_id].start_by = lane.slack and asked_at + lane.slack
    return [by_id[job_id] for job_id in chosen]


def _read_jobs(served: list[_Served], count: int) -> Op[None]:
    """Lock the first jobs of each lane that has room: enough for its part of its group's share."""
    by_id = {each.lane.id: each for each in served if each.room}
    unordered = [each for each in by_id.values() if each.line is None]
    lanes_of = Counter(each.lane.group for each in unordered)
    total_weight = sum({each.lane.group: each.weight for each in unordered}.values())
    alike = defaultdict(list)
    for each in unordered:
        share = math.ceil(count * each.weight / total_weight / lanes_of[each.lane.group])
        each.depth = min(each.room, count if count * len(unordered) <= EXACT_READ else share)
        alike[each.depth.bit_length()].append(each)  # so that it takes only a few statements
    for similar in alike.values():
        deepest = max(each.depth for each in similar)
        found = yield query("lock_lane_jobs", lanes=[(each.lane.id,) for each in similar], count=deepest)
        for row in sorted(found):
            by_id[row[0]].jobs.append(row[1:])
    if heads := (yield from limiters.line_heads({each.line for each in by_id.values() if each.line})):
        for job_id, state, lane_id, run_at in (yield query("lock_line_heads", ids=list(heads.values()))):
            if state == "ready" and lane_id in by_id:
                # The head goes next whatever its own priority, so it takes the rank of its lane.
                by_id[lane_id].jobs.append((by_id[lane_id].lane.rank, run_at, job_id))
    for each in served:
        each.found = len(each.jobs)


def _choose(
    served: list[_Served], groups: list[str], turn: Turn, request: Request, rank: int
) -> dict[int, _Served]:
    """Deal jobs to the groups in turn, each group's earliest first."""
    offers: dict[str, list[tuple[float, int, _Served]]] = {group: [] for group in groups}
    for each in served:
        jobs = each.jobs[: each.room]
        offers[each.lane.group] += [(at, job_id, each) for best, at, job_id in jobs if best <= rank]
    for offer in offers.values():
        offer.sort(reverse=True)
    chosen: dict[int, _Served] = {}
    admitted: defaultdict[str, int] = defaultdict(int)
    slots = request.slots
    waiting = deque(groups)
    while waiting and len(chosen) < request.wanted:
        group = waiting.popleft()
        offer = offers[group]
        if not offer:
            continue
        credit = turn.credit if group == turn.group and turn.credit > 0 else offer[-1][2].weight
        while offer and (credit > 0 or not waiting) and len(chosen) < request.wanted:
            _, job_id, each = offer.pop()
            if (each.slack and slots <= 0) or (each.rooms and any(admitted[i] >= n for i, n in each.rooms)):
                continue
            for limit_id, _ in each.rooms:
                admitted[limit_id] += 1
            if each.slack:
                slots -= 1
            chosen[job_id] = each
            each.taken += 1
            credit -= 1
            # Only a job moves the turn on, or groups that share a full limit would lose theirs.
            turn.group, turn.credit = group, credit
        if offer:
            waiting.append(group)
    return chosen


def _put_back(served: list[_Served], locked: dict[str, Limiter], moment: float, *, crowded: bool) -> Op[None]:
    """Record where each lane now stands: gone, open, or waiting for a limit."""
    heads = {e.lane.id: e.jobs[e.taken][:2] for e in served if e.taken < len(e.jobs) and not e.line}
    if unknown := [(each.lane.id,) for each in served if each.lane.id not in heads]:
        heads |= {row[0]: row[1:] for row in (yield query("lane_places", lanes=unknown))}
    timers: dict[hints.Hint, float] = {}
    changed = []
    for each in served:
        lane, full = each.lane, None
        for limit_id, bound in each.bounds.items():
            if not full and (limiter := locked.get(limit_id)) and not limiter.room(bound, moment):
                full = limiter
        if lane.id not in heads:
            if not each.taken:  # no job's ending will come to clear a limiter that was just made
                timers |= {("limit", limit_id): 0.0 for limit_id in each.bounds}
            continue
        before = lane.rank, lane.turn_at, None
        lane.rank, due = heads[lane.id]
        if lane.rank > before[0] and each.taken < len(each.jobs):
            # A better job may merely be locked, by a replace that is yet to roll back and leave no hint.
            timers["lane", lane.id] = LOCKED_REST
        lane.turn_at = max(due, moment if each.taken else lane.turn_at) if lane.group else due
        if full and crowded and each.taken:
            # Cheaper than closing and opening it: quick jobs will have ended by its next turn.
            lane.turn_at = moment
        elif full:
            lane.gate = full.id
            if (delay := full.seconds_until_rate_allows(each.bounds[full.id], moment)) is not None:
                timers["limit", full.id] = delay
        elif not each.bounds.keys() <= locked.keys():
            lane.gate, timers["lane", lane.id] = RESTING, CONTENDED_REST
        elif not each.found and (each.line or (each.depth and lane.rank <= before[0])):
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
