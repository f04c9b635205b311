"""Why `retry` passes over a job that failed or was cancelled, in words for an operator."""

from collections.abc import Mapping

from oarlock.model import job_meta
from oarlock.model.graphs import JOB_SET_TASK
from oarlock.store.database.operation import Op
from oarlock.store.jobs import keys, undos
from oarlock.store.jobs.selection import Selection

MAX_NAMED = 3
_MAY_HAVE_OBSTACLE = """
    key is not null or task = :job_set or meta like '%"replay_id"%' or meta like '%"undo_job"%'
"""


def among(selection: Selection, count: int) -> Op[dict[int, str]]:
    tail = f"and finished_at is not null and ({_MAY_HAVE_OBSTACLE}) order by id limit :count"
    jobs = yield from selection.select("id, task, tenant, key, meta", tail, count=count, job_set=JOB_SET_TASK)
    holders = yield from keys.holders({(tenant, key) for _, _, tenant, key, _ in jobs if key})
    being_undone = yield from undos.unfinished([job_id for job_id, *_, meta in jobs if meta])
    reasons = {}
    for job_id, task, tenant, key, meta in jobs:
        notes = job_meta.read(meta)
        waiting = [holder.id for holder in holders.get((tenant, key), ()) if not holder.underway]
        if "replay_id" in notes:
            reasons[job_id] = f"job {notes['replay_id']} has taken over its work"
        elif task == JOB_SET_TASK:
            reasons[job_id] = "a job set has no work of its own, so retry its members instead"
        elif job_id in being_undone:
            reasons[job_id] = f"job {notes['undo_job']}, which undoes its steps, has not completed"
        elif waiting:
            reasons[job_id] = f"job {waiting[0]} is waiting with the same key"
    return reasons


def summary(reasons: Mapping[int, str]) -> str:
    """Such as "job 4, because job 9 is waiting with the same key; and 19 more"."""
    named = [f"job {job_id}, because {reason}" for job_id, reason in list(reasons.items())[:MAX_NAMED]]
    return "; ".join(named + ([f"and {len(reasons) - MAX_NAMED:,} more"] if len(reasons) > MAX_NAMED else []))
