"""Jobs as the results of Django's tasks."""

import dataclasses
import re
import sys
from datetime import datetime
from typing import Any, TypeVar

from django.conf import settings
from django.tasks import TaskResult, TaskResultStatus
from django.tasks.base import TaskError
from django.utils import timezone

from oarlock.model.records import JobError, JobInfo

T = TypeVar("T")

_STATUSES = {
    "running": TaskResultStatus.RUNNING,
    "completed": TaskResultStatus.SUCCESSFUL,
    "failed": TaskResultStatus.FAILED,
    "cancelled": TaskResultStatus.FAILED,
}
# The `  | ` prefix marks an exception group's own note. Its members' notes are indented further.
_CLASS_NOTE = re.compile(r"^(?:  \| )?Exception class: (\S+)$", re.MULTILINE)


def note_class(error: BaseException) -> str:
    """Add the class's import path as a note. Django needs it, and a job stores only name and traceback."""
    path = f"{type(error).__module__}.{type(error).__qualname__}"
    if (note := f"Exception class: {path}") not in getattr(error, "__notes__", ()):
        error.add_note(note)
    return path


def changed(record: T, **changes: Any) -> T:
    """Like dataclasses.replace, without the checks: a stored job stays readable if the settings change."""
    copy = object.__new__(type(record))
    for field in dataclasses.fields(record):  # type: ignore[arg-type]
        object.__setattr__(copy, field.name, changes.get(field.name, getattr(record, field.name)))
    return copy


def _naive_unless_use_tz(moment: datetime | None) -> datetime | None:
    return moment if moment is None or settings.USE_TZ else timezone.make_naive(moment)


def result_of(task: Any, job: JobInfo) -> Any:
    backend, run_after = job.args.get("backend") or task.backend, job.args.get("run_after")
    errors = [TaskError(exception_class_path=_class_of(e), traceback=_text_of(e)) for e in job.errors]
    if job.state == "cancelled":
        errors.append(TaskError(exception_class_path="oarlock.JobCancelled", traceback=f"{job.reason}\n"))
    elif job.state == "failed" and not (job.errors and str(job.last_error).startswith(job.errors[-1].type)):
        # The job failed outside any attempt, for example by expiring.
        errors.append(TaskError(exception_class_path="oarlock.JobFailed", traceback=f"{job.last_error}\n"))
    # Only the worker that holds the job now is known, and Django counts attempts by this list.
    worker_ids = [""] * job.attempts
    if job.worker_id and worker_ids:
        worker_ids[-1] = str(job.worker_id)
    result = TaskResult(
        task=changed(
            task,
            priority=job.priority,
            queue_name=job.queue,
            backend=backend,
            run_after=run_after and datetime.fromisoformat(run_after),
        ),
        id=str(job.id),
        status=_STATUSES.get(job.state, TaskResultStatus.READY),
        enqueued_at=_naive_unless_use_tz(job.created_at),
        started_at=_naive_unless_use_tz(job.started_at),
        last_attempted_at=_naive_unless_use_tz(job.started_at),
        finished_at=_naive_unless_use_tz(job.finished_at),
        args=job.args.get("args", []),
        kwargs=job.args.get("kwargs", {}),
        backend=backend,
        errors=errors,
        worker_ids=worker_ids,
    )
    return changed(result, _return_value=job.result)


def _class_of(error: JobError) -> str:
    noted = _CLASS_NOTE.findall(error.traceback or "")
    # With no note, nothing was raised: the job timed out or expired, or its process died.
    path = noted[-1] if noted and noted[-1].endswith(f".{error.type}") else f"builtins.{error.type}"
    return path if _is_loaded_exception(path) else "oarlock.JobFailed"


def _is_loaded_exception(path: str) -> bool:
    """Django imports the path, which comes from the database. Even getattr can make a module import more."""
    module, _, name = path.rpartition(".")
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    return isinstance(found, type) and issubclass(found, BaseException)


def _text_of(error: JobError) -> str:
    return error.traceback or f"{error.type}: {error.message}\n"
