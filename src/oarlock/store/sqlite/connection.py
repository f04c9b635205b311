"""One of Oarlock's own SQLite connections."""

import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from oarlock.errors import ConfigurationError, DatabaseLocked, DatabaseUnavailable
from oarlock.store.operation import Rows
from oarlock.store.statements import Statement

OLDEST_VERSION = (3, 37)
WAL_SIZE_LIMIT = 16 * 1024 * 1024
# SQLite's own waits grow to 100 ms and ignore Ctrl-C, so they are kept short and repeated.
_BUSY_SLICE = 0.008
_LOCKED = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)
_CURABLE = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY)


class SQLiteConnection:
    def __init__(self, path: Path, writer: threading.Lock, timeout: float) -> None:
        if sqlite3.sqlite_version_info < OLDEST_VERSION:
            raise ConfigurationError(f"Oarlock needs SQLite 3.37 or newer, not {sqlite3.sqlite_version}")
        self.timeout = timeout
        self._path = path
        self._writer = writer
        self._writing = False
        self._in_wal_mode = False
        try:
            self.raw = sqlite3.connect(
                path,
                timeout=_BUSY_SLICE,
                isolation_level=None,
                check_same_thread=False,
                cached_statements=512,
            )
        except sqlite3.Error as error:
            raise DatabaseUnavailable(f"cannot open {path}: {error}") from None
        for pragma in (
            "synchronous = full",
            f"journal_size_limit = {WAL_SIZE_LIMIT}",
            "temp_store = memory",
            "wal_autocheckpoint = 3000",
        ):
            self._run(f"pragma {pragma}", {})

    def execute(self, statement: Statement, parameters: Any) -> Rows:
        sql = statement.text["named"]
        try:
            if sql == "begin immediate":
                self._await_turn()
            if isinstance(parameters, list):
                return self._run(sql, [statement.values(each, "named") for each in parameters])
            return self._run(sql, statement.values(parameters, "named"))
        finally:
            if not self.raw.in_transaction:
                self._end_turn()

    def run_script(self, script: str) -> None:
        for sql in _statements(script):  # executescript would commit first
            self._run(sql, {})

    def usable(self) -> bool:
        return not self.raw.in_transaction

    def close(self) -> None:
        with suppress(sqlite3.Error):
            self.raw.close()
        self._end_turn()

    def _await_turn(self) -> None:
        # This process's writers queue on a lock, which is fair and quick; SQLite would have them poll.
        if not self._writer.acquire(timeout=self.timeout):
            raise self._stayed_locked()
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
        deadline = time.monotonic() + self.timeout
        while True:
            try:
                run = self.raw.executemany if isinstance(values, list) else self.raw.execute
                return run(sql, values).fetchall()
            except sqlite3.DatabaseError as error:
                code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                if code == sqlite3.SQLITE_NOTADB:
                    raise ConfigurationError(f"{self._path} is not a SQLite database") from None
                if code in _CURABLE:
                    raise DatabaseUnavailable(f"{self._path} is unavailable: {error}") from None
                if code not in _LOCKED:
                    raise
            if time.monotonic() > deadline:
                raise self._stayed_locked()
            time.sleep(0.0005)

    def _stayed_locked(self) -> DatabaseLocked:
        return DatabaseLocked(f"{self._path} stayed locked by another writer for {self.timeout:g} s")


def _statements(script: str) -> Iterator[str]:
    pending = ""
    for line in script.splitlines(keepends=True):
        pending += line
        if sqlite3.complete_statement(pending):
            yield pending
            pending = ""
