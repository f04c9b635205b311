"""A task's parameters and return type, as the schema of its stored arguments and result."""

import hashlib
import reprlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from inspect import Parameter
from typing import Any

import msgspec
from msgspec.structs import asdict

from oarlock.model import codec
from oarlock.model.conversion import annotations, converters, fidelity
from oarlock.model.conversion.converters import UNDECODABLE, Converter
from oarlock.model.dependencies import Dependency, dependencies_of
from oarlock.model.errors import InvalidJob

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def dump_arguments(task: str, arguments: Mapping[str, Any], max_bytes: int) -> str:
    """Arguments as one JSON object, with no regard to any signature."""
    try:
        return codec.dump(arguments, max_bytes)
    except codec.Unstorable as whole:
        for name, value in arguments.items():
            with codec.refusing(f"argument {name!r} of {task}"):
                codec.dump([value], max_bytes)
        raise InvalidJob(f"the arguments of {task} cannot be stored: {whole}") from None


def dump_unchecked_arguments(task: str, arguments: Mapping[str, Any], max_bytes: int) -> str:
    """For arguments that need not have their annotated types, as when a task is enqueued by name."""
    stored = dump_arguments(task, arguments, max_bytes)
    for name, value in arguments.items():
        if type(value) not in (str, int):
            with codec.refusing(f"argument {name!r} of {task}"):
                fidelity.check_intact(value)
    return stored


class Signature:
    """Annotations are resolved on first use, so that they may name types defined further down."""

    # The parameters whose values no message may repeat.
    secret: frozenset[str] = frozenset()
    # The parameters that are secret or fill a template, and so come from callers and not from a decorator.
    named_by_options: frozenset[str] = frozenset()

    def __init__(self, task: str, function: Callable[..., Any]) -> None:
        self.task = task
        self._function = function
        self._signature = annotations.signature_of(function)
        self._declared: Mapping[str, Parameter] = self._signature.parameters
        kinds = {parameter.kind: parameter.name for parameter in self._declared.values()}
        # The names of `*args`, whose values are stored as one list, and of `**kwargs`.
        self._star_args, self._star_kwargs = map(kinds.get, _VARIADIC)
        # A decorator may supply any argument, so none is known to be missing until the task is called.
        self._is_wrapped = hasattr(function, "__wrapped__")
        self._converters: dict[str, Converter] = {}
        by_name = not (self._is_wrapped or self._star_args or Parameter.POSITIONAL_ONLY in kinds)
        self.call_by_name: Callable[..., Any] = function if by_name else self._call_positionally

    @cached_property
    def dependencies(self) -> dict[str, Dependency]:
        return dependencies_of(self._function)

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        """Those that a job's arguments fill by name."""
        declared = self._declared.items()
        return {
            name: p for name, p in declared if name != self._star_kwargs and name not in self.dependencies
        }

    @cached_property
    def defaults(self) -> dict[str, Any]:
        defaults = {
            name: p.default for name, p in self.parameters.items() if p.default is not Parameter.empty
        }
        return defaults | ({self._star_args: ()} if self._star_args else {})

    def accepts(self, name: str) -> bool:
        return name in self._declared or self._star_kwargs is not None

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any], skip: int = 0) -> dict[str, Any]:
        """`skip` is how many leading parameters a decorator supplies."""
        names = self._positional[skip:] if skip else self._positional
        if self._star_args and len(args) > len(names):
            names, args = [*names, self._star_args], (*args[: len(names)], args[len(names) :])
        arguments = dict(zip(names, args), **kwargs)  # noqa: B905 - the keyword doubles its cost
        if len(arguments) != len(args) + len(kwargs):
            twice = next((name for name in names[: len(args)] if name in kwargs), None)
            cause = f"multiple values for argument {twice!r}" if twice else "too many positional arguments"
            raise InvalidJob(f"{self.task}: {cause}")
        return arguments

    def dump_call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], max_bytes: int
    ) -> tuple[str, dict[str, Any]]:
        """The arguments of a call as JSON, and by name."""
        try:
            arguments = self.by_name(args, kwargs)
            stored = self.dump(arguments, max_bytes), arguments
        except InvalidJob:
            if self._is_wrapped and (shifted := self._dump_shifted(args, kwargs, max_bytes)):
                return shifted
            raise
        if self._is_wrapped and self.missing(arguments) & self.named_by_options:
            return self._dump_shifted(args, kwargs, max_bytes) or stored
        return stored

    def _dump_shifted(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], max_bytes: int
    ) -> tuple[str, dict[str, Any]] | None:
        """As `dump_call`, for a decorator that supplies the leading arguments."""
        for skip in range(1, len(self._positional) - len(args) + 1) if args else ():
            supplied, filled = self._positional[:skip], self._positional[skip : skip + len(args)]
            # Without this check, a wrong value for `order_id: int` would be taken for the unannotated
            # `session` that follows it.
            looks_mistaken = self._takes_json(supplied[-1]) and not self._takes_json(filled[-1])
            if self.named_by_options.isdisjoint(supplied) and (
                not looks_mistaken or filled[-1] in self.named_by_options
            ):
                with suppress(InvalidJob):
                    arguments = self.by_name(args, kwargs, skip)
                    if not self.missing(arguments).difference(supplied):
                        return self.dump(arguments, max_bytes), arguments
        return None

    def _takes_json(self, name: str) -> bool:
        """Whether the parameter is annotated with a type of data, which a session or a client is not."""
        schema = self.json_schema["properties"][name]
        return bool(schema.keys() - {"title"})

    def dump(self, arguments: dict[str, Any], max_bytes: int) -> str:
        """The arguments as JSON, once it is known that the task will receive equal values."""
        stored = dump_arguments(self.task, self.serialize(arguments), max_bytes)
        arrived = self.load(stored)
        if arrived != arguments:
            for name, given in arguments.items():
                if name not in arrived:
                    raise InvalidJob(f"{self.task} has no parameter {name!r}")
                self._check_arrival(name, given, arrived[name])
        return stored

    def serialize(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        """Apply the serializers that annotations name."""
        if not self._has_serializers:
            return arguments
        serialized = dict(arguments)
        for name in filter(self.accepts, arguments):
            with codec.refusing(f"argument {name!r} of {self.task}"):
                serialized[name] = self._converter(name).serialize(arguments[name])
        return serialized

    def dump_one(self, name: str, value: object, max_bytes: int) -> msgspec.Raw:
        """`dump` for a single argument."""
        with codec.refusing(f"argument {name!r} of {self.task}"):
            stored = msgspec.Raw(codec.dump(self._converter(name).serialize(value), max_bytes))
        self._check_arrival(name, value, self._load_one(name, stored))
        return stored

    def load(self, stored: str) -> dict[str, Any]:
        try:
            arguments = asdict(self._decode_all(stored))
        except UNDECODABLE:
            return self._load_each(stored)
        if self.defaults or self._is_wrapped:
            return {name: value for name, value in arguments.items() if value is not msgspec.UNSET}
        return arguments

    def missing(self, arguments: Mapping[str, Any]) -> set[str]:
        return self.parameters.keys() - self.defaults.keys() - arguments.keys()

    def lacks_a_parameter_for(self, stored: str) -> bool:
        with suppress(*UNDECODABLE):
            return not all(self.accepts(name) or name.startswith("_") for name in codec.load_fields(stored))
        return False

    @cached_property
    def json_schema(self) -> dict[str, Any]:
        """What the stored arguments must be. A parameter that JSON Schema cannot describe takes anything."""
        try:
            usable = self.usable_converters
        except InvalidJob:
            usable = {}
        definitions: dict[str, Any] = {}
        properties = {
            name: usable[name].json_schema(name, definitions) if name in usable else {}
            for name in self.parameters
        }
        return {
            "type": "object",
            "properties": properties,
            "required": [
                name for name in self.parameters if not (self.is_optional(name) or name.startswith("_"))
            ],
            # A schedule, a workflow or the HTTP protocol adds these.
            "patternProperties": {"^_": {}},
            "additionalProperties": self._star_kwargs is not None,
        } | ({"$defs": definitions} if definitions else {})

    @cached_property
    def digest(self) -> str:
        """Differs between versions of the task that take different arguments."""
        return hashlib.sha256(codec.encode(self.json_schema).encode()).hexdigest()[:12]

    def lacked_an_argument(self, error: BaseException) -> bool:
        """Whether the error says that neither the job nor a decorator supplied a parameter."""
        complaint = f"{getattr(self._function, '__qualname__', '')}() missing "
        return self._is_wrapped and type(error) is TypeError and str(error).startswith(complaint)

    def dump_result(self, result: object, max_bytes: int) -> str:
        return "null" if result is None else self._result.round_trip(result, max_bytes)[0]

    def load_result(self, stored: str) -> Any:
        try:
            return None if stored == "null" else self._result.load(stored)
        except UNDECODABLE as error:
            raise codec.Unstorable(f"it does not fit the return annotation of {self.task}: {error}") from None

    def _check_arrival(self, name: str, given: object, arrived: object) -> None:
        if not self._converter(name).arrives(given, arrived):
            raise InvalidJob(
                f"argument {name!r} of {self.task} would not arrive as it was given: this "
                f"{type(given).__name__} comes back as a different {type(arrived).__name__}. "
                "Annotate the parameter with the value's type, or pass the annotated type"
            )

    def _load_each(self, stored: str) -> dict[str, Any]:
        """The slow path of `load`: it accepts extra fields, and names the argument that does not fit."""
        try:
            fields = codec.load_fields(stored)
        except UNDECODABLE as error:
            raise InvalidJob(f"the arguments of {self.task} are not a JSON object: {error}") from None
        arguments = {}
        for name, text in fields.items():
            if name in self.dependencies:
                raise InvalidJob(f"{name!r} of {self.task} is a dependency, which the worker supplies")
            if self.accepts(name):
                arguments[name] = self._load_one(name, text)
            elif not name.startswith("_"):  # schedules, workflows and the HTTP protocol add `_` names
                raise InvalidJob(f"{self.task} has no parameter {reprlib.repr(name)}")
        if not self._is_wrapped and (missing := self.missing(arguments)):
            raise InvalidJob(f"argument {min(missing)!r} of {self.task} is missing")
        return arguments

    def _load_one(self, name: str, text: msgspec.Raw) -> Any:
        try:
            return self._converter(name).load(text)
        except UNDECODABLE as error:
            # A validator's message quotes the value, so a secret argument's is left out.
            cause = (
                " its annotation"
                if name in self.secret or any("." in each for each in self.secret)
                else f": {error}"
            )
            raise InvalidJob(f"argument {name!r} of {self.task} does not fit{cause}") from None

    def _call_positionally(self, /, **arguments: Any) -> Any:
        rest = arguments.pop(self._star_args, ()) if self._star_args else ()
        # Where a decorator supplies an argument, it is given the others as a caller would give them.
        takes_keywords, takes_positions = self._wrapper_takes
        all_by_position = rest or (takes_positions and (not takes_keywords or self.missing(arguments)))
        leading = []
        for name, parameter in self._declared.items():
            needed = parameter.kind is Parameter.POSITIONAL_ONLY or rest
            if parameter.kind > Parameter.POSITIONAL_OR_KEYWORD or not (needed or all_by_position):
                break
            if name not in arguments and not (needed and name in self.defaults):
                break
            leading.append(arguments.pop(name, parameter.default))
        return self._function(*leading, *rest, **arguments)

    @cached_property
    def _wrapper_takes(self) -> tuple[bool, bool]:
        """Whether the function that is really called takes arguments by keyword, and by position."""
        try:
            outermost = annotations.signature_of(self._function, follow_wrapped=False).parameters
        except ValueError:  # a wrapper written in C
            return True, True
        kinds = {parameter.kind for parameter in outermost.values()}
        takes_keywords = Parameter.VAR_KEYWORD in kinds or not outermost.keys().isdisjoint(self._positional)
        return takes_keywords, any(kind <= Parameter.VAR_POSITIONAL for kind in kinds)

    @cached_property
    def _positional(self) -> list[str]:
        return [name for name, p in self.parameters.items() if p.kind <= Parameter.POSITIONAL_OR_KEYWORD]

    def _resolve(self, annotation: object) -> Any:
        return annotations.resolve(annotation, self._function)

    def _converter(self, argument: str) -> Converter:
        name = argument if argument in self._declared else self._star_kwargs
        if name is None:
            return converters.PLAIN
        if name not in self._converters:
            try:
                annotation = self._resolve(self._declared[name].annotation)
                self._converters[name] = Converter(
                    tuple[annotation, ...] if name == self._star_args else annotation  # type: ignore[valid-type]
                )
            except (NameError, TypeError) as error:
                raise InvalidJob(f"the annotation of {name!r} in {self.task} is unusable: {error}") from None
        return self._converters[name]

    @cached_property
    def usable_converters(self) -> dict[str, Converter]:
        """A parameter that may be left out needs no usable annotation until it is given."""
        found = {}
        for name in filter(None, [*self.parameters, self._star_kwargs]):
            try:
                found[name] = self._converter(name)
            except InvalidJob:
                if not self.is_optional(name):
                    raise
        return found

    def is_optional(self, name: str) -> bool:
        return self._is_wrapped or name in self.defaults or name == self._star_kwargs

    @cached_property
    def _has_serializers(self) -> bool:
        return any(converter.serializes for converter in self.usable_converters.values())

    @cached_property
    def _decode_all(self) -> Callable[[str], Any]:
        fields: list[Any] = [
            (name, converter.decodable) + ((msgspec.UNSET,) if self.is_optional(name) else ())
            for name, converter in self.usable_converters.items()
            if name != self._star_kwargs
        ]
        return converters.decoder(
            msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True)
        )

    @cached_property
    def _result(self) -> Converter:
        try:
            return Converter(self._resolve(self._signature.return_annotation))
        except (NameError, TypeError):  # an unusable annotation must not fail a finished job
            return converters.PLAIN
