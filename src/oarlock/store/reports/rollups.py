"""Time series and running totals of job outcomes. They outlive the jobs' own records."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from datetime import datetime
from typing import Literal, NamedTuple

import msgspec

from oarlock.model.records import moment
from oarlock.store.database.operation import Op, now, query

Period = Literal["hour", "day", "week"]


class Grid(NamedTuple):
    """How a period is divided into time slots."""

    # Seconds in a slot.
    span: int
    slots: int

    def slot_of(self, time: float) -> int:
        return int(time // self.span) * self.span

    def first_slot(self, time: float) -> int:
        return self.slot_of(time) - (self.slots - 1) * self.span


GRIDS: dict[Period, Grid] = {"hour": Grid(60, 60), "day": Grid(900, 96), "week": Grid(7200, 84)}
ALL_TENANTS = ""
OUTCOMES = ("completed", "failed", "cancelled", "retried")
# Totals are kept by name for this many queues, and under `OTHER_QUEUES` for the rest. A queue's totals are
# deleted after `IDLE_AFTER` seconds without change, which frees its place.
MAX_TOTALLED_QUEUES = 200
OTHER_QUEUES = "(other)"
IDLE_AFTER = 30 * 86400
BATCH = 1000


class Figures(msgspec.Struct, gc=False):
    """Jobs that ended or were retried, and the `timed` attempts' start delays and durations, in seconds."""

    completed: int = 0
    failed: int = 0
    cancelled: int = 0
    retried: int = 0
    timed: int = 0
    delay_sum: float = 0.0
    delay_max: float = 0.0
    duration_sum: float = 0.0
    duration_max: float = 0.0

    @property
    def delay_mean(self) -> float | None:
        return self.delay_sum / self.timed if self.timed else None

    def add(self, other: "Figures") -> None:
        self.completed += other.completed
        self.failed += other.failed
        self.cancelled += other.cancelled
        self.retried += other.retried
        self.timed += other.timed
        self.delay_sum += other.delay_sum
        self.delay_max = max(self.delay_max, other.delay_max)
        self.duration_sum += other.duration_sum
        self.duration_max = max(self.duration_max, other.duration_max)


class Point(NamedTuple):
    at: datetime
    # The seconds that the point covers: fewer in the last slot, which is still filling.
    seconds: float
    figures: Figures


def series(period: Period, tenant: str | None = None, queue: str | None = None) -> Op[list[Point]]:
    """Every slot of the period, the oldest first. None stands for all tenants, or all queues.

    Workflows and job sets are not counted, as their jobs already are.
    """
    grid, time = GRIDS[period], (yield from now())
    since = grid.first_slot(time)
    found = yield query(
        "rollup_series", span=grid.span, tenant=tenant or ALL_TENANTS, since=since, queue=queue or ""
    )
    slots = {at: _figures(sums) for at, *sums in found}
    return [
        Point(moment(at), min(grid.span, time - at), slots.get(at) or Figures())
        for at in range(since, since + grid.slots * grid.span, grid.span)
    ]


def by_queue(period: Period, tenant: str | None = None) -> Op[dict[str, Figures]]:
    grid = GRIDS[period]
    since = grid.first_slot((yield from now()))
    found = yield query("rollups_by_queue", span=grid.span, tenant=tenant or ALL_TENANTS, since=since)
    return {queue: _figures(sums) for queue, *sums in found}


def _figures(sums: list[float]) -> Figures:
    return Figures(*map(int, sums[:5]), *sums[5:])


def totals() -> Op[dict[str, dict[str, float]]]:
    """The running totals, by queue and then by measure."""
    found: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for queue, measure, value in (yield query("totals")):
        found[queue][measure] = value
    return dict(found)


def has_tallies() -> Op[bool]:
    return bool((yield query("any_tally")))


def save(figures: Mapping[tuple[str, str], Figures], measures: Mapping[tuple[str, str], float]) -> Op[bool]:
    """Add `figures` (by tenant and queue), `measures` (by queue and name) and the pending tallies.

    A tally is a row of outcome counts left by `event_feed.leave_tally`. Returns whether more may be pending.
    """
    yield query("give_up_on_locks")
    tallies = yield query("take_tallies", count=BATCH)
    time = yield from now()
    entries = [(time, *key, each) for key, each in figures.items()]
    for at, counts in tallies:
        for tenant, queue, outcome, count in msgspec.json.decode(counts):
            entries.append((at, tenant, queue, Figures(**{outcome: count})))
    slots: defaultdict[tuple[int, str, int, str], Figures] = defaultdict(Figures)
    for at, tenant, queue, each in entries:
        for grid in GRIDS.values():
            slots[grid.span, ALL_TENANTS, grid.slot_of(at), queue].add(each)
            if tenant:
                slots[grid.span, tenant, grid.slot_of(at), queue].add(each)
    if slots:
        # Rows are locked in one order, so that two processes cannot deadlock.
        in_order = [(*key, *msgspec.structs.astuple(slots[key])) for key in sorted(slots)]
        yield query("add_to_rollups", slots=in_order)
        sums: defaultdict[tuple[str, str], float] = defaultdict(float, measures)
        for (span, tenant, _, queue), each in slots.items():
            if (span, tenant) == (GRIDS["week"].span, ALL_TENANTS):
                for measure in (*OUTCOMES, "delay_sum", "duration_sum"):
                    sums[queue, measure] += getattr(each, measure)
        yield from _add_to_totals(sums)
    return len(tallies) == BATCH


def _add_to_totals(sums: Mapping[tuple[str, str], float]) -> Op[None]:
    named = {queue for queue, _ in (yield query("totalled_queues"))}
    added: Counter[tuple[str, str]] = Counter()
    for (queue, measure), value in sums.items():
        if len(named) < MAX_TOTALLED_QUEUES:
            named.add(queue)
        added[queue if queue in named else OTHER_QUEUES, measure] += value  # type: ignore[assignment]
    yield query("add_to_totals", totals=sorted((*key, value) for key, value in added.items() if value))


def prune() -> Op[bool]:
    """Delete old slots and idle totals, and return whether more may remain. Locks nothing if none is due."""
    time, more = (yield from now()), False
    for grid in GRIDS.values():
        if (yield query("any_old_rollup", span=grid.span, before=grid.first_slot(time))):
            yield query("prune_rollups", span=grid.span, before=grid.first_slot(time), count=10 * BATCH)
            more = True
    if idle := [
        queue for queue, changed_at in (yield query("totalled_queues")) if changed_at < time - IDLE_AFTER
    ]:
        yield query("give_up_on_locks")
        yield query("prune_totals", queues=idle)
    return more
