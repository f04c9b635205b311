"""Noticing that a SQLite file has been deleted or replaced. SQLite would go on writing to the old one."""

import os
from pathlib import Path

from oarlock.model.errors import DatabaseUnavailable

# A device and an inode.
FileId = tuple[int, int]


def id_of(path: str) -> FileId | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


class DatabaseFile:
    """The file that a process first opened. It never moves on to another, where ids would mean other jobs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._name = self._log_name = str(path)
        self.forget()

    def forget(self) -> None:
        self._id: FileId | None = None
        self._log_was_lost = False

    def opened(self) -> None:
        if self._id is None:
            self._log_name = f"{self.path.resolve()}-wal"
            self._id = id_of(self._name)

    def log_id(self) -> FileId | None:
        return id_of(self._log_name)

    def check(self, log_id: FileId | None = None) -> None:
        """Raise if the file is gone or replaced, or if the write-ahead log is no longer `log_id`."""
        if self._id and id_of(self._name) != self._id:
            raise self._gone(self._name)
        if self._log_was_lost or (log_id and self.log_id() != log_id):
            self._log_was_lost = True  # a new log would not match the index that other connections share
            raise self._gone(self._log_name)

    def _gone(self, name: str) -> DatabaseUnavailable:
        return DatabaseUnavailable(
            f"{name} was deleted or replaced while in use: restart every process that uses the database"
        )
