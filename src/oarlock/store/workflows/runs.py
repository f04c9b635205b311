"""Loading and saving a workflow's `Run`. A process keeps large ones, and reads only what has changed.

Each save gives its rows a new `revision`: a count in the high bits and a random number in the low. A kept run
is valid only if a row still has its revision, which it does not after a rollback or a retry.
"""

import secrets
import threading
from typing import NamedTuple

import msgspec

from oarlock.model import graphs, job_meta
from oarlock.model.graph_runs import Run, StepState
from oarlock.model.limits import with_encryption_key
from oarlock.model.records import Spec
from oarlock.model.secrets.encryption import Cipher
from oarlock.store.database import hints
from oarlock.store.database.operation import Op, cipher_of, dialect, query
from oarlock.store.jobs.finalize import Locked

MIN_KEPT_STEPS = 32
MAX_KEPT_RUNS = 16
_RANDOM_BITS = 30


class Loaded(NamedTuple):
    job: Locked
    run: Run
    revision: int
    cipher: Cipher


_kept: dict[tuple[int, int], tuple[Run, int]] = {}
_keeping = threading.Lock()


def load_graph(job: Locked) -> Op[graphs.Graph]:
    [(_, stored)] = yield query("arguments_of", ids=[job.id])
    return graphs.load_graph((yield from cipher_of(job.meta)).decrypt_args(stored))


def load(job: Locked) -> Op[Loaded]:
    with _keeping:
        run, revision = _kept.pop((job.id, job.claim), (None, 0))
    found = yield query("step_states", id=job.id, revision=revision)
    if run and not any(row[-1] == revision for row in found):
        return (yield from load(job))
    run, cipher = run or Run((yield from load_graph(job))), (yield from cipher_of(job.meta))
    for name, state, result, error, _ in found:
        run.restore(name, StepState(state, cipher.decrypt_value(result), cipher.decrypt_text(error)))
    return Loaded(job, run, max((row[-1] for row in found), default=0), cipher)


def save(workflows: list[Loaded]) -> Op[set[int]]:
    """Enqueue the steps to be launched and record every change. Gives the inner workflows enqueued."""
    revisions = [
        ((each.revision >> _RANDOM_BITS) + 1 << _RANDOM_BITS) + secrets.randbits(_RANDOM_BITS)
        for each in workflows
    ]
    children = []
    for workflow, revision in zip(workflows, revisions, strict=True):
        for launch in workflow.run.launches:
            spec = _step_spec(workflow, launch.spec, revision if launch.reads_context else None)
            children += [(spec, workflow.cipher.encrypt_args(args)) for args in launch.arguments]
    placed = iter((yield from (yield from dialect()).put(children)) if children else ())
    in_lines = {spec.parent_id for spec, _ in children if spec.line}
    yield from hints.leave(*(("waiting", str(workflow_id)) for workflow_id in in_lines))
    steps, inner = [], set()
    for (job, run, earlier, cipher), revision in zip(workflows, revisions, strict=True):
        launched: dict[str, tuple[object, ...]] = {}
        for node, _, arguments, context, _ in run.launches:
            ids = [next(placed)[0] for _ in arguments]
            launched[node.name] = (
                ids[0],
                ids[-1],
                len(ids),
                node.on_failure == "halt",
                cipher.encrypt_value(context),
            )
            inner |= {ids[0]} if node.workflow else set()
        for name in run.changed:
            state, result, error = run.step_states[name]
            jobs = launched.get(name, (None, None, 0, False, None))
            steps.append(
                (
                    job.id,
                    name,
                    state,
                    cipher.encrypt_value(result),
                    cipher.encrypt_text(error),
                    *jobs,
                    revision,
                )
            )
        _keep(job, run, revision if run.changed else earlier)
    if steps:
        yield query("save_steps", steps=steps)
    return inner


def forget(job: Locked) -> None:
    with _keeping:
        _kept.pop((job.id, job.claim), None)


def _keep(job: Locked, run: Run, revision: int) -> None:
    run.changed, run.launches = set(), []
    if revision and len(run.nodes) >= MIN_KEPT_STEPS:
        with _keeping:
            _kept[job.id, job.claim] = run, revision
            if len(_kept) > MAX_KEPT_RUNS:
                del _kept[next(iter(_kept))]


def _step_spec(workflow: Loaded, spec: Spec, context_at: int | None) -> Spec:
    """A step has its workflow's trace, schedule and encryption key."""
    job, key_id = workflow.job, workflow.cipher.key_id
    inherited = job_meta.pick(job.meta, "trace", "schedule", "encrypted")
    meta = job_meta.changed(
        spec.meta, **inherited, context_at=context_at, **({"encrypt": None} if key_id else {})
    )
    flow = with_encryption_key(spec.flow, key_id) if key_id else spec.flow
    return graphs.as_child(msgspec.structs.replace(spec, meta=meta, flow=flow), job.id, job.tenant)
