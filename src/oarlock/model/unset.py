"""Dropping the options that a flag, a form field or a request left unset."""

from typing import Any


def given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
