"""Why `retry` passes over a job that failed or was cancelled, in words for an operator."""

from oarlock.model.graphs import JOB_SET_TASK
from oarlock.model.records import JobInfo
from oarlock.store.database.operation import Op
from oarlock.store.jobs import keys, undos


def of_job(job: JobInfo) -> Op[str | None]:
    if job.state not in ("failed", "cancelled"):
        return None
    if job.replay_id:
        return f"it was replayed as job {job.replay_id}"
    if job.task == JOB_SET_TASK:
        return "a job set has no work of its own, so retry its members instead"
    if job.undo_id and (yield from undos.unfinished([job.id])):
        return f"job {job.undo_id}, which undoes its steps, has not completed"
    key = (job.tenant or "", job.key or "")
    for holder in (yield from keys.holders([key])).get(key, []) if job.key else ():
        if not holder.underway:
            return f"job {holder.id} is waiting with the same key"
    return None
