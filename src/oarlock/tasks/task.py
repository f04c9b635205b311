"""Tasks: functions that can be called here or enqueued to run in a worker."""

import functools
import inspect
import sys
from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, ParamSpec, Unpack, cast

from typing_extensions import TypeVar

from oarlock.client.client import Client
from oarlock.client.job import Job
from oarlock.model import checks, codec
from oarlock.model.call import Call, StepCall, StepResult
from oarlock.model.control_flow import contents_of
from oarlock.model.errors import ConfigurationError, InvalidJob
from oarlock.model.options import Options, Settings, SpecTemplate
from oarlock.model.secrets import redaction
from oarlock.model.signature import Signature
from oarlock.tasks import contexts
from oarlock.tasks.hooks import Hooks
from oarlock.telemetry.events import Events

P = ParamSpec("P")
R = TypeVar("R")
# What a plain call returns: the result or, from an `async def`, a coroutine.
Returned = TypeVar("Returned", default=R)

RetryRule = type[BaseException] | tuple[type[BaseException], ...] | Callable[[BaseException], bool]


class Binding:
    """The client and hooks of the App that a registry belongs to.

    The registry, its tasks and their `using` copies share one Binding, so it may be set after they are made.
    """

    def __init__(self) -> None:
        self.joined: Client | None = None
        self.hooks = Hooks(Events())
        self.max_payload_bytes = codec.DEFAULT_MAX_BYTES
        # The module that included the registry in an App, which an isolated process must import too.
        self.included_by: str | None = None

    @property
    def client(self) -> Client:
        if self.joined is None:
            raise ConfigurationError(
                "this task's Registry is in no App yet: call app.include(registry) first"
            )
        return self.joined

    def join(self, client: Client, hooks: Hooks) -> None:
        self.joined, self.hooks, self.max_payload_bytes = client, hooks, client._max_payload_bytes


class Task(Generic[P, R, Returned]):
    """Made by `@app.task`."""

    _signature_type = Signature
    _is_batch = False
    # For an App's copy of an included task, the binding of the Registry that declared it.
    _declared_in: Binding | None = None

    def __init__(
        self,
        app: Binding,
        function: Callable[P, Returned],
        name: str | None,
        retry_on: RetryRule | None,
        options: Mapping[str, object],
    ) -> None:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidJob(f"{function.__qualname__} is a generator, and calling it would run none of it")
        functools.update_wrapper(self, function, updated=())
        self.name = checks.name("a task's name", default_name(function) if name is None else name)
        self.function = function
        self._binding = app
        self._is_async = inspect.iscoroutinefunction(function)
        self._retries = retry_predicate(retry_on)
        self._signature = self._signature_type(self.name, function)
        self._load_result = self._signature.load_result
        self._tx: object = None
        declared = Settings().overridden(options)
        self._signature.secret = frozenset(declared.values.get("secret", ()))
        self._signature.named_by_options = frozenset(
            filter(None, map(redaction.root_of, self._signature.secret))
        )
        self._apply_settings(declared.as_templates(self._fits_in_template))

    def __repr__(self) -> str:
        return f"<Task {self.name}>"

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Returned:
        """Call the function here, with any dependencies that are not given by keyword."""
        signature = self._signature
        if not signature.dependencies:
            return self.function(*args, **kwargs)
        call = functools.partial(signature.call_by_name, **signature.by_name(args, kwargs))
        return cast(Returned, self._call_supplied(call, given=kwargs))

    def _call_supplied(self, call: Callable[..., Any], given: Container[str] = ()) -> Any:
        hooks = self._binding.hooks
        wanted = {name: each for name, each in self._signature.dependencies.items() if name not in given}
        setup = contexts.supplying(wanted, hooks.dependency_overrides)
        if self._is_async:
            return contexts.acall_within(setup, call)
        return contexts.call_within(setup, call, hooks.events.loop)

    def using(self, *, tx: object = None, **options: Unpack[Options]) -> "Task[P, R, Returned]":
        """The same task with other options. With `tx`, it enqueues inside that transaction."""
        other = object.__new__(type(self))
        other.__dict__ = vars(self).copy()
        if tx is not None:
            other._tx = tx
        if options:
            other._apply_settings(self._settings.overridden(options))
        return other

    def bind(self, /, *args: P.args, **kwargs: P.kwargs) -> Call[R]:
        if self._tx is not None:
            raise InvalidJob(
                "a bound call carries no tx: give it to the call that enqueues, such as enqueue_many"
            )
        return self._call_with(args, kwargs)

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        call = self._call_with(args, kwargs)
        return self._binding.client.enqueue_many([call], tx=self._tx)[0]

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        call = self._call_with(args, kwargs)
        return (await self._binding.client.aenqueue_many([call], tx=self._tx))[0]

    def _apply_settings(self, settings: Settings) -> None:
        if settings.values.get("executor") == "process" and not self._importable:
            raise InvalidJob(f"{self.name} must be defined at the top level of a module to run in a process")
        if (field := settings.values.get("append")) and not self._signature.accepts(field):
            raise InvalidJob(f"append names {field!r}, which is no parameter of {self.name}")
        for field in (secret := settings.values.get("secret", ())):
            if (root := redaction.root_of(field)) and not self._signature.accepts(root):
                raise InvalidJob(
                    f"secret names {root!r}, which is no parameter of {self.name}: "
                    f"for a field of that name at any depth, write '*.{root}'"
                )
        if not self._signature.secret.issubset(secret):
            settings = settings.overridden({"secret": sorted(self._signature.secret.union(secret))})
        self._settings = settings
        self._spec = SpecTemplate(settings, self.name) if settings.templates else settings.spec(self.name)

    def _fits_in_template(self, field: str) -> bool:
        if field in self._signature.secret:
            raise InvalidJob(f"{field!r} of {self.name} is secret, and would show in a key, limit or label")
        self._signature.named_by_options |= {field}
        return self._signature.accepts(field)

    @property
    def _importable(self) -> bool:
        return "<" not in self.function.__qualname__

    def _call_with(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call[R]:
        try:
            return self._call_stored(
                *self._signature.dump_call(args, kwargs, self._binding.max_payload_bytes)
            )
        except InvalidJob:
            if not any(isinstance(value, StepResult) for value in (*args, *kwargs.values())):
                raise
        arguments = self._signature.by_name(args, kwargs)
        inputs = {name: value.step for name, value in arguments.items() if isinstance(value, StepResult)}
        return self._partial_call({n: value for n, value in arguments.items() if n not in inputs}, inputs)

    def _partial_call(
        self, given: dict[str, Any], inputs: dict[str, str], later: Sequence[str] = ()
    ) -> StepCall[R]:
        """A call that lacks the arguments in `inputs` and `later`, which a workflow will supply."""
        signature, max_bytes = self._signature, self._binding.max_payload_bytes
        for name in (*given, *inputs, *later):
            if not signature.accepts(name) or name in signature.dependencies:
                raise InvalidJob(f"{self.name} has no parameter {name!r}")
        for name in sorted(signature.missing(given) - {*inputs, *later, "_index"}):
            if not signature.is_optional(name):
                raise InvalidJob(f"argument {name!r} of {self.name} is missing")
        stored = codec.encode(
            {name: signature.dump_one(name, value, max_bytes) for name, value in given.items()}
        )
        known = {
            name: value
            for name, value in (signature.defaults | given).items()
            if name not in (*inputs, *later)
        }
        call: StepCall[R] = StepCall(
            SpecTemplate(self._settings, self.name).fill(known), stored, self._load_result
        )
        call._inputs = inputs
        return call

    def _call_stored(self, stored: str, arguments: dict[str, Any]) -> Call[R]:
        if isinstance(spec := self._spec, SpecTemplate):
            spec = spec.fill(self._signature.defaults | arguments)
        if spec.append and not isinstance(arguments.get(spec.append), list | tuple):
            raise InvalidJob(f"append needs argument {spec.append!r} of {self.name} to be given, as a list")
        return Call(spec, stored, self._load_result)


def importable_name(module_name: str) -> str:
    """The name under which a module is imported, even if it is now running as a script."""
    if module_name not in ("__main__", "__mp_main__"):
        return module_name
    module = sys.modules[module_name]
    if module.__spec__ is not None:
        return module.__spec__.name
    if getattr(module, "__file__", None) is None:
        return "__main__"
    path = Path(str(module.__file__)).absolute()
    parts = [path.stem]
    while ((path := path.parent) / "__init__.py").exists():
        parts.insert(0, path.name)
    return ".".join(parts)


def default_name(function: Callable[..., Any]) -> str:
    return f"{importable_name(function.__module__)}.{function.__name__}"


def retry_predicate(rule: RetryRule | None) -> Callable[[BaseException], bool]:
    kinds = (BaseException,) if rule is None else rule if isinstance(rule, tuple) else (rule,)
    classes = tuple(kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseException))
    if len(classes) == len(kinds):
        return lambda error: (
            isinstance(error, classes) or all(isinstance(each, classes) for each in contents_of(error))
        )
    if isinstance(rule, type) or not callable(rule):
        raise checks.refuse("retry_on", "an exception class, a tuple of them, or a function", rule)
    predicate = rule
    return lambda error: all(map(predicate, contents_of(error)))
