"""Whether a value that has been through JSON is still the value that was given."""

import dataclasses
from contextlib import suppress
from datetime import datetime
from typing import Any

import msgspec

from oarlock.model import codec

# Stands for what arrives where no annotation says what to decode to.
PLAIN_JSON: Any = object()


def same(given: Any, arrived: Any) -> bool:
    """Equality, extended to values that `==` wrongly tells apart from their own copy."""
    if given == arrived:
        return True
    if isinstance(given, datetime) and isinstance(arrived, datetime):
        # In a repeated hour, == is false between any two zones.
        return datetime.isoformat(given) == datetime.isoformat(arrived)
    if any(isinstance(given, kind) and isinstance(arrived, kind) for kind in (list, tuple)):
        return len(given) == len(arrived) and all(map(same, given, arrived))
    if isinstance(given, dict) and isinstance(arrived, dict):
        return given.keys() == arrived.keys() and all(same(item, arrived[key]) for key, item in given.items())
    fields = _fields_of(given) if type(given) is type(arrived) else None
    return fields is not None and same(fields, _fields_of(arrived))


def check_intact(given: Any, arrived: Any = PLAIN_JSON) -> None:
    """Raise Unstorable if any part of the value is lost. A tuple may become a list, say."""
    if type(given) in (str, int, float, bool) or same(given, arrived):
        return
    if codec.is_pydantic_model(type(given)) and _fields_of(arrived) is None:
        arrived = _read_back(given)
    mine, theirs = _fields_of(given), _fields_of(arrived)
    if mine is not None:
        if theirs is not None and not (isinstance(given, type(arrived)) and mine.keys() <= theirs.keys()):
            raise _lost(f"a {type(given).__name__} comes back as a {type(arrived).__name__}")
        for name, value in mine.items():
            _check_field(given, name, value, PLAIN_JSON if theirs is None else theirs[name])
    elif isinstance(given, dict):
        kept = arrived if theirs is None else theirs
        if isinstance(kept, dict) and len(kept) < len(given):
            raise _lost(f"a {type(arrived).__name__} keeps only {len(kept)} of its {len(given)} fields")
        for key, value in given.items():
            check_intact(value, kept.get(key, PLAIN_JSON) if isinstance(kept, dict) else PLAIN_JSON)
    elif isinstance(given, list | tuple | set | frozenset):
        in_step = isinstance(given, list | tuple) and isinstance(arrived, list | tuple)
        for value, copy in zip(given, arrived if in_step else [PLAIN_JSON] * len(given), strict=False):
            check_intact(value, copy)
    elif hasattr(given, "get_secret_value"):
        raise _lost(f"a {type(given).__name__} is stored as asterisks")


def _check_field(record: object, name: str, given: Any, arrived: Any) -> None:
    """A model's own serializer may have masked, rounded or left out a field."""
    check_intact(given, arrived)
    is_scalar = isinstance(given, str | int | float | bytes) or arrived is None
    if arrived is not PLAIN_JSON and (is_scalar or type(given) is type(arrived)) and not same(given, arrived):
        with suppress(TypeError):
            if codec.to_json(given) == codec.to_json(arrived):
                return
        raise _lost(f"the field {name!r} of a {type(record).__name__} comes back changed")


def _read_back(model: Any) -> Any:
    for by_alias in (True, False):
        with suppress(ValueError):
            return type(model).model_validate_json(model.model_dump_json(by_alias=by_alias, round_trip=True))
    raise _lost(f"a {type(model).__name__} cannot be read back from its own JSON")


def _fields_of(value: Any) -> dict[str, Any] | None:
    """None unless it is a dataclass, a msgspec Struct or a Pydantic model."""
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(value) if codec.is_pydantic_model(type(value)) else None


def _lost(cause: str) -> codec.Unstorable:
    return codec.Unstorable(f"it would not arrive as it was given: {cause}")
