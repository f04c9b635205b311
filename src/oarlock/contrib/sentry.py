"""Reporting failed attempts to Sentry, each in a scope of its own and without its job's secrets."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import sentry_sdk
from sentry_sdk.scope import add_global_event_processor

from oarlock.app import App
from oarlock.model.control_flow import Snooze, contents_of
from oarlock.model.secrets import redaction
from oarlock.tasks.running_job import RunningJob
from oarlock.telemetry.events import JobEvent


def instrument(app: App, *, retries: bool = True) -> None:
    """Call once, before or after `sentry_sdk.init`. With `retries=False`, only a final failure is sent."""
    app._hooks.put_outermost(partial(_in_own_scope, reports=retries))
    kinds = ("retrying", "failed") if retries else ("failed",)
    app.on(*kinds)(partial(_report_saved_failure, only_unraised=retries))


@contextmanager
def _in_own_scope(job: RunningJob, *, reports: bool) -> Iterator[None]:
    with sentry_sdk.isolation_scope() as scope, sentry_sdk.new_scope():
        scope.clear_breadcrumbs()
        scope.generate_propagation_context()
        _name_the_job(scope, job.id, job.task, job.queue, job.tenant, job.attempt)
        scope.add_event_processor(partial(_without_secrets, job))
        try:
            yield
        except Exception as error:
            is_failure = not all(isinstance(each, Snooze) for each in contents_of(error))
            if reports and is_failure and not (job._interruption or job._outcome):
                sentry_sdk.capture_exception(error)
            raise


def _name_the_job(scope: Any, job_id: int, task: str, queue: str, tenant: str | None, attempt: int) -> None:
    scope.set_transaction_name(task, source="task")
    tags = {"job_id": job_id, "task": task, "queue": queue, "tenant": tenant, "attempt": attempt}
    scope.set_tags({f"oarlock.{name}": str(value) for name, value in tags.items() if value is not None})


def _without_secrets(job: RunningJob, event: Any, hint: object) -> Any:
    if not (secrets := job._secrets()):
        return event
    # A local variable may hold a secret that is shortened or reworked, which no search would find.
    for group in ("exception", "threads"):
        for value in event.get(group, {}).get("values", ()):
            for frame in value.get("stacktrace", {}).get("frames", ()):
                frame.pop("vars", None)
    scrub = redaction.Scrubber(secrets)
    for part in ("exception", "threads", "breadcrumbs", "logentry", "message", "extra", "contexts", "spans"):
        if part in event:
            event[part] = _scrubbed(event[part], scrub)
    return event


def _scrubbed(value: Any, scrub: redaction.Scrubber) -> Any:
    if isinstance(value, dict):
        return {name: _scrubbed(item, scrub) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_scrubbed(item, scrub) for item in value]
    text = value if isinstance(value, str) else repr(value)
    return value if (clean := scrub(text)) == text else clean


def _report_saved_failure(event: JobEvent, *, only_unraised: bool) -> None:
    """For failures that raise nothing in the task: a crash, a timeout, an expiry or a refused result."""
    error = event.error
    if error is None or (
        only_unraised and error.traceback and not error.message.startswith("the attempt exceeded")
    ):
        return
    with sentry_sdk.isolation_scope() as scope:
        _name_the_job(scope, event.job_id, event.task, event.queue, event.tenant, event.attempt)
        scope.fingerprint = [event.task, error.type]
        scope.set_extra("traceback", error.traceback)
        sentry_sdk.capture_event(
            {"level": "error", "exception": {"values": [{"type": error.type, "value": error.message}]}}
        )


@add_global_event_processor
def _drop_logged_failure(event: Any, hint: Any) -> Any:
    """The worker also logs each failure, which Sentry's logging integration would report a second time."""
    record = hint.get("log_record")
    return None if record and record.name == "oarlock" and hasattr(record, "traceback") else event
