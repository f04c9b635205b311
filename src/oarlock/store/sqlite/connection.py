"""One of Oarlock's own SQLite connections."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from oarlock.model.errors import ConfigurationError, DatabaseLocked, DatabaseUnavailable
from oarlock.store.database.deadline import Deadline
from oarlock.store.database.operation import Rows
from oarlock.store.database.statements import Statement
from oarlock.store.sqlite.file import DatabaseFile, FileId

OLDEST_VERSION = (3, 37)
WAL_SIZE_LIMIT = 16 * 1024 * 1024
# SQLite's own waits grow to 100 ms and ignore Ctrl-C, so they are kept short and repeated.
_BUSY_SLICE = 0.008
_LOCKED = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)
_CURABLE = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY)
_PRAGMAS = (
    "synchronous = full",
    f"journal_size_limit = {WAL_SIZE_LIMIT}",
    "secure_delete = fast",  # some builds would write zeros over every page that finished jobs leave
    "temp_store = memory",
    "wal_autocheckpoint = 3000",
)
# How long a fork waits for a transaction on another thread to end.
_FORK_PATIENCE = 5.0


class SQLiteConnection:
    """Opens the file when it is used, and closes it for a fork."""

    def __init__(self, file: DatabaseFile, writer: threading.Lock, timeout: float) -> None:
        if sqlite3.sqlite_version_info < OLDEST_VERSION:
            raise ConfigurationError(f"Oarlock needs SQLite 3.37 or newer, not {sqlite3.sqlite_version}")
        self.timeout = timeout
        self._deadline: Deadline | None = None
        self._file, self._path = file, file.path
        self._log_id: FileId | None = None
        self._writer = writer
        self._writing = False
        self._in_wal_mode = False
        self._raw: sqlite3.Connection | None = None
        # Held through each statement and each transaction, or else by a fork.
        self._in_use = threading.RLock()
        self._in_transaction = False
        with _forks.lock:
            _forks.connections.add(self)

    @property
    def raw(self) -> sqlite3.Connection:
        if self._raw is None:
            self._raw = self._open_file()
        return self._raw

    def share_deadline(self, deadline: Deadline | None) -> None:
        self._deadline = deadline

    def execute(self, statement: Statement, parameters: Any) -> Rows:
        sql = statement.text["named"]
        try:
            if sql == "begin immediate":
                self._await_turn()
            if isinstance(parameters, list):
                return self._run(sql, [statement.values(each, "named") for each in parameters])
            return self._run(sql, statement.values(parameters, "named"))
        finally:
            if not self._in_transaction:
                self._end_turn()

    def run_script(self, script: str) -> None:
        for sql in _statements(script):  # executescript would commit first
            self._run(sql, {})

    def usable(self) -> bool:
        return not self._in_transaction

    def answers(self, deadline: Deadline) -> bool:
        return True

    def close(self) -> None:
        if not self._in_transaction:
            self._in_use.acquire()
        self._close_file()
        self._in_transaction = False
        self._in_use.release()
        self._end_turn()

    def _close_file(self) -> None:
        raw, self._raw, self._log_id = self._raw, None, None
        if raw:
            with suppress(sqlite3.Error):
                raw.close()

    def _open_file(self) -> sqlite3.Connection:
        self._file.check()  # or connecting would make an empty file in place of a deleted one
        try:
            raw = sqlite3.connect(
                self._path,
                timeout=_BUSY_SLICE,
                isolation_level=None,
                check_same_thread=False,
                cached_statements=512,
            )
        except sqlite3.Error as error:
            raise DatabaseUnavailable(f"cannot open {self._path}: {error}") from None
        # SQL lets in bytes that are not UTF-8. Escaped, they fail their own job instead of every claim.
        raw.text_factory = lambda data: data.decode(errors="backslashreplace")
        try:
            for pragma in _PRAGMAS:
                raw.execute(f"pragma {pragma}")
            self._file.opened()
            if raw.execute("pragma journal_mode").fetchall() == [("wal",)]:
                self._log_id = self._file.log_id()
        except BaseException:
            raw.close()
            raise
        return raw

    def _try(self, sql: str, values: Any) -> Rows:
        if not self._in_transaction:
            self._in_use.acquire()
        try:
            raw = self.raw
            rows = (raw.executemany if isinstance(values, list) else raw.execute)(sql, values).fetchall()
            if not raw.in_transaction:
                self._file.check(self._log_id)  # after a commit, so that none that is lost is acknowledged
            elif self._log_id is None and self._in_wal_mode:
                self._log_id = self._file.log_id()
            return rows
        finally:
            self._in_transaction = self._raw is not None and self._raw.in_transaction
            if not self._in_transaction:
                self._in_use.release()

    def _await_turn(self) -> None:
        # This process's writers queue on a lock, which is fair and quick; SQLite would have them poll.
        deadline = self._deadline or Deadline(self.timeout)
        if not self._writer.acquire(timeout=deadline.left()):
            raise self._stayed_locked(deadline)
        self._writing = True
        if not self._in_wal_mode:
            if self._run("pragma page_count", {}) == [(0,)]:
                self._run("pragma auto_vacuum = incremental", {})  # only a new file can be given this
            self._run("pragma journal_mode = wal", {})
            self._in_wal_mode = True

    def _end_turn(self) -> None:
        if self._writing:
            self._writing = False
            self._writer.release()

    def _run(self, sql: str, values: Any) -> Rows:
        deadline = self._deadline or Deadline(self.timeout)
        while True:
            try:
                return self._try(sql, values)
            except sqlite3.DatabaseError as error:
                self._file.check(self._log_id)
                code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                if code == sqlite3.SQLITE_NOTADB:
                    raise ConfigurationError(f"{self._path} is not a SQLite database") from None
                if code in _CURABLE or code == sqlite3.SQLITE_CORRUPT:
                    raise DatabaseUnavailable(f"{self._path} is unavailable: {error}") from None
                if code not in _LOCKED:
                    raise
            if not deadline.left():
                raise self._stayed_locked(deadline)
            time.sleep(0.0005)

    def _stayed_locked(self, deadline: Deadline) -> DatabaseLocked:
        return DatabaseLocked(f"{self._path} stayed locked by another writer for {deadline.seconds:g} s")


class _Forks:
    """A child inherits SQLite's record of the file locks that are held, but not the locks themselves.

    Its own connections would then take none, and a parent that closed the file would delete the
    write-ahead log from under them, with their commits in it. So no file is open during a fork.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.connections: weakref.WeakSet[SQLiteConnection] = weakref.WeakSet()
        self._paused: list[SQLiteConnection] = []
        os.register_at_fork(before=self._close_all, after_in_parent=self._resume, after_in_child=self._resume)

    def _close_all(self) -> None:
        self.lock.acquire()
        for connection in list(self.connections):
            if connection._in_use.acquire(timeout=_FORK_PATIENCE):
                self._paused.append(connection)
                connection._close_file()

    def _resume(self) -> None:
        while self._paused:
            self._paused.pop()._in_use.release()
        self.lock.release()


_forks = _Forks()


def _statements(script: str) -> Iterator[str]:
    pending = ""
    for line in script.splitlines(keepends=True):
        pending += line
        if sqlite3.complete_statement(pending):
            yield pending
            pending = ""
