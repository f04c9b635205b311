"""A task's parameters and return type, as the schema of its stored arguments and result."""

import inspect
import reprlib
import sys
import typing
from collections.abc import Callable, Mapping
from functools import cached_property
from inspect import Parameter
from types import SimpleNamespace
from typing import Any

import msgspec
from msgspec.structs import asdict

from oarlock.model import codec
from oarlock.model.errors import InvalidJob

_UNEVALUATED: dict[str, Any] = {}
if sys.version_info >= (3, 14):  # where reading a signature would evaluate its annotations
    import annotationlib

    _UNEVALUATED["annotation_format"] = annotationlib.Format.FORWARDREF

_UNDECODABLE = (msgspec.DecodeError, RecursionError)


def dump_arguments(task: str, arguments: Mapping[str, Any], max_bytes: int) -> str:
    """Arguments as one JSON object, with no regard to any signature."""
    try:
        return codec.dump(arguments, max_bytes)
    except codec.Unstorable as whole:
        for name, value in arguments.items():
            codec.dump_or_refuse(f"argument {name!r} of {task}", [value], max_bytes)
        raise InvalidJob(f"the arguments of {task} cannot be stored: {whole}") from None


def resolve_annotation(annotation: object, function: Callable[..., Any]) -> Any:
    """Evaluates it alone, so that another annotation of the function cannot make it fail."""
    namespace = getattr(inspect.unwrap(function), "__globals__", {})
    holder = SimpleNamespace(__annotations__={"value": annotation})
    return typing.get_type_hints(holder, namespace, include_extras=True)["value"]


class Signature:
    """Annotations are resolved on first use, so that they may name types defined further down."""

    # The parameters whose values no message may repeat.
    secret: frozenset[str] = frozenset()

    def __init__(self, task: str, function: Callable[..., Any]) -> None:
        self.task = task
        self._function = function
        self._signature = inspect.signature(function, **_UNEVALUATED)
        parameters = self._signature.parameters.values()
        for parameter in parameters:
            if parameter.kind is Parameter.VAR_POSITIONAL:
                raise InvalidJob(
                    f"{task} takes *{parameter.name}, but arguments are stored by name: take a list"
                )
        self.parameters = {p.name: p for p in parameters if p.kind is not Parameter.VAR_KEYWORD}
        self.defaults = {p.name: p.default for p in parameters if p.default is not Parameter.empty}
        self._rest = next((p for p in parameters if p.kind is Parameter.VAR_KEYWORD), None)
        self._positional = [p.name for p in parameters if p.kind <= Parameter.POSITIONAL_OR_KEYWORD]
        self._positional_only = [p.name for p in parameters if p.kind is Parameter.POSITIONAL_ONLY]
        self.call_by_name: Callable[..., Any] = self._call_positionally if self._positional_only else function

    def accepts(self, name: str) -> bool:
        return name in self.parameters or self._rest is not None

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        arguments = dict(zip(self._positional, args), **kwargs)  # noqa: B905 - the keyword doubles its cost
        if len(arguments) != len(args) + len(kwargs):
            try:
                self._signature.bind(*args, **kwargs)
            except TypeError as error:
                raise InvalidJob(f"{self.task}: {error}") from None
            raise InvalidJob(f"{self.task}: two arguments have the same name")
        return arguments

    def dump(self, arguments: dict[str, Any], max_bytes: int) -> str:
        """The arguments as JSON, once it is known that the task will receive equal values."""
        stored = dump_arguments(self.task, arguments, max_bytes)
        arrived = self.load(stored)
        if arrived != arguments:
            for name, given in arguments.items():
                if name not in arrived:
                    raise InvalidJob(f"{self.task} has no parameter {name!r}")
                if not codec.same(given, arrived[name]):
                    raise InvalidJob(
                        f"argument {name!r} of {self.task} would not arrive as it was given: this "
                        f"{type(given).__name__} comes back as a different {type(arrived[name]).__name__}. "
                        "Annotate the parameter with the value's type, or pass the annotated type"
                    )
        return stored

    def load(self, stored: str) -> dict[str, Any]:
        try:
            arguments = asdict(self._decode_all(stored))
        except _UNDECODABLE:
            return self._load_each(stored)
        if self.defaults:
            return {name: value for name, value in arguments.items() if value is not msgspec.UNSET}
        return arguments

    def _load_each(self, stored: str) -> dict[str, Any]:
        """The slow path of `load`: it accepts extra fields, and names the argument that does not fit."""
        try:
            fields = codec.load_fields(stored)
        except _UNDECODABLE as error:
            raise InvalidJob(f"the arguments of {self.task} are not a JSON object: {error}") from None
        arguments = {}
        for name, text in fields.items():
            parameter = self.parameters.get(name, self._rest)
            if parameter is None:
                if name.startswith("_"):  # added by a schedule, a workflow or the HTTP protocol
                    continue
                raise InvalidJob(f"{self.task} has no parameter {reprlib.repr(name)}")
            try:
                arguments[name] = self._decoders[parameter.name](text)
            except _UNDECODABLE as error:
                # A validator's message quotes the value, so a secret argument's is left out.
                cause = " its annotation" if name in self.secret else f": {error}"
                raise InvalidJob(f"argument {name!r} of {self.task} does not fit{cause}") from None
        for name in self.parameters:
            if name not in arguments and name not in self.defaults:
                raise InvalidJob(f"argument {name!r} of {self.task} is missing")
        return arguments

    def dump_result(self, result: object, max_bytes: int) -> str:
        if result is None:
            return "null"
        stored = codec.dump(result, max_bytes)
        self.load_result(stored)
        return stored

    def load_result(self, stored: str) -> Any:
        try:
            return None if stored == "null" else self._decode_result(stored)
        except _UNDECODABLE as error:
            raise codec.Unstorable(f"it does not fit the return annotation of {self.task}: {error}") from None

    def _call_positionally(self, /, **arguments: Any) -> Any:
        leading = [arguments.pop(name, self.defaults.get(name)) for name in self._positional_only]
        return self._function(*leading, **arguments)

    def _resolve(self, annotation: object) -> Any:
        return Any if annotation is Parameter.empty else resolve_annotation(annotation, self._function)

    @cached_property
    def _decoders(self) -> dict[str, Callable[[msgspec.Raw], Any]]:
        decoders: dict[str, Callable[[msgspec.Raw], Any]] = {}
        for name, parameter in self._signature.parameters.items():
            try:
                decoders[name] = codec.decoder(self._resolve(parameter.annotation))
            except (NameError, TypeError) as error:
                raise InvalidJob(f"the annotation of {name!r} in {self.task} is unusable: {error}") from None
        return decoders

    @cached_property
    def _decode_all(self) -> Callable[[str], Any]:
        fields: list[Any] = [
            (name, self._resolve(self.parameters[name].annotation))
            + ((msgspec.UNSET,) if name in self.defaults else ())
            for name in self._decoders
            if name in self.parameters
        ]
        return codec.decoder(msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True))

    @cached_property
    def _decode_result(self) -> Callable[[str], Any]:
        try:
            return codec.decoder(self._resolve(self._signature.return_annotation))
        except (NameError, TypeError):  # an unusable annotation must not fail a finished job
            return codec.decoder(Any)
