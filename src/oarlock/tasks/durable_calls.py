"""Executing the plans that a `Journal` yields, from a sync task's thread or on the event loop."""

import asyncio
import inspect
import time
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from oarlock.background import on_event_loop
from oarlock.model.control_flow import Suspended
from oarlock.model.errors import DatabaseUnavailable
from oarlock.tasks.journal import CallStep, Journal, Plan, RunOp

T = TypeVar("T")

# Giving up on a checkpoint would run its step again, so it is retried through an outage this long.
OUTAGE_RETRY_SECONDS = 300.0
RETRY_PAUSE = 0.5

_in_step: ContextVar["DurableRunner | None"] = ContextVar("oarlock_step", default=None)


class DurableRunner:
    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self._job = journal.attempt
        self._database = journal.client._database
        self._in_progress: set[asyncio.Future[None]] = set()

    def run(self, plan: Plan[T]) -> T:
        if on_event_loop():
            self.journal.refuse("this call would block the event loop: await its twin, such as job.astep")
        self._refuse_nesting()
        try:
            request = next(plan)
            while True:
                try:
                    answer = self._invoke(request) if isinstance(request, CallStep) else self._run_op(request)
                except Exception as error:
                    request = plan.throw(error)
                else:
                    request = plan.send(answer)
        except StopIteration as done:
            return cast(T, done.value)

    async def arun(self, plan: Plan[T]) -> T:
        self._refuse_nesting()
        finished = asyncio.get_running_loop().create_future()
        self._in_progress.add(finished)
        try:
            try:
                return await self._arun_plan(plan)
            finally:
                self._in_progress.remove(finished)
                finished.set_result(None)
        except Suspended:
            # Let concurrent steps finish first: once the attempt ends, their checkpoints are refused.
            if self._in_progress:
                await asyncio.wait(self._in_progress)
            raise

    async def _arun_plan(self, plan: Plan[T]) -> T:
        try:
            request = next(plan)
            while True:
                try:
                    answer = await (
                        self._ainvoke(request) if isinstance(request, CallStep) else self._arun_op(request)
                    )
                except Exception as error:
                    request = plan.throw(error)
                else:
                    request = plan.send(answer)
        except StopIteration as done:
            return cast(T, done.value)

    def _refuse_nesting(self) -> None:
        if _in_step.get() is self:
            self.journal.refuse("a step's function cannot make durable calls: a replay would skip them")

    def _invoke(self, request: CallStep) -> Any:
        token = _in_step.set(self)
        try:
            result = request.function()
        finally:
            _in_step.reset(token)
        if inspect.iscoroutine(result):
            result.close()
            self.journal.refuse("the step's function is async: await job.astep in an async task")
        return result

    async def _ainvoke(self, request: CallStep) -> Any:
        token = _in_step.set(self)
        try:
            result = request.function()
            return await result if inspect.isawaitable(result) else result
        finally:
            _in_step.reset(token)

    def _run_op(self, request: RunOp) -> Any:
        began = time.monotonic()
        while True:
            try:
                return self._database.run(request.make(), tx=request.tx, single=request.single)
            except DatabaseUnavailable:
                if self._gives_up(request, began):
                    raise
            time.sleep(RETRY_PAUSE)

    async def _arun_op(self, request: RunOp) -> Any:
        began = time.monotonic()
        while True:
            try:
                return await self._database.arun(request.make(), tx=request.tx, single=request.single)
            except DatabaseUnavailable:
                if self._gives_up(request, began):
                    raise
            await asyncio.sleep(RETRY_PAUSE)

    def _gives_up(self, request: RunOp, began: float) -> bool:
        return (
            request.tx is not None
            or bool(self._job._interruption)
            or time.monotonic() > began + OUTAGE_RETRY_SECONDS
        )
