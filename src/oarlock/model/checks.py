"""Checks on single option values. Each returns the value as it is stored, or raises InvalidJob."""

import re
import reprlib
from collections.abc import Collection
from datetime import datetime, timedelta

from oarlock.model.errors import InvalidJob

Duration = float | timedelta

MAX_NAME_BYTES = 255
MAX_KEY_BYTES = 1024
MAX_INTEGER = 2**31 - 1
MAX_ID = 2**63 - 1
MAX_SECONDS = 100 * 365 * 86400
LATEST_TIMESTAMP = 253_370_764_800  # the start of the year 9999

_UNSTORABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def refuse(option: str, wanted: str, value: object) -> InvalidJob:
    return InvalidJob(f"{option} must be {wanted}, not {reprlib.repr(value)}")


def name(option: str, value: object, max_bytes: int = MAX_NAME_BYTES) -> str:
    if not isinstance(value, str) or not value.strip():
        raise refuse(option, "a string that is not blank", value)
    if len(value) > max_bytes or len(value.encode(errors="replace")) > max_bytes:
        raise InvalidJob(f"{option} is longer than the limit of {max_bytes} bytes")
    if _UNSTORABLE.search(value):
        raise refuse(option, "free of control characters and lone surrogates", value)
    return str.__str__(value)


def key(option: str, value: object) -> str:
    return name(option, value, MAX_KEY_BYTES)


def integer(option: str, value: object, least: int = 1, most: int = MAX_INTEGER) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise refuse(option, f"a whole number from {least} to {most}", value)
    return int(value)


def boolean(option: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise refuse(option, "True or False", value)
    return value


def number(option: str, value: object, least: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most:
        raise refuse(option, f"a number from {least} to {most}", value)
    return float(value)


def duration(option: str, value: object) -> float:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 <= seconds <= MAX_SECONDS:
        raise refuse(option, "seconds or a timedelta, from zero to 100 years", value)
    return float(seconds)


def positive_duration(option: str, value: object) -> float:
    seconds = duration(option, value)
    if seconds == 0:
        raise refuse(option, "longer than zero", value)
    return seconds


def timestamp(option: str, value: object) -> float:
    if not isinstance(value, datetime) or value.utcoffset() is None:
        raise InvalidJob(f"{option} must be a datetime with a time zone, not {value!r:.80}")
    if not 0 <= value.timestamp() < LATEST_TIMESTAMP:
        raise InvalidJob(f"{option} must lie in the years 1970 to 9998, not {value}")
    return value.timestamp()


def choice(option: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise refuse(option, "one of " + ", ".join(map(repr, choices)), value)
    return value
