"""Running one attempt, and turning whatever comes of it into an outcome. Nothing here raises."""

import asyncio
import inspect
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack, contextmanager
from typing import Any

from oarlock.model import codec
from oarlock.model.attempt import UNCOMMITTED, running_job
from oarlock.model.claims import MAX_MESSAGE, Failure, Outcome
from oarlock.model.control_flow import Fail, Snooze
from oarlock.model.errors import InvalidJob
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
        result = None
        if middleware := job._task._binding.hooks.middleware:
            async with AsyncExitStack() as stack:
                for wrap in middleware:
                    if isinstance(manager := wrap(job), AbstractAsyncContextManager):
                        await stack.enter_async_context(manager)
                    else:
                        stack.enter_context(manager)
                result = await call(**arguments)
        else:
            result = await call(**arguments)
    except BaseException as error:
        return _outcome_of_error(job, error)
    return _outcome_of_result(job, result)


def run_on_thread(job: RunningJob, loop: asyncio.AbstractEventLoop) -> Outcome:
    running_job.set(job)
    try:
        call, arguments = job._signature.call_by_name, _arguments(job)
        result = None
        if middleware := job._task._binding.hooks.middleware:
            with ExitStack() as stack:
                for wrap in middleware:
                    manager = wrap(job)
                    is_async = isinstance(manager, AbstractAsyncContextManager)
                    stack.enter_context(_entered_on(loop, manager) if is_async else manager)
                result = _awaited(call(**arguments), loop)
        else:
            result = _awaited(call(**arguments), loop)
    except BaseException as error:
        return _outcome_of_error(job, error)
    return _outcome_of_result(job, result)


def _awaited(result: Any, loop: asyncio.AbstractEventLoop) -> Any:
    # A sync decorator on an `async def` hides that it is one, and its body has not run yet.
    if result is not None and inspect.iscoroutine(result):
        return asyncio.run_coroutine_threadsafe(result, loop).result()
    return result


@contextmanager
def _entered_on(loop: asyncio.AbstractEventLoop, manager: Any) -> Iterator[None]:
    """Use async middleware from the thread of a sync task."""

    def leave(*error: Any) -> Any:
        return asyncio.run_coroutine_threadsafe(manager.__aexit__(*error), loop).result()

    asyncio.run_coroutine_threadsafe(manager.__aenter__(), loop).result()
    with ExitStack() as stack:
        stack.push(leave)
        yield


def _arguments(job: RunningJob) -> dict[str, Any]:
    try:
        return job._signature.load(job._claim.args)
    except InvalidJob as error:
        raise _UnfitArguments(str(error)) from None


def _made_storable(outcome: Outcome) -> Outcome:
    """The outcome that a durable call set, with its message made safe to store."""
    if failure := outcome.failure:
        outcome.failure = Failure(failure.type, storable(failure.message, MAX_MESSAGE))
    return outcome


def _outcome_of_result(job: RunningJob, result: object) -> Outcome:
    if job._outcome:
        return _made_storable(job._outcome)
    # A task that finished without noticing a "release" did all its work, so its result is kept.
    if job._interruption and (job._noticed or job._interruption != "release"):
        return job._interrupted_outcome()
    if job._completed_in_transaction:
        return Outcome(job._claim, "error", failure=UNCOMMITTED)
    if result is None:
        return Outcome(job._claim, "completed")
    try:
        stored = job._signature.dump_result(result, job._client._max_payload_bytes)
    except BaseException as error:
        # The work is done, so running it again would repeat its effects and fail the same way.
        cause = message_of(error) if isinstance(error, codec.Unstorable) else str(describe(error))
        failure = Failure("InvalidResult", f"the result cannot be stored: {cause}")
        return Outcome(job._claim, "failed", failure=failure, reason="invalid_result")
    return Outcome(job._claim, "completed", stored)


def _outcome_of_error(job: RunningJob, error: BaseException) -> Outcome:
    claim = job._claim
    if job._outcome:
        return _made_storable(job._outcome)
    if isinstance(error, _UnfitArguments):
        return Outcome(
            claim, "failed", failure=Failure("InvalidJob", message_of(error)), reason="invalid_arguments"
        )
    if isinstance(error, Fail) or (job._runner and job._runner.journal.would_recur(error)):
        return Outcome(claim, "failed", failure=describe(error), reason="permanent")
    if job._interruption:
        outcome = job._interrupted_outcome()
        if outcome.failure:  # a timeout: add the traceback, which shows where the task was
            outcome.failure = Failure(
                outcome.failure.type, outcome.failure.message, describe(error).traceback
            )
        return outcome
    if isinstance(error, Snooze):
        return Outcome(claim, "snoozed", delay=error.seconds)
    try:
        retries = job._task._retries(error)
    except Exception:
        job.logger.exception("retry_on raised, so the job is retried")
        retries = True
    return Outcome(claim, "error" if retries else "failed", failure=describe(error), reason="permanent")
