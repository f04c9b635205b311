"""One of Oarlock's own PostgreSQL connections."""

import math
import select
import time
from collections.abc import Generator
from typing import Any, TypeVar

import psycopg
import psycopg.waiting

from oarlock.model.errors import ConfigurationError, DatabaseLocked, DatabaseUnavailable, InvalidJob
from oarlock.store.database.deadline import Deadline
from oarlock.store.database.operation import Rows
from oarlock.store.database.runner import COMMIT
from oarlock.store.database.statements import Statement

T = TypeVar("T")

# A connection that has been idle for this long is tried before it is trusted with a write.
PING_AFTER = 1.0
PING_TIMEOUT = 1.0
# A connection that was read-only from the start is replaced this often, as its host's name may have moved.
READ_ONLY_LIFETIME = 5.0
# A call that gets its connection at the last moment still has this long for an answer.
MIN_PATIENCE = 0.3
_TICK = 0.1
_IDLE_TIMEOUT = "idle_in_transaction_session_timeout"
# What Oarlock's statements rely on, whatever the server, the database or the role has as its default.
_RELIED_ON = {
    "default_transaction_isolation": "read committed",
    "standard_conforming_strings": "on",
    "array_nulls": "on",
    "DateStyle": "ISO",
    "IntervalStyle": "postgres",
}
# A standby answers this way until it is promoted, and an old primary after it is demoted.
_CURABLE = (
    psycopg.OperationalError,
    psycopg.errors.ReadOnlySqlTransaction,
    psycopg.errors.IdleInTransactionSessionTimeout,
)
_CONFLICTS = (psycopg.errors.SerializationFailure, psycopg.errors.DeadlockDetected)

# A database's name and, unless it is a standby, when its server started. A copy of it differs in one of them.
IDENTITY = """current_database(),
    case when not pg_is_in_recovery() then cast(extract(epoch from pg_postmaster_start_time()) as text) end"""
_WHO_ANSWERS = Statement(
    f"select pg_backend_pid(), version(), current_setting('extra_float_digits')::integer < 1, {IDENTITY}, "
    + ", ".join(f"current_setting('{name}')" for name in _RELIED_ON),
    writes=False,
)
_PING = Statement("select 1", writes=False)
_BEGIN = Statement(f"begin isolation level read committed; set local {_IDLE_TIMEOUT} = '10s'", writes=False)


class _Impatient(psycopg.Connection[Any]):
    """Gives up on a server that has gone silent, which TCP alone may never notice."""

    # The seconds of silence that are still allowed.
    patience = math.inf

    def wait(self, gen: Any, *args: Any, **kwargs: Any) -> Any:
        # psycopg picks its wait function at import. If gevent patches the process after that, the function
        # blocks every greenlet.
        return psycopg.waiting.wait_poll(self._watched(gen), self.pgconn.socket, _TICK)

    def _watched(self, gen: Generator[Any, Any, T]) -> Generator[Any, Any, T]:
        # Silent ticks are counted instead of time, which also passes while another thread holds the GIL.
        try:
            wanted = next(gen)
            while self.patience > _TICK / 2:
                if not (ready := (yield wanted)):
                    self.patience -= _TICK
                wanted = gen.send(ready)
        except StopIteration as done:
            result: T = done.value
            return result
        raise TimeoutError


class PostgresConnection:
    def __init__(self, settings: dict[str, Any], label: str, timeout: float) -> None:
        self.timeout = timeout
        self._label = label
        self._deadline: Deadline | None = None
        options: dict[str, Any] = settings | {"client_encoding": "utf8"}
        try:
            self.raw = _Impatient.connect(autocommit=True, prepare_threshold=None, **options)
        except psycopg.Error as error:
            raise self.unavailable(error) from None
        info = self.raw.info
        self.address = (info.host, info.port, info.dbname)
        self.encoding = info.parameter_status("server_encoding") or "UTF8"
        self._cursor = psycopg.RawCursor(self.raw)
        self._binary = False
        [(pid, version, rounds_floats, name, started_at, *defaults)] = self._execute(_WHO_ANSWERS, {})
        self.identity = (name, started_at)
        # Times that are read are also sent back, and must still match. A pooler would not keep a setting.
        self._binary = rounds_floats
        self.is_pglite = "wasm32" in version
        # Whether the session is this connection's alone, and so can listen and keep prepared statements.
        # A pooler makes up the process id it announces, and all of PGlite's clients share one session.
        self.direct = pid == info.backend_pid and not self.is_pglite
        self._read_only_until = time.monotonic() + READ_ONLY_LIFETIME if self._read_only() else 0.0
        overrides = [
            f"{name} = '{wanted}'"
            for (name, wanted), found in zip(_RELIED_ON.items(), defaults, strict=True)
            if found.partition(",")[0] != wanted
        ]
        # What each transaction must set, where the session cannot keep it.
        self._set_locally = "" if self.direct else "".join(f"; set local {each}" for each in overrides)
        if self.direct:
            self.raw.prepare_threshold = 1
            if overrides:
                self._execute(Statement("; ".join(f"set {each}" for each in overrides), writes=False), {})

    def share_deadline(self, deadline: Deadline | None) -> None:
        self._deadline = deadline
        if deadline:
            self.raw.patience = max(deadline.left(), MIN_PATIENCE)

    def execute(self, statement: Statement, parameters: Any) -> Rows:
        if not (self._set_locally or self.is_pglite) or not self._idle():
            return self._execute(statement, parameters)
        if (text := statement.text["named"]).startswith("begin"):
            text += self._set_locally
            if self.is_pglite:  # which cannot end its one session, and hangs trying
                text += f"; set local {_IDLE_TIMEOUT} = 0"
            return self._execute(Statement(text, writes=False), {})
        if not (parameters or self._set_locally):
            return self._execute(statement, parameters)
        # A query with parameters is several messages. On PGlite, only a transaction keeps other clients' out.
        self.execute(_BEGIN, {})
        try:
            return self._execute(statement, parameters)
        finally:
            if not self.raw.closed:
                self._execute(COMMIT, {})  # which rolls back after an error

    def _execute(self, statement: Statement, parameters: Any) -> Rows:
        if self._deadline is None:
            self.raw.patience = max(self.timeout, MIN_PATIENCE)
        try:
            return self._fetch(statement, parameters)
        except TimeoutError:
            self.close()
            seconds = self._deadline.seconds if self._deadline else self.timeout
            raise DatabaseUnavailable(f"{self._label} did not answer within {seconds:g} s") from None
        except (psycopg.errors.LockNotAvailable, *_CONFLICTS):
            raise DatabaseLocked(f"another transaction in {self._label} holds what this call needs") from None
        except _CURABLE as error:
            self.close()
            raise self.unavailable(error) from None
        except psycopg.errors.InsufficientPrivilege as error:
            raise ConfigurationError(f"{self._label} refused: {error.diag.message_primary}") from None
        except psycopg.errors.UntranslatableCharacter as error:
            if self.encoding == "UTF8":
                raise
            cause = error.diag.message_detail or error.diag.message_primary
            raise InvalidJob(f"this {self.encoding} database cannot hold a character: {cause}") from None

    def _fetch(self, statement: Statement, parameters: Any) -> Rows:
        sql, cursor = statement.text["numbered"], self._cursor
        if isinstance(parameters, list):
            cursor.executemany(sql, [statement.values(each, "numbered") for each in parameters])
            return []
        values = statement.values(parameters, "numbered")
        binary = self._binary and ";" not in sql  # several statements can only be sent as text
        while True:
            try:
                cursor.execute(sql, values or None, prepare=None if values else False, binary=binary)
            except _CONFLICTS:
                # A statement that was its own transaction has changed nothing, and its rival has gone ahead.
                if statement is COMMIT or not (self._idle() and self._deadline and self._deadline.left()):
                    raise
            else:
                self._answered_at = time.monotonic()
                return cursor.fetchall() if cursor.rownumber is not None else []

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

    def _read_only(self) -> bool:
        """The server reports a change of these with its next answer, so asking costs nothing."""
        status = self.raw.pgconn.parameter_status
        return status(b"default_transaction_read_only") == b"on" or status(b"in_hot_standby") == b"on"

    def is_demoted(self) -> bool:
        """Whether another server may have taken over. Reads would never fail here, but would go stale."""
        return self._read_only() and time.monotonic() > self._read_only_until

    def usable(self) -> bool:
        if not self._idle() or self.is_demoted():
            return False
        # Input on an idle connection means that the server has ended the session.
        return not self._has_input(0)

    def _has_input(self, timeout: float) -> bool:
        poller = select.poll()
        poller.register(self.raw.pgconn.socket, select.POLLIN)
        return bool(poller.poll(1000 * timeout))

    def notifications(self, timeout: float) -> list[str]:
        """Their payloads. psycopg's `notifies` gives its timeout to `wait`, which `_Impatient` ignores."""
        pgconn = self.raw.pgconn
        if self._has_input(timeout):
            pgconn.consume_input()
        return [each.extra.decode() for each in iter(pgconn.notifies, None)]

    def answers(self, deadline: Deadline) -> bool:
        if time.monotonic() - self._answered_at < PING_AFTER:
            return True
        self.share_deadline(Deadline(min(deadline.left() / 2, PING_TIMEOUT)))
        try:
            self._execute(_PING, {})
        except DatabaseUnavailable:
            return False
        self.share_deadline(None)
        return not self.is_demoted()

    def close(self) -> None:
        self.raw.close()
