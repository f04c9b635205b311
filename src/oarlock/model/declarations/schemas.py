"""Reading the JSON Schema of a task's arguments, and checking arguments against it."""

import re
import reprlib
from typing import Any

# JSON Schema's types, as SQLite names them.
_TYPES = {
    "string": ["text"],
    "number": ["integer", "real"],
    "boolean": ["true", "false"],
    **{same: [same] for same in ("integer", "null", "array", "object")},
}


def members(part: Any, schema: dict[str, Any]) -> list[dict[str, Any]]:
    """The alternatives that a part of the schema allows."""
    if not isinstance(part, dict):
        return [{}]
    if "$ref" in part:
        return [schema.get("$defs", {}).get(part["$ref"].removeprefix("#/$defs/"), {})]
    return (
        [member for each in part["anyOf"] for member in members(each, schema)] if "anyOf" in part else [part]
    )


def types(part: dict[str, Any], schema: dict[str, Any]) -> list[str] | None:
    names = [str(member.get("type")) for member in members(part, schema)]
    return [each for name in names for each in _TYPES[name]] if _TYPES.keys() >= set(names) else None


def complaint(schema: dict[str, Any], arguments: dict[str, Any]) -> str | None:
    """Why the arguments do not fit, or None. It never quotes their values, which may be secret."""
    from jsonschema import Draft202012Validator, exceptions
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    unknown = [name for name in arguments if name not in schema["properties"] and name[:1] != "_"]
    if unknown and not schema["additionalProperties"]:
        return f"it has no parameter {reprlib.repr(unknown[0])}"
    try:
        # The empty registry keeps a `$ref` from being fetched.
        error = exceptions.best_match(
            Draft202012Validator(schema, registry=Registry()).iter_errors(arguments)
        )
    except (re.error, Unresolvable, RecursionError):  # the worker will still check them
        return None
    if error is None:
        return None
    place = reprlib.repr(".".join(map(str, error.absolute_path))) if error.absolute_path else ""
    if error.validator == "required":
        return str(error.message) + (f" of {place}" if place else "")
    return f"{place} must have {error.validator} {reprlib.repr(error.validator_value)}"
