"""The job that the calling code is running as."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from oarlock.client.job import Job
from oarlock.model import codec, redaction
from oarlock.model.checks import Duration
from oarlock.model.claims import Claim
from oarlock.model.errors import InvalidJob, OarlockError
from oarlock.model.recurrence.definition import ScheduleRun, schedule_run
from oarlock.store.database.operation import Op
from oarlock.store.jobs import outcomes, shared_context
from oarlock.tasks.durable_calls import Driver

if TYPE_CHECKING:
    from oarlock.tasks.task import Call, Task

R = TypeVar("R")

# The job was cancelled; it ran out of time; or the worker must give it up.
Interruption = Literal["cancel", "timeout", "release"]

running_job: ContextVar["RunningJob | None"] = ContextVar("oarlock_job", default=None)
running_batch: ContextVar[tuple["RunningJob", ...]] = ContextVar("oarlock_batch", default=())
_making_driver = threading.Lock()


def current() -> "RunningJob":
    """The job that is running here. Raises OarlockError outside a job."""
    job = running_job.get()
    if job is None:
        raise OarlockError("oarlock.current() works only inside a task that a worker is running")
    return job


class RunningJob:
    """One attempt at a job. Its writes are refused, with ClaimLost, once the attempt has lost the job."""

    # These start as class attributes, so that an attempt that never reads them pays nothing.
    _interrupted_at = 0.0
    # Whether the task saw the interruption, and so may have returned with its work undone.
    _noticed = False
    _context: dict[str, Any] | None = None
    _scrubber: redaction.Scrubber | None = None

    def __init__(self, task: "Task[..., Any, Any]", claim: Claim) -> None:
        self._task = task
        self._claim = claim
        self._interruption: Interruption | None = None
        self._completed_in_transaction = False
        # Stops the attempt, where that can be done from outside.
        self._stop: Callable[[], object] | None = None
        # Its task on the event loop, if it runs there or in a process apart.
        self._handle: asyncio.Task[None] | None = None
        self._isolated = False
        self._started_at = 0.0
        self._driver: Driver | None = None

    def __repr__(self) -> str:
        return f"<RunningJob {self.id} of {self.task}, attempt {self.attempt}>"

    @property
    def id(self) -> int:
        return self._claim.id

    @property
    def attempt(self) -> int:
        """Counted from 1."""
        return self._claim.attempt

    @property
    def task(self) -> str:
        return self._task.name

    @property
    def queue(self) -> str:
        return self._claim.queue

    @property
    def tenant(self) -> str | None:
        return self._claim.tenant or None

    @property
    def args(self) -> Any:
        """The arguments as stored: plain JSON values."""
        return codec.peek(self._claim.args)

    @property
    def schedule(self) -> ScheduleRun | None:
        """The schedule that filed this job, with the time it was due and whether it is a catch-up."""
        return schedule_run(self._claim.meta)

    @property
    def cancelled(self) -> bool:
        """Whether the task should stop: it was cancelled, it timed out, or its worker is giving it up."""
        self._noticed = self._interruption is not None
        return self._noticed

    @property
    def logger(self) -> logging.LoggerAdapter[logging.Logger]:
        """A logger whose records carry `job_id`, `task` and `attempt`."""
        return logging.LoggerAdapter(_job_log, log_fields(self._claim))

    @property
    def context(self) -> dict[str, Any]:
        """In a workflow's step: its context, with the results of the steps that had completed, by name."""
        if self._context is None:
            self._context = self._own_context() or self._task._app._database.run(self._shared_context())
        return self._context

    async def acontext(self) -> dict[str, Any]:
        if self._context is None:
            self._context = self._own_context() or await self._task._app._database.arun(
                self._shared_context()
            )
        return self._context

    def progress(self, value: Any = None, /, **fields: Any) -> None:
        """Publish progress, as any JSON value or as keyword fields. The latest replaces the last."""
        self._task._app._database.run(self._progress(value, fields))

    async def aprogress(self, value: Any = None, /, **fields: Any) -> None:
        await self._task._app._database.arun(self._progress(value, fields))

    def complete(self, *, tx: object, result: Any = None) -> None:
        """Complete the job inside your transaction, so that it and your writes commit together.

        On ClaimLost, let the transaction roll back: another attempt has the job.
        """
        self._task._app._database.run(self._complete(result), tx=tx)

    async def acomplete(self, *, tx: object, result: Any = None) -> None:
        await self._task._app._database.arun(self._complete(result), tx=tx)

    def step(
        self, name: str, function: Callable[..., R], /, *args: Any, tx: object = None, **kwargs: Any
    ) -> R:
        """Call the function and save its result, which later attempts get without calling it.

        With `tx`, the result is saved in that transaction, and so commits with the function's writes.
        """
        return self._durable.run(self._durable.journal.step(name, function, args, kwargs, tx))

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
        return await self._durable.arun(self._durable.journal.step(name, function, args, kwargs, tx))

    def sleep(self, name: str, duration: Duration | datetime) -> None:
        """Give up the worker for a while, or until a time. The task then runs again from its start."""
        self._durable.run(self._durable.journal.sleep(name, duration))

    async def asleep(self, name: str, duration: Duration | datetime) -> None:
        await self._durable.arun(self._durable.journal.sleep(name, duration))

    def wait_for(self, name: str, *, signal: str | None = None, timeout: Duration | None = None) -> Any:
        """The value of the next signal called `signal`, or else `name`. Raises TimeoutError."""
        return self._durable.run(self._durable.journal.wait_for(name, signal, timeout))

    async def await_for(
        self, name: str, *, signal: str | None = None, timeout: Duration | None = None
    ) -> Any:
        return await self._durable.arun(self._durable.journal.wait_for(name, signal, timeout))

    def spawn(self, name: str, call: "Call[R]") -> Job[R]:
        """Enqueue a child, once however often this line runs. Cancelling this job cancels it."""
        return self._durable.run(self._durable.journal.spawn(name, call))

    async def aspawn(self, name: str, call: "Call[R]") -> Job[R]:
        return await self._durable.arun(self._durable.journal.spawn(name, call))

    @overload
    def gather(self, jobs: Iterable[Job[R]], *, return_exceptions: Literal[False] = False) -> list[R]: ...
    @overload
    def gather(self, jobs: Iterable[Job[R]], *, return_exceptions: bool) -> list[R | OarlockError]: ...
    def gather(self, jobs: Iterable[Job[Any]], *, return_exceptions: bool = False) -> list[Any]:
        """The jobs' results in order, once all have ended. Raises as the first `result()` to raise would."""
        return self._durable.run(self._durable.journal.gather(jobs, return_exceptions))

    @overload
    async def agather(
        self, jobs: Iterable[Job[R]], *, return_exceptions: Literal[False] = False
    ) -> list[R]: ...
    @overload
    async def agather(self, jobs: Iterable[Job[R]], *, return_exceptions: bool) -> list[R | OarlockError]: ...
    async def agather(self, jobs: Iterable[Job[Any]], *, return_exceptions: bool = False) -> list[Any]:
        return await self._durable.arun(self._durable.journal.gather(jobs, return_exceptions))

    @property
    def _durable(self) -> Driver:
        if self._driver is None:
            with _making_driver:  # a task may make its first durable calls from several threads
                self._driver = self._driver or Driver(self)
        return self._driver

    def _secrets(self) -> list[Any]:
        """As they are stored, and as the task receives them."""
        signature = self._task._signature
        names = redaction.names_of(self._claim.meta, signature.secret)
        if found := redaction.values_of(self._claim.args, names):
            self._scrubber = self._scrubber or redaction.Scrubber(found)  # for a validator that logs
            with suppress(Exception):  # arguments that cannot be decoded never reach the task
                found += redaction.decoded_values_of(signature.load(self._claim.args), names)
        return found

    def _scrub(self, text: str) -> str:
        """The text without this job's secret arguments."""
        if self._scrubber is None:
            self._scrubber = redaction.Scrubber(self._secrets())
        return self._scrubber(text)

    def _own_context(self) -> dict[str, Any]:
        context = self.args.get("_context")
        return context if isinstance(context, dict) else {}

    def _shared_context(self) -> Op[dict[str, Any]]:
        return dict(codec.peek((yield from shared_context.read(self._claim.parent_id, self._claim.meta))))

    def _progress(self, value: Any, fields: dict[str, Any]) -> Op[None]:
        if value is not None and fields:
            raise InvalidJob("progress takes one value or keyword fields, not both")
        try:
            stored = codec.dump(fields or value, self._task._app._max_payload_bytes)
        except codec.Unstorable as error:
            raise InvalidJob(f"the progress cannot be stored: {error}") from None
        yield from outcomes.save_progress(self._claim, stored)

    def _complete(self, result: Any) -> Op[None]:
        if self._driver:
            self._driver.journal.check_not_over()
        try:
            stored = self._task._signature.dump_result(result, self._task._app._max_payload_bytes)
        except codec.Unstorable as error:
            raise InvalidJob(f"the result cannot be stored: {error}") from None
        yield from outcomes.complete_now(self._claim, stored)
        self._completed_in_transaction = True


def _hide_secrets(record: logging.LogRecord) -> bool:
    """On the record itself, since the handlers may be the application's."""
    with suppress(TypeError, ValueError):  # the handler reports a message that cannot be formatted
        if (message := scrubbed(given := record.getMessage())) != given:
            record.msg, record.args = message, ()
    if record.exc_info:
        given = logging.Formatter().formatException(record.exc_info)
        if (traceback := scrubbed(given)) != given:
            record.exc_info, record.exc_text = None, traceback
    return True


_job_log = logging.getLogger("oarlock.job")
_job_log.addFilter(_hide_secrets)


def scrubbed(text: str) -> str:
    """The text without the secret arguments of whatever job is running here."""
    job = running_job.get() or next(iter(running_batch.get()), None)
    return job._scrub(text) if job else text


def log_fields(claim: Claim) -> dict[str, object]:
    return {"job_id": claim.id, "task": claim.task, "attempt": claim.attempt}
