"""A backend for `django.tasks`, which Django has from version 6.0."""

import inspect
import threading
import traceback
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from django.apps import apps
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.tasks import Task, TaskContext, TaskResult, TaskResultStatus
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.base import TaskError
from django.tasks.exceptions import TaskResultDoesNotExist
from django.tasks.signals import task_enqueued, task_finished, task_started
from django.utils import timezone
from django.utils.json import normalize_json

from oarlock import Fail, InvalidJob, JobInfo, JobNotFound, Retry, Snooze, current
from oarlock.contrib.django import app
from oarlock.contrib.django.results import changed, note_class, result_of
from oarlock.model.control_flow import Suspended
from oarlock.model.options import Settings

__all__ = ["OarlockBackend"]

# Django's own backends never run a task again, and code written for them may count on that.
_DEFAULT_OPTIONS = {"retry": Retry(attempts=1)}
_SET_BY_THE_TASK = {"queue", "priority", "delay", "run_at"}
_MAX_ID_DIGITS = 18

# Django's tasks, by the name that their jobs have.
_declared: dict[str, Any] = {}
_declaring = threading.Lock()


class OarlockBackend(BaseTaskBackend):  # type: ignore[misc]
    """OPTIONS are job options, such as `retry` and `timeout`, for every task that it enqueues."""

    supports_defer = True
    supports_async_task = True
    supports_get_result = True
    supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        self._job_options = _DEFAULT_OPTIONS | self.options
        try:
            if taken := _SET_BY_THE_TASK & self.options.keys():
                raise InvalidJob(f"{min(taken)} is set by each task")
            Settings().overridden(self._job_options)
        except InvalidJob as error:
            raise ImproperlyConfigured(f'TASKS["{alias}"]["OPTIONS"] is wrong: {error}') from None

    def check(self, **_: Any) -> list[Any]:
        if apps.is_installed("oarlock.contrib.django"):
            return []
        return [checks.Error('Add "oarlock.contrib.django" to INSTALLED_APPS.', id="oarlock.E002")]

    def validate_task(self, task: Any) -> None:
        """Django calls this as each task is defined, which is how a worker learns of it."""
        super().validate_task(task)
        _declare(task)

    def enqueue(self, task: Any, args: Any, kwargs: Any) -> Any:
        self.validate_task(task)
        stored = {"args": normalize_json(args), "kwargs": normalize_json(kwargs), "backend": self.alias}
        run_at = task.run_after
        if run_at is not None:
            stored["run_after"] = run_at.isoformat()
            run_at = run_at if timezone.is_aware(run_at) else timezone.make_aware(run_at)
        options = self._job_options | {
            "queue": task.queue_name,
            "priority": int(task.priority),
            "run_at": run_at,
        }
        job = app.tasks[task.module_path].using(**options).enqueue(**stored)
        result = TaskResult(
            task=task,
            id=str(job.id),
            status=TaskResultStatus.READY,
            enqueued_at=timezone.now(),
            started_at=None,
            last_attempted_at=None,
            finished_at=None,
            args=args,
            kwargs=kwargs,
            backend=self.alias,
            errors=[],
            worker_ids=[],
        )
        task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Any:
        text = str(result_id)
        if not (text.isascii() and text.isdigit() and len(text) <= _MAX_ID_DIGITS):
            raise TaskResultDoesNotExist(result_id)
        try:
            job = app._job_on_djangos_connection(int(text))
        except JobNotFound:
            raise TaskResultDoesNotExist(result_id) from None
        if job.task not in _declared:  # the name comes from the database, so it is never imported
            raise TaskResultDoesNotExist(result_id)
        return result_of(_declared[job.task], job)


def declare_tasks_in(modules: Iterable[ModuleType]) -> None:
    """A task defined for another backend can still be sent here, with `using(backend=...)`."""
    for module in modules:
        for member in vars(module).values():
            if issubclass(type(member), Task):  # isinstance would evaluate a lazy object
                _declare(member)


def _declare(task: Any) -> None:
    with _declaring:
        if (name := task.module_path) not in _declared:
            app.task(name=name)(_run_async if inspect.iscoroutinefunction(task.func) else _run_sync)
            _declared[name] = task


def _run_sync(
    args: list[Any] = [],  # noqa: B006 - never changed
    kwargs: dict[str, Any] = {},  # noqa: B006
    backend: str | None = None,
    run_after: str | None = None,
) -> Any:
    attempt = _Attempt(app.job(current().id))
    task_started.send_robust(OarlockBackend, task_result=attempt.result)
    try:
        value = normalize_json(attempt.call())
    except BaseException as error:
        if failed := attempt.failed(error):
            task_finished.send_robust(OarlockBackend, task_result=failed)
        raise
    task_finished.send_robust(OarlockBackend, task_result=attempt.succeeded(value))
    return value


async def _run_async(
    args: list[Any] = [],  # noqa: B006
    kwargs: dict[str, Any] = {},  # noqa: B006
    backend: str | None = None,
    run_after: str | None = None,
) -> Any:
    attempt = _Attempt(await app.ajob(current().id))
    await task_started.asend_robust(OarlockBackend, task_result=attempt.result)
    try:
        value = normalize_json(await attempt.call())
    except BaseException as error:
        if failed := attempt.failed(error):
            await task_finished.asend_robust(OarlockBackend, task_result=failed)
        raise
    await task_finished.asend_robust(OarlockBackend, task_result=attempt.succeeded(value))
    return value


class _Attempt:
    def __init__(self, job: JobInfo) -> None:
        self._is_last = job.attempts >= job.retry.attempts
        self.result = result_of(_declared[job.task], job)

    def call(self) -> Any:
        task = self.result.task
        context = [TaskContext(task_result=self.result)] if task.takes_context else []
        return task.func(*context, *self.result.args, **self.result.kwargs)

    def succeeded(self, value: Any) -> Any:
        return changed(
            self.result, status=TaskResultStatus.SUCCESSFUL, finished_at=timezone.now(), _return_value=value
        )

    def failed(self, error: BaseException) -> Any:
        """The failed `TaskResult` if `error` ends the job, or None if the job will run again."""
        path, interruption = note_class(error), current()._interruption
        comes_back = isinstance(error, Snooze | Suspended) or interruption == "release"
        if comes_back or not (self._is_last or isinstance(error, Fail) or interruption == "cancel"):
            return None
        latest = TaskError(exception_class_path=path, traceback="".join(traceback.format_exception(error)))
        errors = [*self.result.errors, latest]
        return changed(self.result, status=TaskResultStatus.FAILED, finished_at=timezone.now(), errors=errors)
