"""`RunningJob`, which `oarlock.current()` returns: what a task can read and do about its own job."""

import logging
import threading
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any, Literal, TypeVar, overload

from oarlock.client.client import Client
from oarlock.client.job import Job
from oarlock.client.job_sets import JobSet
from oarlock.model import codec, job_meta
from oarlock.model.attempt import Attempt, running_job
from oarlock.model.call import Call
from oarlock.model.checks import Duration
from oarlock.model.claims import Claim
from oarlock.model.control_flow import Suspended
from oarlock.model.conversion.converters import dump_plain
from oarlock.model.errors import InvalidJob, OarlockError
from oarlock.model.limits import checked_cost
from oarlock.model.recurrence.definition import ScheduleRun, schedule_run
from oarlock.store.database.operation import Op
from oarlock.store.jobs import outcomes, shared_context
from oarlock.tasks import waits
from oarlock.tasks.durable_calls import DurableRunner
from oarlock.tasks.journal import Journal
from oarlock.tasks.plans import Plan
from oarlock.tasks.step_calls import StepCalls
from oarlock.tasks.task import Task
from oarlock.telemetry.logs import JobLogger, job_log, log_fields

R = TypeVar("R")

_making_runner = threading.Lock()


def current() -> "RunningJob":
    """The job that is running here. Raises OarlockError outside a job."""
    job = running_job.get()
    if not isinstance(job, RunningJob):
        raise OarlockError("oarlock.current() works only inside a task that a worker is running")
    return job


class StreamWriter:
    """`job.stream`. Each value is one write, and is kept whatever becomes of the attempt."""

    def __init__(self, runner: DurableRunner) -> None:
        self._runner = runner

    def write(self, value: Any) -> None:
        """Append any JSON value. Outside a step, a write that a replay passes again is not repeated."""
        self._runner.run_anywhere(self._write(value))

    async def awrite(self, value: Any) -> None:
        await self._runner.arun_anywhere(self._write(value))

    def _write(self, value: Any) -> Plan[None]:
        journal = self._runner.journal
        stored = dump_plain("the stream's value", value, journal.client._max_payload_bytes)
        yield from journal.load()
        if self._runner.is_in_step or not journal.is_replaying:
            yield from journal.append_to_stream(stored)


class RunningJob(Attempt, StepCalls):
    """One attempt at a job. Its writes are refused, with ClaimLost, once the attempt has lost the job."""

    _completed_in_transaction = False
    # Cancels the attempt. None for a sync task, whose thread cannot be stopped.
    _stop: Callable[[], object] | None = None
    _isolated = False
    _started_at = 0.0
    # When its timeout began to count, which for an isolated attempt is once its process is ready.
    _timed_from = 0.0
    _context: dict[str, Any] | None = None
    _runner: DurableRunner | None = None
    _reported_costs: Mapping[str, int] = {}

    def __init__(self, task: Task[..., Any, Any], claim: Claim) -> None:
        self._task = task
        self._signature = task._signature
        self._claim = claim

    def __repr__(self) -> str:
        return f"<RunningJob {self.id} of {self.task}, attempt {self.attempt}>"

    @property
    def id(self) -> int:
        """In the replay that undoes a job, this is still that job's id."""
        meta = self._claim.meta
        return int(job_meta.read(meta).get("undo_of", self._claim.id)) if meta else self._claim.id

    @property
    def snoozes(self) -> int:
        return int(job_meta.read(self._claim.meta).get("snoozes", 0))

    @property
    def job_set(self) -> JobSet | None:
        """The set that this job is a member or a callback of."""
        set_id = job_meta.read(self._claim.meta).get("job_set")
        return JobSet(self._client, set_id) if set_id else None

    @property
    def stream(self) -> StreamWriter:
        return StreamWriter(self._durable)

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
    def logger(self) -> logging.LoggerAdapter[logging.Logger]:
        """A logger whose records carry `job_id`, `task`, `attempt`, `queue` and `tenant`."""
        return JobLogger(job_log, log_fields(self._claim))

    @property
    def context(self) -> dict[str, Any]:
        """In a workflow's step: its context, with the results of the steps that had completed, by name."""
        if self._context is None:
            self._context = self._own_context() or self._client._database.run(self._shared_context())
        return self._context

    async def acontext(self) -> dict[str, Any]:
        if self._context is None:
            self._context = self._own_context() or await self._client._database.arun(self._shared_context())
        return self._context

    def progress(self, value: Any = None, /, **fields: Any) -> None:
        """Publish progress, as any JSON value or as keyword fields. The latest replaces the last."""
        self._durable.run_anywhere(self._progress(value, fields))

    async def aprogress(self, value: Any = None, /, **fields: Any) -> None:
        await self._durable.arun_anywhere(self._progress(value, fields))

    def report_cost(self, limit: str, used: float) -> None:
        """Have one of the job's rate limits count what this attempt really used, in place of its cost."""
        self._durable.run_anywhere(self._report_cost(limit, used))

    async def areport_cost(self, limit: str, used: float) -> None:
        await self._durable.arun_anywhere(self._report_cost(limit, used))

    def complete(self, *, tx: object, result: Any = None) -> None:
        """Complete the job inside your transaction, so that it and your writes commit together.

        On ClaimLost, let the transaction roll back: another attempt has the job.
        """
        self._client._database.run(self._complete(result), tx=tx)

    async def acomplete(self, *, tx: object, result: Any = None) -> None:
        await self._client._database.arun(self._complete(result), tx=tx)

    def patched(self, name: str) -> bool:
        """True, unless this run was already past this point when the call was added to the code."""
        return self._durable.run(self._durable.journal.patched(name))

    async def apatched(self, name: str) -> bool:
        return await self._durable.arun(self._durable.journal.patched(name))

    def sleep(self, name: str, duration: Duration | datetime) -> None:
        """Give up the worker for a while, or until a time. The task then runs again from its start."""
        self._durable.run(waits.sleep(self._durable.journal, name, duration))

    async def asleep(self, name: str, duration: Duration | datetime) -> None:
        await self._durable.arun(waits.sleep(self._durable.journal, name, duration))

    def wait_for(self, name: str, *, signal: str | None = None, timeout: Duration | None = None) -> Any:
        """The value of the next signal called `signal`, or else `name`. Raises TimeoutError."""
        return self._durable.run(waits.wait_for(self._durable.journal, name, signal, timeout))

    async def await_for(
        self, name: str, *, signal: str | None = None, timeout: Duration | None = None
    ) -> Any:
        return await self._durable.arun(waits.wait_for(self._durable.journal, name, signal, timeout))

    def spawn(self, name: str, call: Call[R]) -> Job[R]:
        """Enqueue a child, once however often this line runs. Cancelling this job cancels it."""
        return self._durable.run(waits.spawn(self._durable.journal, name, call))

    async def aspawn(self, name: str, call: Call[R]) -> Job[R]:
        return await self._durable.arun(waits.spawn(self._durable.journal, name, call))

    @overload
    def gather(self, jobs: Iterable[Job[R]], *, return_exceptions: Literal[False] = False) -> list[R]: ...
    @overload
    def gather(self, jobs: Iterable[Job[R]], *, return_exceptions: bool) -> list[R | OarlockError]: ...
    def gather(self, jobs: Iterable[Job[Any]], *, return_exceptions: bool = False) -> list[Any]:
        """The jobs' results in order, once all have ended. Raises as the first `result()` to raise would."""
        return self._durable.run(waits.gather(self._durable.journal, jobs, return_exceptions))

    @overload
    async def agather(
        self, jobs: Iterable[Job[R]], *, return_exceptions: Literal[False] = False
    ) -> list[R]: ...
    @overload
    async def agather(self, jobs: Iterable[Job[R]], *, return_exceptions: bool) -> list[R | OarlockError]: ...
    async def agather(self, jobs: Iterable[Job[Any]], *, return_exceptions: bool = False) -> list[Any]:
        return await self._durable.arun(waits.gather(self._durable.journal, jobs, return_exceptions))

    @property
    def _database_url(self) -> str:
        return self._client._database.url

    @property
    def _client(self) -> Client:
        return self._task._binding.client

    @property
    def _durable(self) -> DurableRunner:
        if self._runner is None:
            with _making_runner:  # a task may make its first durable calls from several threads
                self._runner = self._runner or DurableRunner(
                    Journal(self, self._client, may_wait=not self._task._is_batch)
                )
        return self._runner

    def _own_context(self) -> dict[str, Any]:
        context = self.args.get("_context")
        return context if isinstance(context, dict) else {}

    def _shared_context(self) -> Op[dict[str, Any]]:
        return dict(codec.peek((yield from shared_context.read(self._claim.parent_id, self._claim.meta))))

    def _progress(self, value: Any, fields: dict[str, Any]) -> Plan[None]:
        if value is not None and fields:
            raise InvalidJob("progress takes one value or keyword fields, not both")
        stored = dump_plain("the progress", fields or value, self._client._max_payload_bytes)
        yield from self._durable.journal.write(
            lambda: outcomes.save_progress(self._claim, stored), repeatable=False
        )

    def _report_cost(self, limit: str, used: float) -> Plan[None]:
        cost, counted = checked_cost(limit, used), self._reported_costs.get(limit)
        yield from self._durable.journal.write(
            lambda: outcomes.report_cost(self._claim, limit, cost, counted), repeatable=False
        )
        self._reported_costs = {**self._reported_costs, limit: cost}

    def _complete(self, result: Any) -> Op[None]:
        if self._outcome or self.id != self._claim.id:
            raise Suspended
        with codec.refusing("the result"):
            stored = self._signature.dump_result(result, self._client._max_payload_bytes)
        yield from outcomes.complete_now(self._claim, stored)
        self._completed_in_transaction = True
