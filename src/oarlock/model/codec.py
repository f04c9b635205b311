"""Values to JSON and back, following type annotations."""

import dataclasses
import math
import sys
from collections.abc import Callable
from datetime import datetime
from pathlib import PurePath
from typing import Any

import msgspec

from oarlock.model.errors import InvalidJob

MAX_DEPTH = 100
DEFAULT_MAX_BYTES = 1024 * 1024


class Unstorable(ValueError):
    """A value that JSON cannot carry. The message says why, and the caller adds which value it was."""


def _is_pydantic_model(kind: object) -> bool:
    pydantic = sys.modules.get("pydantic")
    return pydantic is not None and isinstance(kind, type) and issubclass(kind, pydantic.BaseModel)


def _to_builtin(value: Any) -> Any:
    if _is_pydantic_model(type(value)):
        return value.model_dump(mode="json", by_alias=True, round_trip=True)
    if isinstance(value, PurePath):
        return str(value)
    raise TypeError(f"JSON cannot hold an object of type {type(value).__qualname__}")


def _from_builtin(kind: Any, value: Any) -> Any:
    if _is_pydantic_model(kind):
        # Through JSON, so that a strict model accepts the strings that stand for its dates and UUIDs.
        return kind.model_validate_json(msgspec.json.encode(value))
    if isinstance(kind, type) and issubclass(kind, PurePath):
        return kind(value)
    return value


_encode = msgspec.json.Encoder(enc_hook=_to_builtin).encode
# Splits a JSON object into its fields, leaving each value as it was written.
load_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def encode(value: object) -> str:
    """JSON with none of the checks of `dump`, for Oarlock's own records."""
    return msgspec.json.encode(value).decode()


def decoder(annotation: Any) -> Callable[[str | bytes | msgspec.Raw], Any]:
    """A function from JSON text to a value of this type. Raises TypeError if JSON has no such type."""
    return msgspec.json.Decoder(annotation, dec_hook=_from_builtin).decode


def dump(value: object, max_bytes: int) -> str:
    """The value as JSON, within the limits of size and depth. NaN and infinity are refused."""
    try:
        data = _encode(value)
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


def dump_or_refuse(what: str, value: object, max_bytes: int) -> str:
    """Like `dump`, but raises an InvalidJob that names `what`."""
    try:
        return dump(value, max_bytes)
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


def same(given: Any, arrived: Any) -> bool:
    """Equality, extended to values that `==` wrongly tells apart from their own copy."""
    if given == arrived:
        return True
    if type(given) is not type(arrived):
        return False
    if isinstance(given, datetime):  # in a repeated hour, == is false between any two zones
        return given.isoformat() == str(arrived.isoformat())
    if isinstance(given, list | tuple):
        return len(given) == len(arrived) and all(map(same, given, arrived))
    if isinstance(given, dict):
        return given.keys() == arrived.keys() and all(same(item, arrived[key]) for key, item in given.items())
    if isinstance(given, msgspec.Struct):
        return same(msgspec.structs.astuple(given), msgspec.structs.astuple(arrived))
    if dataclasses.is_dataclass(given):
        names = [field.name for field in dataclasses.fields(given)]
        return all(same(getattr(given, name), getattr(arrived, name)) for name in names)
    return _is_pydantic_model(type(given)) and same(dict(given), dict(arrived))
