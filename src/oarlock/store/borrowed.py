"""A `Database` that runs every operation on Django's or a test's connection, in its open transaction."""

import time
from collections.abc import Callable
from typing import Any

from oarlock.model.errors import OarlockError, SchemaError
from oarlock.model.findings import Finding
from oarlock.store.database import callers, migrations
from oarlock.store.database.callers import Caller
from oarlock.store.database.database import DEFAULT_TIMEOUT, Connection, Database
from oarlock.store.database.deadline import Deadline, Timeout
from oarlock.store.database.listener import Listener
from oarlock.store.database.operation import EVENTS, Op, T, rows
from oarlock.store.database.runner import Steps, drive
from oarlock.store.sqlite.connection import _statements


class BorrowedDatabase(Database):
    """Wraps `own`, the `Database` with Oarlock's own pool, whose dialect and settings it uses.

    `reachable` is false in a test whose transaction never commits. No other connection can see its jobs, so
    calls that need one (waiting for a result, listening) are refused.
    """

    # False even on PostgreSQL: `remote` lets claims start threads, and the connection may be bound to one.
    remote = False

    def __init__(self, own: Database, connection: Any, *, reachable: bool) -> None:
        self._own, self._connection, self._reachable = own, connection, reachable
        self.dialect, self.settings, self.url, self.label = own.dialect, own.settings, own.url, own.label
        self.begin, self.begin_for_caller = own.begin, own.begin_for_caller
        self.django_alias = own.django_alias
        self.serves_a_worker = self._schema_checked = False
        self._recheck_at = 0.0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    @property
    def listener(self) -> Listener:
        return self._own_if_reachable().listener

    def connect(self, timeout: Timeout) -> Connection:
        return self._own_if_reachable().connect(timeout)

    def make_listener(self) -> Listener:
        return self._own_if_reachable().make_listener()

    def examine(self, old_after: float) -> Op[list[Finding]]:
        return self._own.examine(old_after)

    def examine_schema(self) -> Op[list[Finding]]:
        return self._own.examine_schema()

    def reindex(self, old_after: float) -> list[Finding]:
        return self._own.reindex(old_after)

    def per_process(self, make: Callable[[Any], T]) -> T:
        return self._own_if_reachable().per_process(make)

    def close(self) -> None:
        self._own.close()

    def run(
        self, op: Op[T], *, tx: object = None, single: bool = False, timeout: Timeout = DEFAULT_TIMEOUT
    ) -> T:
        if self._is_foreign(tx):
            return self._own.run(op, tx=tx, single=single, timeout=timeout)
        return super().run(op, tx=self._connection if tx is None else tx, single=single, timeout=timeout)

    async def arun(
        self, op: Op[T], *, tx: object = None, single: bool = False, timeout: Timeout = DEFAULT_TIMEOUT
    ) -> T:
        if self._is_foreign(tx):
            return await self._own.arun(op, tx=tx, single=single, timeout=timeout)
        tx = self._connection if tx is None else tx
        return await super().arun(op, tx=tx, single=single, timeout=timeout)

    async def arun_keyed(self, make_op: Callable[[], Op[T]]) -> T:
        return await self.arun(make_op(), single=True)

    def ensure_schema(self, timeout: Timeout = DEFAULT_TIMEOUT, *, caller_may_block: bool = False) -> None:
        if not self._schema_checked or time.monotonic() > self._recheck_at:
            self.recheck_schema(timeout)
            self._schema_checked = True

    def check_schema(self, deadline: Deadline, *, caller_may_block: bool) -> None:
        if self._pending():
            raise SchemaError(f"the schema in {self.label} is missing or old: run `manage.py migrate`")

    def migrate(self) -> list[int]:
        """Apply the pending migrations. Call it inside a transaction."""
        due = self._pending()
        if due and self._own.remote:
            self._execute(self.dialect.expand(self.dialect.sources["await_migrations"]))
            due = self._pending()  # another process may have come first
        for migration in due:
            # SQLite's driver takes one statement at a time.
            for script in [migration.script] if self._own.remote else _statements(migration.script):
                self._execute(script)
        return [migration.version for migration in due]

    def undo_migrations(self) -> None:
        """Drop what the applied migrations created. Call it inside a transaction."""
        pending = self._pending()
        applied = [each for each in migrations.shipped(self.dialect) if each not in pending]
        for statement in migrations.undoing(applied):
            self._execute(statement)
        self._schema_checked = False

    def remove(self) -> None:
        """Drop a throwaway schema with everything in it, whoever put it there."""
        for (statement,) in self._unchecked(rows("removal_script")):
            self._execute(statement)
        self._schema_checked = False

    def _is_foreign(self, tx: object) -> bool:
        return self._reachable and tx is not None and not callers.is_django(tx)

    def _steps_for(self, caller: Caller, op: Op[T], single: bool) -> Steps[T]:
        """Also delivers the operation's events to subscribers, once Django's transaction commits."""
        events: list[Any] = []
        result = yield from super()._steps_for(caller, _collecting_events(op, events), single)
        if events and self._reachable and self._connection.in_atomic_block:
            self._connection.on_commit(lambda: self.dialect.on_events(events))
        elif events and (caller.autocommit or not self._reachable):  # a test's transaction never commits
            self.dialect.on_events(events)
        return result

    def _pending(self) -> list[migrations.Migration]:
        return self._unchecked(migrations.pending(migrations.shipped(self.dialect)))

    def _unchecked(self, op: Op[T]) -> T:
        caller = self._adapt(self._connection)
        return drive(self._steps_for(caller, op, False), caller.execute)

    def _execute(self, script: str) -> None:
        callers.run_script(self._connection, script)

    def _own_if_reachable(self) -> Database:
        if not self._reachable:
            raise OarlockError(
                "no worker can reach this test's jobs, so none can be waited for: "
                "run them with a Sandbox's drain() or finish()"
            )
        return self._own


def _collecting_events(op: Op[T], events: list[Any]) -> Op[T]:
    answer: Any = None
    while True:
        try:
            query = op.send(answer)
        except StopIteration as done:
            result: T = done.value
            return result
        if query.statement is EVENTS:
            events.append(query.parameters)
        else:
            answer = yield query
