"""An option as *pieces* of its JSON text, so that SQL can fill in its templates too.

A piece is text, or a `Field` of the arguments. The SQL twins of `fill` are in 35_declarations.sql.
"""

import math
import re
import string
from collections.abc import Mapping
from typing import Any

import msgspec

from oarlock.model import codec
from oarlock.model.declarations.schemas import members

_PLACE = re.compile(r'"\\u0001(\d+)\\u0001"|\\u0000(\d+)\\u0000')


class Field(msgspec.Struct, frozen=True, omit_defaults=True):
    """A template's field. It has no `path` if only Python could spell it, as with a format or a datetime."""

    path: tuple[str | int, ...] | None = None
    # The same as a JSON path, and that of the parameter whose `default` applies if it is not given.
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


def split(value: Any, schema: dict[str, Any], defaults: Mapping[str, Any]) -> list[str | Field]:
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
                fields.append(_field(name, schema, defaults, is_cost) if is_plain else Field())
                if is_cost:
                    return f"\x01{len(fields) - 1}\x01"
                text += f"\x00{len(fields) - 1}\x00"
        return text

    parts = _PLACE.split(codec.encode(marked(value)))
    return [fields[int(each)] if n % 3 else each for n, each in enumerate(parts) if each]


def _field(name: str, schema: dict[str, Any], defaults: Mapping[str, Any], is_cost: bool) -> Field:
    path = tuple(int(step) if step.isdecimal() else step for step in re.findall(r"[^.\[\]]+", name))
    places = [schema]
    for step in path:
        places = [
            member
            for place in places
            for member in members(place.get("properties", {}).get(step) or place.get("items") or {}, schema)
        ]
    # Python spells these otherwise than JSON does, so the same arguments would get two different keys.
    if any(
        place.get("format") in ("date-time", "time", "duration") or ("enum" in place and "title" in place)
        for place in places
    ):
        return Field()
    try:
        default = _as_piece(string.Formatter().get_field(name, (), defaults)[0], is_cost=is_cost)
    except (LookupError, AttributeError, TypeError):
        default = None
    steps = [f"[{step}]" if isinstance(step, int) else f'."{step}"' for step in path]
    return Field(path, "$" + "".join(steps), "$" + steps[0], default, is_cost)
