"""Keeping a Sandbox's jobs on the test's own SQLAlchemy connection, whose transaction is rolled back."""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from oarlock.app import App
from oarlock.background import on_event_loop
from oarlock.model.errors import ConfigurationError, OarlockError
from oarlock.store.borrowed import BorrowedDatabase
from oarlock.store.database import callers
from oarlock.store.database.database import DEFAULT_TIMEOUT, Database
from oarlock.store.database.deadline import Timeout
from oarlock.store.database.operation import Op

T = TypeVar("T")


class SqlAlchemyConnection(Protocol):
    """A Session or a Connection, sync or async."""

    def in_transaction(self) -> bool: ...


class _OnAsyncConnection(BorrowedDatabase):
    """Calls from the Sandbox's threads go to the test's event loop, which owns the connection."""

    def __init__(self, own: Database, connection: Any, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(
            own,
            connection.sync_session if hasattr(connection, "sync_session") else connection.sync_connection,
            reachable=False,
        )
        self._async = connection
        self._loop = loop
        self._turn = asyncio.Lock()

    def run(
        self, op: Op[T], *, tx: object = None, single: bool = False, timeout: Timeout = DEFAULT_TIMEOUT
    ) -> T:
        return self.through_loop(lambda: BorrowedDatabase.run(self, op, single=single))

    async def arun(
        self, op: Op[T], *, tx: object = None, single: bool = False, timeout: Timeout = DEFAULT_TIMEOUT
    ) -> T:
        return await self._in_greenlet(lambda: BorrowedDatabase.run(self, op, single=single))

    def through_loop(self, call: Callable[[], T]) -> T:
        if on_event_loop():
            raise OarlockError("this Sandbox is on an async connection: await the call's async twin")
        return asyncio.run_coroutine_threadsafe(self._in_greenlet(call), self._loop).result()

    async def _in_greenlet(self, call: Callable[[], T]) -> T:
        async with self._turn:
            result: T = await self._async.run_sync(lambda _: call())
            return result


def url_of(connection: Any) -> str:
    bind = connection.get_bind() if hasattr(connection, "get_bind") else connection
    if not hasattr(bind, "engine"):
        raise ConfigurationError("a Sandbox takes a URL, a Path, or a SQLAlchemy Session or Connection")
    return str(bind.engine.url.render_as_string(hide_password=False))


def borrow(app: App, connection: Any, loop: asyncio.AbstractEventLoop | None) -> None:
    """Make `app` run everything on `connection`. It must already point at that connection's database."""
    run: Callable[[Callable[[], Any]], Any]
    if not (async_connection := callers.async_sqlalchemy(connection)):
        borrowed, run = BorrowedDatabase(app._database, connection, reachable=False), lambda call: call()
    elif loop:
        borrowed = _OnAsyncConnection(app._database, async_connection, loop)
        run = borrowed.through_loop
    else:
        raise OarlockError("a Sandbox on an async connection must be opened with `async with`")
    app._opened = borrowed
    run(borrowed.migrate)
