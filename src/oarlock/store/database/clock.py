"""The database clock that tests can move. It keeps running from the time that it is set to."""

import math
from typing import NamedTuple

from oarlock.store.database.operation import Op, now, query

# SQLite's clock is rounded to this, and could otherwise stop just short of a timer.
_RESOLUTION = 0.001


class Timers(NamedTuple):
    """The time now, and when the next timer of each kind is due, or infinity."""

    now: float
    schedule: float
    # A delay, a backoff, a sleep, an expiry or a hint.
    other: float


def make_movable(start: float | None) -> Op[None]:
    for statement in ("create_clock_shift", "drop_clock", "create_shifted_clock"):
        yield query(statement)
    if start is not None:
        yield query("shift_clock", seconds=start - (yield from now()))


def move_forward(to: float) -> Op[None]:
    """Move the clock, and `declared_at` with it, so that declared schedules do not go dormant."""
    if (seconds := to + _RESOLUTION - (yield from now())) > 0:
        yield query("shift_clock", seconds=seconds)
        yield query("shift_declarations", seconds=seconds)


def timers() -> Op[Timers]:
    moment, schedule, *others = (math.inf if at is None else at for at in (yield query("next_timers"))[0])
    return Timers(moment, schedule, min(others))
