"""Limits on SQLite: their room, and opening the lanes that wait for them.

The PostgreSQL twin of these rules is the migration's file 25_limits.sql.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable

import msgspec
from msgspec.structs import replace

from oarlock.model.claims import LOWEST_RANK
from oarlock.model.limits import Bound, bounds_by_identity, load_bound
from oarlock.store.database import hints
from oarlock.store.database.dialect import BETWEEN
from oarlock.store.database.operation import Op, now, query
from oarlock.store.flow import lanes
from oarlock.store.flow.limits import Release, decode_releases
from oarlock.store.sqlite.batches import json_rows, read_ranges

MAX_OPENED = 250
# How soon to look again, in case the lanes just opened leave the room unused.
RECHECK_DELAY = 0.02
UNLIMITED = 2**31

_encode = msgspec.json.Encoder().encode


class Limiter(msgspec.Struct, array_like=True, gc=False):
    """A row of `limiter`."""

    id: str
    bound: str | None = None
    override: str | None = None
    running: int = 0
    changed_at: float = 0.0
    waited_for: bool = False
    # For a rate: [the latest time at which they may start, the jobs' cost], oldest first.
    starts: list[list[float]] = []
    paused: bool = False
    # Whether any job that it has met costs more than 1.
    has_costs: bool = False

    @property
    def in_force(self) -> Bound:
        return (load_bound(self.bound) if self.bound else Bound("")).overridden(self.override)

    def free_places(self, bound: Bound) -> int:
        return 0 if self.paused else (1 if bound.ordered else bound.concurrency or UNLIMITED) - self.running

    def rate_room(self, bound: Bound, moment: float) -> tuple[int, float | None]:
        """How many jobs the rate allows now and, if none, when it next allows one."""
        if bound.rate is None or bound.per is None:
            return UNLIMITED, None
        room = bound.rate
        for start_by, jobs in reversed(self.starts):
            if start_by + bound.per <= moment:
                break
            room -= int(jobs)
            if room <= 0:
                return 0, start_by + bound.per
        return room, None

    def room_for_cost(self, bound: Bound, cost: int, moment: float) -> tuple[int, float | None]:
        """How much is free for a job of this cost, and when the rate next has room for it.

        One that costs more than an override allows would never start, so it may have the whole limit.
        """
        room = self.free_places(
            replace(bound, concurrency=bound.concurrency and max(bound.concurrency, cost))
        )
        if not bound.rate:
            return room, None
        rate = max(bound.rate, cost)
        room = min(room, self.rate_room(replace(bound, rate=rate), moment)[0])
        return room, self.rate_room(replace(bound, rate=rate - cost + 1), moment)[1] if room < cost else None

    def add_starts(self, jobs: int, start_by: float, per: float, moment: float, *, ample: bool) -> None:
        """Times are rounded up to keep the list short: by 0.5% of the window, or by 6% while `ample`."""
        starts = self.starts
        if starts and starts[-1][0] >= start_by:
            starts[-1][1] += jobs
        else:
            step = max(per / (16 if ample and len(starts) > 16 else 200), 1e-6)
            starts.append([math.ceil(start_by / step) * step, jobs])
        self.starts = [pair for pair in starts if pair[0] + per > moment]

    def refund(self, jobs: float, claimed_at: float, per: float | None, moment: float) -> None:
        """Once a window has passed since the claim, its entry may be gone, and later ones did start."""
        if per is not None and jobs < 0:  # what a job used beyond its cost
            self.add_starts(-int(jobs), moment, per, moment, ample=False)
        elif per is not None and claimed_at + per > moment:
            for pair in self.starts:
                if pair[0] >= claimed_at:
                    refunded = min(jobs, pair[1])
                    pair[1] -= refunded
                    jobs -= refunded

    def trim_slack(self, bound: Bound, moment: float) -> None:
        """Only running jobs can have yet to start. They keep the latest times, and others count as now."""
        if not (bound.rate and bound.per):
            return
        if len(self.starts) > 16 and self.rate_room(bound, moment)[0] >= bound.rate // 2:
            return  # far from the rate, a short list matters more, as in `add_starts`
        step = max(bound.per / 200, 1e-6)
        started_by = math.ceil(moment / step) * step
        earlier = [pair for pair in self.starts if pair[0] < started_by]
        later: list[list[float]] = []
        running: float = max(self.running, 0)
        started: float = 0
        for start_by, jobs in reversed(self.starts[len(earlier) :]):
            if kept := min(jobs, running):
                later.insert(0, [start_by, kept])
            running -= kept
            started += jobs - kept
        if started:
            self.starts = [*earlier, [started_by, started], *later]


_decode_limiters = msgspec.json.Decoder(list[Limiter], strict=False).decode


def load(ids: Collection[str]) -> Op[dict[str, Limiter]]:
    """One for each id, whether or not it has a row yet."""
    stored = _decode_limiters((yield query("read_limits", ids=list(ids)))[0][0]) if ids else []
    found = {limiter.id: limiter for limiter in stored}
    return {limit_id: found.get(limit_id) or Limiter(limit_id) for limit_id in ids}


def save(limiters: Iterable[Limiter], moment: float) -> Op[None]:
    changed = [
        (
            *(each.id, each.bound, each.running, -LOWEST_RANK if each.waited_for else None),
            _encode(each.starts).decode() if each.starts else None,
            max(moment, each.starts[-1][0] + (each.in_force.per or 0)) if each.starts else moment,
            each.has_costs,
        )
        for each in limiters
    ]
    if changed:
        yield query("save_limits", limits=changed, now=moment)


def wake(count: int) -> Op[bool]:
    taken = yield query("take_limit_hints", count=count)
    releases: list[Release] = []
    for kind, subject in taken:
        if kind == "release":
            releases += decode_releases(subject)
        else:
            releases += [Release(limit_id, 0, 0, 0) for limit_id in subject.split(BETWEEN)]
    yield from release(releases)
    return len(taken) == count


def release(releases: Collection[Release]) -> Op[None]:
    """Give places back, and open as many of each limit's closed lanes as it has room for."""
    freed: Counter[str] = Counter()
    for each in releases:
        freed[each.limit_id] += each.cost
    limiters = yield from load(freed)
    moment = yield from now()
    for limit_id, claimed_at, _, unstarted in releases:
        if unstarted:
            limiters[limit_id].refund(unstarted, claimed_at, limiters[limit_id].in_force.per, moment)
    rooms, delays = [], {}
    for limiter in limiters.values():
        limiter.running -= freed[limiter.id]
        if freed[limiter.id] > 0 and limiter.starts and limiter.starts[-1][0] > moment:
            limiter.trim_slack(limiter.in_force, moment)
        if not limiter.waited_for or limiter.paused:  # whoever paused it left a hint for when the pause ends
            continue
        if limiter.has_costs:
            room, free_at = yield from _lanes_that_fit(limiter, moment)
            rooms += [(room, limiter)] if room else []
            if free_at is not None:
                delays["limit", limiter.id] = free_at - moment
        else:
            bound = limiter.in_force
            room, free_at = limiter.rate_room(bound, moment)
            if free_at is not None:
                delays["limit", limiter.id] = free_at - moment
            if (room := min(room, limiter.free_places(bound), MAX_OPENED)) > 0:
                # The lanes opened last time have not used the room: they are empty, or no worker serves them.
                is_unused = not freed[limiter.id] and limiter.changed_at < moment - 0.75 * RECHECK_DELAY
                rooms.append((MAX_OPENED if is_unused else room, limiter))
    if rooms:
        delays |= yield from _open_lanes(rooms, moment)
    yield from save(
        [each for each in limiters.values() if each.bound or each.override or each.running > 0], moment
    )
    yield from hints.leave_timed(delays)


def _lanes_that_fit(limiter: Limiter, moment: float) -> Op[tuple[int, float | None]]:
    """It stops at the first closed lane with no room, or cheap jobs would keep a costly one waiting."""
    closed = yield query("flows_of_closed_lanes", id=limiter.id, count=MAX_OPENED)
    bound, spent = limiter.in_force, 0
    for fitting, (flow, tenant) in enumerate(closed):
        need = max(bounds_by_identity(flow, tenant)[limiter.id].cost, 1)
        room, free_at = limiter.room_for_cost(bound, need, moment)
        if (spent := spent + need) > room:
            return fitting, free_at
    return max(len(closed), 1), None  # at least one, so that `_open_lanes` finds that no lane waits


def _open_lanes(rooms: list[tuple[int, Limiter]], moment: float) -> Op[dict[hints.Hint, float]]:
    waiting = yield from read_ranges("closed_lanes", [(room + 1, limiter.id) for room, limiter in rooms])
    opened, lines, delays = [], [], {}
    for number, (room, limiter) in enumerate(rooms):
        found = waiting.get(number, [])
        opened += [rowid for *_, rowid in found[:room]]
        limiter.waited_for = len(found) > room
        if limiter.waited_for and limiter.in_force.ordered:
            lines.append(limiter.id)  # only its head's lane can move, wherever that is among those that wait
        elif limiter.waited_for:
            delays["limit", limiter.id] = RECHECK_DELAY
    if opened:
        yield query("open_lanes", rowids=opened, now=moment)
    if lines:
        yield from lanes.announce([head for _, head, *_ in (yield from json_rows("line_heads", ids=lines))])
        # With no job left in a line, nothing else would come back for the empty lanes that it has closed.
        delays |= {("limit", line): RECHECK_DELAY for (line,) in (yield query("empty_lines", ids=lines))}
    return delays
