"""The rules by which a declared workflow advances. Each ending costs the same, however large the graph."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Raw

from oarlock.model import conditions
from oarlock.model.codec import encode, load_fields
from oarlock.model.graphs import MAX_CONTEXT_BYTES, Context, FanOut, Graph, Node
from oarlock.model.records import Spec

# Arguments are copied for each job, so a small workflow could otherwise expand to gigabytes.
MAX_LAUNCH_BYTES = 64 * 1024 * 1024
# A fan-out whose copies of the context would take more than this shares one copy instead.
MAX_COPIED_CONTEXT_BYTES = 256 * 1024
# With more results than this, a step reads the context when it wants it. Copies would make a chain quadratic.
MAX_COPIED_RESULTS = 64
TOO_LARGE = f"its result would take the context past the limit of {MAX_CONTEXT_BYTES:,} bytes"

_UNSUCCESSFUL = ("failed", "skipped", "cancelled")


class StepState(NamedTuple):
    """The state of a step that is no longer pending. "unmet" means that its `when` was false."""

    state: Literal["running", "completed", "failed", "skipped", "cancelled", "unmet"]
    result: str | None = None
    error: str | None = None


class Launch(NamedTuple):
    """The jobs of one step."""

    node: Node
    spec: Spec
    arguments: list[str]
    # The context, if the arguments do not carry it and it is not to be read from the steps.
    shared_context: str | None = None
    reads_context: bool = False


class Conclusion(NamedTuple):
    state: Literal["completed", "failed"]
    reason: str | None = None
    result: str = "null"
    error: str | None = None


class Run:
    """Record the steps that have ended, call `advance`, and then store `changed` and `launches`."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.step_states: dict[str, StepState] = {}
        self.changed: set[str] = set()
        self.launches: list[Launch] = []
        self.context = dict(graph.context)
        self._in_order = graph.in_order()
        self.nodes = {node.name: node for node in self._in_order}
        self._dependents = defaultdict(list)
        for place, node in enumerate(self._in_order):
            for name in node.after:
                self._dependents[name].append(place)
        self._unended_before = {node.name: len(node.after) for node in graph.steps}
        # A step that did not complete among each step's dependencies, if there is one.
        self._broken_by: dict[str, str] = {}
        # A heap of the places in `_in_order` of steps that may now be decided.
        self._decidable = [place for place, node in enumerate(self._in_order) if not node.after]
        self._counts: Counter[str] = Counter()
        self._halting: set[str] = set()
        self._results = self._launched = 0
        self._size = sum(map(len, self.context.values()))

    @property
    def is_halted(self) -> bool:
        return bool(self._halting)

    def restore(self, name: str, step: StepState) -> None:
        """Take note of a stored state."""
        earlier = self.step_states.get(name)
        if earlier and earlier.state != "running":
            return
        self._counts["running"] -= bool(earlier)
        self._counts[step.state] += 1
        self.step_states[name] = step
        if step.result:
            self.context[name] = Raw(step.result)
            self._size += len(step.result)
            self._results += 1
        if step.state == "failed" and self.nodes[name].on_failure == "halt":
            self._halting.add(name)
        for place in self._dependents[name] if step.state != "running" else ():
            dependent = self._in_order[place]
            self._unended_before[dependent.name] -= 1
            if step.state in _UNSUCCESSFUL and not dependent.always:
                self._broken_by.setdefault(dependent.name, name)
            if dependent.name in self._broken_by or not self._unended_before[dependent.name]:
                heapq.heappush(self._decidable, place)

    def complete(self, name: str, result: str) -> None:
        if inner := self.nodes[name].workflow:
            result = encode(inner.context | load_fields(result))
        if self._size + len(result) > MAX_CONTEXT_BYTES:
            self.fail(name, TOO_LARGE)
        else:
            self._set(name, StepState("completed", result))

    def fail(self, name: str, error: str, partial_result: str | None = None) -> None:
        state: Any = "skipped" if self.nodes[name].on_failure == "skip" else "failed"
        fits = partial_result and self._size + len(partial_result) <= MAX_CONTEXT_BYTES
        self._set(name, StepState(state, partial_result if fits else None, error))

    def cancel(self, name: str) -> None:
        self._set(name, StepState("cancelled"))

    def advance(self) -> Conclusion | None:
        """Decide every step that can be decided. Gives how the workflow ends, if it does."""
        self._launched = 0  # bytes of the jobs launched by this call
        if not self.is_halted:
            self._decide_steps()
        if self.is_halted:
            return self._wind_down()
        if self._counts["running"]:
            return None
        if self._counts["completed"] + self._counts["unmet"] == len(self.nodes):
            results = {node.name: self.step_states[node.name].result for node in self.graph.steps}
            return Conclusion(
                "completed", result=encode({name: Raw(each) for name, each in results.items() if each})
            )
        reason = "step_failed" if self._counts["failed"] == len(self.nodes) else "partially_failed"
        failed = next(name for name in self.nodes if self.step_states[name].state in _UNSUCCESSFUL)
        return Conclusion("failed", reason, error=self._error_of(failed))

    def _wind_down(self) -> Conclusion | None:
        """After a halt only `always` steps start, and the workflow ends when they have."""
        for launch in [each for each in self.launches if not each.node.always]:
            self.launches.remove(launch)
            self.changed.remove(launch.node.name)
            del self.step_states[launch.node.name]
            self._counts["running"] -= 1
        if self._awaits_always_step():
            for node in self._in_order:
                if not node.always and node.name not in self.step_states:
                    self.cancel(node.name)
            self._decide_steps()
        if self._awaits_always_step():
            return None
        first = next(node.name for node in self.graph.steps if node.name in self._halting)
        return Conclusion("failed", "step_failed", error=self._error_of(first))

    def _awaits_always_step(self) -> bool:
        running = StepState("running")
        return any(
            n.always and self.step_states.get(n.name, running).state == "running" for n in self._in_order
        )

    def _set(self, name: str, step: StepState) -> None:
        self.restore(name, step)
        self.changed.add(name)

    def _error_of(self, name: str) -> str:
        return f"step {name!r} failed: {self.step_states[name].error}"

    def _decide_steps(self) -> None:
        while self._decidable:
            node = self._in_order[heapq.heappop(self._decidable)]
            if node.name not in self.step_states:
                self._decide_step(node)

    def _decide_step(self, node: Node) -> None:
        if broken := self._broken_by.get(node.name):
            self._set(node.name, StepState("skipped", error=f"step {broken!r} did not complete"))
        elif node.when and not conditions.holds(node.when, self.context):
            self._set(node.name, StepState("unmet", error="condition not met"))
        elif node.fan_out:
            self._fan_out(node, node.fan_out)
        elif inner := node.workflow:
            context = inner.context | self._inputs(node) | {"_parent": Raw(encode(self.context))}
            self._launch(node, [msgspec.structs.replace(inner, context=context)])
        else:
            reads = self._results > MAX_COPIED_RESULTS
            copied = {"_context": self.context} if self.context and not reads else {}
            self._launch(node, [node.args | self._inputs(node) | copied], reads_context=reads)

    def _inputs(self, node: Node) -> Context:
        """A step that has no result gives null, and a fan-out the list of its results."""
        inputs = {}
        for argument, name in node.inputs.items():
            result = self.step_states[name].result or "null"
            is_gathered = self.nodes[name].fan_out and result != "null"
            inputs[argument] = load_fields(result)["results"] if is_gathered else Raw(result)
        return inputs

    def _fan_out(self, node: Node, fan_out: FanOut) -> None:
        items = conditions.look_up(self.context, fan_out.path) if fan_out.path else fan_out.items
        where = ".".join(fan_out.path or ())
        if not isinstance(items, list):
            self.fail(node.name, f"the context has no list at {where!r}")
        elif len(items) > fan_out.max_items:
            self.fail(node.name, f"{where!r} has {len(items)} items, over the limit of {fan_out.max_items}")
        elif not items:
            self.complete(node.name, gathered([]))
        else:
            reads = self._results > MAX_COPIED_RESULTS
            context = encode(self.context) if self.context and not reads else ""
            shared = len(context) * len(items) > MAX_COPIED_CONTEXT_BYTES
            common = (
                node.args
                | self._inputs(node)
                | ({"_context": Raw(context)} if context and not shared else {})
            )
            self._launch(
                node,
                (common | {fan_out.item: item, "_index": n} for n, item in enumerate(items)),
                {"fan_out_total": len(items)},
                context if shared else None,
                reads_context=reads,
            )

    def _launch(
        self,
        node: Node,
        payloads: Iterable[object],
        marks: Mapping[str, object] = {},
        shared_context: str | None = None,
        *,
        reads_context: bool = False,
    ) -> None:
        marks = {**marks, "shared_context": True} if shared_context or reads_context else marks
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
        self.launches.append(Launch(node, spec, arguments, shared_context, reads_context))
        self._set(node.name, StepState("running"))


def gathered(results: Iterable[str]) -> str:
    """The result of a fan-out."""
    return '{"results":[' + ",".join(results) + "]}"
