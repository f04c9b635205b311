"""Declaring a workflow: its steps, and the checks that come before anything is written."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import partial
from graphlib import CycleError
from itertools import islice
from typing import Any, NamedTuple, TypedDict, Unpack, get_args

import msgspec
from msgspec import Raw

from oarlock.model import checks, codec, conditions, graphs
from oarlock.model.call import Call, StepResult
from oarlock.model.checks import Duration
from oarlock.model.conversion.converters import dump_plain
from oarlock.model.errors import InvalidJob
from oarlock.model.graphs import (
    MAX_CONTEXT_BYTES,
    MAX_ITEMS,
    WORKFLOW_SPEC,
    FanOut,
    Graph,
    Node,
    OnFailure,
    Undo,
)
from oarlock.model.options import KeyWhile, OnConflict, Settings
from oarlock.model.records import Spec
from oarlock.model.secrets import passing_on
from oarlock.tasks.task import Task

MAX_STEPS = 10_000
MAX_DEPTH = 8
MIN_RETENTION_WITH_UNDO = 86400.0

Loader = Callable[[str], Any]


class Step(NamedTuple):
    """Stands for a step in the `after` or `over` of another."""

    name: str

    @property
    def result(self) -> Any:
        """As an argument of a later step's call: this step's result, or None if it has none."""
        return StepResult(self.name)


class StepOptions(TypedDict, total=False):
    after: Sequence[Step | str]
    on_failure: OnFailure
    when: conditions.Condition | None
    metadata: Mapping[str, Any] | None
    always: bool
    # A task that takes the step's result, or a call to make as it is.
    undo: Task[..., Any, Any] | Call[Any] | None


class WorkflowOptions(TypedDict, total=False):
    """The job options that have a meaning for a whole workflow. The others go on its steps."""

    tenant: str | None
    idempotency_key: str | None
    key: str | None
    on_conflict: OnConflict | None
    key_while: KeyWhile | None
    debounce: Duration | None
    max_wait: Duration | None
    throttle: Duration | None
    delay: Duration | None
    run_at: datetime | None
    expires: Duration | datetime | None
    labels: Sequence[str] | None
    retention: Duration | None
    encrypt: bool | None
    job_set: int | None


class Workflow:
    """A graph of steps. Start it with `app.start`, as often as you like."""

    def __init__(
        self,
        name: str,
        *,
        context: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
        timeout: Duration | None = None,
    ) -> None:
        self.name = checks.name("a workflow's name", name)
        self._context = codec.load_fields(_dump_fields("context", context))
        self._metadata = codec.peek(_dump_fields("metadata", metadata))
        self._timeout = None if timeout is None else checks.positive_duration("timeout", timeout)
        self._nodes: dict[str, Node] = {}
        self._inner: dict[str, Workflow] = {}
        self._loaders: dict[str, Loader] = {}

    def __repr__(self) -> str:
        return f"<Workflow {self.name}>"

    def add(
        self,
        name: str,
        call: "Call[Any] | Workflow",
        *,
        args: Mapping[str, Any] | None = None,
        **options: Unpack[StepOptions],
    ) -> Step:
        """Add a step that runs a call, or another workflow with `args` added to its context."""
        if isinstance(call, Workflow):
            step = self._add(name, WORKFLOW_SPEC, _dump_fields("args", args), options)
            self._inner[step.name] = call
            return step
        if not isinstance(call, Call):
            raise checks.refuse("a step", "a Workflow, or made by task.bind(...)", call)
        if args is not None:
            raise InvalidJob("args is for a step that is a workflow: a call has its arguments already")
        step = self._add(name, call._spec, call._args, options, inputs=getattr(call, "_inputs", {}))
        self._loaders[step.name] = call._load_result
        return step

    def map(
        self,
        name: str,
        task: Task[..., Any, Any] | Call[Any],
        *,
        over: Step | str | Iterable[Any],
        item: str | None = None,
        args: Mapping[str, Any] | None = None,
        max_items: int = MAX_ITEMS,
        **options: Unpack[StepOptions],
    ) -> Step:
        """Add a step that runs a job for each item of a list, which arrives as the argument `item`.

        `over` is a step, whose result is the list; a dotted path into the context; or the list itself.
        """
        most = checks.integer("max_items", max_items, 1, MAX_ITEMS)
        items = None if isinstance(over, Step | str) else _listed(over, most)
        if isinstance(task, Task):
            signature = task._signature
            task, item = _partial_call(task, item, args)
            items = items and [signature.dump_one(item, each, MAX_CONTEXT_BYTES) for each in items]
        elif not isinstance(task, Call) or task._spec.task == graphs.WORKFLOW_TASK:
            raise checks.refuse("what a step maps", "a task, or made by task.bind(...)", task)
        elif args is not None:
            raise InvalidJob("args is for mapping a task: a call has its arguments already")
        fan_out = FanOut(checks.name("item", "item" if item is None else item), most)
        if isinstance(over, Step):
            gathered = over.name in self._nodes and self._nodes[over.name].fan_out
            fan_out.path = [over.name, "results"] if gathered else [over.name]
            options["after"] = [*_names(options.get("after", ())), over]
        elif isinstance(over, str):
            fan_out.path = checks.key("over", over).split(".")
        else:
            fan_out.items = msgspec.json.decode(_dump("over", items), type=list[Raw])
        step = self._add(name, task._spec, task._args, options, fan_out, getattr(task, "_inputs", {}))
        self._loaders[step.name] = partial(_load_gathered, task._load_result)
        return step

    def bind(self, **options: Unpack[WorkflowOptions]) -> Call[dict[str, Any]]:
        """A call that starts this workflow wherever it is enqueued: in bulk, by a schedule, or by `spawn`."""
        for option in options:
            checks.choice("an option of a whole workflow", option, WorkflowOptions.__annotations__)
        spec = Settings().overridden(options).spec(WORKFLOW_SPEC.task)
        spec = msgspec.structs.replace(
            spec,
            queue=WORKFLOW_SPEC.queue,
            flow=f"{graphs.WORKFLOW_MARK},{spec.flow[1:]}" if spec.flow else WORKFLOW_SPEC.flow,
            dead_letter=WORKFLOW_SPEC.dead_letter,
            timeout=self._timeout,
        )
        graph = self._graph(0)
        if any(node.undo for node in graph.all_nodes()):
            # Its record must outlast the steps that are still being cancelled, as its undo starts after them.
            retention = (
                spec.retention if spec.retention is None else max(spec.retention, MIN_RETENTION_WITH_UNDO)
            )
            spec = msgspec.structs.replace(spec, retention=retention).with_meta(has_undo=True)
        specs = [each.spec for node in graph.all_nodes() for each in (node, node.undo) if each]
        if any('"encrypt":true' in (each.meta or "") for each in specs):
            spec = spec.with_meta(encrypt=True)  # the workflow's job stores its steps' arguments
        stored = codec.encode(graph)
        if len(stored) > MAX_CONTEXT_BYTES:
            raise InvalidJob(
                f"workflow {self.name!r} takes more than the limit of {MAX_CONTEXT_BYTES:,} bytes"
            )
        return Call(spec, stored, self._loader())

    def _add(
        self,
        name: str,
        spec: Spec,
        args: str,
        options: StepOptions,
        fan_out: FanOut | None = None,
        inputs: Mapping[str, str] = {},
    ) -> Step:
        name = checks.name("a step's name", name)
        for option in options:
            checks.choice("an option of a step", option, StepOptions.__annotations__)
        if name in self._nodes:
            raise InvalidJob(f"workflow {self.name!r} has two steps named {name!r}")
        if len(self._nodes) == MAX_STEPS:
            raise InvalidJob(f"workflow {self.name!r} has more than the limit of {MAX_STEPS:,} steps")
        if spec.parent_id:
            raise InvalidJob(f"step {name!r} belongs to its workflow, and cannot also join a job set")
        if spec.key is not None or spec.idempotency_key is not None:
            raise InvalidJob(
                f"step {name!r} has a key, but a step needs a job of its own: clear the key with "
                "using(key=None, idempotency_key=None), and give one to the workflow instead"
            )
        when = options.get("when")
        on_failure: Any = checks.choice("on_failure", options.get("on_failure", "halt"), get_args(OnFailure))
        self._nodes[name] = Node(
            name=name,
            spec=spec,
            args=codec.load_fields(args),
            after=_names([*_names(options.get("after", ())), *inputs.values()]),
            always=checks.boolean("always", options.get("always", False)),
            inputs=dict(inputs),
            undo=_undo(options.get("undo")),
            on_failure=on_failure,
            when=None if when is None else conditions.checked(codec.peek(_dump_fields("when", when))),
            fan_out=fan_out,
            metadata=codec.peek(_dump_fields("metadata", options.get("metadata"))),
        )
        return Step(name)

    def _graph(self, depth: int) -> Graph:
        if depth > MAX_DEPTH:
            raise InvalidJob(f"workflow {self.name!r} is nested more than the limit of {MAX_DEPTH} deep")
        if not self._nodes:
            raise InvalidJob(f"workflow {self.name!r} has no steps")
        nodes = []
        for node in self._nodes.values():
            for name in node.after:
                if name not in self._nodes:
                    raise InvalidJob(
                        f"step {node.name!r} depends on {name!r}, which is no step of {self.name!r}"
                    )
            if node.name in self._inner:
                inner = self._inner[node.name]._graph(depth + 1)
                inner.context = inner.context | node.args
                spec = msgspec.structs.replace(node.spec, timeout=inner.timeout)
                if any(each.undo for each in inner.all_nodes()):
                    spec = spec.with_meta(has_undo=True)
                node = msgspec.structs.replace(node, spec=spec, args={}, workflow=inner)
            nodes.append(node)
        declared = Graph(
            self.name, passing_on.between_steps(nodes), self._context, self._metadata, self._timeout
        )
        try:
            declared.in_order()
        except CycleError as error:
            cycle = " -> ".join(map(repr, error.args[1]))
            raise InvalidJob(f"workflow {self.name!r} has a cycle: {cycle}") from None
        return declared

    def _loader(self) -> Loader:
        return partial(_load_results, self._loaders | {n: flow._loader() for n, flow in self._inner.items()})


def _names(after: object) -> list[str]:
    if isinstance(after, str | Step) or not isinstance(after, Iterable):
        raise checks.refuse("after", "a list of steps or of their names", after)
    names = (checks.name("a step in after", each.name if isinstance(each, Step) else each) for each in after)
    return list(dict.fromkeys(names))


def _dump(what: str, value: object) -> str:
    return dump_plain(what, value, MAX_CONTEXT_BYTES)


def _fields(what: str, fields: Any) -> dict[str, Any]:
    if not isinstance(fields, Mapping | None) or not all(isinstance(name, str) for name in fields or ()):
        raise checks.refuse(what, "a mapping with strings for keys", fields)
    return dict(fields or {})


def _dump_fields(what: str, fields: object) -> str:
    return _dump(what, _fields(what, fields))


def _listed(over: object, most: int) -> list[Any]:
    if isinstance(over, bytes | Mapping) or not isinstance(over, Iterable):
        raise checks.refuse("over", "a step, a path or a list", over)
    items = list(islice(over, most + 1))
    if len(items) > most:
        raise InvalidJob(f"over has more items than the limit of {most:,}")
    return items


def _partial_call(
    task: Task[..., Any, Any], item: str | None, args: Mapping[str, Any] | None
) -> tuple[Call[Any], str]:
    """A call that lacks only the item, and the item's parameter: by default, the first not in `args`."""
    if task._tx is not None:
        raise InvalidJob("a step carries no tx: give it to app.start")
    given = _fields("args", args)
    item = (
        next((name for name in task._signature.parameters if name not in given), "item")
        if item is None
        else item
    )
    inputs = {name: given.pop(name).step for name in list(given) if isinstance(given[name], StepResult)}
    return task._partial_call(given, inputs, [item]), item


def _undo(given: object) -> Undo | None:
    if given is None:
        return None
    call, result_as = _partial_call(given, None, None) if isinstance(given, Task) else (given, None)
    if not isinstance(call, Call) or getattr(call, "_inputs", None):
        raise checks.refuse("undo", "a task that takes the step's result, or made by task.bind(...)", given)
    spec = msgspec.structs.replace(call._spec, key=None, idempotency_key=None, throttle=None, append=None)
    return Undo(spec, codec.load_fields(call._args), result_as)


def _load_results(loaders: Mapping[str, Loader], stored: str) -> dict[str, Any]:
    fields = codec.load_fields(stored)
    return {name: loaders.get(name, codec.peek)(bytes(value).decode()) for name, value in fields.items()}


def _load_gathered(load: Loader, stored: str) -> dict[str, list[Any]]:
    results = msgspec.json.decode(stored, type=dict[str, list[Raw]])["results"]
    return {"results": [load(bytes(result).decode()) for result in results]}
