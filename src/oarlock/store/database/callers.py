"""The caller's own connection, given as `tx=`, whichever library it comes from.

A library is recognised only if it is already imported, so none is loaded here.
"""

import sqlite3
import sys
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

from oarlock.model.errors import InvalidJob
from oarlock.store.database.operation import Rows
from oarlock.store.database.runner import Step, calls
from oarlock.store.database.statements import Style


class Caller(NamedTuple):
    dialect: str
    style: Style
    # Gives rows, or an awaitable of them if `is_async`.
    fetch: Callable[[str, Any], Any]
    in_transaction: bool
    # Whether a statement outside a transaction commits by itself.
    autocommit: bool
    # The driver's own connection, which outlives the wrappers that pools and sessions put around it.
    raw: Any
    is_async: bool = False

    def execute(self, step: Step) -> Rows:
        return [row for call in calls(*step, self.style) for row in self.fetch(*call)]

    async def aexecute(self, step: Step) -> Rows:
        return [row for call in calls(*step, self.style) for row in await self.fetch(*call)]


def _is(tx: object, module: str, *names: str) -> bool:
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(tx, tuple(getattr(loaded, name) for name in names))


def async_sqlalchemy(tx: Any) -> Any:
    """The async SQLAlchemy session or connection behind `tx`, or None if `tx` is something else."""
    if _is(tx, "sqlalchemy.ext.asyncio", "async_scoped_session"):
        return tx()
    return tx if _is(tx, "sqlalchemy.ext.asyncio", "AsyncSession", "AsyncConnection") else None


def is_django(tx: object) -> bool:
    return _is(tx, "django.db.backends.base.base", "BaseDatabaseWrapper") or _is(
        tx, "django.utils.connection", "ConnectionProxy"
    )


def in_transaction(tx: Any) -> bool:
    """Unlike `adapt`, this neither begins a transaction nor makes a session take a connection."""
    tx = async_sqlalchemy(tx) or (tx() if _is(tx, "sqlalchemy.orm", "scoped_session") else tx)
    if callable(ask := getattr(tx, "in_transaction", None)):
        return bool(ask())
    return adapt(tx).in_transaction


def adapt(tx: Any) -> Caller:
    if isinstance(tx, sqlite3.Connection):
        return Caller("sqlite", "named", _sqlite_fetch(tx), *_sqlite_state(tx), tx)
    if _is(tx, "psycopg", "Connection", "AsyncConnection"):
        return _psycopg(tx)
    if _is(tx, "psycopg2.extensions", "connection"):
        return _psycopg2(tx)
    if _is(tx, "asyncpg", "Connection"):
        return Caller(
            "postgresql",
            "numbered",
            lambda sql, values: tx.fetch(sql, *values),
            tx.is_in_transaction(),
            autocommit=True,
            raw=getattr(tx, "_con", tx),  # a pool hands out a new proxy each time
            is_async=True,
        )
    if _is(tx, "sqlalchemy.orm", "Session", "scoped_session"):
        return _sqlalchemy(_connection_of_session(tx))
    if _is(tx, "sqlalchemy.engine", "Connection"):
        return _sqlalchemy(tx)
    if is_django(tx):
        return _django(tx)
    raise InvalidJob(
        "tx must be a psycopg, psycopg2, asyncpg, sqlite3 or Django connection, or a SQLAlchemy Session or "
        f"Connection, not {type(tx).__module__}.{type(tx).__qualname__}"
    )


def _sqlite_state(connection: Any) -> tuple[bool, bool]:
    # Returns (in_transaction, autocommit). `autocommit` arrived in Python 3.12; -1 defers to
    # `isolation_level`.
    autocommit = getattr(connection, "autocommit", -1)
    return connection.in_transaction, bool(
        connection.isolation_level is None if autocommit == -1 else autocommit
    )


def _sqlite_fetch(connection: sqlite3.Connection) -> Callable[[str, Any], Rows]:
    def fetch(sql: str, values: Any) -> Rows:
        cursor = connection.cursor()
        cursor.row_factory = None
        return cursor.execute(sql, values).fetchall()

    return fetch


def _psycopg(connection: Any) -> Caller:
    import psycopg
    from psycopg.rows import tuple_row

    def fetch(sql: str, values: Any) -> Rows:
        cursor = psycopg.RawCursor(connection, row_factory=tuple_row).execute(sql, values)
        return cursor.fetchall() if cursor.description else []

    async def afetch(sql: str, values: Any) -> Rows:
        cursor = await psycopg.AsyncRawCursor(connection, row_factory=tuple_row).execute(sql, values)
        return await cursor.fetchall() if cursor.description else []

    if connection.pgconn.pipeline_status:
        raise InvalidJob(
            "tx is in pipeline mode, where Oarlock cannot read its answers: leave the pipeline first"
        )
    is_async = isinstance(connection, psycopg.AsyncConnection)
    begun = connection.pgconn.transaction_status != psycopg.pq.TransactionStatus.IDLE
    return Caller(
        "postgresql",
        "numbered",
        afetch if is_async else fetch,
        begun,
        connection.autocommit,
        connection,
        is_async,
    )


def _psycopg2(connection: Any) -> Caller:
    extensions = sys.modules["psycopg2.extensions"]

    def fetch(sql: str, values: Any) -> Rows:
        with connection.cursor(cursor_factory=extensions.cursor) as cursor:
            cursor.execute(sql, values)
            return list(cursor.fetchall()) if cursor.description else []

    begun = connection.get_transaction_status() != extensions.TRANSACTION_STATUS_IDLE
    return Caller("postgresql", "pyformat", fetch, begun, connection.autocommit, connection)


def _connection_of_session(session: Any) -> Any:
    from sqlalchemy.exc import UnboundExecutionError

    try:
        return session.connection()
    except UnboundExecutionError:
        session = session() if _is(session, "sqlalchemy.orm", "scoped_session") else session
        if len(engines := set(getattr(session, "binds", {}).values())) == 1:
            return session.connection(bind_arguments={"bind": engines.pop()})
    raise InvalidJob(
        "tx is a Session with no single engine: pass the connection that leads to the jobs, "
        'such as tx=session.connection(bind_arguments={"mapper": Order})'
    )


def _sqlalchemy(connection: Any) -> Caller:
    from sqlalchemy import text

    def fetch(sql: str, values: Any) -> Rows:
        result = connection.execute(text(sql), values)
        return list(result) if result.returns_rows else []

    if not connection.in_transaction():
        # Begin now, not at the first statement: an event listener may send BEGIN, which changes the state
        # that is read below.
        connection.begin()
    pooled = connection.connection
    raw = pooled.driver_connection
    if connection.dialect.name == "sqlite":
        return Caller("sqlite", "named", fetch, *_sqlite_state(raw), raw)
    autocommit = bool(getattr(pooled.dbapi_connection, "autocommit", False))
    return Caller(connection.dialect.name, "named", fetch, not autocommit, autocommit, raw)


def _django(connection: Any) -> Caller:
    def fetch(sql: str, values: Any) -> Rows:
        with connection.cursor() as cursor:
            cursor.execute(sql, values)
            return list(cursor.fetchall()) if cursor.description else []

    autocommit = connection.get_autocommit()
    begun = connection.connection.in_transaction if connection.vendor == "sqlite" else not autocommit
    return Caller(connection.vendor, "pyformat", fetch, begun, autocommit, connection.connection)


def run_script(tx: Any, script: str) -> None:
    """Run SQL that has no parameters, so that no driver reads a colon or a percent sign in it as one."""
    if _is(tx, "sqlalchemy.orm", "Session", "scoped_session"):
        tx = _connection_of_session(tx)
    if _is(tx, "sqlalchemy.engine", "Connection"):
        if tx.dialect.driver == "asyncpg":  # which takes several statements only outside SQLAlchemy's cursor
            tx.exec_driver_sql("select 1")
            tx.connection.dbapi_connection.run_async(lambda driver: driver.execute(script))
        else:
            tx.exec_driver_sql(script, execution_options={"no_parameters": True})
    else:
        with closing(tx.cursor()) as cursor:
            cursor.execute(script)
