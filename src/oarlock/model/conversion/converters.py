"""Converting between JSON and the values of one annotation. msgspec does it, unless only Pydantic can."""

import dataclasses
import functools
import operator
import sys
import typing
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import PurePath
from types import UnionType
from typing import Annotated, Any

import msgspec

from oarlock.model import codec
from oarlock.model.conversion import fidelity

UNDECODABLE = (msgspec.DecodeError, RecursionError)

_SUBCLASSED = (str, int, float, bytes, Decimal, list, tuple, set, frozenset, dict)
_SUBCLASSED_TIMES: dict[type, Callable[[Any, Any], Any]] = {
    datetime: lambda kind, value: kind.combine(value.date(), value.timetz(), value.tzinfo),
    date: lambda kind, value: kind.fromordinal(value.toordinal()),
    time: lambda kind, value: kind.fromisoformat(value.isoformat()),
    timedelta: lambda kind, value: kind(value.days, value.seconds, value.microseconds),
}


class Converter:
    """Raises TypeError if JSON cannot hold values of the annotation."""

    def __init__(self, annotation: Any) -> None:
        self._adapter: Any = None
        # What to give msgspec in place of the annotation.
        self.decodable = annotation
        if _has_pydantic_marks(annotation):
            self._use_pydantic(annotation)
        else:
            try:
                self.decodable = _with_unions_resolved(annotation)
            except TypeError:
                if "pydantic" not in sys.modules:
                    raise
                self._use_pydantic(annotation)  # it can do a union of models in a dataclass's field
        self.load = decoder(self.decodable)

    @property
    def serializes(self) -> bool:
        return self._adapter is not None

    def serialize(self, value: Any) -> Any:
        """The value as the annotation's own serializers, if it has any, would have it stored."""
        if self._adapter is None:
            return value
        try:
            return self._adapter.dump_python(
                value, mode="json", by_alias=True, round_trip=True, warnings=False
            )
        except ValueError as error:
            raise codec.Unstorable(str(error)) from None

    def arrives(self, given: Any, arrived: Any) -> bool:
        """Whether it is what was given, or what the annotation's validators make of that."""
        if fidelity.same(given, arrived):
            return True
        with suppress(Exception):
            return self.serializes and fidelity.same(self._adapter.validate_python(given), arrived)
        return False

    def round_trip(self, value: Any, max_bytes: int) -> tuple[str, Any]:
        """The value's JSON, and the value read back. Raises Unstorable if part of it would be lost."""
        stored = codec.dump(self.serialize(value), max_bytes)
        try:
            arrived = self.load(stored)
        except UNDECODABLE as error:
            raise codec.Unstorable(f"it does not fit the return annotation: {error}") from None
        if not self.arrives(value, arrived):
            fidelity.check_intact(value, arrived)
        return stored, arrived

    def json_schema(self, name: str, definitions: dict[str, Any]) -> dict[str, Any]:
        """Adds what it refers to to `definitions`, under names that begin with `name`."""

        def placed(schema: dict[str, Any], parts: dict[str, Any]) -> dict[str, Any]:
            definitions.update({f"{name}.{part}": _without_defaults(each) for part, each in parts.items()})
            return schema

        def of_pydantic(generate: Callable[..., dict[str, Any]]) -> dict[str, Any]:
            schema = generate(ref_template=f"#/$defs/{name}.{{model}}")
            return _without_defaults(placed(schema, schema.pop("$defs", {})))

        def of_custom(kind: Any) -> dict[str, Any]:
            is_model = codec.is_pydantic_model(kind)
            return of_pydantic(kind.model_json_schema) if is_model else {"title": kind.__name__}

        try:
            if self._adapter:
                return of_pydantic(self._adapter.json_schema)
            [schema], parts = msgspec.json.schema_components(
                [self.decodable], schema_hook=of_custom, ref_template=f"#/$defs/{name}.{{name}}"
            )
        except Exception:  # a library that cannot describe a type must not keep a worker from starting
            return {}
        return placed(schema, parts)

    def _use_pydantic(self, annotation: Any) -> None:
        import pydantic

        try:
            self._adapter = adapter = pydantic.TypeAdapter(annotation)
        except pydantic.PydanticUserError as error:
            raise TypeError(error.message) from None
        self.decodable = _decoded_by(adapter.validate_json)


def _without_defaults(schema: dict[str, Any]) -> dict[str, Any]:
    """A field's default may be a secret, or differ from one process to the next."""
    for field in schema.get("properties", {}).values():
        field.pop("default", None)
    return schema


def dump_plain(what: str, value: object, max_bytes: int) -> str:
    """For a value that has no annotation, such as a signal's. Raises an InvalidJob that names `what`."""
    with codec.refusing(what):
        return PLAIN.round_trip(value, max_bytes)[0]


def decoder(annotation: Any) -> Callable[[str | bytes | msgspec.Raw], Any]:
    return msgspec.json.Decoder(annotation, dec_hook=_from_builtin).decode


class _Custom(type):
    """The type of a stand-in annotation, whose `load` decodes in msgspec's place."""

    load: Callable[[bytes], Any]

    def __instancecheck__(cls, instance: object) -> bool:  # msgspec checks what `_from_builtin` returns
        return True


def _decoded_by(load: Callable[[bytes], Any]) -> Any:
    return _Custom("Custom", (), {"load": staticmethod(load)})


def _from_builtin(kind: Any, value: Any) -> Any:
    if isinstance(kind, _Custom):
        return kind.load(codec.to_json(value))
    if codec.is_pydantic_model(kind):
        # Through JSON, so that a strict model accepts the strings that stand for its dates and UUIDs.
        return kind.model_validate_json(codec.to_json(value))
    for base in getattr(kind, "__mro__", ()):
        if base is PurePath:
            return kind(value)
        if base in _SUBCLASSED:
            return kind(msgspec.convert(value, base))
        if base in _SUBCLASSED_TIMES:
            return _SUBCLASSED_TIMES[base](kind, msgspec.convert(value, base))
    return value


def _with_unions_resolved(annotation: Any) -> Any:
    """msgspec refuses a union whose members it cannot tell apart at a glance, so each is tried in turn."""
    try:
        decoder(annotation)
    except TypeError:
        origin, members = typing.get_origin(annotation), typing.get_args(annotation)
        if origin is Annotated or hasattr(annotation, "__value__"):
            return _with_unions_resolved(members[0] if origin is Annotated else annotation.__value__)
        if not members:
            raise
        members = tuple(each if each is ... else _with_unions_resolved(each) for each in members)
        if origin in (typing.Union, UnionType):
            return _decoded_by(functools.partial(_load_best_member, [decoder(each) for each in members]))
        return operator.getitem(origin, members)
    return annotation


def _load_best_member(decoders: list[Callable[[bytes], Any]], stored: bytes) -> Any:
    """The first member that accounts for all of the JSON, or else the first that accepts it."""
    accepted, errors = [], []
    for load in decoders:
        try:
            accepted.append(load(stored))
        except msgspec.DecodeError as error:
            errors.append(str(error))
        else:
            if msgspec.json.decode(codec.to_json(accepted[-1])) == msgspec.json.decode(stored):
                return accepted[-1]
    if not accepted:
        raise ValueError("it fits no member of the union: " + "; ".join(errors))
    return accepted[0]


def _has_pydantic_marks(annotation: Any) -> bool:
    """Whether an `Annotated` outside any model has a serializer or validator, which msgspec would ignore."""
    return "pydantic" in sys.modules and any(
        hasattr(mark, "__get_pydantic_core_schema__") or type(mark).__module__.startswith("pydantic.")
        for part in _parts(annotation, set())
        for mark in getattr(part, "__metadata__", ())
    )


def _parts(annotation: Any, seen: set[int]) -> Iterator[Any]:
    yield annotation
    inner = [annotation.__origin__] if hasattr(annotation, "__metadata__") else [*typing.get_args(annotation)]
    if id(annotation) not in seen:
        has_fields = dataclasses.is_dataclass(annotation) or any(
            hasattr(annotation, name) for name in ("__struct_fields__", "__required_keys__", "_fields")
        )
        if named := [
            getattr(annotation, name) for name in ("__value__", "__supertype__") if hasattr(annotation, name)
        ]:
            inner += named
        elif has_fields:
            inner += typing.get_type_hints(annotation, include_extras=True).values()
        if named or has_fields:
            seen.add(id(annotation))
    for each in inner:
        yield from _parts(each, seen)


PLAIN = Converter(Any)
