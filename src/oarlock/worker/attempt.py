"""Running one attempt, and turning whatever comes of it into an outcome. Nothing here raises."""

import asyncio
import inspect
import traceback
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack, contextmanager
from typing import Any

from oarlock.model import codec
from oarlock.model.claims import MAX_MESSAGE, MAX_TRACEBACK, Failure, Outcome
from oarlock.model.errors import Fail, InvalidJob, Snooze
from oarlock.tasks.running_job import RunningJob, running_job, scrubbed
from oarlock.telemetry.logs import printable

# Not recorded if the transaction committed, as the job is then no longer this attempt's.
UNCOMMITTED = Failure("Uncommitted", "complete(tx=...) was called, but that transaction did not commit")


class _UnfitArguments(Exception):
    pass


async def run_on_loop(job: RunningJob) -> Outcome:
    running_job.set(job)
    try:
        call, arguments = job._task._signature.call_by_name, _arguments(job)
        result = None
        if middleware := job._task._app._hooks.middleware:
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
        return _raised(job, error)
    return _returned(job, result)


def run_on_thread(job: RunningJob, loop: asyncio.AbstractEventLoop) -> Outcome:
    running_job.set(job)
    try:
        call, arguments = job._task._signature.call_by_name, _arguments(job)
        result = None
        if middleware := job._task._app._hooks.middleware:
            with ExitStack() as stack:
                for wrap in middleware:
                    manager = wrap(job)
                    is_async = isinstance(manager, AbstractAsyncContextManager)
                    stack.enter_context(_entered_on(loop, manager) if is_async else manager)
                result = _awaited(call(**arguments), loop)
        else:
            result = _awaited(call(**arguments), loop)
    except BaseException as error:
        return _raised(job, error)
    return _returned(job, result)


def _awaited(result: Any, loop: asyncio.AbstractEventLoop) -> Any:
    # A sync decorator on an `async def` hides that it is one, and its body has not run yet.
    if result is not None and inspect.iscoroutine(result):
        return asyncio.run_coroutine_threadsafe(result, loop).result()
    return result


@contextmanager
def _entered_on(loop: asyncio.AbstractEventLoop, manager: Any) -> Iterator[None]:
    def leave(*error: Any) -> Any:
        return asyncio.run_coroutine_threadsafe(manager.__aexit__(*error), loop).result()

    asyncio.run_coroutine_threadsafe(manager.__aenter__(), loop).result()
    with ExitStack() as stack:
        stack.push(leave)
        yield


def _arguments(job: RunningJob) -> dict[str, Any]:
    try:
        return job._task._signature.load(job._claim.args)
    except InvalidJob as error:
        raise _UnfitArguments(str(error)) from None


def interrupted(job: RunningJob) -> Outcome:
    claim = job._claim
    if job._interruption == "timeout":
        return Outcome(
            claim, "error", failure=Failure("TimeoutError", f"the attempt exceeded {claim.timeout:g} s")
        )
    return Outcome(claim, "released")  # which ends the job if it was being cancelled


def _decided(outcome: Outcome) -> Outcome:
    """What a durable call made of the attempt, whatever the task did with the exception."""
    if failure := outcome.failure:
        outcome.failure = Failure(failure.type, storable(failure.message, MAX_MESSAGE))
    return outcome


def _returned(job: RunningJob, result: object) -> Outcome:
    if job._driver and job._driver.journal.outcome:
        return _decided(job._driver.journal.outcome)
    # Work that ran to its end is kept, even though the worker meant to give the job up.
    if job._interruption and (job._noticed or job._interruption != "release"):
        return interrupted(job)
    if job._completed_in_transaction:
        return Outcome(job._claim, "error", failure=UNCOMMITTED)
    if result is None:
        return Outcome(job._claim, "completed")
    try:
        stored = job._task._signature.dump_result(result, job._task._app._max_payload_bytes)
    except BaseException as error:
        # The work is done, so running it again would repeat its effects and fail the same way.
        cause = _message(error) if isinstance(error, codec.Unstorable) else str(describe(error))
        failure = Failure("InvalidResult", f"the result cannot be stored: {cause}")
        return Outcome(job._claim, "failed", failure=failure, reason="invalid_result")
    return Outcome(job._claim, "completed", stored)


def _raised(job: RunningJob, error: BaseException) -> Outcome:
    claim, journal = job._claim, job._driver and job._driver.journal
    if journal and journal.outcome:
        return _decided(journal.outcome)
    if isinstance(error, _UnfitArguments):
        return Outcome(
            claim, "failed", failure=Failure("InvalidJob", _message(error)), reason="invalid_arguments"
        )
    if isinstance(error, Fail) or (journal and journal.would_recur(error)):
        return Outcome(claim, "failed", failure=describe(error), reason="permanent")
    if job._interruption:
        outcome = interrupted(job)
        if outcome.failure:  # shows where it was when its time ran out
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


def describe(error: BaseException) -> Failure:
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    try:
        text = "".join(traceback.format_exception(type(error), error, frames))
    except BaseException:
        text = "".join(traceback.format_tb(frames))
    return Failure(storable(type(error).__name__, 200), _message(error), storable(text, MAX_TRACEBACK))


def _message(error: BaseException) -> str:
    try:
        return storable(str(error), MAX_MESSAGE)
    except BaseException:
        return "(its __str__ raised)"


def storable(text: str, limit: int) -> str:
    """Both ends of the text, with whatever a database or a terminal would trip over escaped."""
    text = scrubbed(text)  # first, as part of a secret would no longer be found
    if len(text) > limit:
        text = f"{text[: limit // 2]} [... {len(text) - limit:,} characters cut ...] {text[-limit // 2 :]}"
    return printable(text, keep="\n\t")
