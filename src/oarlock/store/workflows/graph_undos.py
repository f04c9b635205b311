"""Undoing a workflow that failed or was cancelled: another workflow runs its steps' undos, latest first."""

import msgspec
from msgspec import Raw

from oarlock.model import codec, graphs, job_meta
from oarlock.model.graphs import FanOut, Graph, Node, Undo
from oarlock.store.database import hints
from oarlock.store.database.operation import Op, cipher_of, column, dialect, query
from oarlock.store.jobs import undos
from oarlock.store.workflows.graphs import KEY_WAIT, advance, has_undo


def start(subjects: set[str]) -> Op[set[str]]:
    """The handler of `undo` hints. It waits for steps that are being cancelled, as one may yet complete."""
    ids = set(map(int, subjects))
    ended = {job_id for job_id, _, has_ended in (yield query("meta_of", ids=list(ids))) if has_ended}
    for workflow_id, tenant, stored, meta in (
        yield query("finished_workflows", ids=list(ended), but="completed")
    ):
        cipher = yield from cipher_of(meta)
        if not cipher.has_key:
            yield from hints.leave(("undo", str(workflow_id)), delay=KEY_WAIT)
        elif (yield from column("any_live_child", id=workflow_id)):
            continue
        elif "undo_job" not in job_meta.read(meta):
            yield from _start(workflow_id, tenant, graphs.load_graph(cipher.decrypt_args(stored)), meta)
        ended.remove(workflow_id)
    return set(map(str, (yield from column("not_completed", ids=list(ended)))))


def _start(workflow_id: int, tenant: str, graph: Graph, meta: str | None) -> Op[None]:
    found = yield from _undo_steps(workflow_id, graph, "")
    steps: list[Node] = []
    for _, node in sorted(found, key=lambda each: each[0], reverse=True):
        steps.append(msgspec.structs.replace(node, after=[steps[-1].name] if steps else []))
    if steps:
        notes = job_meta.pick(meta, "trace") | {"undo_of": workflow_id}
        notes |= {"encrypt": True} if "encrypted" in job_meta.read(meta) else {}
        spec = msgspec.structs.replace(graphs.WORKFLOW_SPEC, tenant=tenant).with_meta(**notes)
        undoing = codec.encode(Graph(f"undo {graph.name}", steps, graph.context))
        [(undo_id, _)] = yield from (yield from dialect()).put([(spec, undoing)])
        yield from undos.link({workflow_id: (meta, undo_id)})
        yield from advance([undo_id])


def _undo_steps(workflow_id: int, graph: Graph, prefix: str) -> Op[list[tuple[tuple[float, int], Node]]]:
    """A step for each that has completed jobs to undo, with when the last of those finished."""
    nodes = {node.name: node for node in graph.steps if has_undo(node)}
    completed: dict[str, list[tuple[float, int, Raw]]] = {}
    for name, job_id, at, result, meta in (
        yield query("completed_jobs_of_steps", id=workflow_id, names=list(nodes))
    ):
        completed.setdefault(name, []).append(
            (at, job_id, Raw((yield from cipher_of(meta)).decrypt_value(result)))
        )
    found = []
    for name, jobs in completed.items():
        node = nodes[name]
        if node.undo:
            last = max((at, job_id) for at, job_id, _ in jobs)
            found.append((last, _undo_step(prefix + name, node, node.undo, [result for *_, result in jobs])))
        elif node.workflow:
            found += yield from _undo_steps(jobs[0][1], node.workflow, f"{prefix}{name}/")
    return found


def _undo_step(name: str, undone: Node, undo: Undo, results: list[Raw]) -> Node:
    step = Node(name, undo.spec, undo.args, on_failure="continue", always=True)
    if undo.result_as and undone.fan_out:
        step.fan_out = FanOut(undo.result_as, items=results)
    elif undo.result_as:
        step.args = undo.args | {undo.result_as: results[0]}
    return step
