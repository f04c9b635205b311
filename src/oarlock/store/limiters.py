"""Limits at run time: how much room each has, counted under a lock on its row."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import lru_cache

import msgspec

from oarlock.flow import Bound
from oarlock.store import hints
from oarlock.store.operation import Op, column, now, query

# How many waiting lanes one wake-up opens. Those that find no room go back to waiting.
WAKE_BATCH = 16
# While a limit has both room and waiting lanes, more are opened at this interval.
WAKE_INTERVAL = 0.02
UNLIMITED = 2**31

_decode_starts = msgspec.json.Decoder(list[tuple[float, int]]).decode


class Override(msgspec.Struct, frozen=True, omit_defaults=True):
    """Bounds that an operator set, which replace those that jobs declare."""

    concurrency: int | None = None
    rate: int | None = None
    per: float | None = None


@dataclass(slots=True)
class Limiter:
    id: str
    declared: Bound | None = None
    override: Override | None = None
    # (latest possible start, jobs), oldest first.
    starts: list[tuple[float, int]] = field(default_factory=list)
    running: int = 0
    changed: bool = False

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

    def admit(self, bound: Bound, moment: float, slack: float) -> bool:
        """Count a job that will start within `slack` seconds. Says whether it counts against a rate."""
        self.running += 1
        per = self.effective(bound).per
        if per is None:
            return False
        # Rounding up keeps the list short at any rate, and costs at most 0.5% of the throughput.
        at = math.ceil((moment + slack) / (per / 200)) * (per / 200)
        if self.starts and self.starts[-1][0] >= at:
            self.starts[-1] = (self.starts[-1][0], self.starts[-1][1] + 1)
        else:
            self.starts = [start for start in self.starts if start[0] + per > moment] + [(at, 1)]
        self.changed = True
        return True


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
    limiters = {row[0]: from_row(*row) for row in (yield query("lock_limiters", ids=list(ids)))}
    if create and (missing := sorted(set(ids) - limiters.keys())):
        missing = sorted(set(missing) - set((yield from column("existing_limiters", ids=missing))))
        for limit_id in (yield from column("add_limiters", limiters=[(each,) for each in missing])):
            limiters[limit_id] = Limiter(limit_id)
    # A statement of its own, so that it sees whatever the lock's last holder committed.
    for limit_id, running in (yield query("count_holds", ids=list(limiters))):
        limiters[limit_id].running = running
    return limiters


def save(limiters: Collection[Limiter]) -> Op[None]:
    def text(value: object) -> str | None:
        return msgspec.json.encode(value).decode() if value else None

    changed = [(each.id, text(each.declared), text(each.starts)) for each in limiters if each.changed]
    if changed:
        yield query("save_limiters", limiters=changed)


def line_heads(ids: Collection[str]) -> Op[dict[str, int]]:
    """The lowest committed job of each ordered limit that has one."""
    found = (yield query("line_heads", limits=[(each,) for each in ids])) if ids else []
    return {limit_id: job_id for limit_id, job_id in found if job_id is not None}


def wake(ids: set[str]) -> Op[set[str]]:
    """Open lanes that wait for these limits, and forget limits that are idle. Gives those to try again."""
    limiters = yield from lock(ids, create=False)
    busy = ids - limiters.keys()
    if busy:
        busy = set((yield from column("existing_limiters", ids=list(busy))))
    moment = yield from now()
    waiting: dict[str, list[str]] = {}
    for gate, lane in (
        yield query("lock_gated_lanes", limits=[(i,) for i in limiters], count=WAKE_BATCH + 1)
    ):
        waiting.setdefault(gate, []).append(lane)

    opened: list[str] = []
    ordered: list[str] = []
    idle: list[str] = []
    timers: dict[hints.Hint, float] = {}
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
        elif bound.ordered:
            ordered.append(limiter.id)
        else:
            opened += lanes[:WAKE_BATCH]
            if len(lanes) > WAKE_BATCH and limiter.room(bound, moment):
                timers["limit", limiter.id] = WAKE_INTERVAL

    heads = yield from line_heads(ordered)
    if heads:
        found = yield query("lanes_of_jobs", ids=list(heads.values()))
        timers |= dict.fromkeys(hints.about_lanes(lane for state, lane in found if state == "ready"), 0.0)
    # Jobs that share the name but are not ordered may be waiting as well.
    opened += [lane for limit_id in ordered if limit_id not in heads for lane in waiting[limit_id]]
    if opened:
        yield query("open_lanes", ids=opened)
    if idle:
        yield query("drop_limiters", ids=idle)
    yield from hints.leave_timed(timers)
    return busy
