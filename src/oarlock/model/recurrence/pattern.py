"""The wall times that one RRULE line stands for.

dateutil walks from DTSTART, and searches to the year 9999 for a time that never comes. So it is asked
only which days of one year match. INTERVAL, the times of day and BYSETPOS are arithmetic on those.
"""

import bisect
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import date, datetime
from functools import cache, lru_cache
from itertools import groupby, product
from typing import NamedTuple

from dateutil import rrule

from oarlock.model.recurrence.rule import DAY, HORIZON_YEARS, LAST_YEAR, from_wall, to_wall

# The seconds in each frequency that is shorter than a day.
SHORT_FREQUENCIES = {"HOURLY": 3600, "MINUTELY": 60, "SECONDLY": 1}

Numbers = tuple[int, ...]
# A day's ordinal, and its times as seconds from midnight.
_Day = tuple[int, Sequence[int]]
# The same as two columns, which take a tenth of the memory.
_Year = tuple[Sequence[int], list[Sequence[int]]]

_FIRST_ORDINAL = date(1970, 1, 1).toordinal()
_CACHED_YEARS = 3


class Days(NamedTuple):
    """The parts that choose days. A weekday is (0 for Monday, which one or 0 for all)."""

    months: Numbers = ()
    week_numbers: Numbers = ()
    year_days: Numbers = ()
    month_days: Numbers = ()
    weekdays: tuple[tuple[int, int], ...] = ()
    week_start: int = 0


class Times(NamedTuple):
    hours: Numbers = ()
    minutes: Numbers = ()
    seconds: Numbers = ()


class Pattern:
    def __init__(
        self, frequency: str, interval: int, start: datetime, days: Days, times: Times, positions: Numbers
    ) -> None:
        self.frequency = frequency
        self.interval = interval
        self.start = start
        self.positions = positions
        self._unit = unit = SHORT_FREQUENCIES.get(frequency, DAY)
        self.days = _days_with_defaults(frequency, days, start)
        self.times = Times(
            times.hours or ((start.hour,) if unit > 3600 else ()),
            times.minutes or ((start.minute,) if unit > 60 else ()),
            times.seconds or ((start.second,) if unit > 1 else ()),
        )
        self.hourly = len(self.times.hours) in (0, 24) and (unit == DAY or unit * interval <= 3600)
        self._years: dict[int, _Year] = {}

    def next_wall(self, wall: int) -> int | None:
        wall = max(wall + 1, to_wall(self.start))
        today, second = divmod(wall, DAY)
        today += _FIRST_ORDINAL
        first_year = from_wall(wall).year
        for year in range(first_year, min(first_year + HORIZON_YEARS + 1, LAST_YEAR)):
            ordinals, times_of_days = self._year(year)
            at = bisect.bisect_left(ordinals, today)
            for ordinal, times in zip(ordinals[at : at + 2], times_of_days[at : at + 2], strict=True):
                if (index := bisect.bisect_left(times, second if ordinal == today else 0)) < len(times):
                    return (ordinal - _FIRST_ORDINAL) * DAY + times[index]
        return None

    def _year(self, year: int) -> _Year:
        if (found := self._years.get(year)) is None:
            days = self._short_periods(year) if self._unit < DAY else self._long_periods(year)
            found = array("i", [ordinal for ordinal, _ in days]), [times for _, times in days]
            self._years = dict([*self._years.items(), (year, found)][-_CACHED_YEARS:])
        return found

    def _short_periods(self, year: int) -> list[_Day]:
        unit, interval = self._unit, self.interval
        times = _times_by_phase(unit, interval, self.times, self.positions)

        @cache
        def in_phase(phase: int) -> Sequence[int]:
            first, end = (
                bisect.bisect_left(times, n, key=_phase(unit, interval)) for n in (phase, phase + 1)
            )
            return times if end - first == len(times) else times[first:end]

        start = to_wall(self.start) // unit
        return [
            (ordinal, today)
            for ordinal in _matching_days(self.days, year)
            if (today := in_phase((start - (ordinal - _FIRST_ORDINAL) * DAY // unit) % interval))
        ]

    def _long_periods(self, year: int) -> list[_Day]:
        times = _times_by_phase(DAY, 1, self.times, ())
        ordinals: Iterable[int] = _matching_days(self.days, year)
        if self.interval > 1:
            first = self._period(self.start.toordinal())
            ordinals = [day for day in ordinals if (self._period(day) - first) % self.interval == 0]
        if not self.positions:
            return [(ordinal, times) for ordinal in ordinals]
        if self.frequency == "DAILY":
            picked = [times[index] for index in _pick(self.positions, len(times))]
            return [(ordinal, picked) for ordinal in ordinals if picked]
        own = set(ordinals)
        if self.frequency == "WEEKLY":  # a week may lie across two years
            before, after = _matching_days(self.days, year - 1), _matching_days(self.days, year + 1)
            ordinals = [*before[-6:], *ordinals, *after[:6]]
        chosen = defaultdict(list)
        for _, group in groupby(ordinals, self._period):
            period = list(group)
            for index in _pick(self.positions, len(period) * len(times)):
                chosen[period[index // len(times)]].append(times[index % len(times)])
        return [day for day in chosen.items() if day[0] in own]

    def _period(self, ordinal: int) -> int:
        if self.frequency == "DAILY":
            return ordinal
        if self.frequency == "WEEKLY":
            return (ordinal - 1 - self.days.week_start) // 7
        day = date.fromordinal(ordinal)
        return day.year * 12 + day.month if self.frequency == "MONTHLY" else day.year


def _days_with_defaults(frequency: str, days: Days, start: datetime) -> Days:
    if not (days.week_numbers or days.year_days or days.month_days or days.weekdays):
        if frequency == "YEARLY":
            return days._replace(months=days.months or (start.month,), month_days=(start.day,))
        if frequency == "MONTHLY":
            return days._replace(month_days=(start.day,))
        if frequency == "WEEKLY":
            return days._replace(weekdays=((start.weekday(), 0),))
    if frequency == "MONTHLY" and not days.months:  # so that "the first Monday" is that of each month
        return days._replace(months=tuple(range(1, 13)))
    return days


@lru_cache(maxsize=1024)
def _matching_days(days: Days, year: int) -> Sequence[int]:
    weekdays = days.weekdays or [(day, 0) for day in range(7)]
    found: set[int] = set()
    # Given both kinds at once, dateutil would keep only the days that match both.
    for numbered in (False, True):
        if some := [rrule.weekday(day, nth or None) for day, nth in weekdays if bool(nth) == numbered]:
            one_year = rrule.rrule(
                rrule.YEARLY,
                dtstart=date(year, 1, 1),
                interval=10_000,
                wkst=days.week_start,
                bymonth=days.months or None,
                byweekno=days.week_numbers or None,
                byyearday=days.year_days or None,
                bymonthday=days.month_days or None,
                byweekday=some,
            )
            found.update(day.toordinal() for day in one_year)
    return array("i", sorted(found))


def _phase(unit: int, interval: int) -> Callable[[int], int]:
    """Two times of one day are a whole number of intervals apart if they have the same phase."""
    return lambda second: second // unit % interval


@lru_cache(maxsize=64)
def _times_by_phase(unit: int, interval: int, times: Times, positions: Numbers) -> Sequence[int]:
    """Every time of day that the rule allows, in order of phase and then of time."""
    seconds = (
        3600 * hour + 60 * minute + second
        for hour, minute, second in product(
            times.hours or range(24), times.minutes or range(60), times.seconds or range(60)
        )
    )
    if positions:
        units = [list(group) for _, group in groupby(seconds, lambda second: second // unit)]
        picks = _pick(positions, len(units[0]))  # every unit holds as many times
        seconds = (within[index] for within in units for index in picks)
    return array("i", sorted(seconds, key=_phase(unit, interval)))


def _pick(positions: Numbers, count: int) -> list[int]:
    return sorted({n - 1 if n > 0 else count + n for n in positions if abs(n) <= count})
