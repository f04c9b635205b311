"""`step` and `astep`, shared by `RunningJob` and by the object that `job.using(...)` returns."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, Unpack, overload

from oarlock.model.errors import InvalidJob
from oarlock.tasks import steps
from oarlock.tasks.durable_calls import DurableRunner
from oarlock.tasks.steps import StepOptions, StepSettings

R = TypeVar("R")


class StepCalls:
    _step_settings = StepSettings()

    @property
    def _durable(self) -> DurableRunner:
        raise NotImplementedError

    def using(self, **options: Unpack[StepOptions]) -> "StepCalls":
        """`step` and `astep` with a retry policy, a timeout, limits or an undo of their own."""
        try:
            return _Configured(self._durable, self._step_settings.overridden(options))
        except InvalidJob as error:
            self._durable.journal.refuse(str(error))

    def step(
        self, name: str, function: Callable[..., R], /, *args: Any, tx: object = None, **kwargs: Any
    ) -> R:
        """Call the function and save its result, which later attempts get without calling it.

        With `tx`, the result is saved in that transaction, and so commits with the function's writes.
        """
        undo = self._step_settings.undo
        if undo and inspect.iscoroutinefunction(getattr(undo, "function", undo)):
            self._durable.journal.refuse(
                f"the undo of step {name!r} is async: await job.astep in an async task"
            )
        return self._durable.run(
            steps.step(self._durable.journal, self._step_settings, name, function, args, kwargs, tx)
        )

    @overload
    async def astep(
        self,
        name: str,
        function: Callable[..., Awaitable[R]],
        /,
        *args: Any,
        tx: object = None,
        **kwargs: Any,
    ) -> R: ...
    @overload
    async def astep(
        self, name: str, function: Callable[..., R], /, *args: Any, tx: object = None, **kwargs: Any
    ) -> R: ...
    async def astep(
        self, name: str, function: Callable[..., Any], /, *args: Any, tx: object = None, **kwargs: Any
    ) -> Any:
        return await self._durable.arun(
            steps.step(self._durable.journal, self._step_settings, name, function, args, kwargs, tx)
        )


class _Configured(StepCalls):
    def __init__(self, runner: DurableRunner, settings: StepSettings) -> None:
        self._runner = runner
        self._step_settings = settings

    @property
    def _durable(self) -> DurableRunner:
        return self._runner
