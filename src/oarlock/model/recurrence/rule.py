"""What every rule can do, and how times on a wall clock become instants.

An instant is whole seconds since 1970 in UTC. A wall time is the same count on a zone's own clock.
"""

import bisect
import difflib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from itertools import islice, pairwise
from zoneinfo import ZoneInfo, available_timezones

from oarlock.model.errors import InvalidJob

DAY = 86400
# A search for the next occurrence gives up after this long, which is what bounds its cost.
HORIZON_YEARS = 50
LAST_YEAR = 9900
GAPS_CHECKED = 500

_EPOCH = datetime(1970, 1, 1)  # noqa: DTZ001 - a wall time
_SECOND = timedelta(seconds=1)


class Rule(ABC):
    zone: ZoneInfo

    @abstractmethod
    def after(self, instant: float) -> int | None:
        """The first occurrence that is strictly later, if there is one."""

    @abstractmethod
    def explain(self) -> str: ...

    def between(self, start: float, end: float = math.inf) -> Iterator[int]:
        """The occurrences after `start`, up to and including `end`."""
        while (found := self.after(start)) is not None and found <= end:
            yield (start := found)

    def shortest_gap(self, start: float) -> float:
        """Between any two of the next occurrences. A day that a clock change shortens is still a day."""
        gaps = (
            max(later - earlier, wall_at(later, self.zone) - wall_at(earlier, self.zone))
            for earlier, later in pairwise(islice(self.between(start), GAPS_CHECKED + 1))
        )
        return min(gaps, default=math.inf)

    def latest(self, count: int, start: float, end: float) -> list[int]:
        """The last `count` of those, oldest first, without walking through all the others."""
        found: list[int] = []
        start, end = math.floor(start), math.floor(end)
        width = end - start
        while end > start and (wanted := count - len(found)):
            width = min(width, end - start)
            some = list(islice(self.between(end - width, end), wanted + 1))
            if len(some) > wanted:
                width = max(1, min(width // 2, 2 * wanted * (some[-1] - some[0])))
            else:
                found, end, width = some + found, end - width, 2 * width
        return found


class Ending(Rule):
    """A rule with no occurrence after `until`."""

    def __init__(self, rule: Rule, until: float) -> None:
        self.zone, self._rule, self._until = rule.zone, rule, until

    def after(self, instant: float) -> int | None:
        found = self._rule.after(instant)
        return found if found is not None and found <= self._until else None

    def explain(self) -> str:
        return self._rule.explain()


def find_zone(name: str) -> ZoneInfo:
    try:
        if name != "localtime":  # it differs from one machine to the next
            return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        pass
    known = {zone.lower(): zone for zone in available_timezones() - {"localtime"}}
    guesses = [known[guess] for guess in difflib.get_close_matches(name[:80].lower(), known, n=1)]
    advice = f"did you mean {guesses[0]!r}?" if guesses else "use an IANA name, such as 'Europe/Paris'"
    raise InvalidJob(f"unknown time zone {name!r:.80}; {advice}")


def to_wall(naive: datetime) -> int:
    return (naive - _EPOCH) // _SECOND


def from_wall(wall: int) -> datetime:
    return _EPOCH + wall * _SECOND


def wall_at(instant: int, zone: ZoneInfo) -> int:
    return to_wall(datetime.fromtimestamp(instant, zone).replace(tzinfo=None))


def instant_of(wall: int, zone: ZoneInfo) -> int:
    """The first instant at which the clock shows this time or, if it is skipped, a later one."""
    first, second = _readings(wall, zone)
    return first if first <= second else _change(second, first, zone)


def next_instant(
    next_wall: Callable[[int], int | None], instant: float, zone: ZoneInfo, *, hourly: bool
) -> int | None:
    """The first occurrence after `instant`, of a rule that gives the wall time after a wall time.

    An hourly rule fires whenever the clock shows one of its times: twice if it repeats, and never if it
    is skipped. Any other fires once for each.
    """
    instant = math.floor(instant)
    if zone.key == "UTC":
        return next_wall(instant)
    wall = wall_at(instant, zone)
    first, second = _readings(wall, zone)
    if first < second:
        shift, change = second - first, _change(first, second, zone)
        repeats_until = wall_at(change, zone) + shift
        if instant < change and (found := next_wall(wall)) is not None and found < repeats_until:
            return first + found - wall
        if hourly:
            found = next_wall(wall if instant >= change else repeats_until - shift - 1)
            if found is not None and found < repeats_until:
                return second + found - wall
        wall = repeats_until - 1
    last_wall = wall + HORIZON_YEARS * 366 * DAY
    while (found := next_wall(wall)) is not None:
        result = instant_of(found, zone)
        if not hourly or (shown := wall_at(result, zone)) == found:
            return result
        if (wall := shown - 1) > last_wall:
            break
    return None


def _readings(wall: int, zone: ZoneInfo) -> tuple[int, int]:
    """The instant by the offsets before and after a clock change: ascending if the time repeats."""
    local = from_wall(wall).replace(tzinfo=zone)
    return int(local.timestamp()), int(local.replace(fold=1).timestamp())


def _change(before: int, after: int, zone: ZoneInfo) -> int:
    """The first instant of the new offset."""
    offset = wall_at(after, zone) - after
    return before + bisect.bisect(range(before, after), False, key=lambda t: wall_at(t, zone) - t == offset)
