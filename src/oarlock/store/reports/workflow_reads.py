"""Reading workflows by the page, and watching them for changes."""

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

from oarlock.model.graphs import Graph, load_graph
from oarlock.store.database.operation import Op, query
from oarlock.store.jobs.remote_leases import standings
from oarlock.store.jobs.selection import Selection
from oarlock.store.reports.pagination import ALL_JOBS, Window, page
from oarlock.store.workflows import graph_reads
from oarlock.store.workflows.graph_reads import WorkflowInfo


class WorkflowRow(NamedTuple):
    info: WorkflowInfo
    graph: Graph
    # By the name of each step that has begun.
    first_jobs: dict[str, int | None]


def workflows(selection: Selection, window: Window) -> Op[tuple[list[WorkflowRow], int | None]]:
    found, total = yield from page(ALL_JOBS, "id, args", selection, window)
    if not (stored := dict(found)):
        return [], total
    chosen = graph_reads.selecting({}, *stored)
    infos = yield from graph_reads.page(chosen, len(stored), oldest_first=window.oldest_first)
    first_jobs: defaultdict[int, dict[str, int | None]] = defaultdict(dict)
    for workflow_id, name, _, first_job in (yield query("step_marks", ids=list(stored))):
        first_jobs[workflow_id][name] = first_job
    return [WorkflowRow(info, load_graph(stored[info.id]), first_jobs[info.id]) for info in infos], total


def versions(ids: Collection[int]) -> Op[dict[int, object]]:
    """For each workflow, a value that changes when it or a step does, or when one of its jobs ends."""
    parts: defaultdict[int, set[object]] = defaultdict(set)
    for statement in ("step_marks", "ended_children"):
        for workflow_id, *part in (yield query(statement, ids=list(ids))):
            parts[workflow_id].add(tuple(part))
    return {i: (standing, parts[i]) for i, standing in (yield from standings(ids)).items()}


def step_states(workflow_ids: list[int]) -> Op[defaultdict[int, Counter[str]]]:
    states: defaultdict[int, Counter[str]] = defaultdict(Counter)
    for workflow_id, _, state, _ in (yield query("step_marks", ids=workflow_ids)):
        states[workflow_id][state] += 1
    return states
