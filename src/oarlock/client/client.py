"""`Client`: a lazily opened database, and the calls on it that need no task's code."""

import os
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar, Unpack

from oarlock.client import enqueue
from oarlock.client.declared import Declared
from oarlock.client.job import Job, read_job
from oarlock.model import checks, codec
from oarlock.model.call import Call
from oarlock.model.checks import MAX_ID
from oarlock.model.conversion.converters import dump_plain
from oarlock.model.errors import InvalidJob
from oarlock.model.graphs import JOB_SET_TASK, WORKFLOW_TASK
from oarlock.model.json_options import from_plain
from oarlock.model.options import Options, Settings
from oarlock.model.records import JobInfo
from oarlock.model.secrets.encryption import Keyring
from oarlock.model.signature import dump_unchecked_arguments
from oarlock.store.database import migrations
from oarlock.store.database.database import DEFAULT_TIMEOUT, Database, DatabaseSettings
from oarlock.store.database.deadline import to_thread
from oarlock.store.database.operation import Op, query
from oarlock.store.location import configured_url, open_database
from oarlock.store.workflows import suspensions
from oarlock.telemetry import tracing
from oarlock.telemetry.events import Events

R = TypeVar("R")


class Client:
    def __init__(
        self,
        url: str | os.PathLike[str] | None,
        settings: DatabaseSettings,
        max_payload_bytes: int,
        keyring: Keyring,
    ) -> None:
        self._keyring = keyring
        self._url = url
        self._settings = settings
        self._max_payload_bytes = max_payload_bytes
        self._directory = Path.cwd()
        self._opened: Database | None = None
        self._opening = threading.Lock()
        self._events = Events()
        self._declared = Declared()

    def bind(self, task: str, args: Mapping[str, Any] | None = None, **options: Unpack[Options]) -> Call[Any]:
        """A call of a task by name. The task's declaration applies if this app has it, or it is published."""
        name = unreserved(checks.name("a task's name", task))
        if not isinstance(args, Mapping | None) or not all(isinstance(field, str) for field in args or ()):
            raise checks.refuse("args", "a mapping from parameter names to values", args)
        return self._make_call(name, dict(args or {}), options)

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
        return self._send(calls, tx)

    async def aenqueue_many(self, calls: Iterable[Call[R]], tx: object = None) -> list[Job[R]]:
        return await self._asend(calls, tx)

    def publish(
        self,
        event: str,
        args: Mapping[str, Any] | None = None,
        *,
        tx: object = None,
        tenant: str | None = None,
    ) -> list[Job[Any]]:
        """Enqueue a job for each subscription to the event, all or none."""
        return self._database.run(self._publish(event, args, tenant), tx=tx)

    async def apublish(
        self,
        event: str,
        args: Mapping[str, Any] | None = None,
        *,
        tx: object = None,
        tenant: str | None = None,
    ) -> list[Job[Any]]:
        return await self._database.arun(self._publish(event, args, tenant), tx=tx)

    def job(self, job_id: int) -> JobInfo:
        """A snapshot of a job. Raises JobNotFound."""
        return self._database.run(read_job(job_id))

    async def ajob(self, job_id: int) -> JobInfo:
        return await self._database.arun(read_job(job_id))

    def migrate(self) -> list[int]:
        """Bring the schema up to date. Gives the versions that were applied."""
        return migrations.migrate(self._database, timeout=DEFAULT_TIMEOUT)

    async def amigrate(self) -> list[int]:
        return await to_thread(self.migrate)

    def signal(self, job_id: int, name: str, value: Any = None, *, tx: object = None) -> bool:
        """Send a value to a job's `wait_for`, now or when it gets there. False if the job has ended."""
        return self._database.run(self._signal(job_id, name, value), tx=tx)

    async def asignal(self, job_id: int, name: str, value: Any = None, *, tx: object = None) -> bool:
        return await self._database.arun(self._signal(job_id, name, value), tx=tx)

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
        opened.dialect.keyring = self._keyring
        opened.dialect.on_events = self._events.emit_committed
        return opened

    def _point_at(self, url: str, schema: str | None = None) -> None:
        """Use another database than the one the code names, as `--database` asks."""
        self.close()
        self._url, self._opened, self._declared = url, None, Declared()
        self._settings = self._settings._replace(schema=schema or self._settings.schema)

    def _make_call(self, task: str, args: Mapping[str, Any], options: Options) -> Call[Any]:
        """App overrides this to apply the declaration of a task that it has."""
        stored = dump_unchecked_arguments(task, args, self._max_payload_bytes)
        return Call(Settings().overridden(options).spec(task), stored, given=options)

    def _send(self, calls: Iterable[Call[R]], tx: object, *, advance: bool = False) -> list[Job[R]]:
        pieces, keyed, by_name = enqueue.in_pieces(calls)
        if by_name and self._declared.is_stale:
            self._database.run(self._declared.refresh(before_writing=tx is not None), tx=tx)
        if by_name and self._declared.tasks:
            pieces, keyed, _ = enqueue.in_pieces(map(self._declared.apply, chain(*pieces)))
        insert = partial(enqueue.insert, self, pieces, advance=advance)
        single = len(pieces) == 1 and not advance and not enqueue.job_sets_of(pieces)
        with tracing.sending(self._events, pieces) as sent:
            if keyed and tx is None and single:
                jobs = self._database.run_keyed(insert)
            else:
                jobs = self._database.run(insert(), tx=tx, single=single, timeout=enqueue.timeout_for(pieces))
            sent(jobs)
        return jobs

    async def _asend(self, calls: Iterable[Call[R]], tx: object, *, advance: bool = False) -> list[Job[R]]:
        pieces, keyed, by_name = enqueue.in_pieces(calls)
        if by_name and self._declared.is_stale:
            await self._database.arun(self._declared.refresh(before_writing=tx is not None), tx=tx)
        if by_name and self._declared.tasks:
            pieces, keyed, _ = enqueue.in_pieces(map(self._declared.apply, chain(*pieces)))
        insert = partial(enqueue.insert, self, pieces, advance=advance)
        single = len(pieces) == 1 and not advance and not enqueue.job_sets_of(pieces)
        with tracing.sending(self._events, pieces) as sent:
            if keyed and tx is None and single:
                jobs = await self._database.arun_keyed(insert)
            else:
                jobs = await self._database.arun(
                    insert(), tx=tx, single=single, timeout=enqueue.timeout_for(pieces)
                )
            sent(jobs)
        return jobs

    def _publish(self, event: str, args: Mapping[str, Any] | None, tenant: str | None) -> Op[list[Job[Any]]]:
        # Outside the generator, so that bad input is refused before any SQL runs, even with no subscribers.
        self.bind(f"event {checks.name('an event', event)}"[:60], args, tenant=tenant)
        trace = tracing.current()  # `fan_out` may run on another thread, which lacks this context
        overrides = {"tenant": tenant} if tenant else {}

        def fan_out() -> Op[list[Job[Any]]]:
            calls = [
                self.bind(task, args, **from_plain(codec.peek(options) | overrides))
                for _, task, options in (yield query("subscriptions_to", event=event))
            ]
            for n, call in enumerate(calls):
                calls[n] = yield from self._declared.applied(call)
            pieces = [tracing.continuing(calls, trace)] if calls else []
            return (yield from enqueue.insert(self, pieces))

        return fan_out()

    def _signal(self, job_id: int, name: str, value: object) -> Op[bool]:
        job_id, name = checks.integer("a job id", job_id, 1, MAX_ID), checks.name("a signal's name", name)
        stored = dump_plain(f"the value of signal {name!r}", value, self._max_payload_bytes)
        return suspensions.send_signal(job_id, name, stored)


@dataclass(eq=False, repr=False)
class Manager:
    """The base of `app.jobs`, `app.queues` and the other groups of calls."""

    _client: Client

    @property
    def _database(self) -> Database:
        return self._client._database


def unreserved(task: str) -> str:
    if task == WORKFLOW_TASK:
        raise InvalidJob(f"the task name {task!r} is reserved for workflows, which app.start() starts")
    if task == JOB_SET_TASK:
        raise InvalidJob(
            f"the task name {task!r} is reserved for job sets, which app.job_sets.create() makes"
        )
    return task
