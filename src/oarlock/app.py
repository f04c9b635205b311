"""The application: its database, its tasks, and the calls that enqueue and inspect jobs."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar, Unpack, overload

from oarlock.client import signals
from oarlock.client.job import Job
from oarlock.client.jobs import Jobs
from oarlock.client.limits import Limits
from oarlock.client.queues import Queues
from oarlock.client.schedules import RuleLike, ScheduleOptions, Schedules, Target
from oarlock.client.subscriptions import Subscriptions
from oarlock.client.workers import Workers
from oarlock.client.workflows import Workflows
from oarlock.model import checks, codec
from oarlock.model.errors import ConfigurationError, InvalidJob, JobNotFound
from oarlock.model.graphs import WORKFLOW_TASK
from oarlock.model.options import Options, Settings
from oarlock.model.records import JobInfo
from oarlock.model.signature import dump_arguments
from oarlock.store.database import migrations
from oarlock.store.database.database import DEFAULT_TIMEOUT, Database, DatabaseSettings
from oarlock.store.database.operation import Op
from oarlock.store.jobs.selection import Selection
from oarlock.store.location import configured_url, open_database
from oarlock.store.reports import job_search
from oarlock.tasks.batch import Batching, BatchTask, DeclareBatch
from oarlock.tasks.hooks import Hooks, Subscriber
from oarlock.tasks.task import Call, RetryRule, Task
from oarlock.tasks.workflow import Workflow, WorkflowOptions
from oarlock.telemetry.events import EventKind
from oarlock.telemetry.tracing import sending

if TYPE_CHECKING:
    from oarlock.worker.settings import WorkerOptions
    from oarlock.worker.worker import Worker

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

# A bulk enqueue is sent in pieces of about this size, within one transaction.
_PIECE_JOBS = 10_000
_PIECE_BYTES = 16 * 1024 * 1024


class _Declare(Protocol):
    @overload
    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Task[P, R, Coroutine[Any, Any, R]]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Task[P, R]: ...


class App:
    """Opens no connection until it is first used. Safe to share between threads, loops and forks."""

    def __init__(
        self,
        database: str | os.PathLike[str] | None = None,
        *,
        schema: str | None = None,
        migrate: bool = True,
        pool_size: int = 3,
        max_payload_bytes: int = codec.DEFAULT_MAX_BYTES,
        notify: bool = True,
        listen_url: str | None = None,
    ) -> None:
        if pool_size < 1 or max_payload_bytes < 1:
            raise ConfigurationError("pool_size and max_payload_bytes must be at least 1")
        self._url = database
        self._directory = Path.cwd()
        self._settings = DatabaseSettings(
            schema or os.environ.get("OARLOCK_SCHEMA") or "oarlock",
            migrate,
            pool_size,
            notify,
            listen_url or os.environ.get("OARLOCK_LISTEN_URL"),
        )
        self._max_payload_bytes = max_payload_bytes
        self._opened: Database | None = None
        self._opening = threading.Lock()
        self._tasks: dict[str, Task[..., Any, Any]] = {}
        self._hooks = Hooks()
        # By name and by alias.
        self.tasks: Mapping[str, Task[..., Any, Any]] = MappingProxyType(self._tasks)
        self.jobs = Jobs(self)
        self.queues = Queues(self)
        self.schedules = Schedules(self)
        self.limits = Limits(self)
        self.subscriptions = Subscriptions(self)
        self.workers = Workers(self)
        self.workflows = Workflows(self)

    @overload
    def task(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Task[P, R, Coroutine[Any, Any, R]]: ...
    @overload
    def task(self, function: Callable[P, R], /) -> Task[P, R]: ...
    @overload
    def task(
        self,
        /,
        *,
        name: str | None = None,
        aliases: Sequence[str] = (),
        retry_on: RetryRule | None = None,
        **options: Unpack[Options],
    ) -> _Declare: ...
    def task(
        self,
        function: Callable[..., Any] | None = None,
        /,
        *,
        name: str | None = None,
        aliases: Sequence[str] = (),
        retry_on: RetryRule | None = None,
        **options: Unpack[Options],
    ) -> Any:
        """Declare a task. Jobs stored under one of its `aliases` run it too, which makes renaming safe."""

        def declare(function: Callable[..., Any]) -> Task[..., Any, Any]:
            if not callable(function):
                raise checks.refuse("what @app.task decorates", "a function (a name goes in name=)", function)
            return self._register(Task(self, function, name, retry_on, options), aliases)

        return declare if function is None else declare(function)

    def schedule(self, name: str, rule: RuleLike, call: Target, **options: Unpack[ScheduleOptions]) -> None:
        """Declare a schedule. It is checked now, and stored by each of this app's workers as it starts."""
        self.schedules._declare(name, rule, call, options)

    def batch(
        self,
        *,
        size: int,
        wait: checks.Duration = 0.1,
        concurrency: int = 1,
        name: str | None = None,
        aliases: Sequence[str] = (),
        retry_on: RetryRule | None = None,
        **options: Unpack[Options],
    ) -> DeclareBatch:
        """Declare a task whose jobs hold one item each, and whose function takes a list of up to `size`.

        It returns None, or a list with a result or an exception for each item.
        """
        batching = Batching.checked(size, wait, concurrency)

        def declare(function: Callable[..., Any]) -> Any:
            return self._register(BatchTask(self, function, name, retry_on, options, batching), aliases)

        return declare

    def on_startup(self, function: F) -> F:
        """Run a function, sync or async, in each worker process before it claims a job."""
        self._hooks.startup.append(function)
        return function

    def on_shutdown(self, function: F) -> F:
        """Run a function, sync or async, in each worker process after its last job."""
        self._hooks.shutdown.append(function)
        return function

    def middleware(self, function: F) -> F:
        """Wrap every attempt in a generator, sync or async, that takes the job and yields once."""
        self._hooks.add_middleware(function)
        return function

    def on(self, *kinds: EventKind) -> Callable[[Subscriber], Subscriber]:
        """Call a function, sync or async, with each JobEvent of these kinds, or of every kind."""
        return self._hooks.on(kinds)

    def bind(self, task: str, args: Mapping[str, Any] | None = None, **options: Unpack[Options]) -> Call[Any]:
        """A call of a task by name. The task's declaration applies if this app has it."""
        name = _unreserved(checks.name("a task's name", task))
        if not isinstance(args, Mapping | None) or not all(isinstance(field, str) for field in args or ()):
            raise checks.refuse("args", "a mapping from parameter names to values", args)
        arguments = dict(args or {})
        stored = dump_arguments(name, arguments, self._max_payload_bytes)
        if declared := self._tasks.get(name):
            return declared.using(**options)._call_stored(stored, declared._signature.load(stored))
        return Call(Settings().overridden(options).spec(name, arguments), stored)

    def enqueue(
        self,
        task: str,
        args: Mapping[str, Any] | None = None,
        *,
        tx: object = None,
        **options: Unpack[Options],
    ) -> Job[Any]:
        """Enqueue by name, with or without the task's code."""
        return self.enqueue_many([self.bind(task, args, **options)], tx=tx)[0]

    async def aenqueue(
        self,
        task: str,
        args: Mapping[str, Any] | None = None,
        *,
        tx: object = None,
        **options: Unpack[Options],
    ) -> Job[Any]:
        return (await self.aenqueue_many([self.bind(task, args, **options)], tx=tx))[0]

    def enqueue_many(self, calls: Iterable[Call[R]], tx: object = None) -> list[Job[R]]:
        """Enqueue all the calls or none. The jobs come back in the same order."""
        pieces, keyed = _in_pieces(calls)
        with sending(self._hooks.events, pieces) as sent:
            if keyed and tx is None:
                return sent(self._database.run_keyed(lambda: self._put(pieces)))
            return sent(self._database.run(self._put(pieces), tx=tx, single=len(pieces) == 1))

    async def aenqueue_many(self, calls: Iterable[Call[R]], tx: object = None) -> list[Job[R]]:
        pieces, keyed = _in_pieces(calls)
        with sending(self._hooks.events, pieces) as sent:
            if keyed and tx is None:
                return sent(await self._database.arun_keyed(lambda: self._put(pieces)))
            return sent(await self._database.arun(self._put(pieces), tx=tx, single=len(pieces) == 1))

    def start(
        self, flow: Workflow, *, tx: object = None, **options: Unpack[WorkflowOptions]
    ) -> Job[dict[str, Any]]:
        """Start a workflow, and enqueue its first steps. The job's result is the steps' results, by name."""
        pieces = [[self.workflows._bind(flow, options)]]
        with sending(self._hooks.events, pieces) as sent:
            return sent([self._database.run(self.workflows._start(pieces[0][0]), tx=tx)])[0]

    async def astart(
        self, flow: Workflow, *, tx: object = None, **options: Unpack[WorkflowOptions]
    ) -> Job[dict[str, Any]]:
        pieces = [[self.workflows._bind(flow, options)]]
        with sending(self._hooks.events, pieces) as sent:
            return sent([await self._database.arun(self.workflows._start(pieces[0][0]), tx=tx)])[0]

    def signal(self, job_id: int, name: str, value: Any = None, *, tx: object = None) -> bool:
        """Send a value to a job's `wait_for`, now or when it gets there. False if the job has ended."""
        return self._database.run(signals.send(job_id, name, value, self._max_payload_bytes), tx=tx)

    async def asignal(self, job_id: int, name: str, value: Any = None, *, tx: object = None) -> bool:
        return await self._database.arun(signals.send(job_id, name, value, self._max_payload_bytes), tx=tx)

    def publish(
        self,
        event: str,
        args: Mapping[str, Any] | None = None,
        *,
        tx: object = None,
        tenant: str | None = None,
    ) -> list[Job[Any]]:
        """Enqueue a job for each subscription to the event, all or none."""
        return self._database.run(self.subscriptions._publish(event, args, tenant), tx=tx)

    async def apublish(
        self,
        event: str,
        args: Mapping[str, Any] | None = None,
        *,
        tx: object = None,
        tenant: str | None = None,
    ) -> list[Job[Any]]:
        return await self._database.arun(self.subscriptions._publish(event, args, tenant), tx=tx)

    def job(self, job_id: int) -> JobInfo:
        """A snapshot of a job. Raises JobNotFound."""
        return self._database.run(_one_job(job_id))

    async def ajob(self, job_id: int) -> JobInfo:
        return await self._database.arun(_one_job(job_id))

    def migrate(self) -> list[int]:
        """Bring the schema up to date. Gives the versions that were applied."""
        return migrations.migrate(self._database, timeout=DEFAULT_TIMEOUT)

    async def amigrate(self) -> list[int]:
        return await asyncio.to_thread(self.migrate)

    def worker(self, **options: Unpack["WorkerOptions"]) -> "Worker":
        """A worker in this process: `await worker.run()`, or `async with worker:` beside a server."""
        from oarlock.worker.settings import WorkerSettings
        from oarlock.worker.worker import Worker

        return Worker(self, WorkerSettings.checked(options))

    def close(self) -> None:
        """Close idle connections. The app connects again if it is used afterwards."""
        if self._opened:
            self._opened.close()

    @property
    def _database(self) -> Database:
        if self._opened is None:
            with self._opening:
                if self._opened is None:
                    self._opened = self._open(configured_url(self._url), self._settings)
        return self._opened

    def _open(self, url: str, settings: DatabaseSettings) -> Database:
        opened = open_database(url, settings, self._directory)
        opened.dialect.on_news = self._hooks.events.hear
        return opened

    def _point_at(self, url: str, schema: str | None = None) -> None:
        """Use another database than the one the code names, as `--database` asks."""
        self.close()
        self._url, self._opened = url, None
        self._settings = self._settings._replace(schema=schema or self._settings.schema)

    def _register(self, task: Task[..., Any, Any], aliases: Sequence[str]) -> Task[..., Any, Any]:
        if isinstance(aliases, str):
            raise checks.refuse("aliases", "a list of names", aliases)
        names = [task.name, *(checks.name("an alias", alias) for alias in aliases)]
        for name in map(_unreserved, names):
            if name in self._tasks:
                raise InvalidJob(f"two tasks are named {name!r}: give one of them another name=")
        self._tasks.update(dict.fromkeys(names, task))
        return task

    def _put(self, pieces: list[list[Call[R]]]) -> Op[list[Job[R]]]:
        jobs: list[Job[R]] = []
        for calls in pieces:
            limit = self._max_payload_bytes
            placed = yield from self._database.dialect.put(
                [
                    (call._spec.within(limit) if call._spec.append else call._spec, call._args)
                    for call in calls
                ]
            )
            jobs += [
                Job(self, job_id, created, call._load_result)
                for call, (job_id, created) in zip(calls, placed, strict=True)
            ]
        return jobs


def _unreserved(task: str) -> str:
    if task == WORKFLOW_TASK:
        raise InvalidJob(f"the task name {task!r} is reserved for workflows, which app.start() starts")
    return task


def _in_pieces(calls: Iterable[Call[R]]) -> tuple[list[list[Call[R]]], bool]:
    """Also says whether any call has a key."""
    pieces: list[list[Call[R]]] = []
    size = _PIECE_BYTES
    keyed = False
    for call in calls:
        if not isinstance(call, Call):
            raise checks.refuse("each of the calls", "made by task.bind(...)", call)
        if size >= _PIECE_BYTES:
            pieces.append([])
            size = 0
        pieces[-1].append(call)
        size += len(call._args) + _PIECE_BYTES // _PIECE_JOBS
        keyed = keyed or call._spec.key is not None or call._spec.idempotency_key is not None
    # Keys are locked in one order within a piece only, and two pieces could deadlock with a rival's.
    return [[call for piece in pieces for call in piece]] if keyed else pieces, keyed


def _one_job(job_id: int) -> Op[JobInfo]:
    for info in (yield from job_search.newest(Selection({"ids": [job_id]}), 1)):
        return info
    raise JobNotFound(job_id)
