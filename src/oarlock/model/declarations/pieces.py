"""An option as *pieces* of its JSON text, so that SQL can fill in its templates too.

A piece is text, or a `Field` of the arguments. The SQL twins of `fill` are in 35_declarations.sql.
"""

import math
import re
import string
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from oarlock.model import codec
from oarlock.model.declarations.schemas import members
from oarlock.model.errors import InvalidJob
from oarlock.model.signature import Signature

_PLACE = re.compile(r'"\\u0001(\d+)\\u0001"|\\u0000(\d+)\\u0000')


class Field(msgspec.Struct, frozen=True, omit_defaults=True):
    """A template's field. It has no `path` if only Python could spell it, as with a format or a datetime."""

    path: tuple[str | int, ...] | None = None
    # For SQL: `path` as a JSON path, and its first step. `default` applies if the arguments lack `root`.
    json_path: str | None = None
    root: str | None = None
    default: str | None = None
    is_cost: bool = False


Pieces = dict[str, list[str | Field]]


def fill(pieces: list[str | Field], arguments: dict[str, Any]) -> str | None:
    """The option's JSON, or None if a field cannot be filled in."""
    texts = [each if isinstance(each, str) else _spelled(each, arguments) for each in pieces]
    return None if None in texts else "".join(filter(None, texts))


def _spelled(field: Field, arguments: dict[str, Any]) -> str | None:
    if not field.path or field.path[0] not in arguments:
        return field.default
    value: Any = arguments
    try:
        for step in field.path:
            value = value[step]
    except (LookupError, TypeError):
        return None
    return _as_piece(value, is_cost=field.is_cost)


def _as_piece(value: object, *, is_cost: bool) -> str | None:
    if is_cost:
        return (
            str(math.ceil(value)) if isinstance(value, int | float) and not isinstance(value, bool) else None
        )
    return None if isinstance(value, dict | list) else codec.encode(format(value))[1:-1]


def split(value: Any, signature: Signature) -> list[str | Field]:
    """No option holds a control character, so two of them mark each field's place in the JSON."""
    fields: list[Field] = []

    def marked(part: Any, *, is_cost: bool = False) -> Any:
        if isinstance(part, list | tuple):
            return [marked(each) for each in part]
        if isinstance(part, dict):
            return {name: marked(each, is_cost=name == "cost") for name, each in part.items()}
        if not isinstance(part, str):
            return part
        text, parsed = "", list(string.Formatter().parse(part))
        for literal, name, format_spec, conversion in parsed:
            text += literal
            if name is not None:
                is_plain = not (format_spec or conversion or (is_cost and (literal or len(parsed) > 1)))
                fields.append(_field(name, signature, is_cost) if is_plain else Field())
                if is_cost:
                    return f"\x01{len(fields) - 1}\x01"
                text += f"\x00{len(fields) - 1}\x00"
        return text

    parts = _PLACE.split(codec.encode(marked(value)))
    return [fields[int(each)] if n % 3 else each for n, each in enumerate(parts) if each]


def _field(name: str, signature: Signature, is_cost: bool) -> Field:
    path = tuple(int(step) if step.isdecimal() else step for step in re.findall(r"[^.\[\]]+", name))
    # `format` and JSON spell times, bytes and enums differently, so equal arguments would get two keys.
    if _is_described_as_special(signature.json_schema, path) or _is_a_time(signature, path):
        return Field()
    try:
        default = _as_piece(string.Formatter().get_field(name, (), signature.defaults)[0], is_cost=is_cost)
    except (LookupError, AttributeError, TypeError):
        default = None
    steps = [f"[{step}]" if isinstance(step, int) else f'."{step}"' for step in path]
    return Field(path, "$" + "".join(steps), "$" + steps[0], default, is_cost)


def _is_described_as_special(schema: dict[str, Any], path: Sequence[str | int]) -> bool:
    places = [schema]
    for step in path:
        parts = [
            place.get("properties", {}).get(step) or place.get("items") or place.get("additionalProperties")
            for place in places
        ]
        places = [member for part in parts for member in members(part, schema)]
    return any(
        place.get("format") in ("date-time", "time", "duration", "binary")
        or "contentEncoding" in place
        or ("enum" in place and "title" in place)
        for place in places
    )


def _is_a_time(signature: Signature, path: Sequence[str | int]) -> bool:
    """msgspec's schema for a datetime that may lack a zone is that of any string."""
    kinds = []
    with suppress(KeyError, TypeError, InvalidJob):
        kinds = _alternatives(msgspec.inspect.type_info(signature.usable_converters[str(path[0])].decodable))
    for step in path[1:]:
        parts = [field.type for kind in kinds for field in getattr(kind, "fields", ()) if field.name == step]
        parts += [
            part for kind in kinds for n, part in enumerate(getattr(kind, "item_types", ())) if n == step
        ]
        parts += [getattr(kind, name, None) for kind in kinds for name in ("item_type", "value_type")]
        kinds = [kind for part in parts for kind in _alternatives(part)]
    return any(isinstance(kind, msgspec.inspect.DateTimeType | msgspec.inspect.TimeType) for kind in kinds)


def _alternatives(kind: Any) -> list[Any]:
    if isinstance(kind, msgspec.inspect.UnionType):
        return [each for member in kind.types for each in _alternatives(member)]
    return _alternatives(kind.type) if isinstance(kind, msgspec.inspect.Metadata) else [kind]
