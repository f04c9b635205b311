"""Saving a step's exception, and rebuilding it for a replay from classes that are already imported."""

from collections.abc import Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, cast

import msgspec

from oarlock.model import codec
from oarlock.model.attempt import scrubbed
from oarlock.model.claims import MAX_MESSAGE
from oarlock.tasks.task import importable_name
from oarlock.telemetry.failures import message_of

MAX_GROUP_DEPTH = 8
# Attributes that built-in exceptions keep outside `__dict__`.
_BUILT_IN = ("errno", "strerror", "filename", "filename2", "name", "code")


class SavedError(msgspec.Struct, omit_defaults=True):
    type: str
    message: str
    # Its class and that class's bases, each as "module:qualified name".
    classes: list[str]
    args: list[Any] = []
    attributes: dict[str, Any] = {}
    # Of each attribute that is an object, its numbers, such as `response.status_code`.
    numbers: dict[str, dict[str, float | int | bool]] = {}
    members: "list[SavedError]" = []
    # The step raised nothing, but was cancelled by its task.
    cancelled: bool = False


def save(error: BaseException, depth: int = 0) -> SavedError:
    classes = [_name(kind) for kind in type(error).__mro__ if issubclass(kind, BaseException)]
    saved = SavedError(type(error).__name__, message_of(error), classes)
    if isinstance(error, BaseExceptionGroup):
        saved.members = (
            [save(each, depth + 1) for each in error.exceptions] if depth < MAX_GROUP_DEPTH else []
        )
        return saved
    saved.args = list(error.args) if _is_plain(list(error.args)) else [saved.message]
    found = {name: getattr(error, name) for name in _BUILT_IN if getattr(error, name, None) is not None}
    for name, value in (found | vars(error)).items():
        if _is_plain(value):
            saved.attributes[name] = value
        elif numbers := {k: v for k, v in getattr(value, "__dict__", {}).items() if type(v) in (int, bool)}:
            saved.numbers[name] = numbers
    return saved


def rebuild(saved: SavedError) -> Exception:
    loaded = {_name(kind): kind for kind in _subclasses(Exception)} | {_name(Exception): Exception}
    for kind in [loaded[name] for name in saved.classes if name in loaded]:
        with suppress(Exception):  # if the class cannot be made without its constructor, try its base
            return cast(Exception, _instance_of(kind, saved))
    return Exception(saved.message)


def _instance_of(kind: Any, saved: SavedError) -> Any:
    if issubclass(kind, BaseExceptionGroup):
        return kind.__new__(
            kind, saved.message.rpartition(" (")[0], [rebuild(each) for each in saved.members]
        )
    if _name(kind) == "pydantic_core._pydantic_core:ValidationError":  # which has no other constructor
        return kind.from_exception_data(saved.message, [])
    error = _filled(kind, saved)
    if _name(kind) == saved.classes[0] and message_of(error) == saved.message:
        return error
    return _filled(
        type(saved.type, (kind,), {"__str__": lambda _: saved.message, "__module__": __name__}), saved
    )


def _filled(kind: Any, saved: SavedError) -> Any:
    error = kind.__new__(kind)
    namespaces = {name: SimpleNamespace(**numbers) for name, numbers in saved.numbers.items()}
    for name, value in {"args": tuple(saved.args), **saved.attributes, **namespaces}.items():
        with suppress(AttributeError, TypeError):
            if not name.startswith("__"):
                object.__setattr__(error, name, value)
    return error


def _is_plain(value: object) -> bool:
    """Whether it is small, has no secret in it, and comes back from JSON as it is."""
    with suppress(codec.Unstorable):
        stored = codec.dump(value, MAX_MESSAGE)
        return bool(codec.peek(stored) == value) and scrubbed(stored) == stored
    return False


def _name(kind: type) -> str:
    return f"{importable_name(str(kind.__module__))}:{kind.__qualname__}"


def _subclasses(kind: type) -> Iterator[type]:
    below: list[type] = type.__subclasses__(kind)
    for each in below:
        yield each
        yield from _subclasses(each)
