"""Formatting numbers, times and values for pages. `FILTERS` gives these functions to templates."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import msgspec
from markupsafe import Markup

from oarlock.model import codec
from oarlock.model.records import LimitInfo
from oarlock.model.retry import Retry

MAX_SHOWN_CHARACTERS = 100_000

_PERIODS: dict[float, str] = {1: "a second", 60: "a minute", 3600: "an hour", 86400: "a day"}
_UNITS = [("d", 86400), ("h", 3600), ("min", 60), ("s", 1)]


def number(value: float) -> str:
    return f"{value:,.0f}"


def compact(value: float) -> str:
    for suffix, size in (("M", 1e6), ("k", 1e3)):
        if value >= size * 0.9995:
            return f"{value / size:.3g}{suffix}" if value < 999 * size else f"{value / size:,.0f}{suffix}"
    return f"{value:.3g}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def span(seconds: float) -> str:
    """A duration in its largest unit, with the next unit too if the count is under ten."""
    seconds = max(seconds, 0)
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 10:
        return f"{round(seconds, 1):g} s"
    whole = round(seconds)
    (unit, size), *smaller = [each for each in _UNITS if whole >= each[1]]
    count, rest = divmod(whole, size)
    if smaller and count < 10 and rest >= smaller[0][1]:
        return f"{count} {unit} {rest // smaller[0][1]} {smaller[0][0]}"
    return f"{count:,} {unit}"


def relative(moment: datetime, now: float) -> str:
    ahead = round(moment.timestamp() - now)
    return "just now" if ahead == 0 else f"in {span(ahead)}" if ahead > 0 else f"{span(-ahead)} ago"


def exact(moment: datetime) -> str:
    return moment.strftime("%Y-%m-%d %H:%M:%S %Z")


def local_time(text: str) -> str | None:
    """An ISO 8601 time as a datetime-local input holds it, in UTC. None if that would lose any of it."""
    try:
        moment = datetime.fromisoformat(text)
        moment = moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
    except (ValueError, OverflowError):
        return None if text else ""
    return (
        None if moment.microsecond else moment.isoformat(timespec="seconds" if moment.second else "minutes")
    )


def clip(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + ("" if text.endswith((".", "?")) else ".")


def with_code(text: str) -> Markup:
    """Turn backticks into <code> elements, and escape everything else."""
    parts = text.split("`")
    return Markup("").join(
        Markup("<code>{}</code>").format(part) if n % 2 else part for n, part in enumerate(parts)
    )


def pretty(value: Any) -> str:
    text = msgspec.json.format(msgspec.json.encode(value), indent=2).decode()
    if (excess := len(text) - MAX_SHOWN_CHARACTERS) > 0:
        return f"{text[:MAX_SHOWN_CHARACTERS]}\n… and {excess:,} more characters"
    return text


def brief(value: Any, most: int = 90) -> str:
    """A value on one line, with a dict's items as `name=value`."""
    if not isinstance(value, dict):
        return clip(codec.encode(value), most)
    pairs = [f"{name}={codec.encode(each)}" for name, each in list(value.items())[:20] if name != "_context"]
    return clip(", ".join(pairs), most)


def pause_end(until: datetime | None, now: float) -> str:
    return f"until {exact(until)} ({relative(until, now)})" if until else "until it is resumed"


def bounds(limit: LimitInfo) -> str:
    parts = ["one at a time, in order"] if limit.ordered else []
    if limit.concurrency is not None and not limit.ordered:
        parts.append(f"{limit.concurrency:,} at a time")
    if limit.rate is not None:
        period = _PERIODS.get(limit.per or 1) or f"every {span(limit.per or 1)}"
        parts.append(f"{limit.rate:,} {period}")
    return " and ".join(parts) or "no bounds of its own"


def seconds_list(delay: float | tuple[float, ...]) -> str:
    return ", ".join(f"{each:.15g}" for each in (delay if isinstance(delay, tuple) else [delay]))


def retry_policy(retry: Retry) -> str:
    if retry.attempts == 1:
        return "None"
    if listed := retry._listed_delays:
        return "After " + ", ".join(map(span, listed))
    growth = "" if retry.backoff == "fixed" else f", {retry.backoff} up to {span(retry.max_delay)}"
    return f"After {span(retry.delay)}{growth}"


FILTERS: dict[str, Callable[..., str | None]] = {
    each.__name__: each
    for each in (
        number,
        compact,
        plural,
        local_time,
        span,
        relative,
        exact,
        clip,
        sentence,
        with_code,
        pretty,
        brief,
        bounds,
        pause_end,
        retry_policy,
    )
}
