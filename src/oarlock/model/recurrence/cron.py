"""Cron expressions: five fields, six with seconds first, or seven with the year last."""

import bisect
import copy
import re
from datetime import datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from oarlock.model.recurrence.rule import LAST_YEAR, Rule, from_wall, next_instant, to_wall

MACROS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
YEARS = range(1970, 2200)
MAX_FIELD_CHARACTERS = 256

_FIELDS = {
    "second": "0-59",
    "minute": "0-59",
    "hour": "0-23",
    "day-of-month": "1-31 or L",
    "month": "1-12 or JAN-DEC",
    "day-of-week": "0-7 or SUN-SAT",
}
_LONG_NAMES = re.compile(
    r"\b(?:(?:SUN|MON|TUES|WEDNES|THURS|FRI|SATUR)DAY|JANUARY|FEBRUARY|MARCH|APRIL|JUNE|JULY|AUGUST"
    r"|SEPTEMBER|OCTOBER|NOVEMBER|DECEMBER)\b"
)


class Cron(Rule):
    def __init__(self, text: str, zone: ZoneInfo) -> None:
        self.zone = zone
        if text.startswith("@"):
            if text.lower() not in MACROS:
                raise ValueError(f"the macros are {', '.join(MACROS)} and @every")
            text = MACROS[text.lower()]
        fields = text.split()
        if len(fields) not in (5, 6, 7):
            raise ValueError(
                f"cron has 5 fields (minute, hour, day, month, weekday), 6 with seconds first, or 7 with "
                f"the year last, but this has {len(fields)}"
            )
        self._year_field = fields.pop() if len(fields) == 7 else "*"
        self._years = None if self._year_field == "*" else _years(self._year_field)
        self.fields = read_fields(fields)

    def after(self, instant: float) -> int | None:
        return next_instant(self._next_wall, instant, self.zone, hourly=len(self.fields.hours) == 24)

    def explain(self) -> str:
        return self.fields.explain() + (f", in the years {self._year_field}" if self._years else "")

    def _next_wall(self, wall: int) -> int | None:
        # cronsim is given no zone: it treats clock changes differently with five fields and with six.
        search = copy.copy(self.fields)
        search.dt = from_wall(wall)
        while search.dt.year < LAST_YEAR and (found := next(search, None)):
            if self._years is None or found.year in self._years:
                return to_wall(found)
            if found.year > self._years[-1]:
                break
            year = self._years[bisect.bisect(self._years, found.year)]
            search.dt = datetime(year - 1, 12, 31, 23, 59, 59)  # noqa: DTZ001 - a wall time
        return None


def read_fields(fields: list[str]) -> CronSim:
    """Five or six fields, parsed. Raises ValueError, naming the field at fault."""
    given = ["0", *fields][-6:]
    if max(map(len, given)) > MAX_FIELD_CHARACTERS:
        raise ValueError(f"a field is longer than the limit of {MAX_FIELD_CHARACTERS} characters")
    spelled = ["*" if f == "?" else _LONG_NAMES.sub(lambda name: name[0][:3], f.upper()) for f in given]
    spelled[5] = re.sub(r"(?<!SUN)-SUN", "-7", spelled[5])
    try:
        return CronSim(" ".join(spelled), from_wall(0))
    except (CronSimError, TypeError, AssertionError):  # the last two are for a step after L or #
        pass
    for number, (name, values) in enumerate(_FIELDS.items()):
        try:
            CronSim(" ".join(f if n == number else "*" for n, f in enumerate(spelled)), from_wall(0))
        except (CronSimError, TypeError, AssertionError):
            raise ValueError(
                f"the {name} field is {given[number]!r}, but takes {values}, in lists, ranges and steps"
            ) from None
    raise ValueError("it never fires: none of its months has that day")


def _years(field: str) -> list[int]:
    years: set[int] = set()
    for term in field.split(","):
        match = re.fullmatch(r"(?:\*|(\d{4})(?:-(\d{4}))?)(?:/([1-9]\d{0,2}))?", term)
        if match:
            start, end, step = match.groups()
            first, last = int(start or YEARS[0]), int(end or (start if start and not step else YEARS[-1]))
        if not match or not YEARS[0] <= first <= last <= YEARS[-1]:
            raise ValueError(f"the year field is {field!r:.40}, but takes {YEARS[0]}-{YEARS[-1]}")
        years.update(range(first, last + 1, int(step or 1)))
    return sorted(years)
