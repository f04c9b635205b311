"""Opening connections to one PostgreSQL database, within a deadline."""

import math
from concurrent.futures import Future
from functools import partial
from typing import Any

from oarlock.background import start_call
from oarlock.model.errors import DatabaseUnavailable
from oarlock.store.database.deadline import Deadline
from oarlock.store.postgres.connection import PostgresConnection
from oarlock.store.postgres.conninfo import label_of, parse_conninfo

MAX_SECONDS_PER_HOST = 10
_DEFAULTS = {
    "fallback_application_name": "oarlock",
    # A migration has no timeout, so only the kernel can tell that its server has gone.
    "keepalives_idle": 30,
    "keepalives_interval": 10,
    "keepalives_count": 3,
}


class Connector:
    def __init__(self, conninfo: str) -> None:
        settings = parse_conninfo(conninfo)
        self.label = label_of(settings)
        self._hosts = str(settings.get("host", "")).count(",") + 1
        self._seeks_primary = self._hosts > 1 and "target_session_attrs" not in settings
        self._settings: dict[str, Any] = _DEFAULTS | settings
        if self._seeks_primary:
            self._settings["target_session_attrs"] = "read-write"

    def connect(self, deadline: Deadline) -> PostgresConnection:
        """Connects on a thread, as `connect_timeout` is 2 s or more for each host, and leaves out DNS."""
        if left := deadline.left():
            per_host = math.ceil(min(left / self._hosts, MAX_SECONDS_PER_HOST))
            connect = partial(self._connect, per_host, deadline.seconds)
            try:
                attempt = start_call(connect)
            except RuntimeError:  # the system has no thread to spare, or Python is exiting
                return connect()
            try:
                return attempt.result(left)
            except BaseException as error:
                attempt.add_done_callback(_close_late)
                if not isinstance(error, TimeoutError):
                    raise
        raise DatabaseUnavailable(f"{self.label} did not answer within {deadline.seconds:g} s")

    def _connect(self, per_host: int, timeout: float) -> PostgresConnection:
        settings = self._settings
        connection = PostgresConnection({"connect_timeout": per_host} | settings, self.label, timeout)
        if self._seeks_primary:
            # Even if the caller has given up: the next one then need not wait for the hosts that are down.
            self._settings = _beginning_with(settings, *connection.address[:2])
        return connection


def _close_late(attempt: Future[PostgresConnection]) -> None:
    if attempt.exception() is None:
        attempt.result().close()


def _beginning_with(settings: dict[str, Any], host: str, port: int) -> dict[str, Any]:
    lists = {
        name: str(settings[name]).split(",") for name in ("host", "hostaddr", "port") if name in settings
    }
    ports = lists.get("port", [""])
    for n, each in enumerate(lists["host"]):
        if each == host and ports[n % len(ports)] in ("", str(port)):
            return settings | {name: ",".join(items[n:] + items[:n]) for name, items in lists.items()}
    return settings
