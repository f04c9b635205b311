"""Paths into a workflow's context, and the conditions that decide whether a step runs."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from oarlock.model import checks
from oarlock.model.errors import InvalidJob

Condition = Mapping[str, Any]

_FORMS = ("path", "all", "any", "not")
_ORDERINGS = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}
_OPERATORS = ("eq", "ne", "exists", "contains", "in", *_ORDERINGS)


def checked(condition: object) -> dict[str, Any]:
    """The condition without its null fields, which count as absent. Raises InvalidJob."""
    if not isinstance(condition, Mapping):
        raise checks.refuse("a condition", "a mapping, such as {'path': 'charge.paid'}", condition)
    fields = {field: value for field, value in condition.items() if value is not None}
    forms = [form for form in _FORMS if form in fields]
    if len(forms) != 1:
        raise InvalidJob("a condition needs exactly one of 'path', 'all', 'any' and 'not'")
    [form] = forms
    for field in fields:
        checks.choice("a condition's field", field, ("path", "op", "value") if form == "path" else forms)
    if form == "not":
        return {form: checked(fields[form])}
    if form != "path":
        if not isinstance(fields[form], list) or not fields[form]:
            raise checks.refuse(f"{form!r} in a condition", "a list that is not empty", fields[form])
        return {form: [checked(each) for each in fields[form]]}
    checks.key("a condition's path", fields["path"])
    op = checks.choice("a condition's op", _operator(fields), _OPERATORS)
    if op != "exists" and "value" not in fields:
        raise InvalidJob(f"a condition with op {op!r} needs a value")
    if op == "in" and not isinstance(fields["value"], list):
        raise checks.refuse("the value of op 'in'", "a list", fields["value"])
    return fields


def look_up(context: Mapping[str, msgspec.Raw], path: Sequence[str]) -> Any:
    """The value at the path, or None. Numbers index lists."""
    try:
        value = msgspec.json.decode(context.get(path[0], b"null"))
    except (msgspec.DecodeError, RecursionError):  # a producer in another language may exceed Python's JSON
        return None
    for part in path[1:]:
        if isinstance(value, dict):
            value = value.get(part)
        elif isinstance(value, list) and part.isdecimal() and int(part) < len(value):
            value = value[int(part)]
        else:
            return None
    return value


def holds(condition: Condition, context: Mapping[str, msgspec.Raw]) -> bool:
    if "all" in condition:
        return all(holds(each, context) for each in condition["all"])
    if "any" in condition:
        return any(holds(each, context) for each in condition["any"])
    if "not" in condition:
        return not holds(condition["not"], context)
    op, found = _operator(condition), look_up(context, condition["path"].split("."))
    return op == "ne" if found is None else _compare(op, found, condition.get("value"))


def _operator(condition: Condition) -> Any:
    return condition.get("op", "eq" if "value" in condition else "exists")


def _compare(op: str, found: Any, value: Any) -> bool:
    match op:
        case "exists":
            return True
        case "eq" | "ne":
            return _equal(found, value) == (op == "eq")
        case "in":
            return any(_equal(found, each) for each in value)
        case "contains" if isinstance(found, list):
            return any(_equal(each, value) for each in found)
        case "contains":
            return isinstance(found, str | dict) and isinstance(value, str) and value in found
    return _kind(found) is _kind(value) not in (list, dict) and bool(_ORDERINGS[op](found, value))


def _kind(value: object) -> type:
    return float if type(value) is int else type(value)


def _equal(one: Any, other: Any) -> bool:
    """JSON's equality, in which true is not 1."""
    if _kind(one) is not _kind(other):
        return False
    if isinstance(one, list):
        return len(one) == len(other) and all(map(_equal, one, other))
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_equal(item, other[key]) for key, item in one.items())
    return bool(one == other)
