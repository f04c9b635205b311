"""Limits at run time: how much room each has, counted under a lock on its row."""

import math
from collections.abc import Collection, Mapping
from functools import lru_cache

import msgspec

from oarlock.model.limits import Bound, load_flow
from oarlock.store.database import hints
from oarlock.store.database.operation import Op, column, for_each, now, query
from oarlock.store.flow.lanes import CONTENDED_REST

# One wake-up opens as many waiting lanes as the limit has room for, within these bounds. More than
# can run are opened so that groups take turns; those that find no room go back to waiting.
MIN_OPENED = 8
MAX_OPENED = 250
# While a limit has both room and waiting lanes, more are opened at this interval.
WAKE_INTERVAL = 0.02
UNLIMITED = 2**31
# One hint may name many limits, joined by this.
BETWEEN_LIMITS = "\x1e"

_decode_starts = msgspec.json.Decoder(list[tuple[float, int]]).decode


class Override(msgspec.Struct, frozen=True, omit_defaults=True):
    """Bounds that an operator set, which replace those that jobs declare."""

    concurrency: int | None = None
    rate: int | None = None
    per: float | None = None


class Limiter(msgspec.Struct, gc=False):
    id: str
    declared: Bound | None = None
    override: Override | None = None
    # (latest possible start, jobs), oldest first.
    starts: list[tuple[float, int]] = []
    running: int = 0
    # How many of them each lane has, for the lanes on record.
    lanes: dict[str, int] = {}
    changed: bool = False
    # The lane that laps may serve under it, and how many jobs at once. Whoever locks it decides anew.
    lap: tuple[str, int] | tuple[None, None] = (None, None)

    def effective(self, bound: Bound) -> Bound:
        if self.override is None:
            return bound
        given = {
            name: value for name, value in msgspec.structs.asdict(self.override).items() if value is not None
        }
        return msgspec.structs.replace(bound, **given)

    def room(self, bound: Bound, moment: float) -> int:
        bound = self.effective(bound)
        concurrency = 1 if bound.ordered else bound.concurrency
        room = UNLIMITED if concurrency is None else concurrency - self.running
        if bound.rate is not None and bound.per is not None:
            room = min(room, bound.rate - sum(n for at, n in self.starts if at + bound.per > moment))
        return max(room, 0)

    def seconds_until_rate_allows(self, bound: Bound, moment: float) -> float | None:
        bound = self.effective(bound)
        if bound.rate is not None and bound.per is not None:
            counted = 0
            for at, n in reversed(self.starts):
                counted += n
                if counted >= bound.rate:
                    return at + bound.per - moment if at + bound.per > moment else None
        return None

    def note(self, bound: Bound) -> None:
        if bound != self.declared:
            self.declared, self.changed = bound, True

    def allow_lap(self, lane: str, bound: Bound) -> bool:
        """For the only lane on record, which has no other limit. Says whether this one suits a lap."""
        bound = self.effective(bound)
        if bound.concurrency is None or bound.rate or bound.ordered:
            return False
        self.lap, self.changed = (lane, bound.concurrency), True
        return True

    def admit(self, bound: Bound, count: int, moment: float, slack: float) -> None:
        """Count jobs that will start within `slack` seconds."""
        self.running += count
        per = self.effective(bound).per
        if per is None:
            return
        # Rounding up keeps the list short at any rate, and costs at most 0.5% of the throughput.
        step = max(per / 200, 1e-6)
        at = math.ceil((moment + slack) / step) * step
        if self.starts and self.starts[-1][0] >= at:
            self.starts[-1] = (self.starts[-1][0], self.starts[-1][1] + count)
        else:
            self.starts = [start for start in self.starts if start[0] + per > moment] + [(at, count)]
        self.changed = True


@lru_cache(maxsize=4096)
def _load_bound(stored: str) -> Bound:
    return msgspec.json.decode(stored, type=Bound)


def from_row(limit_id: str, declared: str | None, override: str | None, starts: str | None) -> Limiter:
    return Limiter(
        limit_id,
        _load_bound(declared) if declared else None,
        msgspec.json.decode(override, type=Override) if override else None,
        _decode_starts(starts) if starts else [],
    )


def lock(ids: Collection[str], *, create: bool) -> Op[dict[str, Limiter]]:
    """The limiters that could be locked at once. Another worker is using the rest."""
    if not ids:
        return {}
    limiters = {}
    for *row, in_lap in (yield query("lock_limiters", ids=list(ids))):
        limiter = limiters[row[0]] = from_row(*row)
        limiter.changed = bool(in_lap)
    if create and (missing := sorted(set(ids) - limiters.keys())):
        missing = sorted(set(missing) - set((yield from column("existing_limiters", ids=missing))))
        for limit_id in (yield from column("add_limiters", limiters=[(each,) for each in missing])):
            limiters[limit_id] = Limiter(limit_id)
    # A statement of its own, so that it sees whatever the lock's last holder committed.
    for limit_id, lane, running in (yield query("count_running", ids=list(limiters))):
        limiters[limit_id].lanes[lane] = running
        limiters[limit_id].running += running
    return limiters


def record_lanes(limiters: Mapping[str, Limiter], admitted: Collection[tuple[str, str]]) -> Op[None]:
    """Put on record each (limit, lane) that jobs were admitted from, and strike off lanes with none left."""
    if new := [(limit_id, lane) for limit_id, lane in admitted if lane not in limiters[limit_id].lanes]:
        yield query("add_limit_lanes", pairs=new)
    # A limit's only lane is likely to be served again, and goes when the limit does.
    unused = [
        {"limit_id": limiter.id, "lane": lane}
        for limiter in limiters.values()
        if len(limiter.lanes) > 1
        for lane, running in limiter.lanes.items()
        if not running and (limiter.id, lane) not in admitted
    ]
    yield from for_each("drop_limit_lane", unused)


def save(limiters: Collection[Limiter]) -> Op[None]:
    def text(value: object) -> str | None:
        return msgspec.json.encode(value).decode() if value else None

    changed = [
        (each.id, text(each.declared), text(each.starts), *each.lap) for each in limiters if each.changed
    ]
    if changed:
        yield query("save_limiters", limiters=changed)


def line_heads(ids: Collection[str]) -> Op[dict[str, int]]:
    """The lowest committed job of each ordered limit that has one."""
    found = (yield query("line_heads", limits=[(each,) for each in ids])) if ids else []
    return {limit_id: job_id for limit_id, job_id in found if job_id is not None}


def wake(subjects: set[str]) -> Op[set[str]]:
    """Open lanes that wait for these limits, and forget limits that are idle."""
    ids = {limit_id for subject in subjects for limit_id in subject.split(BETWEEN_LIMITS)}
    present = yield from column("lock_limiter_ids", ids=list(ids))
    timers: dict[hints.Hint, float] = {}
    if unseen := ids.difference(present):
        busy = yield from column("existing_limiters", ids=list(unseen))
        timers = {("limit", limit_id): CONTENDED_REST for limit_id in busy}
    # Under the locks no claim is about to close a lane, so a limit whose lanes are open needs nothing.
    wanting = yield from column("limiters_to_wake", limits=[(limit_id,) for limit_id in present])
    if not wanting:
        yield from hints.leave_timed(timers)
        return set()
    limiters = yield from lock(wanting, create=False)
    yield from save(limiters.values())  # out of their laps, so that their jobs' endings leave hints
    moment = yield from now()
    rooms = {each.id: each.room(each.declared, moment) for each in limiters.values() if each.declared}
    most = min(max([MIN_OPENED, *rooms.values()]), MAX_OPENED)
    waiting: dict[str, list[tuple[str, str]]] = {}
    # Read without locks: to skip a lane that another worker has locked would be to leave it closed for good.
    for gate, lane, flow in (yield query("gated_lanes", limits=[(i,) for i in rooms], count=most + 1)):
        waiting.setdefault(gate, []).append((lane, flow))

    opened: set[str] = set()
    lines: set[str] = set()
    idle: list[str] = []
    for limiter in limiters.values():
        bound, lanes = limiter.declared, waiting.get(limiter.id)
        if not lanes or bound is None:
            if limiter.running or limiter.override:
                continue
            window_end = limiter.starts[-1][0] + (bound.per or 0) if limiter.starts and bound else 0
            if window_end > moment:
                timers["limit", limiter.id] = window_end - moment
            else:
                idle.append(limiter.id)
        elif (delay := limiter.seconds_until_rate_allows(bound, moment)) is not None:
            timers["limit", limiter.id] = delay
        else:
            # In an ordered line only the head's lane can move, wherever it is among those that wait.
            free = [lane for lane, flow in lanes if not _is_in_line(flow, bound.name)]
            if len(free) < len(lanes):
                lines.add(limiter.id)
            count = min(max(MIN_OPENED, rooms[limiter.id]), most)
            opened.update(free[:count])
            if len(free) > count and rooms[limiter.id]:
                timers["limit", limiter.id] = WAKE_INTERVAL

    heads = yield from line_heads(lines)
    # The jobs of an empty line were cancelled. Only a claim drops their lanes, and only open ones.
    opened.update(lane for limit_id in lines - heads.keys() for lane, _ in waiting[limit_id])
    if heads:
        found = yield query("lanes_of_jobs", ids=list(heads.values()))
        opened.update(lane for state, lane in found if state == "ready")
    if opened:
        missed = opened.difference((yield from column("open_lanes", ids=list(opened))))
        timers |= dict.fromkeys(hints.about_lanes(missed), 0.0)
    if idle:
        yield query("drop_lanes_of_limits", ids=idle)
        yield query("drop_limiters", ids=idle)
    yield from hints.leave_timed(timers)
    return set()


def _is_in_line(flow: str, name: str) -> bool:
    return any(bound.ordered and bound.name == name for bound in load_flow(flow).limits)
