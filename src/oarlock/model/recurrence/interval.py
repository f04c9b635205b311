"""Fixed intervals, such as `@every 1h30m`."""

import math
import re
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from oarlock.model import checks
from oarlock.model.errors import InvalidJob
from oarlock.model.recurrence.rule import DAY, LAST_YEAR, Rule

_UNITS = {"week": 7 * DAY, "day": DAY, "hour": 3600, "minute": 60, "second": 1}
_BY_LETTER = {unit[0]: seconds for unit, seconds in _UNITS.items()}
_PART = r"\s*([0-9]{1,10})\s*((?:week|day|hour|min(?:ute)?|sec(?:ond)?)s?|[wdhms])"
_END = datetime(LAST_YEAR, 1, 1, tzinfo=UTC).timestamp()


class Interval(Rule):
    """Counts elapsed time from the start of 1970, so that no restart or edit shifts it."""

    def __init__(self, period: str, zone: ZoneInfo) -> None:
        self.zone = zone
        self._seconds = parse_period(period)
        if not 1 <= self._seconds <= checks.MAX_SECONDS:
            raise ValueError("an interval must be from one second to 100 years")

    def after(self, instant: float) -> int | None:
        following = (math.floor(instant) // self._seconds + 1) * self._seconds
        return following if following < _END else None

    def explain(self) -> str:
        parts = [f"{count} {unit}{'s' * (count > 1)}" for count, unit in _split(self._seconds)]
        return "Every " + (parts[0].removeprefix("1 ") if len(parts) == 1 else " ".join(parts))


def parse_period(text: str) -> int:
    """The seconds in a length of time such as `1d2h`."""
    text = text.strip().lower()
    if not re.fullmatch(f"(?:{_PART})+", text):
        raise ValueError(
            f"{text!r:.40} is no length of time: write it like 90s or 1d2h, with s, m, h, d or w"
        )
    return sum(int(count) * _BY_LETTER[unit[0]] for count, unit in re.findall(_PART, text))


def interval_text(seconds: float) -> str:
    if seconds < 1 or seconds % 1:
        raise InvalidJob(f"an interval must be a whole number of seconds, at least 1, not {seconds:g}")
    return "@every " + "".join(f"{count}{unit[0]}" for count, unit in _split(int(seconds)))


def _split(seconds: int) -> list[tuple[int, str]]:
    parts = []
    for unit, length in _UNITS.items():
        count, seconds = divmod(seconds, length)
        if count:
            parts.append((count, unit))
    return parts
