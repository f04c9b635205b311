"""Compensation. When a job with steps to undo fails for good or is cancelled, a new job undoes them.

For a durable task, that job has the same task and arguments, and a copy of the checkpoints. It replays the
task to find the undo functions, since nothing in the database may name code. `graph_undos` undoes a workflow.
"""

from collections.abc import Collection
from typing import NamedTuple

import msgspec

from oarlock.model import job_meta
from oarlock.model.limits import dump_flow, load_flow
from oarlock.model.records import Spec
from oarlock.store.database.operation import Op, column, dialect, for_each, query

# What the task may read of its job, and so must find in a replay.
_INHERITED = (
    *job_meta.LASTING,
    "executor",
    "schedule",
    "workflow_step",
    "shared_context",
    "context_at",
    "job_set",
)


class _Undone(NamedTuple):
    id: int
    task: str
    queue: str
    tenant: str
    rank: int
    timeout: float | None
    flow: str | None
    meta: str | None
    parent_id: int | None
    args: str


def start(ids: list[int]) -> Op[bool]:
    """For jobs that have just moved to the history unsuccessfully. Says whether any had steps to undo."""
    found = (yield query("jobs_to_undo", ids=ids)) if ids else []
    jobs = [job for job in map(_Undone._make, found) if not job_meta.pick(job.meta, "undo_of", "erased")]
    if not jobs:
        return False
    placed = yield from (yield from dialect()).put([(_spec(job), job.args) for job in jobs])
    pairs = [(job, undo_id) for job, (undo_id, _) in zip(jobs, placed, strict=True)]
    yield from for_each("copy_checkpoints", [{"id": job.id, "to": undo_id} for job, undo_id in pairs])
    yield from link({job.id: (job.meta, undo_id) for job, undo_id in pairs})
    return True


def link(undo_jobs: dict[int, tuple[str | None, int]]) -> Op[None]:
    """Note each finished job's undo job in its meta, which is given with that job's id."""
    changes = [
        {"id": i, "meta": job_meta.changed(meta, undo_job=undo_id)}
        for i, (meta, undo_id) in undo_jobs.items()
    ]
    yield from for_each("set_history_meta", changes)


def mark_done(job_id: int, step: str) -> Op[None]:
    yield query("mark_undone", id=job_id, name=step)


def unfinished(ids: Collection[int]) -> Op[set[int]]:
    """The jobs whose undo job has not completed. Retrying one would race with it, or repeat an effect."""
    notes = {i: job_meta.read(meta) for i, meta, _ in (yield query("meta_of", ids=list(ids)))}
    if not (by_undo_job := {each["undo_job"]: i for i, each in notes.items() if "undo_job" in each}):
        return set()
    return {by_undo_job[i] for i in (yield from column("not_completed", ids=list(by_undo_job)))}


def forget_undone(ids: list[int]) -> Op[None]:
    """For jobs that are retried: they run again from the first step that was undone."""
    for job_id, position in (yield query("first_undone", ids=ids)):
        yield query("rewind_checkpoints", id=job_id, position=position, names=[])


def _spec(job: _Undone) -> Spec:
    notes = job_meta.pick(job.meta, *_INHERITED) | {"undo_of": job.id}
    return Spec(
        task=job.task,
        queue=job.queue,
        tenant=job.tenant,
        priority=-job.rank,
        timeout=job.timeout,
        dead_letter="",
        # Without the limits: the failed job still holds its place in an ordered line.
        flow=dump_flow(msgspec.structs.replace(load_flow(job.flow), limits=())),
        meta=job_meta.changed(
            None, **notes, workflow_id=job.parent_id if "shared_context" in notes else None
        ),
    )
