"""The handle on a PostgreSQL database, and its LISTEN connection."""

import logging
import time
import weakref
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import psycopg

from oarlock.model.errors import InvalidJob
from oarlock.model.findings import Finding
from oarlock.store.database import migrations
from oarlock.store.database.callers import Caller
from oarlock.store.database.database import DEFAULT_TIMEOUT, Database, DatabaseSettings
from oarlock.store.database.deadline import Deadline, Timeout
from oarlock.store.database.encoding import NarrowEncoding
from oarlock.store.database.listener import RECONNECT_DELAY, Listener
from oarlock.store.database.operation import Op, rows
from oarlock.store.database.runner import Step, Steps
from oarlock.store.database.statements import Statement
from oarlock.store.postgres import citus, drift, health, indexes
from oarlock.store.postgres.connection import IDENTITY, PostgresConnection
from oarlock.store.postgres.connector import Connector
from oarlock.store.postgres.dialect import PostgresDialect

log = logging.getLogger("oarlock")

PING_INTERVAL = 5.0
PING_TIMEOUT = 3.0
# SQL_ASCII stores whatever bytes it is sent.
_HOLD_ANY_TEXT = ("UTF8", "SQL_ASCII")
_IDENTIFY = f"select {IDENTITY}"


class Postgres(Database):
    remote = True

    def __init__(self, conninfo: str, settings: DatabaseSettings) -> None:
        self._connector = Connector(conninfo)
        # Of the newest connection of Oarlock's own.
        self._address: tuple[str, int, str] | None = None
        self._identity: Sequence[str | None] = (None, None)
        # The callers' connections that have been found to lead here.
        self._accepted: weakref.WeakSet[Any] = weakref.WeakSet()
        dialect = PostgresDialect(settings.schema, notify=settings.notify)
        self.begin = dialect.statement("begin")
        super().__init__(dialect, conninfo, self._connector.label, settings)

    def connect(self, timeout: Timeout) -> PostgresConnection:
        connection = self._connector.connect(Deadline.of(timeout))
        self._address, self._identity = connection.address, connection.identity
        if connection.encoding not in _HOLD_ANY_TEXT and self.dialect.encoding is None:
            self.dialect.encoding = NarrowEncoding(connection.encoding)
        return connection

    def check_caller(self, caller: Caller) -> Steps[None]:
        """Costs no query if the caller's address is Oarlock's own, and otherwise one for each connection."""
        if caller.raw in self._accepted:
            return
        info = getattr(caller.raw, "info", None)
        if info is None or (info.host, info.port, info.dbname) != self._address:
            [theirs] = yield Step(self.dialect.statement(_IDENTIFY), {})
            if not _same(theirs, self._identity):
                [self._identity] = self.run_unchecked(rows(_IDENTIFY))  # the server may have restarted
            if not _same(theirs, self._identity):
                where = " of another server" if theirs[0] == self._identity[0] else ""
                raise InvalidJob(
                    f"tx is a connection to the database {theirs[0]!r}{where}, "
                    f"but the jobs are in {self.label}"
                )
        self._accepted.add(caller.raw)

    def examine(self, old_after: float) -> Op[list[Finding]]:
        return (yield from health.examine(self.settings.schema, old_after)) + (yield from indexes.examine())

    def examine_schema(self) -> Op[list[Finding]]:
        return (yield from drift.examine()) + (yield from citus.examine())

    def reindex(self, old_after: float) -> list[Finding]:
        with closing(self.connect(DEFAULT_TIMEOUT)) as connection:
            return list(indexes.rebuild(self, connection, old_after))

    def check_schema(self, deadline: Deadline, *, caller_may_block: bool) -> None:
        migrations.ensure(self, deadline, caller_may_block=caller_may_block)

    def make_listener(self) -> Listener:
        connector = Connector(self.settings.listen_url) if self.settings.listen_url else self._connector
        return _Notifications(connector, self.settings.schema, enabled=self.settings.notify)


def _same(theirs: Sequence[str | None], ours: Sequence[str | None]) -> bool:
    # A proxy that balances reads may have sent either query to a standby, which gives no start time.
    return theirs[0] == ours[0] and (theirs[1] == ours[1] or theirs[1] is None or ours[1] is None)


class _Notifications(Listener):
    """The channel is the schema's name and the payload a topic, so no user text meets their size limits."""

    def __init__(self, connector: Connector, channel: str, *, enabled: bool) -> None:
        super().__init__()
        self._connector = connector
        self._listen = Statement(f'listen "{channel}"', writes=False)
        self._enabled = enabled

    def listen(self) -> None:
        if not self._enabled:
            time.sleep(RECONNECT_DELAY)
            return
        connection = self._connector.connect(Deadline(PING_TIMEOUT))
        try:
            if connection.direct:
                self._relay(connection)
            elif connection.is_pglite:
                self._enabled = False
                log.info("PGlite cannot carry wake-ups, so polling takes over")
            else:
                self._enabled = False
                log.warning(
                    "A connection pooler cannot carry wake-ups, so polling takes over. "
                    "Set OARLOCK_LISTEN_URL to the server itself for quicker starts."
                )
        except psycopg.Error as error:
            raise connection.unavailable(error) from None
        finally:
            connection.close()

    def _relay(self, connection: PostgresConnection) -> None:
        connection.raw.add_notify_handler(lambda notification: self.announce(notification.payload))
        connection.execute(self._listen, {})
        self.connected()
        self.announce()  # for whatever happened while nobody listened
        next_ping = time.monotonic() + PING_INTERVAL
        while self.wanted() and not connection.is_demoted():
            for topic in connection.notifications(min(PING_INTERVAL, 1.0)):
                self.announce(topic)
            if time.monotonic() > next_ping:
                connection.execute(self._listen, {})  # a silent connection is found only by using it
                next_ping = time.monotonic() + PING_INTERVAL
