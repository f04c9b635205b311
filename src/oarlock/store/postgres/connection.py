"""One of Oarlock's own PostgreSQL connections."""

import math
import re
import select
from collections.abc import Generator
from typing import Any, TypeVar
from urllib.parse import unquote

import psycopg
import psycopg.waiting
from psycopg.conninfo import conninfo_to_dict

from oarlock.model.errors import ConfigurationError, DatabaseLocked, DatabaseUnavailable
from oarlock.store.database.operation import Rows
from oarlock.store.database.runner import BEGIN, COMMIT
from oarlock.store.database.statements import Statement

T = TypeVar("T")

MAX_CONNECT_SECONDS = 10
_TICK = 0.1
_SSL_SWITCH = {"true": "require", "1": "require", "no-verify": "require", "false": "disable", "0": "disable"}
# What hosts and other clients add to a URL for their own pools and drivers, in lower case.
_OF_OTHER_CLIENTS = re.compile(
    r"pgbouncer|schema|currentschema|search_path|connection_limit|pool|pool_\w+|supa|uselibpqcompat"
    r"|socket_?timeout|timeout|command_timeout|\w*statement_cache_size|prepare_?threshold|prepared_statements"
    r"|charset|encoding|reconnect|serverversion|applicationname|conn_max_age|conn_health_checks|async_fallback"
    r"|default_query_exec_mode|statement_cache_capacity|binary_parameters|x-[\w-]+"
)
_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")  # weakest first
_IDLE_TIMEOUT = "idle_in_transaction_session_timeout"
# A standby answers this way until it is promoted, and an old primary after it is demoted.
_CURABLE = (
    psycopg.OperationalError,
    psycopg.errors.ReadOnlySqlTransaction,
    psycopg.errors.IdleInTransactionSessionTimeout,
)


def parse_conninfo(conninfo: str) -> dict[str, Any]:
    try:
        settings: dict[str, Any] = conninfo_to_dict(_in_libpq_spelling(conninfo))
    except psycopg.Error as error:
        # libpq quotes the part it could not read, which may be the password.
        cause = str(error).strip()
        if "@" in conninfo.partition("?")[2] or not cause.startswith("invalid URI query parameter"):
            cause = cause.replace('"="', "=").split('"')[0].removesuffix(" after ").rstrip(": ")
        raise ConfigurationError(f"bad database URL: {cause}") from None
    ports = str(settings.get("port", "")).replace(",", "")
    hosts = str(settings.get("host", ""))
    if (ports and not ports.isdigit()) or "@" in hosts[1:] or "@" in str(settings.get("dbname", "")):
        raise ConfigurationError(
            "bad database URL: the host or port is malformed; percent-encode any @, / or : in the password"
        )
    _strictness(settings.get("sslmode", "prefer"))
    return settings


def _in_libpq_spelling(conninfo: str) -> str:
    """Translate or drop the URL parameters that only other clients know."""
    url = re.fullmatch(r"(postgres(?:ql)?://(?:[^/@]*@)?[^?]*)\?(.*)", conninfo)
    if url is None:
        return conninfo
    parameters, ssl_modes = [], []
    for parameter in url[2].split("&"):
        name, _, value = parameter.partition("=")
        if name in ("ssl", "sslmode"):
            ssl_modes.append(_SSL_SWITCH.get(value.lower(), unquote(value)))
        elif name == "sslaccept":  # Prisma's
            ssl_modes += ["verify-full"] if value == "strict" else []
        elif parameter and not _OF_OTHER_CLIENTS.fullmatch(name.lower()):
            parameters.append(parameter)
    if ssl_modes:  # libpq would take the last, which may be the weakest
        parameters.append(f"sslmode={max(ssl_modes, key=_strictness)}")
    return f"{url[1]}?{'&'.join(parameters)}"


def _strictness(ssl_mode: str) -> int:
    if ssl_mode not in _SSL_MODES:
        raise ConfigurationError(f"bad database URL: sslmode must be one of {', '.join(_SSL_MODES)}")
    return _SSL_MODES.index(ssl_mode)


class _Impatient(psycopg.Connection[Any]):
    """Gives up on a server that has gone silent, which TCP alone may never notice."""

    patience = math.inf

    def wait(self, gen: Any, *args: Any, **kwargs: Any) -> Any:
        # psycopg picks its own way to wait at import, and that would block every greenlet if gevent came
        # later.
        return psycopg.waiting.wait_poll(self._watched(gen), self.pgconn.socket, _TICK)

    def _watched(self, gen: Generator[Any, Any, T]) -> Generator[Any, Any, T]:
        # Silent ticks are counted instead of time, which also passes while another thread holds the GIL.
        silence = 0.0
        try:
            wanted = next(gen)
            while silence < self.patience:
                ready = yield wanted
                silence = 0.0 if ready else silence + _TICK
                wanted = gen.send(ready)
        except StopIteration as done:
            result: T = done.value
            return result
        raise TimeoutError


class PostgresConnection:
    def __init__(self, settings: dict[str, Any], label: str, timeout: float) -> None:
        self.timeout = timeout
        self._label = label
        defaults = {
            "fallback_application_name": "oarlock",
            "connect_timeout": math.ceil(min(timeout, MAX_CONNECT_SECONDS)),
        }
        if "," in str(settings.get("host", "")):
            defaults["target_session_attrs"] = "read-write"
        options: dict[str, Any] = defaults | settings | {"client_encoding": "utf8"}
        try:
            self.raw = _Impatient.connect(autocommit=True, prepare_threshold=None, **options)
        except psycopg.Error as error:
            raise self.unavailable(error) from None
        self._cursor = psycopg.RawCursor(self.raw)
        self._binary = False
        [(pid, version, rounds_floats)] = self._execute(_WHO_ANSWERS, {})
        # Times that are read are also sent back, and must still match. A pooler would not keep a setting.
        self._binary = rounds_floats
        self.is_pglite = "wasm32" in version
        # Whether the session is this connection's alone, and so can listen and keep prepared statements.
        # A pooler makes up the process id it announces, and all of PGlite's clients share one session.
        self.direct = pid == self.raw.info.backend_pid and not self.is_pglite
        if self.direct:
            self.raw.prepare_threshold = 1

    def execute(self, statement: Statement, parameters: Any) -> Rows:
        if self.is_pglite:
            return self._execute_on_pglite(statement, parameters)
        return self._execute(statement, parameters)

    def _execute_on_pglite(self, statement: Statement, parameters: Any) -> Rows:
        if _IDLE_TIMEOUT in statement.text["named"]:  # PGlite cannot end its one session, and hangs trying
            statement = Statement(f"{statement.text['named']}; set local {_IDLE_TIMEOUT} = 0", writes=False)
        if not (parameters and self._idle()):
            return self._execute(statement, parameters)
        # A query with parameters is several messages. Only a transaction keeps other clients' out of them.
        self._execute(BEGIN, {})
        try:
            return self._execute(statement, parameters)
        finally:
            if not self.raw.closed:
                self._execute(COMMIT, {})  # which rolls back after an error

    def _execute(self, statement: Statement, parameters: Any) -> Rows:
        sql, cursor = statement.text["numbered"], self._cursor
        self.raw.patience = self.timeout
        try:
            if isinstance(parameters, list):
                cursor.executemany(sql, [statement.values(each, "numbered") for each in parameters])
                return []
            values = statement.values(parameters, "numbered")
            binary = self._binary and ";" not in sql  # several statements can only be sent as text
            cursor.execute(sql, values or None, prepare=None if values else False, binary=binary)
            return cursor.fetchall() if cursor.rownumber is not None else []
        except TimeoutError:
            self.close()
            raise DatabaseUnavailable(f"{self._label} did not answer within {self.timeout:g} s") from None
        except psycopg.errors.LockNotAvailable:
            raise DatabaseLocked(f"another transaction in {self._label} holds what this call needs") from None
        except _CURABLE as error:
            self.close()
            raise self.unavailable(error) from None
        except psycopg.errors.InsufficientPrivilege as error:
            raise ConfigurationError(f"{self._label} refused: {error.diag.message_primary}") from None

    def run_script(self, script: str) -> None:
        self.raw.patience = math.inf  # building an index takes as long as it takes
        try:
            self._cursor.execute(script, prepare=False)
        except _CURABLE as error:
            raise self.unavailable(error) from None
        except psycopg.errors.InsufficientPrivilege as error:
            remedy = "run `oarlock migrate` as a role that owns the schema, or may create it"
            raise ConfigurationError(f"{error.diag.message_primary}: {remedy}") from None

    def unavailable(self, error: Exception) -> DatabaseUnavailable:
        cause = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        return DatabaseUnavailable(f"{self._label} is unavailable: {cause}")

    def _idle(self) -> bool:
        return self.raw.pgconn.transaction_status == psycopg.pq.TransactionStatus.IDLE

    def usable(self) -> bool:
        if not self._idle():
            return False
        # An idle session has nothing to say, unless it is that the server has ended it.
        poller = select.poll()
        poller.register(self.raw.pgconn.socket, select.POLLIN)
        return not poller.poll(0)

    def close(self) -> None:
        self.raw.close()


_WHO_ANSWERS = Statement(
    "select pg_backend_pid(), version(), current_setting('extra_float_digits')::integer < 1", writes=False
)
