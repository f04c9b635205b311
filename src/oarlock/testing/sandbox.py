"""`Sandbox`: a temporary queue for one test, with assertions and a clock that can be moved."""

import asyncio
import math
import os
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import ExitStack
from datetime import datetime
from typing import Any, Protocol, Self, TypeVar, Unpack, overload

from oarlock.app import App
from oarlock.background import in_thread, on_event_loop
from oarlock.client.job import Job
from oarlock.client.jobs import MAX_LISTED
from oarlock.model import checks, codec
from oarlock.model.errors import OarlockError
from oarlock.model.records import WAITING_STATES, JobFilter, JobInfo, moment
from oarlock.model.signature import dump_arguments
from oarlock.store.database import clock
from oarlock.store.database.operation import now
from oarlock.tasks.task import Task
from oarlock.testing.connections import SqlAlchemyConnection
from oarlock.testing.stepper import Stepper
from oarlock.testing.temporary_schema import temporary_schema

R = TypeVar("R")

_UNFINISHED = (*WAITING_STATES, "running")
_JOBS_SHOWN = 20


class _DjangoTask(Protocol):
    @property
    def module_path(self) -> str: ...


class _HasId(Protocol):
    @property
    def id(self) -> int | str: ...


TaskLike = Task[..., Any, Any] | _DjangoTask | str


class Sandbox:
    """Inside `with`, the app's jobs go to temporary tables, and run only when the test says so.

    `database` is a URL, a Path, or the SQLAlchemy session or connection whose transaction the test rolls
    back.
    """

    def __init__(
        self,
        app: App,
        database: str | os.PathLike[str] | SqlAlchemyConnection | None = None,
        *,
        now: datetime | None = None,
    ) -> None:
        self._app = app
        self._location = database
        self._start = None if now is None else checks.timestamp("now", now)
        self._exit: ExitStack | None = None
        self._loop: asyncio.AbstractEventLoop | None = None

    def __enter__(self) -> Self:
        if self._exit:
            raise OarlockError("this Sandbox is already open")
        with ExitStack() as stack:
            stack.enter_context(temporary_schema(self._app, self._location, self._loop))
            self._app._database.run(clock.make_movable(self._start))
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        stack, self._exit = self._exit, None
        if stack:
            stack.close()

    async def __aenter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        return await in_thread(self.__enter__)

    async def __aexit__(self, *_: object) -> None:
        await in_thread(self.__exit__)

    def now(self) -> datetime:
        """The time by the queue's clock."""
        return moment(self._open_app._database.run(now()))

    async def anow(self) -> datetime:
        return await in_thread(self.now)

    def enqueued(
        self,
        task: TaskLike | None = None,
        args: Mapping[str, Any] | None = None,
        /,
        **filters: Unpack[JobFilter],
    ) -> list[JobInfo]:
        """The unfinished jobs that have at least these arguments, oldest first. `state=` selects others."""
        app = self._open_app
        if task is not None:
            filters["task"] = _name_of(task)
        filters["state"] = filters.get("state") or _UNFINISHED  # type: ignore[typeddict-item]
        wanted = codec.peek(
            dump_arguments(filters.get("task") or "a job", args or {}, app._max_payload_bytes)
        )
        found = page = app.jobs.list(limit=MAX_LISTED, **filters)
        while len(page) == MAX_LISTED:
            page = app.jobs.list(limit=MAX_LISTED, before=page[-1].id, **filters)
            found = found + page
        return [job for job in reversed(found) if not wanted or wanted.items() <= job.args.items()]

    async def aenqueued(
        self,
        task: TaskLike | None = None,
        args: Mapping[str, Any] | None = None,
        /,
        **filters: Unpack[JobFilter],
    ) -> list[JobInfo]:
        return await in_thread(lambda: self.enqueued(task, args, **filters))

    def assert_enqueued(
        self, task: TaskLike, args: Mapping[str, Any] | None = None, /, **filters: Unpack[JobFilter]
    ) -> JobInfo:
        """Assert that exactly one job matches, and return it."""
        __tracebackhide__ = True
        found = self.enqueued(task, args, **filters)
        if len(found) != 1:
            expected = _describe(task, args, filters)
            raise AssertionError(
                f"expected one job of {expected}, found {len(found)}" + _listing(found or self.enqueued())
            )
        return found[0]

    async def aassert_enqueued(
        self, task: TaskLike, args: Mapping[str, Any] | None = None, /, **filters: Unpack[JobFilter]
    ) -> JobInfo:
        return await in_thread(lambda: self.assert_enqueued(task, args, **filters))

    def assert_not_enqueued(
        self,
        task: TaskLike | None = None,
        args: Mapping[str, Any] | None = None,
        /,
        **filters: Unpack[JobFilter],
    ) -> None:
        __tracebackhide__ = True
        if found := self.enqueued(task, args, **filters):
            expected = _describe(task, args, filters)
            raise AssertionError(f"expected no job of {expected}, found {len(found)}{_listing(found)}")

    async def aassert_not_enqueued(
        self,
        task: TaskLike | None = None,
        args: Mapping[str, Any] | None = None,
        /,
        **filters: Unpack[JobFilter],
    ) -> None:
        await in_thread(lambda: self.assert_not_enqueued(task, args, **filters))

    def drain(self, *, queues: Sequence[str] | None = None, allow_errors: bool = False) -> list[JobInfo]:
        """Run what is ready, and what that makes ready. Gives those jobs, in the order they started."""
        return _run(self.adrain(queues=queues, allow_errors=allow_errors))

    async def adrain(
        self, *, queues: Sequence[str] | None = None, allow_errors: bool = False
    ) -> list[JobInfo]:
        async with Stepper.working(self._open_app, queues, allow_errors=allow_errors) as stepper:
            await stepper.drain()
        return await self._snapshots(stepper.attempted)

    def advance(self, time: checks.Duration | datetime, /, *, allow_errors: bool = False) -> list[JobInfo]:
        """Move the clock by a duration or to a time, running each job and schedule as it falls due."""
        return _run(self.aadvance(time, allow_errors=allow_errors))

    async def aadvance(
        self, time: checks.Duration | datetime, /, *, allow_errors: bool = False
    ) -> list[JobInfo]:
        async with Stepper.working(self._open_app, None, allow_errors=allow_errors) as stepper:
            await stepper.fire_schedules()  # stores the declared schedules before the clock moves
            start = await stepper.run(now())
            if not isinstance(time, datetime):
                end = start + checks.duration("the time to advance by", time)
            elif (end := checks.timestamp("the time to advance to", time)) < start:
                raise checks.refuse("the time to advance to", f"after {moment(start)}", time)
            stop = -math.inf
            while True:
                await stepper.drain()
                if stop == end:
                    break
                timers = await stepper.run(clock.timers())
                stop = min(timers.schedule, timers.other, end)
                await stepper.run(clock.move_forward(stop))
                if timers.schedule <= stop:
                    await stepper.fire_schedules()
        return await self._snapshots(stepper.attempted)

    @overload
    def finish(self, job: Job[R], /) -> R: ...
    @overload
    def finish(self, job: _HasId | int, /) -> Any: ...
    def finish(self, job: _HasId | int, /) -> Any:
        """Run jobs and skip their waits until this one ends. Gives or raises what `result()` would."""
        return _run(self.afinish(job))

    @overload
    async def afinish(self, job: Job[R], /) -> R: ...
    @overload
    async def afinish(self, job: _HasId | int, /) -> Any: ...
    async def afinish(self, job: _HasId | int, /) -> Any:
        app = self._open_app
        if not isinstance(job, Job):
            job = app.jobs.handle(job if isinstance(job, int) else int(job.id))
        async with Stepper.working(app, None, allow_errors=True) as stepper:
            while True:
                await stepper.drain()
                if ended := await stepper.run(job._ending()):
                    return job._value(ended)
                if (stop := (await stepper.run(clock.timers())).other) == math.inf:
                    raise AssertionError(_why_stuck(await in_thread(job.info), app))
                await stepper.run(clock.move_forward(stop))

    @property
    def _open_app(self) -> App:
        if self._exit is None:  # outside the block, `_app` points at the application's real jobs
            raise OarlockError("a Sandbox works only inside its `with` block")
        return self._app

    async def _snapshots(self, ids: list[int]) -> list[JobInfo]:
        if not ids:
            return []
        jobs = await in_thread(lambda: self._app.jobs.list(ids=list(set(ids)), limit=MAX_LISTED))
        found = {job.id: job for job in jobs}
        return [found[job_id] for job_id in dict.fromkeys(ids) if job_id in found]


def _run(work: Coroutine[Any, Any, R]) -> R:
    if on_event_loop():
        work.close()
        raise OarlockError("an event loop is running: await the async twin, such as sandbox.adrain()")
    # With a factory of its own, the runner leaves the thread's current loop as the test had it.
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(work)


def _name_of(task: TaskLike) -> str:
    if isinstance(task, Task):
        return task.name
    if isinstance(name := getattr(task, "module_path", task), str):
        return name
    raise checks.refuse("task", "a task or its name", task)


def _describe(task: TaskLike | None, args: Mapping[str, Any] | None, filters: Mapping[str, Any]) -> str:
    name = "any task" if task is None else _name_of(task)
    return " ".join([name, *([repr(args)] if args else []), *(f"{k}={v!r}" for k, v in filters.items())])


def _listing(jobs: Sequence[JobInfo]) -> str:
    lines = [
        f"\n  {job.id} {job.task} {job.args!r}, {job.state} in {job.queue}" for job in jobs[:_JOBS_SHOWN]
    ]
    more = [f"\n  and {len(jobs) - _JOBS_SHOWN} more"] if len(jobs) > _JOBS_SHOWN else []
    return "".join([". The queue holds:", *lines, *more]) if jobs else ". The queue is empty"


def _why_stuck(job: JobInfo, app: App) -> str:
    if job.blocked_on:
        cause = f"it waits for {job.blocked_on}"
    elif job.task not in app.tasks:
        cause = "the app declares no such task"
    else:
        cause = f"it is {job.state}, and its queue may be paused"
    return f"job {job.id} of {job.task} cannot end, however much time passes: {cause}"
