"""A declared workflow as it is stored. `graph_runs` has the rules by which it advances.

A workflow is a job of the task `WORKFLOW_TASK`, whose arguments are its Graph. Its steps are its children.
"""

from collections.abc import Iterable, Iterator
from graphlib import TopologicalSorter
from typing import Any, Literal

import msgspec
from msgspec import Raw

from oarlock.model.errors import InvalidJob
from oarlock.model.limits import line_of
from oarlock.model.records import Spec

WORKFLOW_TASK = "oarlock.workflow"
# The start of a workflow's `flow` column. SQL can give any job WORKFLOW_TASK, but no option can produce
# this prefix. A job with a `flow` is also in a lane, so a hint is written whenever it becomes ready.
WORKFLOW_MARK = '{"workflow":true'
WORKFLOW_SPEC = Spec(task=WORKFLOW_TASK, queue="oarlock.workflows", flow=WORKFLOW_MARK + "}", dead_letter="")

JOB_SET_TASK = "oarlock.job_set"

MAX_ITEMS = 10_000
MAX_CONTEXT_BYTES = 16 * 1024 * 1024

OnFailure = Literal["halt", "skip", "continue"]
Context = dict[str, Raw]


class FanOut(msgspec.Struct, omit_defaults=True):
    item: str
    max_items: int = MAX_ITEMS
    # Where in the context the list is, unless it was given outright.
    path: list[str] | None = None
    items: list[Raw] | None = None


class Undo(msgspec.Struct, omit_defaults=True):
    """The job that undoes one job of a step. It gets that job's result as the argument `result_as`."""

    spec: Spec
    args: Context = {}
    result_as: str | None = None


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
    # Whether it runs whatever became of the steps in `after`.
    always: bool = False
    # The step whose result each of these arguments is.
    inputs: dict[str, str] = {}
    undo: Undo | None = None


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

    def with_dependents(self, names: Iterable[str]) -> set[str]:
        found = set(names)
        for node in self.in_order():
            if not found.isdisjoint(node.after):
                found.add(node.name)
        return found

    def all_nodes(self) -> Iterator[Node]:
        """Those of inner workflows too."""
        for node in self.steps:
            yield node
            yield from node.workflow.all_nodes() if node.workflow else ()


load_graph = msgspec.json.Decoder(Graph).decode


def as_child(spec: Spec, parent_id: int, tenant: str) -> Spec:
    """A child belongs to its parent's tenant, unless it names another."""
    if spec.parent_id:
        raise InvalidJob("a child or a step belongs to its parent, and cannot also join a job set")
    return msgspec.structs.replace(in_tenant(spec, tenant), parent_id=parent_id)


def in_tenant(spec: Spec, tenant: str) -> Spec:
    tenant = spec.tenant or tenant
    line = line_of(spec.flow, tenant)
    return msgspec.structs.replace(spec, tenant=tenant, line=line)
