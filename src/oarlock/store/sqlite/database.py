"""The handle on a SQLite file, and the watch that stands in for notifications."""

import os
import threading
import time
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import quote

from oarlock.model.errors import DatabaseUnavailable, InvalidJob
from oarlock.model.findings import Finding
from oarlock.store.database import migrations
from oarlock.store.database.callers import Caller
from oarlock.store.database.database import DEFAULT_TIMEOUT, Database, DatabaseSettings
from oarlock.store.database.deadline import Deadline, Timeout
from oarlock.store.database.listener import Listener
from oarlock.store.database.operation import Op
from oarlock.store.database.runner import Step, Steps
from oarlock.store.database.statements import Statement
from oarlock.store.sqlite import drift, health, statistics
from oarlock.store.sqlite.connection import WAL_SIZE_LIMIT, SQLiteConnection
from oarlock.store.sqlite.dialect import SQLiteDialect
from oarlock.store.sqlite.file import DatabaseFile

# The watch looks more often while the file keeps changing, and settles to the longest pause.
SHORTEST_PAUSE = 0.002
LONGEST_PAUSE = 0.05
# Changes further apart than this are no sign of more to come: a lease's renewals are such.
BUSY_GAP = 0.5

_FILES = Statement("pragma database_list", writes=False)


class SQLite(Database):
    remote = False

    def __init__(self, path: Path, settings: DatabaseSettings) -> None:
        self.path = path
        self._file = DatabaseFile(path)
        dialect = SQLiteDialect(settings.schema)
        self.begin = self.begin_for_caller = dialect.statement("begin")
        super().__init__(dialect, f"sqlite:///{quote(str(path))}", f"sqlite:///{path}", settings)

    @property
    def _writer(self) -> threading.Lock:
        return self.per_process(_make_writer_lock)

    def connect(self, timeout: Timeout) -> SQLiteConnection:
        return SQLiteConnection(self._file, self._writer, Deadline.of(timeout).seconds)

    def close(self) -> None:
        """A handle that is used again takes whatever file is then at its path."""
        super().close()
        if not self.serves_a_worker:
            try:
                self._file.check()
            except DatabaseUnavailable:
                self._file.forget()
                self._schema_checked = False

    def examine(self, old_after: float) -> Op[list[Finding]]:
        return health.examine(self.path)

    def examine_schema(self) -> Op[list[Finding]]:
        return drift.examine()

    def housekeep(self) -> None:
        self.run(health.return_space())
        self.run(statistics.forget())
        if health.wal_size(self.path) > 2 * WAL_SIZE_LIMIT:
            with closing(self.connect(DEFAULT_TIMEOUT)) as connection, self._writer:
                health.force_checkpoint(connection)

    def check_schema(self, deadline: Deadline, *, caller_may_block: bool) -> None:
        migrations.ensure(self, deadline, caller_may_block=caller_may_block)

    def make_listener(self) -> Listener:
        return _Watch(self._file)

    def check_caller(self, caller: Caller) -> Steps[None]:
        self._file.check()
        file = (yield Step(_FILES, {}))[0][2]
        with suppress(OSError):
            if os.path.samefile(file, self.path):
                return
        raise InvalidJob(
            f"tx is a connection to {file or 'an in-memory database'}, but the jobs are in {self.path}"
        )


def _make_writer_lock(database: Database) -> threading.Lock:
    return threading.Lock()


class _Watch(Listener):
    def __init__(self, file: DatabaseFile) -> None:
        super().__init__()
        self._file = file
        self._data_version = Statement("pragma data_version", writes=False)

    def listen(self) -> None:
        if not self._file.path.exists():  # connecting would create it
            raise DatabaseUnavailable(f"{self._file.path} does not exist")
        connection = SQLiteConnection(self._file, threading.Lock(), DEFAULT_TIMEOUT)
        try:
            seen, changed_at, pause = None, 0.0, SHORTEST_PAUSE
            self.connected()
            while self.wanted():
                version = connection.execute(self._data_version, {})
                if version != seen:
                    if time.monotonic() - changed_at < BUSY_GAP:
                        pause = max(pause / 2, SHORTEST_PAUSE)
                    seen, changed_at = version, time.monotonic()
                    self.announce()
                time.sleep(pause)
                pause = min(pause * 1.1, LONGEST_PAUSE)
        finally:
            connection.close()
