"""Rules that say when a schedule fires. Pure: no clock and no database."""

import re
from functools import lru_cache

from oarlock.model import checks
from oarlock.model.errors import InvalidJob
from oarlock.model.recurrence.cron import Cron
from oarlock.model.recurrence.interval import Interval, interval_text
from oarlock.model.recurrence.rule import Ending, Rule, find_zone

__all__ = ["Rule", "parse", "rule_text"]

MAX_RULE_CHARACTERS = 16_384


def rule_text(rule: object) -> str:
    """A rule as it is stored."""
    if not isinstance(rule, str):
        return interval_text(checks.duration("a rule that is not text", rule))
    if len(rule) > MAX_RULE_CHARACTERS:
        raise InvalidJob(f"the rule is longer than the limit of {MAX_RULE_CHARACTERS:,} characters")
    return rule.strip()


@lru_cache(maxsize=2048)
def parse(text: str, tz: str = "UTC", until: float | None = None) -> Rule:
    """Raises InvalidJob for a bad rule or zone, and for a rule that has no occurrence at all."""
    if until is not None:
        return Ending(parse(text, tz), until)
    zone = find_zone(tz)
    rule: Rule
    try:
        if not re.fullmatch(r"[ -~\t\r\n]+", rule_text(text)):
            raise ValueError("it must be printable ASCII, and not empty")
        if every := re.match(r"@?every\b", text, re.IGNORECASE):
            rule = Interval(text[every.end() :], zone)
        elif re.search("[:=]", text):
            from oarlock.model.recurrence.rrule import RRule

            rule = RRule(text, zone)
        else:
            rule = Cron(text, zone)
        if rule.after(0) is None:
            raise ValueError("it never fires")
    except (ValueError, OverflowError) as error:
        raise InvalidJob(f"bad rule {text!r:.120}: {error}") from None
    return rule
