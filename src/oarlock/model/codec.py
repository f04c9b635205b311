"""Values to JSON, within the limits of size and depth. `converters` decodes them to their annotations."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import PurePath
from typing import Any

import msgspec

from oarlock.model.errors import InvalidJob

MAX_DEPTH = 100
DEFAULT_MAX_BYTES = 1024 * 1024


class Unstorable(ValueError):
    """A value that JSON cannot carry. The message says why, and the caller adds which value it was."""


# How to turn an instance of a subclass, such as Django's SafeString, into one that msgspec encodes.
_AS_BASE_TYPE: dict[type, Callable[[Any], Any]] = {
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
    bytes: bytes.__bytes__,
    bytearray: bytes,
    Decimal: Decimal,
    PurePath: str,
    datetime: lambda value: datetime.combine(datetime.date(value), datetime.timetz(value)),
    date: date.isoformat,
    time: time.isoformat,
    timedelta: lambda value: timedelta.__add__(timedelta(), value),
}


def is_pydantic_model(kind: object) -> bool:
    pydantic = sys.modules.get("pydantic")
    return pydantic is not None and isinstance(kind, type) and issubclass(kind, pydantic.BaseModel)


def _to_builtin(value: Any) -> Any:
    if is_pydantic_model(type(value)):
        return value.model_dump(mode="json", by_alias=True, round_trip=True)
    for base, convert in _AS_BASE_TYPE.items():
        if isinstance(value, base):
            return convert(value)
    raise TypeError(f"JSON cannot hold an object of type {type(value).__qualname__}")


to_json = msgspec.json.Encoder(enc_hook=_to_builtin).encode
# Splits a JSON object into its fields, leaving each value as it was written.
load_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def encode(value: object) -> str:
    """JSON with none of the checks of `dump`, for Oarlock's own records."""
    return msgspec.json.encode(value).decode()


def dump(value: object, max_bytes: int) -> str:
    """The value as JSON, within the limits of size and depth. NaN and infinity are refused."""
    try:
        data = to_json(value)
    except RecursionError:
        raise Unstorable(f"it contains itself or is nested more than {MAX_DEPTH} deep") from None
    except UnicodeEncodeError:
        raise Unstorable("it contains a lone surrogate, which is not valid Unicode") from None
    except Exception as error:
        raise Unstorable(str(error)) from None
    if len(data) > max_bytes:
        raise Unstorable(f"its {len(data):,} bytes of JSON exceed the limit of {max_bytes:,}")
    text = data.decode()
    # msgspec writes NaN as null; the two searches spare most values the walk.
    if "null" in text or (len(text) > 2 * MAX_DEPTH and text.count("[") + text.count("{") > MAX_DEPTH):
        _check_tree(value)
    return text


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """Turn Unstorable into an InvalidJob that names `what`."""
    try:
        yield
    except Unstorable as error:
        raise InvalidJob(f"{what} cannot be stored: {error}") from None


def _check_tree(value: object) -> None:
    level = [msgspec.to_builtins(value, enc_hook=_to_builtin, builtin_types=[msgspec.Raw])]
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for item in level:
            if isinstance(item, dict):
                below.extend(item.values())
            elif isinstance(item, list | tuple):
                below.extend(item)
            elif isinstance(item, float) and not math.isfinite(item):
                raise Unstorable(f"JSON cannot hold the number {item}")
        if not below:
            return
        level = below
    raise Unstorable(f"it is nested more than {MAX_DEPTH} deep")


def peek(stored: str | None) -> Any:
    """Stored JSON as plain values, for display. Text that Python cannot parse is returned as it is."""
    try:
        return None if stored is None else msgspec.json.decode(stored)
    except (msgspec.DecodeError, RecursionError):
        return stored
