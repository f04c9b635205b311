"""The handle on a PostgreSQL database, and its LISTEN connection."""

import logging
import math
import time
from typing import Any

import psycopg

from oarlock.model.findings import Finding
from oarlock.store.database import migrations
from oarlock.store.database.database import Database, DatabaseSettings
from oarlock.store.database.listener import RECONNECT_DELAY, Listener
from oarlock.store.database.operation import Op
from oarlock.store.database.statements import Statement
from oarlock.store.postgres import health
from oarlock.store.postgres.connection import PostgresConnection, parse_conninfo
from oarlock.store.postgres.dialect import PostgresDialect

log = logging.getLogger("oarlock")

PING_INTERVAL = 5.0
PING_TIMEOUT = 3.0


class Postgres(Database):
    remote = True

    def __init__(self, conninfo: str, settings: DatabaseSettings) -> None:
        self._connection_settings = parse_conninfo(conninfo)
        dialect = PostgresDialect(settings.schema, notify=settings.notify)
        self.begin = dialect.statement("begin")
        super().__init__(dialect, conninfo, _label(self._connection_settings), settings)

    def connect(self, timeout: float) -> PostgresConnection:
        return PostgresConnection(self._connection_settings, self.label, timeout)

    def examine(self, old_after: float) -> Op[list[Finding]]:
        return health.examine(self.settings.schema, old_after)

    def check_schema(self, timeout: float, *, caller_may_block: bool) -> None:
        migrations.ensure(self, timeout, caller_may_block=caller_may_block)

    def make_listener(self) -> Listener:
        settings = self._connection_settings
        if self.settings.listen_url:
            settings = parse_conninfo(self.settings.listen_url)
        return _Notifications(settings, self.settings.schema, enabled=self.settings.notify)


def _label(settings: dict[str, Any]) -> str:
    user = f"{settings['user']}@" if "user" in settings else ""
    port = f":{settings['port']}" if "port" in settings else ""
    return f"postgresql://{user}{settings.get('host', '')}{port}/{settings.get('dbname', '')}"


class _Notifications(Listener):
    """The channel is the schema's name and the payload a topic, so no user text meets their size limits."""

    def __init__(self, settings: dict[str, Any], channel: str, *, enabled: bool) -> None:
        super().__init__()
        self._settings = settings
        self._listen = Statement(f'listen "{channel}"', writes=False)
        self._enabled = enabled

    def listen(self) -> None:
        if not self._enabled:
            time.sleep(RECONNECT_DELAY)
            return
        connection = PostgresConnection(self._settings, _label(self._settings), PING_TIMEOUT)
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
        connection.execute(self._listen, {})
        self.connected()
        self.announce()  # for whatever happened while nobody listened
        next_ping = time.monotonic() + PING_INTERVAL
        while self.wanted():
            connection.raw.patience = math.inf
            for notification in connection.raw.notifies(timeout=1.0):
                self.announce(notification.payload)
            if time.monotonic() > next_ping:
                connection.execute(self._listen, {})  # a silent connection is found only by using it
                next_ping = time.monotonic() + PING_INTERVAL
