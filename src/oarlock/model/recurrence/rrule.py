"""RFC 5545 recurrences: an RRULE line, with DTSTART, RDATE and EXDATE."""

import bisect
import calendar
import math
import re
from datetime import datetime
from itertools import islice
from typing import NamedTuple
from zoneinfo import ZoneInfo

from oarlock.model.recurrence.pattern import Days, Numbers, Pattern, Times
from oarlock.model.recurrence.rule import (
    DAY,
    LAST_YEAR,
    Rule,
    find_zone,
    from_wall,
    instant_of,
    next_instant,
    to_wall,
    wall_at,
)

MAX_COUNT = 10_000
MAX_COUNT_YEARS = 200
MAX_INTERVAL = 10_000_000
MAX_POSITIONS = 32

_UNITS = {
    "YEARLY": "year",
    "MONTHLY": "month",
    "WEEKLY": "week",
    "DAILY": "day",
    "HOURLY": "hour",
    "MINUTELY": "minute",
    "SECONDLY": "second",
}
_WEEKDAYS = ["MO", "TU", "WE", "TH", "FR", "SA", "SU"]
_RANGES = {
    "BYMONTH": (1, 12),
    "BYWEEKNO": (-53, 53),
    "BYYEARDAY": (-366, 366),
    "BYMONTHDAY": (-31, 31),
    "BYHOUR": (0, 23),
    "BYMINUTE": (0, 59),
    "BYSECOND": (0, 59),
    "BYSETPOS": (-366, 366),
    "INTERVAL": (1, MAX_INTERVAL),
    "COUNT": (1, MAX_COUNT),
}
_PARTS = {"FREQ", "UNTIL", "BYDAY", "WKST", *_RANGES}


class _Stamp(NamedTuple):
    """A date or a time as it was written. With no zone of its own, it is in the rule's."""

    wall: int
    zone: ZoneInfo | None
    whole_day: bool

    def instant(self, zone: ZoneInfo, time_of_day: int = 0) -> int:
        return instant_of(self.wall + time_of_day * self.whole_day, self.zone or zone)


class RRule(Rule):
    def __init__(self, text: str, zone: ZoneInfo) -> None:
        parts, stamps = _read_lines(text)
        self._has_start = bool(stamps["DTSTART"])
        start = stamps["DTSTART"][0] if self._has_start else _Stamp(0, None, False)
        if start.zone and start.zone.key != "UTC":
            if zone.key not in ("UTC", start.zone.key):
                raise ValueError(f"DTSTART is in {start.zone.key}, but tz is {zone.key}")
            zone = start.zone
        self.zone = zone
        first = start.wall if start.zone in (None, zone) else wall_at(start.instant(zone), zone)
        self._pattern = _pattern(parts, from_wall(first))
        self._added = sorted({stamp.instant(zone, first % DAY) for stamp in stamps["RDATE"]})
        self._left_out = {stamp.instant(zone) for stamp in stamps["EXDATE"] if not stamp.whole_day}
        self._days_left_out = {stamp.wall // DAY for stamp in stamps["EXDATE"] if stamp.whole_day}
        self._first = instant_of(first, zone)
        self._count = _number(parts, "COUNT")
        self._last: float = math.inf
        if "UNTIL" in parts:
            if self._count:
                raise ValueError("COUNT and UNTIL cannot be combined")
            self._last = _stamp("UNTIL", parts["UNTIL"], None).instant(zone, DAY - 1)
        elif self._count:
            if not self._has_start:
                raise ValueError("COUNT needs a DTSTART to count from")
            self._last = self._end_of_count(self._count)

    def after(self, instant: float) -> int | None:
        regular = self._regular_after(instant)
        while True:
            added = islice(self._added, (at := bisect.bisect(self._added, instant)), at + 1)
            if (found := min([*added, *([] if regular is None else [regular])], default=None)) is None:
                return None
            if self._days_left_out and (day := wall_at(found, self.zone) // DAY) in self._days_left_out:
                instant = max(found, instant_of((day + 1) * DAY, self.zone) - 1)
            elif found in self._left_out:
                instant = found
            else:
                return found
            if regular is not None and regular <= instant:
                regular = self._regular_after(instant)

    def explain(self) -> str:
        words = [_in_words(self._pattern)]
        if self._has_start:
            words.append(f"from {self._pattern.start}")
        if self._count:
            words.append("once" if self._count == 1 else f"{self._count} times")
        elif self._last < math.inf:
            words.append(f"until {from_wall(wall_at(int(self._last), self.zone))}")
        left_out = len(self._left_out) + len(self._days_left_out)
        for count, how in ((len(self._added), "added"), (left_out, "left out")):
            if count:
                words.append(f"with {count} date{'s' * (count > 1)} {how}")
        return ", ".join(words)

    def _regular_after(self, instant: float) -> int | None:
        if instant >= self._last:
            return None
        instant = max(instant, self._first - 1)
        found = next_instant(self._pattern.next_wall, instant, self.zone, hourly=self._pattern.hourly)
        return found if found is not None and found <= self._last else None

    def _end_of_count(self, count: int) -> int:
        last = self._first - 1
        for _ in range(count):
            if (found := self._regular_after(last)) is None:
                break
            if (last := found) > self._first + MAX_COUNT_YEARS * 366 * DAY:
                raise ValueError(f"COUNT reaches more than {MAX_COUNT_YEARS} years ahead: leave it out")
        return last


def _read_lines(text: str) -> tuple[dict[str, str], dict[str, list[_Stamp]]]:
    rules = []
    stamps: dict[str, list[_Stamp]] = {"DTSTART": [], "RDATE": [], "EXDATE": []}
    # A line that starts with a space continues the last, unless it is only an indented property.
    unfolded = re.sub(r"(?i)\r?\n[ \t](?![ \t]*(?:DTSTART|RRULE|RDATE|EXDATE|EXRULE)[;:])", "", text)
    for line in unfolded.split():
        head, _, value = line.rpartition(":")
        name, *parameters = (head or "RRULE").split(";")
        if name.upper() == "RRULE":
            rules.append(value.upper())
        elif (name := name.upper()) in stamps:
            zone = _zone_parameter(name, parameters)
            stamps[name] += [_stamp(name, each, zone) for each in value.split(",")]
        else:
            raise ValueError(f"{name!r:.40} is none of RRULE, DTSTART, RDATE and EXDATE")
    if len(rules) != 1 or len(stamps["DTSTART"]) > 1:
        raise ValueError("it must have one RRULE, with no spaces in it, and at most one DTSTART")
    parts: dict[str, str] = {}
    for part in rules[0].strip(";").split(";"):
        name, _, value = part.partition("=")
        if name not in _PARTS:
            raise ValueError(f"{name!r:.40} is no part of an RRULE")
        if name in parts:
            raise ValueError(f"{name} is given twice")
        parts[name] = value
    return parts, stamps


def _zone_parameter(name: str, parameters: list[str]) -> ZoneInfo | None:
    zone = None
    for parameter in parameters:
        if parameter.upper().startswith("TZID="):
            zone = find_zone(parameter[5:].strip('"'))
        elif parameter.upper() not in ("VALUE=DATE", "VALUE=DATE-TIME"):
            raise ValueError(f"{name} takes TZID, VALUE=DATE or VALUE=DATE-TIME, not {parameter!r:.40}")
    return zone


def _stamp(name: str, text: str, zone: ZoneInfo | None) -> _Stamp:
    try:
        if match := re.fullmatch(r"(\d{8}(T\d{6})?)(?(2)(Z)?)", text.upper()):
            naive = datetime.fromisoformat(match[1])
            if 1900 <= naive.year < LAST_YEAR:
                return _Stamp(to_wall(naive), ZoneInfo("UTC") if match[3] else zone, not match[2])
    except ValueError:
        pass
    raise ValueError(
        f"{name} must be a time from 1900 on, like 20300131T090000 or 20300131, not {text!r:.40}"
    )


def _numbers(parts: dict[str, str], name: str) -> Numbers:
    if name not in parts:
        return ()
    least, most = _RANGES[name]
    texts = parts[name].split(",")
    if all(re.fullmatch(r"[+-]?\d{1,9}", text) for text in texts):
        numbers = sorted({int(text) for text in texts})
        if least <= numbers[0] and numbers[-1] <= most and not (least < 0 and 0 in numbers):
            return tuple(numbers)
    but = " except 0" if least < 0 else ""
    raise ValueError(f"{name} takes {least} to {most}{but}, not {parts[name]!r:.40}")


def _number(parts: dict[str, str], name: str) -> int | None:
    if len(numbers := _numbers(parts, name)) > 1:
        raise ValueError(f"{name} takes one number")
    return numbers[0] if numbers else None


def _weekdays(parts: dict[str, str]) -> tuple[tuple[int, int], ...]:
    most = {"MONTHLY": 5, "YEARLY": 5 if "BYMONTH" in parts else 53}.get(parts["FREQ"], 0)
    weekdays = set()
    for text in parts["BYDAY"].split(",") if "BYDAY" in parts else ():
        if not (match := re.fullmatch(rf"([+-]?[1-9]\d?)?({'|'.join(_WEEKDAYS)})", text)):
            raise ValueError(f"BYDAY takes days such as MO, 2TU or -1FR, not {text!r:.40}")
        if abs(nth := int(match[1] or 0)) > most:
            raise ValueError(f"BYDAY={text} has no meaning with this FREQ")
        weekdays.add((_WEEKDAYS.index(match[2]), nth))
    return tuple(sorted(weekdays))


def _pattern(parts: dict[str, str], start: datetime) -> Pattern:
    if parts.get("FREQ") not in _UNITS:
        raise ValueError(f"FREQ must be one of {', '.join(_UNITS)}")
    if (week_start := parts.get("WKST", "MO")) not in _WEEKDAYS:
        raise ValueError(f"WKST must be one of {', '.join(_WEEKDAYS)}")
    if "BYWEEKNO" in parts and parts["FREQ"] != "YEARLY":
        raise ValueError("BYWEEKNO needs FREQ=YEARLY")
    if len(positions := _numbers(parts, "BYSETPOS")) > MAX_POSITIONS:
        raise ValueError(f"BYSETPOS takes at most {MAX_POSITIONS} positions")
    days = Days(
        _numbers(parts, "BYMONTH"),
        _numbers(parts, "BYWEEKNO"),
        _numbers(parts, "BYYEARDAY"),
        _numbers(parts, "BYMONTHDAY"),
        _weekdays(parts),
        _WEEKDAYS.index(week_start),
    )
    times = Times(*(_numbers(parts, name) for name in ("BYHOUR", "BYMINUTE", "BYSECOND")))
    return Pattern(parts["FREQ"], _number(parts, "INTERVAL") or 1, start, days, times, positions)


def _in_words(pattern: Pattern) -> str:
    unit, days, times = _UNITS[pattern.frequency], pattern.days, pattern.times
    words = [f"Every {unit}" if pattern.interval == 1 else f"Every {pattern.interval} {unit}s"]
    if 0 < len(days.months) < 12:
        words.append("in " + _listed([calendar.month_name[month] for month in days.months]))
    for numbers, phrase in (
        (days.week_numbers, "in the {} week"),
        (days.year_days, "on the {} day of the year"),
        (days.month_days, "on the {} day of the month"),
    ):
        if numbers:
            words.append(phrase.format(_ordinals(numbers)))
    if days.weekdays:
        names = [(f"the {_ordinals((n,))} " if n else "") + calendar.day_name[d] for d, n in days.weekdays]
        words.append("on " + _listed(names))
    if all(times) and math.prod(map(len, times)) <= 6:
        clock = [f"{h:02}:{m:02}:{s:02}" for h in times.hours for m in times.minutes for s in times.seconds]
        words.append("at " + _listed([time.removesuffix(":00") for time in clock]))
    else:
        for numbers, name in zip(times, ("in hour", "at minute", "at second"), strict=True):
            if numbers and (numbers, name) != ((0,), "at second"):
                words.append(f"{name} {_listed(list(map(str, numbers)))}")
    only = (
        f", but only the {_ordinals(pattern.positions)} of those in each {unit}" if pattern.positions else ""
    )
    return " ".join(words) + only


def _ordinals(numbers: Numbers) -> str:
    def ordinal(n: int) -> str:
        if n < 0:
            return "last" if n == -1 else f"{ordinal(-n)} to last"
        return f"{n}{'th' if 11 <= n % 100 <= 13 else {1: 'st', 2: 'nd', 3: 'rd'}.get(n % 10, 'th')}"

    return _listed([ordinal(n) for n in sorted(numbers, key=lambda n: (n < 0, n))])


def _listed(items: list[str]) -> str:
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"
