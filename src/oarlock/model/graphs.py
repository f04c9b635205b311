"""A declared workflow as it is stored, and the rules by which it advances. Nothing here does I/O.

A workflow is a job of the task `WORKFLOW_TASK`, whose arguments are its Graph. Its steps are its children.
"""

from collections.abc import Iterable, Mapping
from graphlib import TopologicalSorter
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Raw

from oarlock.model import conditions
from oarlock.model.codec import encode, load_fields
from oarlock.model.limits import line_of
from oarlock.model.records import Spec

WORKFLOW_TASK = "oarlock.workflow"
# The start of a workflow's `flow` column. SQL can give any job WORKFLOW_TASK, but no option can produce
# this prefix. A job with a `flow` is also in a lane, so a hint is written whenever it becomes ready.
WORKFLOW_MARK = '{"workflow":true'
WORKFLOW_SPEC = Spec(task=WORKFLOW_TASK, queue="oarlock.workflows", flow=WORKFLOW_MARK + "}", dead_letter="")

MAX_ITEMS = 10_000
MAX_CONTEXT_BYTES = 16 * 1024 * 1024
# Arguments are copied for each job, so a small workflow could otherwise expand to gigabytes.
MAX_LAUNCH_BYTES = 64 * 1024 * 1024
# A fan-out whose copies of the context would take more than this shares one copy instead.
MAX_COPIED_CONTEXT_BYTES = 256 * 1024
TOO_LARGE = f"its result would take the context past the limit of {MAX_CONTEXT_BYTES:,} bytes"

OnFailure = Literal["halt", "skip", "continue"]
Context = dict[str, Raw]


class FanOut(msgspec.Struct, omit_defaults=True):
    item: str
    max_items: int = MAX_ITEMS
    # Where in the context the list is, unless it was given outright.
    path: list[str] | None = None
    items: list[Raw] | None = None


class Node(msgspec.Struct, omit_defaults=True):
    """One step: a job, a job for each item of a list, or another workflow."""

    name: str
    spec: Spec
    args: Context = {}
    after: list[str] = []
    on_failure: OnFailure = "halt"
    when: dict[str, Any] | None = None
    fan_out: FanOut | None = None
    workflow: "Graph | None" = None
    metadata: dict[str, Any] = {}


class Graph(msgspec.Struct, omit_defaults=True):
    name: str
    steps: list[Node]
    context: Context = {}
    metadata: dict[str, Any] = {}
    timeout: float | None = None

    def in_order(self) -> list[Node]:
        """Each step after those it depends on. Raises graphlib.CycleError."""
        nodes = {node.name: node for node in self.steps}
        order = TopologicalSorter({node.name: node.after for node in self.steps}).static_order()
        return [nodes[name] for name in order]


load_graph = msgspec.json.Decoder(Graph).decode


class StepState(NamedTuple):
    """The state of a step that is no longer pending. "unmet" means that its `when` was false."""

    state: Literal["running", "completed", "failed", "skipped", "unmet"]
    result: str | None = None
    error: str | None = None


class Launch(NamedTuple):
    """The jobs of one step."""

    node: Node
    spec: Spec
    arguments: list[str]
    # The context, if the arguments do not carry it.
    shared_context: str | None = None


class Conclusion(NamedTuple):
    state: Literal["completed", "failed"]
    reason: str | None = None
    result: str = "null"
    error: str | None = None


def results_of(graph: Graph, step_states: Mapping[str, StepState]) -> Context:
    found = ((node.name, step_states.get(node.name)) for node in graph.steps)
    return {name: Raw(step.result) for name, step in found if step and step.result}


def as_child(spec: Spec, parent_id: int, tenant: str) -> Spec:
    """A child belongs to its parent's tenant, unless it names another."""
    tenant = spec.tenant or tenant
    line = line_of(spec.flow, tenant)
    return msgspec.structs.replace(spec, parent_id=parent_id, tenant=tenant, line=line)


class Run:
    """One advance of a workflow: record the steps that ended, and decide which to launch next."""

    def __init__(self, graph: Graph, step_states: Mapping[str, StepState]) -> None:
        self.graph = graph
        self.step_states = dict(step_states)
        self.changed: set[str] = set()
        self.launches: list[Launch] = []
        self.nodes = {node.name: node for node in graph.steps}
        self._context = graph.context | results_of(graph, step_states)
        self._launched = 0
        self._size = sum(map(len, self._context.values()))

    def complete(self, name: str, result: str) -> None:
        if inner := self.nodes[name].workflow:
            result = encode(inner.context | load_fields(result))
        value = Raw(result)
        if self._size + len(value) > MAX_CONTEXT_BYTES:
            self.fail(name, TOO_LARGE)
        else:
            self._size += len(value)
            self._context[name] = value
            self._set(name, StepState("completed", result))

    def fail(self, name: str, error: str) -> None:
        state: Any = "skipped" if self.nodes[name].on_failure == "skip" else "failed"
        self._set(name, StepState(state, error=error))

    def advance(self) -> Conclusion | None:
        """Decide every step that can be decided. Gives how the workflow ends, if it does."""
        if not self._halting():
            for node in self.graph.in_order():
                if node.name not in self.step_states:
                    self._decide_step(node)
        if halting := self._halting():
            for launch in self.launches:
                self.changed.remove(launch.node.name)
            self.launches = []
            return Conclusion("failed", "step_failed", error=self._error_of(halting))
        states = {step.state for step in self.step_states.values()}
        if "running" in states:
            return None
        if states <= {"completed", "unmet"}:
            return Conclusion("completed", result=encode(results_of(self.graph, self.step_states)))
        reason = "step_failed" if states == {"failed"} else "partially_failed"
        failed_steps = [n for n in self.graph.in_order() if self._state(n.name) in ("failed", "skipped")]
        return Conclusion("failed", reason, error=self._error_of(failed_steps))

    def _set(self, name: str, step: StepState) -> None:
        self.step_states[name] = step
        self.changed.add(name)

    def _state(self, name: str) -> str:
        return self.step_states[name].state if name in self.step_states else "pending"

    def _halting(self) -> list[Node]:
        return [n for n in self.graph.steps if n.on_failure == "halt" and self._state(n.name) == "failed"]

    def _error_of(self, failed_steps: list[Node]) -> str:
        return f"step {failed_steps[0].name!r} failed: {self.step_states[failed_steps[0].name].error}"

    def _decide_step(self, node: Node) -> None:
        if broken := [name for name in node.after if self._state(name) in ("failed", "skipped")]:
            self._set(node.name, StepState("skipped", error=f"step {broken[0]!r} did not complete"))
        elif any(self._state(name) in ("pending", "running") for name in node.after):
            return
        elif node.when and not conditions.holds(node.when, self._context):
            self._set(node.name, StepState("unmet", error="condition not met"))
        elif node.fan_out:
            self._fan_out(node, node.fan_out)
        elif inner := node.workflow:
            context = inner.context | {"_parent": Raw(encode(self._context))}
            self._launch(node, [msgspec.structs.replace(inner, context=context)])
        else:
            self._launch(node, [node.args | ({"_context": self._context} if self._context else {})])

    def _fan_out(self, node: Node, fan_out: FanOut) -> None:
        items = conditions.look_up(self._context, fan_out.path) if fan_out.path else fan_out.items
        where = ".".join(fan_out.path or ())
        if not isinstance(items, list):
            self.fail(node.name, f"the context has no list at {where!r}")
        elif len(items) > fan_out.max_items:
            self.fail(node.name, f"{where!r} has {len(items)} items, over the limit of {fan_out.max_items}")
        elif not items:
            self.complete(node.name, gathered([]))
        else:
            context = encode(self._context)
            shared = self._context and len(context) * len(items) > MAX_COPIED_CONTEXT_BYTES
            common = node.args | ({"_context": Raw(context)} if self._context and not shared else {})
            self._launch(
                node,
                (common | {fan_out.item: item, "_index": n} for n, item in enumerate(items)),
                {"fan_out_total": len(items)} | ({"shared_context": True} if shared else {}),
                context if shared else None,
            )

    def _launch(
        self,
        node: Node,
        payloads: Iterable[object],
        marks: Mapping[str, object] = {},
        shared_context: str | None = None,
    ) -> None:
        metadata = {"metadata": node.metadata} if node.metadata else {}
        spec = node.spec.with_meta(workflow_step=node.name, **marks, **metadata)
        arguments, size = [], self._launched
        for payload in payloads:
            arguments.append(encode(payload))
            size += len(arguments[-1]) + len(spec.meta or "")
            if size > MAX_LAUNCH_BYTES:
                self.fail(node.name, f"the jobs starting at once would take over {MAX_LAUNCH_BYTES:,} bytes")
                return
        self._launched = size
        self.launches.append(Launch(node, spec, arguments, shared_context))
        self._set(node.name, StepState("running"))


def gathered(results: Iterable[str]) -> str:
    """The result of a fan-out."""
    return '{"results":[' + ",".join(results) + "]}"
