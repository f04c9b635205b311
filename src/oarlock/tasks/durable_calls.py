"""Executing the plans of durable calls, from a sync task's thread or on the event loop."""

import asyncio
import contextvars
import inspect
import logging
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from oarlock.background import on_event_loop, start_call
from oarlock.model.attempt import TimedTry, timed_try
from oarlock.model.control_flow import Suspended
from oarlock.model.errors import DatabaseLocked, DatabaseUnavailable
from oarlock.store.database.runner import adrive, drive
from oarlock.tasks.journal import Journal
from oarlock.tasks.plans import CallStep, Pause, Plan, RunOp
from oarlock.telemetry.logs import log_fields

T = TypeVar("T")
log = logging.getLogger("oarlock")

# Giving up on a checkpoint would run its step again, so it is retried through an outage this long.
OUTAGE_RETRY_SECONDS = 300.0
RETRY_PAUSE = 0.5

# A cancellation that came during a shielded operation. It is raised once the plan has saved all that it must.
_held_cancellation: ContextVar[BaseException | None] = ContextVar("oarlock_cancellation", default=None)
_in_step: ContextVar["DurableRunner | None"] = ContextVar("oarlock_step", default=None)


class DurableRunner:
    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self._job = journal.attempt
        self._database = journal.client._database
        self._in_progress: set[asyncio.Future[None]] = set()

    @property
    def is_in_step(self) -> bool:
        return _in_step.get() is self

    def run(self, plan: Plan[T]) -> T:
        if on_event_loop():
            self.journal.refuse("this call would block the event loop: await its twin, such as job.astep")
        self._refuse_nesting()
        return self.run_anywhere(plan)

    def run_anywhere(self, plan: Plan[T]) -> T:
        """For a plan that a step's function may run, such as one that writes to the job's stream."""
        return drive(plan, self._execute)

    async def arun(self, plan: Plan[T]) -> T:
        self._refuse_nesting()
        finished = asyncio.get_running_loop().create_future()
        self._in_progress.add(finished)
        try:
            try:
                return await self.arun_anywhere(plan)
            finally:
                self._in_progress.remove(finished)
                finished.set_result(None)
        except Suspended:
            # Let concurrent steps finish first: once the attempt ends, their checkpoints are refused.
            if self._in_progress:
                await asyncio.wait(self._in_progress)
            raise

    async def arun_anywhere(self, plan: Plan[T]) -> T:
        token = _held_cancellation.set(None)
        try:
            return await adrive(plan, self._aexecute)
        finally:
            held = _held_cancellation.get()
            _held_cancellation.reset(token)
            if held:
                raise held

    def _refuse_nesting(self) -> None:
        if self.is_in_step:
            self.journal.refuse("a step's function cannot make durable calls: a replay would skip them")

    def _execute(self, request: RunOp | CallStep | Pause) -> Any:
        if isinstance(request, Pause):
            return time.sleep(request.seconds)
        return self._invoke(request) if isinstance(request, CallStep) else self._run_op(request)

    async def _aexecute(self, request: RunOp | CallStep | Pause) -> Any:
        if isinstance(request, Pause):
            return await asyncio.sleep(request.seconds)
        if isinstance(request, CallStep):
            return await self._ainvoke(request)
        if not request.shielded:
            return await self._arun_op(request)
        running = asyncio.ensure_future(self._arun_op(request))
        while not running.done():
            try:
                await asyncio.wait([running])
            except asyncio.CancelledError as error:
                _held_cancellation.set(error)
        return running.result()

    def _invoke(self, request: CallStep) -> Any:
        with self._inside_step(request) as overdue:
            if request.timeout:
                call = _on_another_thread(request.function)
                if not futures.wait([call], request.timeout).done:
                    raise overdue()
                result = call.result()
            else:
                result = request.function()
        if inspect.iscoroutine(result):
            result.close()
            self.journal.refuse("the step's function is async: await job.astep in an async task")
        return result

    async def _ainvoke(self, request: CallStep) -> Any:
        deadline = asyncio.timeout(request.timeout)
        with self._inside_step(request) as overdue:
            try:
                async with deadline:
                    # It may be a sync function, which no timeout could interrupt on the event loop.
                    if request.timeout and not request.is_async:
                        result = await asyncio.wrap_future(_on_another_thread(request.function))
                    else:
                        result = request.function()
                    return await result if inspect.isawaitable(result) else result
            except TimeoutError:
                if deadline.expired():
                    raise overdue() from None
                raise

    @contextmanager
    def _inside_step(self, request: CallStep) -> Iterator[Callable[[], TimeoutError]]:
        """Gives a function to call at the step's timeout, which makes the error to raise."""
        this_try = TimedTry()
        step_token, try_token = _in_step.set(self), timed_try.set(this_try if request.timeout else None)

        def overdue() -> TimeoutError:
            this_try.give_up()
            return TimeoutError(f"the step exceeded {request.timeout:g} s")

        try:
            yield overdue
        finally:
            _in_step.reset(step_token)
            timed_try.reset(try_token)

    def _run_op(self, request: RunOp) -> Any:
        began = time.monotonic()
        while True:
            try:
                return self._database.run(request.make(), tx=request.tx, single=request.single)
            except DatabaseUnavailable as error:
                if self._gives_up(request, began, error):
                    raise
            time.sleep(RETRY_PAUSE)

    async def _arun_op(self, request: RunOp) -> Any:
        began = time.monotonic()
        while True:
            try:
                return await self._database.arun(request.make(), tx=request.tx, single=request.single)
            except DatabaseUnavailable as error:
                if self._gives_up(request, began, error):
                    raise
            await asyncio.sleep(RETRY_PAUSE)

    def _gives_up(self, request: RunOp, began: float, error: DatabaseUnavailable) -> bool:
        if isinstance(error, DatabaseLocked) and request.tx is None:
            log.warning(
                "Cannot save to the job, as the database is locked. If the task's own transaction holds the "
                "lock, commit it in the step or pass it as step(..., tx=)",
                extra=log_fields(self.journal.claim),
            )
        return (
            request.tx is not None
            or not request.repeatable
            or bool(self._job._interruption)
            or time.monotonic() > began + OUTAGE_RETRY_SECONDS
        )


def _on_another_thread(function: Callable[[], T]) -> futures.Future[T]:
    return start_call(partial(contextvars.copy_context().run, function))
