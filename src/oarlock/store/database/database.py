"""A handle on one database: runs operations on its own connections or on the caller's."""

import asyncio
import os
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Protocol, cast

from oarlock.model.errors import DatabaseLocked, DatabaseUnavailable, InvalidJob, SchemaError
from oarlock.model.findings import Finding
from oarlock.store.database import callers
from oarlock.store.database.callers import Caller
from oarlock.store.database.deadline import BACKGROUND_TIMEOUT as BACKGROUND_TIMEOUT
from oarlock.store.database.deadline import DEFAULT_TIMEOUT as DEFAULT_TIMEOUT
from oarlock.store.database.deadline import Deadline, Timeout
from oarlock.store.database.dialect import Dialect
from oarlock.store.database.listener import Listener
from oarlock.store.database.operation import Op, Rows, T, query
from oarlock.store.database.pool import Pool, Pooled
from oarlock.store.database.runner import BEGIN, Steps, TransactionPlan, adrive, drive, steps
from oarlock.store.database.statements import Statement
from oarlock.store.database.thread_pool import DaemonThreadPool

KEY_WAIT_PAUSE = 0.2
SCHEMA_RECHECK_INTERVAL = 30.0
RECHECK_TIMEOUT = 1.0


class DatabaseSettings(NamedTuple):
    schema: str = "oarlock"
    migrate: bool = True
    pool_size: int = 3
    notify: bool = True
    listen_url: str | None = None


class Connection(Pooled, Protocol):
    # How long each statement may wait, while there is no `deadline`.
    timeout: float

    def share_deadline(self, deadline: Deadline | None) -> None:
        """Have the statements that follow share one deadline, or with None, go back to `timeout`."""

    def execute(self, statement: Statement, parameters: Any) -> Rows:
        """Raises `DatabaseUnavailable` for any error that a retry could cure."""

    def run_script(self, script: str) -> None: ...


class Database(ABC):
    # The statements that begin a write transaction on a pooled connection, and on the caller's.
    begin: Statement
    begin_for_caller = BEGIN
    # True for a server: a worker that is cut off must assume that others can reach it and take over its jobs.
    remote: bool
    # The key in Django's DATABASES, if that is known.
    django_alias: str | None = None

    def __init__(self, dialect: Dialect, url: str, label: str, settings: DatabaseSettings) -> None:
        self.dialect = dialect
        self.url = url
        # Names the database with no password in it.
        self.label = label
        self.settings = settings
        self.serves_a_worker = False
        self._schema_checked = False
        self._recheck_at = 0.0
        self._per_process: dict[object, Any] = {}
        _databases.add(self)

    @property
    def pool(self) -> Pool[Connection]:
        return self.per_process(_make_pool)

    @property
    def listener(self) -> Listener:
        return self.per_process(type(self).make_listener)

    @abstractmethod
    def connect(self, timeout: Timeout) -> Connection: ...

    @abstractmethod
    def make_listener(self) -> Listener: ...

    @abstractmethod
    def check_schema(self, deadline: Deadline, *, caller_may_block: bool) -> None:
        """Migrate, or raise `SchemaError` if the schema is old and `settings.migrate` is off."""

    @abstractmethod
    def examine(self, old_after: float) -> Op[list[Finding]]:
        """The checks of `oarlock doctor`. A transaction open for `old_after` seconds is reported."""

    @abstractmethod
    def examine_schema(self) -> Op[list[Finding]]:
        """The checks of `oarlock doctor` that read only the catalog, and so work on a damaged schema."""

    def reindex(self, old_after: float) -> list[Finding]:
        """Rebuild bloated and invalid indexes. SQLite has none: it merges pages as they empty."""
        return []

    def housekeep(self) -> None:  # noqa: B027 - a server does its own housekeeping
        pass

    def check_caller(self, caller: Caller) -> Steps[None]:
        """Refuse a caller's connection that leads to some other database."""
        yield from ()

    def per_process(self, make: Callable[[Any], T]) -> T:
        """The one `make(self)` of this process. A forked child, which inherits no threads, gets a new one.

        It is made on first use and not at the fork, so that gevent can patch the child's locks in between.
        """
        if make not in self._per_process:
            self._per_process.setdefault(make, make(self))
        return cast(T, self._per_process[make])

    def close(self) -> None:
        """Close the idle connections. The handle stays usable, and connects again when needed."""
        self.pool.close_idle()
        self.listener.close_idle()

    def run(
        self, op: Op[T], *, tx: object = None, single: bool = False, timeout: Timeout = DEFAULT_TIMEOUT
    ) -> T:
        """Run an operation atomically, on a pooled connection or in the caller's `tx`.

        `single` says that its only write is one call of a `Dialect` procedure. Where that is one statement,
        BEGIN and COMMIT are left out.
        """
        if tx is None:
            deadline = Deadline.of(timeout)
            self.ensure_schema(deadline)
            return self.run_unchecked(op, single=single, timeout=deadline)
        caller = None if callers.async_sqlalchemy(tx) else self._adapt(tx)
        if caller is None or caller.is_async:
            raise InvalidJob("tx is an async connection: use the call's async twin, such as aenqueue")
        self.ensure_schema(timeout, caller_may_block=caller.in_transaction)
        return drive(self._steps_for(caller, op, single), caller.execute)

    async def arun(
        self, op: Op[T], *, tx: object = None, single: bool = False, timeout: Timeout = DEFAULT_TIMEOUT
    ) -> T:
        deadline = Deadline.of(timeout)
        run = partial(self.run, op, single=single, timeout=deadline)
        if tx is None:
            return await self.per_process(_make_threads).submit(run, deadline)
        if callers.is_django(tx):
            from asgiref.sync import sync_to_async

            return await sync_to_async(lambda: run(tx=tx))()
        if not self._schema_checked or time.monotonic() > self._recheck_at:
            await asyncio.to_thread(self.ensure_schema, deadline, caller_may_block=True)
        if async_tx := callers.async_sqlalchemy(tx):
            result: T = await async_tx.run_sync(lambda sync: run(tx=sync))
            return result
        caller = self._adapt(tx)
        work = self._steps_for(caller, op, single)
        # A sync connection may be bound to this thread,
        # so it is used here although that blocks the event loop.
        return await adrive(work, caller.aexecute) if caller.is_async else drive(work, caller.execute)

    def run_keyed(self, make_op: Callable[[], Op[T]], timeout: Timeout = DEFAULT_TIMEOUT) -> T:
        """Run an enqueue that may wait for another transaction's key.

        In a worker's process it gives its connection back between short waits, so that waiting calls cannot
        take up the whole pool and stall the worker.
        """
        deadline = Deadline.of(timeout)
        if not (self.remote and self.serves_a_worker):
            return self.run(make_op(), single=True, timeout=deadline)

        def briefly() -> Op[T]:
            yield query("wait_briefly")
            return (yield from make_op())

        while True:
            try:
                return self.run(briefly(), timeout=deadline)
            except DatabaseLocked:
                if deadline.left() < KEY_WAIT_PAUSE:
                    raise
                time.sleep(KEY_WAIT_PAUSE)

    async def arun_keyed(self, make_op: Callable[[], Op[T]]) -> T:
        deadline = Deadline(DEFAULT_TIMEOUT)
        return await self.per_process(_make_threads).submit(
            partial(self.run_keyed, make_op, deadline), deadline
        )

    def run_unchecked(self, op: Op[T], *, single: bool = False, timeout: Timeout = DEFAULT_TIMEOUT) -> T:
        """Run an operation on a pooled connection, without `ensure_schema`."""
        pool, deadline = self.pool, Deadline.of(timeout)
        connection = pool.take(deadline)
        try:
            result = self.run_on(connection, op, single=single, timeout=deadline)
        except Exception as error:
            if isinstance(error, DatabaseUnavailable) and not isinstance(error, DatabaseLocked):
                pool.close_idle()  # whatever cut this connection off has cut off the others
            pool.give_back(connection)
            raise
        except BaseException:
            pool.discard(connection)  # it may be in the middle of a transaction
            raise
        pool.give_back(connection)
        return result

    def run_on(self, connection: Connection, op: Op[T], *, single: bool = False, timeout: Timeout) -> T:
        begin = None if single and self.dialect.atomic_procedures else self.begin
        connection.share_deadline(Deadline.of(timeout))
        try:
            return drive(
                steps(op, self.dialect, TransactionPlan(begin, commit=True)),
                lambda step: connection.execute(*step),
            )
        finally:
            connection.share_deadline(None)

    def ensure_schema(self, timeout: Timeout = DEFAULT_TIMEOUT, *, caller_may_block: bool = False) -> None:
        if not self._schema_checked:
            lock, deadline = self.per_process(_make_schema_lock), Deadline.of(timeout)
            if not lock.acquire(timeout=deadline.left()):
                raise DatabaseUnavailable(f"{self.label} did not answer within {deadline.seconds:g} s")
            try:
                if not self._schema_checked:
                    self.check_schema(deadline, caller_may_block=caller_may_block)
                    self._schema_checked, self._recheck_at = True, time.monotonic() + SCHEMA_RECHECK_INTERVAL
            finally:
                lock.release()
        elif time.monotonic() > self._recheck_at:
            with suppress(DatabaseUnavailable):  # the caller's own connection may be sound
                self.recheck_schema(min(Deadline.of(timeout).left() / 2, RECHECK_TIMEOUT))

    def recheck_schema(self, timeout: Timeout) -> None:
        """Raise `SchemaError`, from now on in every call, if a newer version has made this one too old."""
        self._recheck_at = time.monotonic() + SCHEMA_RECHECK_INTERVAL
        try:
            self.check_schema(Deadline.of(timeout), caller_may_block=True)
        except SchemaError:
            self._schema_checked = False
            raise

    def _adapt(self, tx: Any) -> Caller:
        if self.django_alias and callers.is_django(tx) and tx.alias != self.django_alias:
            raise InvalidJob(
                f"tx is Django's database {tx.alias!r}, but the jobs are in {self.django_alias!r}: "
                "make the call from transaction.on_commit instead"
            )
        caller = callers.adapt(tx)
        if caller.dialect != self.dialect.name:
            raise InvalidJob(f"tx is a {caller.dialect} connection, but the jobs are in {self.label}")
        return caller

    def _steps_for(self, caller: Caller, op: Op[T], single: bool) -> Steps[T]:
        """The statements for the caller's connection. They commit only a transaction that they began."""
        yield from self.check_caller(caller)
        plan = TransactionPlan()
        if caller.in_transaction or (single and self.dialect.atomic_procedures):
            pass
        elif caller.autocommit:
            # There is no transaction of the caller's to join, and one left open would never commit.
            plan = TransactionPlan(self.begin_for_caller, commit=True)
        elif self.begin_for_caller is not BEGIN:
            plan = TransactionPlan(self.begin_for_caller)
        return (yield from steps(op, self.dialect, plan))


def _make_pool(database: Database) -> Pool[Connection]:
    pool = Pool(database.connect, database.settings.pool_size)
    weakref.finalize(database, _close_in, os.getpid(), pool)
    return pool


def _make_threads(database: Database) -> DaemonThreadPool:
    return DaemonThreadPool(database.settings.pool_size)


def _make_schema_lock(database: Database) -> threading.Lock:
    return threading.Lock()


def _close_in(pid: int, pool: Pool[Connection]) -> None:
    if os.getpid() == pid:  # in a forked child, closing would end the parent's sessions
        pool.close_idle()


def _after_fork_in_child() -> None:
    for database in list(_databases):
        database._per_process = {}


_databases: weakref.WeakSet[Database] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork_in_child)
