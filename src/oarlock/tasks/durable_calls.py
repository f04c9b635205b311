"""Carrying out a durable call's plan, on a thread or on the event loop."""

import asyncio
import inspect
import time
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from oarlock.background import on_event_loop
from oarlock.model.control_flow import Suspended
from oarlock.model.errors import DatabaseUnavailable
from oarlock.tasks.journal import Ask, Invoke, Journal, Plan

T = TypeVar("T")

# Giving up on a checkpoint would run its step again, so it is retried through an outage this long.
PATIENCE = 300.0
PAUSE = 0.5

_in_step: ContextVar["DurableRunner | None"] = ContextVar("oarlock_step", default=None)


class DurableRunner:
    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self._job = journal.attempt
        self._database = journal.client._database
        self._underway: set[asyncio.Future[None]] = set()

    def run(self, plan: Plan[T]) -> T:
        if on_event_loop():
            self.journal.refuse("this call would block the event loop: await its twin, such as job.astep")
        self._refuse_nesting()
        try:
            request = next(plan)
            while True:
                try:
                    answer = self._invoke(request) if isinstance(request, Invoke) else self._ask(request)
                except Exception as error:
                    request = plan.throw(error)
                else:
                    request = plan.send(answer)
        except StopIteration as done:
            return cast(T, done.value)

    async def arun(self, plan: Plan[T]) -> T:
        self._refuse_nesting()
        finished = asyncio.get_running_loop().create_future()
        self._underway.add(finished)
        try:
            try:
                return await self._carry_out(plan)
            finally:
                self._underway.remove(finished)
                finished.set_result(None)
        except Suspended:
            # Steps that run beside this call could not be saved once the attempt was over.
            if self._underway:
                await asyncio.wait(self._underway)
            raise

    async def _carry_out(self, plan: Plan[T]) -> T:
        try:
            request = next(plan)
            while True:
                try:
                    answer = await (
                        self._ainvoke(request) if isinstance(request, Invoke) else self._aask(request)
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

    def _invoke(self, request: Invoke) -> Any:
        token = _in_step.set(self)
        try:
            result = request.function()
        finally:
            _in_step.reset(token)
        if inspect.iscoroutine(result):
            result.close()
            self.journal.refuse("the step's function is async: await job.astep in an async task")
        return result

    async def _ainvoke(self, request: Invoke) -> Any:
        token = _in_step.set(self)
        try:
            result = request.function()
            return await result if inspect.isawaitable(result) else result
        finally:
            _in_step.reset(token)

    def _ask(self, request: Ask) -> Any:
        began = time.monotonic()
        while True:
            try:
                return self._database.run(request.make(), tx=request.tx, single=request.single)
            except DatabaseUnavailable:
                if self._gives_up(request, began):
                    raise
            time.sleep(PAUSE)

    async def _aask(self, request: Ask) -> Any:
        began = time.monotonic()
        while True:
            try:
                return await self._database.arun(request.make(), tx=request.tx, single=request.single)
            except DatabaseUnavailable:
                if self._gives_up(request, began):
                    raise
            await asyncio.sleep(PAUSE)

    def _gives_up(self, request: Ask, began: float) -> bool:
        return request.tx is not None or bool(self._job._interruption) or time.monotonic() > began + PATIENCE
