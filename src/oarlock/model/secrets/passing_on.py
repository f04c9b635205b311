"""Marking arguments as secret where a secret goes from one job to another, so that neither logs it."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from msgspec.structs import replace

from oarlock.model import codec
from oarlock.model.call import Call
from oarlock.model.graphs import WORKFLOW_TASK, Graph, Node, load_graph
from oarlock.model.records import Spec
from oarlock.model.secrets.redaction import Scrubber, names_of

T = TypeVar("T")


def to_child(call: Call[T], secrets: list[Any]) -> Call[T]:
    """The call, with each argument marked that holds one of its parent's secret values."""
    if not secrets:
        return call
    scrubber = Scrubber(secrets)
    if call._spec.task == WORKFLOW_TASK:
        return Call(call._spec, codec.encode(_to_graph(load_graph(call._args), scrubber)), call._load_result)
    return Call(
        _marked(call._spec, _holding(codec.peek(call._args), scrubber)), call._args, call._load_result
    )


def between_steps(nodes: list[Node]) -> list[Node]:
    """The steps of one workflow, marked for the secret results that they may be given."""
    declared = {node.name: names_of(node.spec.meta, ()) for node in nodes}
    # A secret field of a result can reach any later step through the context, and so is marked in all.
    fields = {
        f"*.{name.partition('.')[2]}"
        for names in declared.values()
        for name in names
        if name.startswith(("result.", "*."))
    }
    whole = {step for step, names in declared.items() if "result" in names}
    marked = []
    for node in nodes:
        names = fields | {argument for argument, step in node.inputs.items() if step in whole}
        names |= {f"_context.{step}" for step in whole.intersection(node.after)}
        if node.fan_out and node.fan_out.path and node.fan_out.path[0] in whole:
            names.add(node.fan_out.item)
        if undo := node.undo:
            given = {undo.result_as} if undo.result_as and node.name in whole else set()
            undo = replace(undo, spec=_marked(undo.spec, fields | given))
        marked.append(replace(node, spec=_marked(node.spec, names), undo=undo))
    return marked


def _to_graph(graph: Graph, scrubber: Scrubber) -> Graph:
    in_context = {f"_context.{name}" for name in _holding(_plain(graph.context), scrubber)}
    steps = []
    for node in graph.steps:
        given = node.args | ({node.fan_out.item: node.fan_out.items} if node.fan_out else {})
        spec = _marked(node.spec, in_context | _holding(_plain(given), scrubber))
        if undo := node.undo:
            undo = replace(undo, spec=_marked(undo.spec, in_context | _holding(_plain(undo.args), scrubber)))
        steps.append(
            replace(node, spec=spec, undo=undo, workflow=node.workflow and _to_graph(node.workflow, scrubber))
        )
    return replace(graph, steps=steps)


def _plain(fields: Mapping[str, Any]) -> Any:
    return codec.peek(codec.encode(fields))


def _holding(arguments: Mapping[str, Any], scrubber: Scrubber) -> set[str]:
    return {name for name, value in arguments.items() if scrubber.within(value) != value}


def _marked(spec: Spec, names: Collection[str]) -> Spec:
    return spec.with_meta(secret=sorted(names_of(spec.meta, names))) if names else spec
