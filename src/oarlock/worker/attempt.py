"""Running one attempt, and turning whatever comes of it into an outcome. Nothing here raises."""

import asyncio
import inspect
import threading
from collections.abc import Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, cast

import msgspec

from oarlock.model import codec, job_meta
from oarlock.model.attempt import UNCOMMITTED, running_job
from oarlock.model.claims import MAX_MESSAGE, Failure, Misfit, Outcome
from oarlock.model.control_flow import Fail, RetryIn, Snooze, Suspended, contents_of, pauses_of
from oarlock.model.errors import InvalidJob
from oarlock.tasks import contexts, steps
from oarlock.tasks.running_job import RunningJob
from oarlock.telemetry.failures import describe, message_of, storable

# Has `describe` start a stored traceback at the task, below the frames of this module.
HIDDEN_FROM_TRACEBACKS = True


class _UnfitArguments(Exception):
    pass


async def run(job: RunningJob) -> Outcome:
    """Run a sync or an async task, where there are no `Slots` to choose a thread for it."""
    if job._task._is_async:
        return await run_on_loop(job)
    return await asyncio.to_thread(run_on_thread, job, asyncio.get_running_loop())


async def run_on_loop(job: RunningJob) -> Outcome:
    running_job.set(job)
    try:
        call, arguments = job._signature.call_by_name, _arguments(job)
        if job._task._binding.hooks.middleware or job._signature.dependencies:
            result = await contexts.acall_within(_setup(job), partial(call, **arguments))
        else:
            result = await call(**arguments)
    except BaseException as error:
        outcome = _outcome_of_error(job, error)
    else:
        outcome = _outcome_of_result(job, result)
    if job._runner and job._runner.journal.transactions:
        with suppress(Exception, asyncio.CancelledError):
            return await job._runner.arun_anywhere(job._runner.journal.conclude(outcome))
        return _unconfirmed(job, outcome)
    return outcome


def run_on_thread(job: RunningJob, loop: asyncio.AbstractEventLoop) -> Outcome:
    running_job.set(job)
    job._thread = threading.get_ident()
    try:
        arguments = _arguments(job)
        if job._task._binding.hooks.middleware or job._signature.dependencies:
            result = contexts.call_within(
                _setup(job), lambda **more: _call(job, arguments | more, loop), loop
            )
        else:
            result = _call(job, arguments, loop)
    except BaseException as error:
        outcome = _outcome_of_error(job, error)
    else:
        outcome = _outcome_of_result(job, result)
    if job._runner and job._runner.journal.transactions:
        with suppress(Exception, asyncio.CancelledError):
            return job._runner.run_anywhere(job._runner.journal.conclude(outcome))
        return _unconfirmed(job, outcome)
    return outcome


def _unconfirmed(job: RunningJob, outcome: Outcome) -> Outcome:
    """Release a job whose step's transaction may not have committed, so that a replay finds out."""
    return Outcome(job._claim, "released") if outcome.kind in ("completed", "suspended") else outcome


def _setup(job: RunningJob) -> contexts.Setup:
    hooks = job._task._binding.hooks
    for wrap in hooks.middleware:
        yield wrap(job)
    return (yield from contexts.supplying(job._signature.dependencies, hooks.dependency_overrides))


def _call(job: RunningJob, arguments: dict[str, Any], loop: asyncio.AbstractEventLoop) -> Any:
    result = job._signature.call_by_name(**arguments)
    # A sync decorator on an `async def` hides that it is one, and its body has not run yet.
    if result is not None and inspect.iscoroutine(result):
        result, error = asyncio.run_coroutine_threadsafe(_stoppable(job, result), loop).result()
        if error:
            raise error
    return result


async def _stoppable(job: RunningJob, body: Coroutine[Any, Any, Any]) -> tuple[Any, BaseException | None]:
    job._stop = stop = cast(asyncio.Task[Any], asyncio.current_task()).cancel
    try:
        if job._interruption:
            stop()
        return await body, None
    except BaseException as error:
        return None, error
    finally:
        job._stop = None


def _arguments(job: RunningJob) -> dict[str, Any]:
    try:
        arguments = job._signature.load(job._claim.args)
    except InvalidJob as error:
        raise _UnfitArguments(error) from None
    if job._claim.meta and '"context_at"' in job._claim.meta and job._signature.accepts("_context"):
        arguments["_context"] = job.context
    return arguments


def _made_storable(outcome: Outcome) -> Outcome:
    """The outcome that a durable call set, with its message made safe to store."""
    if failure := outcome.failure:
        outcome.failure = Failure(failure.type, storable(failure.message, MAX_MESSAGE), failure.traceback)
    return outcome


def _undos_not_reached(job: RunningJob) -> Outcome:
    """An undo job's replay has ended before the last step to undo, so the task's code must have changed."""
    names = ", ".join(map(repr, steps.unreached_undos(job._durable.journal))) or "its steps"
    failure = Failure("Incompatible", f"nothing was undone, as the task no longer gives an undo for {names}")
    return Outcome(job._claim, "failed", failure=failure, reason="incompatible")


def _outcome_of_result(job: RunningJob, result: object) -> Outcome:
    if job._outcome:
        return _made_storable(job._outcome)
    # A task that finished without noticing a "release" did all its work, so its result is kept. After a
    # "cancel" the store ends it as cancelled, and notes that it ran to its end.
    if job._interruption and (job._noticed or job._interruption == "timeout"):
        return job._interrupted_outcome()
    if job._claim.meta and job.id != job._claim.id:
        return _undos_not_reached(job)
    if job._completed_in_transaction:
        return Outcome(job._claim, "error", failure=UNCOMMITTED)
    if result is None:
        return Outcome(job._claim, "completed")
    if isinstance(result, list) and (outcome := _outcome_of_items(job, result)):
        return outcome
    try:
        stored = job._signature.dump_result(result, job._client._max_payload_bytes)
    except BaseException as error:
        # The work is done, so running it again would repeat its effects and fail the same way.
        cause = message_of(error) if isinstance(error, codec.Unstorable) else str(describe(error))
        failure = Failure("InvalidResult", f"the result cannot be stored: {cause}")
        return Outcome(job._claim, "failed", failure=failure, reason="invalid_result")
    return Outcome(job._claim, "completed", stored)


def _outcome_of_items(job: RunningJob, results: list[Any]) -> Outcome | None:
    """For an array from graphile-worker, a task may return an exception in place of each item that failed."""
    meta = job_meta.read(job._claim.meta)
    if not meta.get("graphile", {}).get("wrapped") or "encrypted" in meta:
        return None
    payload = codec.load_fields(job._claim.args).get("payload")
    try:
        items = msgspec.json.decode(payload or b"", type=list[msgspec.Raw])
        failed = [pair for pair in zip(items, results, strict=True) if isinstance(pair[1], Exception)]
    except ValueError:  # the payload is no array, or the result is not one entry for each item
        return None
    if not failed:
        return None
    outcome = _outcome_of_error(job, ExceptionGroup("some items failed", [error for _, error in failed]))
    outcome.args = codec.encode({"payload": [item for item, _ in failed]})
    return outcome


def _outcome_of_error(job: RunningJob, error: BaseException) -> Outcome:
    outcome = _judge_error(job, error)
    outcome.pauses += pauses_of(error)
    return outcome


def _judge_error(job: RunningJob, error: BaseException) -> Outcome:
    claim = job._claim
    if job._outcome:
        return _made_storable(job._outcome)
    if isinstance(error, _UnfitArguments) or job._signature.lacked_an_argument(error):
        failure = Failure("InvalidJob", message_of(error))
        misfit = Misfit(job._signature.digest, job._signature.lacks_a_parameter_for(claim.args))
        return Outcome(claim, "failed", failure=failure, reason="invalid_arguments", misfit=misfit)
    raised = contents_of(error)
    if job.id != claim.id and any(isinstance(each, Suspended) for each in raised):
        return _undos_not_reached(job)
    forget = job._runner.journal.to_forget() if job._runner else ()
    if any(isinstance(each, Fail) for each in raised) or (
        job._runner and job._runner.journal.would_recur(error)
    ):
        return Outcome(claim, "failed", failure=describe(error), reason="permanent", forget=forget)
    if job._interruption:
        job._hung_at = job._hung_at or describe(error).traceback
        return job._interrupted_outcome()
    delay = max((each.seconds for each in raised if isinstance(each, Snooze | RetryIn)), default=None)
    if all(isinstance(each, Snooze) for each in raised):
        return Outcome(claim, "snoozed", delay=delay, forget=forget)
    errors = error.split((Snooze, RetryIn))[1] if isinstance(error, BaseExceptionGroup) else error
    try:
        retries = errors is None or isinstance(errors, RetryIn) or job._task._retries(errors)
    except Exception:
        job.logger.exception("retry_on raised, so the job is retried")
        retries = True
    return Outcome(
        claim,
        "error" if retries else "failed",
        failure=describe(error),
        reason="permanent",
        delay=delay,
        forget=forget,
    )
