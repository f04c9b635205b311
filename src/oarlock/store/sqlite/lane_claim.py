"""The claim of jobs in lanes on SQLite, which is where limits are checked.

The PostgreSQL twin is the function `claim_from_lanes`.
"""

import math
from collections import Counter
from typing import Any

import msgspec

from oarlock.model.claims import LOWEST_RANK, Claim, LabelFilter, LaneReport, LaneRequest, Stream
from oarlock.model.limits import Bound, bounds_by_identity, dump_bound, load_flow
from oarlock.store.database import hints
from oarlock.store.database.operation import Op, query
from oarlock.store.sqlite import limits
from oarlock.store.sqlite.batches import json_rows, read_ranges, start_chosen
from oarlock.store.sqlite.limits import Limiter

# Up to this many lanes are compared job by job, however few jobs are wanted.
MIN_BREADTH = 32
# Each lane offers as many jobs as are wanted, if that makes no more than this in all.
MAX_EXACT_OFFERS = 256


class _Limit(msgspec.Struct):
    """A limit during one claim. Lanes may declare different bounds for it: `room` is that of `declared`."""

    limiter: Limiter
    declared: Bound = Bound("")
    room: int = 0
    slack: float | None = None
    ample: bool = False
    admitted: int = 0
    closed_a_lane: bool = False


class _Lane(msgspec.Struct, array_like=True, gc=False):
    id: str
    rank: int
    task: str
    tenant: str
    group: str
    flow: str | None
    weight: int = 1
    room: int = 0
    slack: float | None = None
    # (_Limit, room, Bound) for each of its limits. A job fits while `_Limit.admitted` is below that room.
    uses: list[Any] = []
    line: str | None = None
    offered: bool = False
    taken: int = 0


# A lane's number, and a job's rank, due time and id.
_Offer = tuple[int, int, float, int]
_decode_lanes = msgspec.json.Decoder(list[_Lane]).decode


def claim(
    request: LaneRequest, streams: list[Stream], labels: LabelFilter
) -> Op[tuple[float, list[Claim], LaneReport]]:
    [(moment, _)] = yield query("claim_conditions")
    report = LaneReport([])
    lanes, crowded = yield from _choose_lanes(request, streams, labels, report)
    if not lanes:
        return moment, [], report
    held = yield from _measure_room(request, lanes, moment)
    offers, headless = yield from _offers(request, lanes, labels, report)
    sources = _deal(request, lanes, offers, report)
    claims = (yield from start_chosen(request.lease, moment, sources, offers[0][1])) if sources else []
    yield from _move_lanes(lanes, headless, held, moment, report, crowded=crowded)
    yield from _count_starts(held, moment, report)
    report.has_more |= crowded or request.rank_limit < LOWEST_RANK
    report.lanes = [(lane.task, lane.slack, lane.room) for lane in lanes]
    return moment, claims, report


def _filter(labels: LabelFilter) -> dict[str, Any]:
    return msgspec.structs.asdict(labels)


def _choose_lanes(
    request: LaneRequest, streams: list[Stream], labels: LabelFilter, report: LaneReport
) -> Op[tuple[list[_Lane], bool]]:
    """The lanes to serve, and whether there were so many that groups were taken in turn.

    Lowers `request.rank_limit` to the best rank at which lanes were left out.
    """
    where = {"queue": streams[0].queue, **_filter(labels)}
    ranges = [(stream.depth, (stream.task, stream.rank, stream.last_rank)) for stream in streams]
    found = yield from read_ranges("open_lanes_of_streams", ranges, **where)
    report.heads = [(number, rows[0][1], rows[0][2]) for number, rows in found.items()]
    seen = sorted((rank, rowid) for rows in found.values() for _, rank, _, rowid in rows)
    if not seen:
        return [], False
    left_out = [rows[-1][1] for number, rows in found.items() if len(rows) == streams[number].depth]
    left_out += [rank for rank, _ in seen[max(request.breadth, MIN_BREADTH) :][:1]]
    cut = min(left_out, default=LOWEST_RANK + 1)
    crowded = cut == seen[0][0] <= request.rank_limit
    request.rank_limit = min(request.rank_limit, cut)
    if crowded:
        where |= {"rank": cut, "tasks": list({stream.task for stream in streams})}
        first = _first_group(request)
        groups = yield from json_rows("groups_in_turn", **where, first=first, count=request.breadth)
        if wrapped := request.breadth - len(groups):
            earlier = yield from json_rows("groups_in_turn", **where, first="", count=wrapped)
            groups += [group for group in earlier if group < first]
        [(text,)] = yield query(
            "lanes_of_groups", **where, groups=groups, depth=request.breadth // len(groups)
        )
        report.group = groups[-1] if len(groups) == request.breadth else None
    else:
        [(text,)] = yield query(
            "read_lanes", rowids=[rowid for rank, rowid in seen if rank < cut and rank <= request.rank_limit]
        )
    return _decode_lanes(text), crowded


def _first_group(request: LaneRequest) -> str:
    return request.after_group + ("" if request.credit else "\x01")


def _measure_room(request: LaneRequest, lanes: list[_Lane], moment: float) -> Op[dict[str, _Limit]]:
    bounds = [bounds_by_identity(lane.flow, lane.tenant) for lane in lanes]
    limiters = yield from limits.load({limit_id for each in bounds for limit_id in each})
    held = {limit_id: _Limit(limiter) for limit_id, limiter in limiters.items()}
    for lane, declared_bounds in zip(lanes, bounds, strict=True):
        lane.room, lane.weight = request.wanted, load_flow(lane.flow).weight
        for limit_id, declared in declared_bounds.items():
            limit = held[limit_id]
            if declared != limit.declared:
                bound = declared.overridden(limit.limiter.override)
                rate_room, _ = limit.limiter.rate_room(bound, moment)
                limit.declared, limit.room = declared, min(rate_room, limit.limiter.free_places(bound))
                if bound.rate and bound.per:
                    # A job holds its place in the window until its slack is over, which costs nothing far
                    # from the rate.
                    limit.ample = rate_room - request.wanted * bound.cost >= bound.rate // 2
                    slack = request.ample_slack if limit.ample else request.least_slack
                    limit.slack = max(limit.slack or 0, slack, min(bound.per / 100, 10))
            room, need = limit.room, declared.cost or 1
            if need > 1 or limit.limiter.has_costs:
                room = yield from _room_for_cost(lane, limit.limiter, declared, moment)
            lane.uses.append((limit, room - need + 1, declared))
            lane.room = min(lane.room, room // need)
            if limit.slack:
                lane.slack = min(lane.slack or math.inf, limit.slack)
            if declared.ordered:
                lane.line = limit_id
    return held


def _room_for_cost(lane: _Lane, limiter: Limiter, declared: Bound, moment: float) -> Op[int]:
    """No lane passes one that waits, or cheap jobs would use up the room that a costly one needs."""
    limiter.has_costs = True
    if limiter.waited_for and (yield query("lane_is_behind", lane=lane.id, id=limiter.id)):
        return 0
    return limiter.room_for_cost(declared.overridden(limiter.override), declared.cost or 1, moment)[0]


def _offers(
    request: LaneRequest, lanes: list[_Lane], labels: LabelFilter, report: LaneReport
) -> Op[tuple[list[_Offer], set[int]]]:
    """The first jobs of the lanes that have room, and the ordered lanes that lack their line's head."""
    depths = _depths(request.wanted, lanes)
    ranges = [(0 if lane.line else depth, lane.id) for lane, depth in zip(lanes, depths, strict=True)]
    found = yield from read_ranges("jobs_of_lanes", ranges, rank_limit=request.rank_limit, **_filter(labels))
    # A lane that was read to its depth has more jobs of that rank, and no worse one may pass them.
    cut = min(
        (rows[-1][1] for n, rows in found.items() if len(rows) == depths[n] < lanes[n].room),
        default=LOWEST_RANK,
    )
    headless = {n for n, lane in enumerate(lanes) if lane.line and lane.room > 0}
    if headless:
        rows = yield from json_rows("line_heads", ids=list({lanes[n].line for n in headless}))
        heads = {lane_id: (run_at, job_id, flow) for _, job_id, lane_id, run_at, flow in rows}
        for n in [n for n in headless if lanes[n].id in heads]:
            # The head of a line goes next whatever its own priority, so it takes the rank of its lane.
            run_at, job_id, flow = heads[lanes[n].id]
            found[n] = [(n, lanes[n].rank, run_at, job_id, labels.accepts(load_flow(flow).labels))]
            headless.remove(n)
    offers = []
    for n, rows in found.items():
        lanes[n].offered = True
        offers += [
            (n, rank, run_at, job_id) for _, rank, run_at, job_id, fits in rows if fits and rank <= cut
        ]
        # The due time has been through JSON, which rounds it.
        report.refused += [(lanes[n].id, rank, 0.0, 0) for _, rank, _, _, fits in rows if not fits][:1]
    return offers, headless


def _depths(wanted: int, lanes: list[_Lane]) -> list[int]:
    """How many jobs each lane offers: its group's share by weight, or a few at a lower priority."""
    with_room = [lane for lane in lanes if lane.room > 0]
    if wanted * len(with_room) <= MAX_EXACT_OFFERS:
        return [lane.room for lane in lanes]
    best = min(lane.rank for lane in with_room)
    in_rank = Counter(lane.rank for lane in with_room)
    in_group = Counter((lane.rank, lane.group) for lane in with_room)
    weights: Counter[int] = Counter()
    for (rank, _), weight in {(lane.rank, lane.group): lane.weight for lane in with_room}.items():
        weights[rank] += weight

    def depth(lane: _Lane) -> int:
        jobs = wanted if lane.rank == best else in_rank[lane.rank] * min(wanted / len(with_room), 4)
        return math.ceil(jobs * lane.weight / in_group[lane.rank, lane.group] / weights[lane.rank] - 1e-6)

    return [min(lane.room, depth(lane)) if lane.room > 0 else 0 for lane in lanes]


def _deal(
    request: LaneRequest, lanes: list[_Lane], offers: list[_Offer], report: LaneReport
) -> dict[int, int]:
    """Choose jobs by priority, then groups in turn by weight, then due time. Gives their lanes by id."""
    first = _first_group(request)
    groups = sorted({lane.group for lane in lanes}, key=lambda group: (group < first, group))
    turns = {group: turn for turn, group in enumerate(groups)}
    places: dict[tuple[int, str], int] = {}
    order = []
    for n, rank, run_at, job_id in sorted(offers, key=lambda offer: offer[1:]):
        lane = lanes[n]
        resumes = lane.group == request.after_group and 1 <= request.credit <= lane.weight
        place = places.get((rank, lane.group), lane.weight - request.credit if resumes else 0)
        places[rank, lane.group] = place + 1
        order.append((rank, place // lane.weight, turns[lane.group], run_at, job_id, n, place))
    order.sort()

    sources: dict[int, int] = {}
    prompt, furthest, last_turn, credit = request.prompt, -1, 0, 0
    for _, _, turn, _, job_id, n, place in order:
        lane = lanes[n]
        if lane.uses:
            if any(limit.admitted >= room for limit, room, _ in lane.uses):
                continue
            if lane.slack and lane.slack < request.ample_slack:
                if not prompt:
                    continue
                prompt -= 1
            for limit, _, declared in lane.uses:
                limit.admitted += declared.cost
        lane.taken += 1
        sources[job_id] = n
        furthest, last_turn, credit = max(furthest, turn), turn, lane.weight - 1 - place % lane.weight
        if len(sources) == request.wanted:
            break
    if report.group is not None and furthest > last_turn:
        report.group = groups[furthest]  # a second round must not take the turn back from later groups
    elif sources:
        report.group, report.credit = groups[last_turn], credit
    return sources


def _move_lanes(
    lanes: list[_Lane],
    headless: set[int],
    held: dict[str, _Limit],
    moment: float,
    report: LaneReport,
    *,
    crowded: bool,
) -> Op[None]:
    """Close the lanes whose limits are full, drop the empty ones, and give the rest their next job's rank."""
    changed = []
    for n, lane in enumerate(lanes):
        gate = lane.line if n in headless else None
        # Among many lanes, one that has just been served stays open: quick jobs end before its next turn.
        if not (lane.taken and crowded):
            for limit, room, declared in lane.uses:
                if limit.admitted >= room:
                    gate, limit.declared = limit.limiter.id, declared
        if gate or lane.taken or not lane.offered:
            changed.append((lane, gate))
        else:
            report.has_more = True
    heads = yield from read_ranges("first_of_lanes", [(1, lane.id) for lane, _ in changed])
    moved, emptied = [], []
    for number, (lane, gate) in enumerate(changed):
        if number not in heads:
            emptied.append(lane.id)
            continue
        [(_, rank, run_at, job_id)] = heads[number]
        turn_at = (moment if lane.taken else None) if lane.group else run_at
        moved.append((lane.id, rank, turn_at, moment + 1e-6 * number, gate, job_id))
        if gate:
            held[gate].closed_a_lane = True
        else:
            report.has_more = True
            if rank != lane.rank:
                report.reranked.append((lane.task, rank))
    if emptied:
        yield query("drop_markers", ids=emptied)
    if moved:
        yield query("move_lanes", lanes=moved)


def _count_starts(held: dict[str, _Limit], moment: float, report: LaneReport) -> Op[None]:
    changed = [limit for limit in held.values() if limit.admitted or limit.closed_a_lane]
    delays: dict[hints.Hint, float] = {}
    for limit in changed:
        limiter = limit.limiter
        limiter.bound = dump_bound(limit.declared)
        limiter.running += limit.admitted
        limiter.waited_for |= limit.closed_a_lane
        if limit.slack and (bound := limiter.in_force).per:
            if limit.admitted:
                limiter.add_starts(limit.admitted, moment + limit.slack, bound.per, moment, ample=limit.ample)
            if limit.closed_a_lane and (free_at := limiter.rate_room(bound, moment)[1]):
                delays["limit", limiter.id] = free_at - moment
        if limit.closed_a_lane and limiter.has_costs:
            # `limits.release` works out when the first closed lane will fit.
            delays["limit", limiter.id] = limits.RECHECK_DELAY
    yield from limits.save([limit.limiter for limit in changed], moment)
    yield from hints.leave_timed(delays)
    report.wake_at = moment + min(delays.values()) if delays else None
