"""The application's own side of the database: its connections, its two tables, and its disk."""

import os
import sqlite3
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from tests.chaos.plan import DISK_FULL, WRITE_REFUSED, run_folder

# A row in `orders` commits with an enqueue, and one in `effects` with a completion or a step.
# Neither has a unique index, which would hide a repeat.
TABLES = ("orders", "effects")
_NO_PAGE_LIMIT = 2**30
_NOTICE_A_LOST_SERVER = {"keepalives_idle": 5, "keepalives_interval": 2, "tcp_user_timeout": 15_000}

_idle: deque[Any] = deque()


def is_sqlite(url: str) -> bool:
    return url.startswith("sqlite")


def connect(url: str) -> Any:
    if is_sqlite(url):
        return sqlite3.connect(url.removeprefix("sqlite:///"), timeout=30, check_same_thread=False)
    import psycopg

    return psycopg.connect(url, target_session_attrs="read-write", connect_timeout=5, **_NOTICE_A_LOST_SERVER)


def oarlock_table(url: str, name: str) -> str:
    return f"oarlock_{name}" if is_sqlite(url) else f"oarlock.{name}"


@contextmanager
def transaction() -> Iterator[Any]:
    url = os.environ["OARLOCK_DATABASE_URL"]
    try:
        connection = _idle.pop()
    except IndexError:
        connection = connect(url)
    try:
        if is_sqlite(url):
            connection.execute("begin immediate")
        yield connection
        connection.commit()
    except BaseException:
        connection.close()
        raise
    _idle.append(connection)


def add_row(tx: Any, table: str, tag: int) -> None:
    tx.execute(f"insert into {table} values ({tag:d})")


class _OnFillableDisk(sqlite3.Connection):
    """SQLite's page limit belongs to a connection, so each one must look whether the disk is full."""

    def execute(self, sql: str, parameters: Any = (), /) -> sqlite3.Cursor:
        if sql == "begin immediate":
            # A limit below the file's size holds it at that size.
            pages = 1 if (run_folder() / DISK_FULL).exists() else _NO_PAGE_LIMIT
            super().execute(f"pragma max_page_count = {pages}").fetchall()
        try:
            return super().execute(sql, parameters)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_FULL:
                (run_folder() / WRITE_REFUSED).touch()
            raise


def use_fillable_disk() -> None:
    sqlite3.connect = partial(sqlite3.connect, factory=_OnFillableDisk)
