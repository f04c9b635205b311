"""Replaying failed jobs as new ones, redriving dead-letter copies, and failing the jobs of unknown tasks."""

from collections.abc import Collection
from typing import Any

from oarlock.model import codec, job_meta
from oarlock.model.claims import Failure
from oarlock.model.limits import DEAD_LETTER_LABEL, line_of, load_flow, with_encryption_key
from oarlock.model.records import Spec
from oarlock.store.database import hints
from oarlock.store.database.operation import Op, column, dialect, for_each, notify, now, query
from oarlock.store.flow import step_limits
from oarlock.store.jobs import finalize, remote_leases, shared_context
from oarlock.store.jobs.controls import Changed
from oarlock.store.jobs.finalize import Ending, Locked
from oarlock.store.jobs.selection import Selection

_UNKNOWN_TASK = Failure("UnknownTask", "no worker declares this task")
# What a job's meta says about its own past, which a new job does not share.
_LINEAGE = (
    "dead_letter_of",
    "source_queue",
    "replay_of",
    "shared_context",
    "context_at",
    "workflow_id",
    "job_set",
    "step_limits",
    "snoozes",
    "unfit_since",
    "undo_job",
    "copy_id",
)


def replay(ids: Collection[int], to: str | None) -> Op[Changed]:
    """Enqueue a new job for each failed one that has had no replay."""
    letters = sorted((yield query("lock_dead_letters", ids=list(ids))))
    yield from _replay(letters, to)
    yield from finalize.withdraw_copies(meta for *_, meta, _ in letters)
    done = [letter[0] for letter in letters]
    return Changed(done, (yield from column("dead_letters_among", ids=list(set(ids) - set(done)))))


def hand_over_steps(workflow_id: int) -> Op[None]:
    """A workflow that is retried runs its failed steps as new jobs, so the old ones count as replayed."""
    parents = [workflow_id]
    while parents:
        failed = yield query("lock_failed_children", ids=parents)
        yield from _mark_replayed([(job_id, workflow_id, *rest) for job_id, _, *rest in failed])
        yield from finalize.withdraw_copies(meta for *_, meta in failed)
        parents = [job_id for job_id, is_workflow, *_ in failed if is_workflow]


def redrive(ids: Collection[int], to: str | None) -> Op[Changed]:
    """Cancel copies that wait in a dead-letter queue, and replay the jobs that they were made from."""
    copies = [job for job in (yield from finalize.lock(ids)).values() if job.lease is None]
    by_source = yield from _by_source({job.id: job.meta for job in copies})
    letters = sorted((yield query("lock_dead_letters", ids=list(by_source))))
    yield from _replay(letters, to)
    done = [by_source.pop(letter[0]) for letter in letters]

    kept = set((yield from column("existing_jobs", ids=list(by_source))))
    orphaned = {copy for source, copy in by_source.items() if source not in kept}
    yield from _enqueue_again([job for job in copies if job.id in orphaned], to)
    moved = orphaned.union(done)
    yield from finalize.end([Ending(job, "cancelled", "redriven") for job in copies if job.id in moved])
    return Changed(list(moved), [by_source[source] for source in kept])


def preview_redrive(selection: Selection, ids: Collection[int]) -> Op[Changed]:
    metas = yield from selection.select("id, meta", "and id in bigint[:among]", among=list(ids))
    return Changed(list((yield from _by_source(dict(metas))).values()), [])


def fail_unknown(ids: Collection[int]) -> Op[Changed]:
    waiting = [job for job in (yield from finalize.lock(ids)).values() if job.lease is None]
    yield from finalize.end([Ending(job, "failed", "unknown_task", failure=_UNKNOWN_TASK) for job in waiting])
    return Changed([job.id for job in waiting], [])


def _flow_of_key(meta: str | None) -> str | None:
    return with_encryption_key(None, job_meta.read(meta).get("encrypted", ""))


def _by_source(metas: dict[int, str | None]) -> Op[dict[int, int]]:
    """Each copy's id by its failed job's id, unless that job has since been retried or replayed."""
    copies = {job_meta.read(meta)["dead_letter_of"]: copy for copy, meta in metas.items()}
    existing = set((yield from column("existing_jobs", ids=list(copies))))
    dealt_with = existing - set((yield from column("dead_letters_among", ids=list(copies))))
    return {source: copy for source, copy in copies.items() if source not in dealt_with}


def _replay(letters: list[Any], to: str | None) -> Op[None]:
    if not letters:
        return
    jobs = []
    statuses = yield from remote_leases.statuses([letter[0] for letter in letters])
    contexts = shared_context.SharedContexts()
    for job_id, task, queue, tenant, rank, timeout, retention, retry, dead_letter, *rest in letters:
        flow, meta, args = rest
        # The new job has no parent workflow to read `_context` from, so its arguments must carry it.
        args = yield from contexts.add_to_stored(args, statuses[job_id].parent_id, meta)
        flow = step_limits.own_flow(flow, meta)
        if to not in (None, queue) and DEAD_LETTER_LABEL in load_flow(flow).labels:
            flow = _flow_of_key(meta)  # its label would hide it from the workers of its new queue
        inherited = {name: value for name, value in job_meta.read(meta).items() if name not in _LINEAGE}
        spec = Spec(
            task=task,
            queue=to or queue,
            tenant=tenant,
            priority=-rank,
            timeout=timeout,
            retention=retention,
            retry=retry,
            dead_letter=dead_letter,
            flow=flow,
            line=line_of(flow, tenant),
            meta=codec.encode(inherited | {"replay_of": job_id}),
        )
        jobs.append((spec, args))
    placed = yield from (yield from dialect()).put(jobs)
    yield from _mark_replayed(
        [
            (job_id, new_id, tenant, flow, meta)
            for (job_id, _, _, tenant, *_, flow, meta, _), (new_id, _) in zip(letters, placed, strict=True)
        ]
    )


def _mark_replayed(jobs: list[Any]) -> Op[None]:
    """`jobs` has (failed job's id, its replacement's id, tenant, flow, meta) for each failed job."""
    if not jobs:
        return
    moment = yield from now()
    marks = [
        {
            "id": job_id,
            "meta": codec.encode({"replay_id": new_id, "replayed_at": moment} | job_meta.read(meta)),
        }
        for job_id, new_id, _, _, meta in jobs
    ]
    yield from for_each("set_history_meta", marks)
    places = finalize.places_in_lines((job_id, tenant, flow) for job_id, _, tenant, flow, _ in jobs)
    # A failed job that stayed in its ordered line would hold up its own replay for ever.
    yield from for_each("leave_line", [{"limit_id": line, "job_id": job_id} for line, job_id in places])
    yield from hints.leave(*(("limit", line) for line, _ in places))
    yield from notify("work")


def _enqueue_again(copies: list[Locked], to: str | None) -> Op[None]:
    """Redrive copies whose failed job was deleted. Its options are lost, so the queue's defaults apply."""
    if copies:
        arguments = dict((yield query("arguments_of", ids=[job.id for job in copies])))
        jobs, contexts = [], shared_context.SharedContexts()
        for job in sorted(copies):
            marks = job_meta.read(job.meta)
            kept = {name: marks[name] for name in job_meta.LASTING if name in marks}
            queue, meta = to or marks["source_queue"], codec.encode(kept) if kept else None
            spec = Spec(task=job.task, queue=queue, tenant=job.tenant, meta=meta, flow=_flow_of_key(meta))
            jobs.append((spec, (yield from contexts.add_to_stored(arguments[job.id], None, job.meta))))
        yield from (yield from dialect()).put(jobs)
