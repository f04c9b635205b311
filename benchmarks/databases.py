"""Scratch databases on each engine, with the same few operations."""

import itertools
import shutil
import sqlite3
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import psycopg
import redis

from benchmarks import environments
from benchmarks.errors import BenchmarkError
from tests.support.cluster import Cluster, free_port
from tests.support.helpers import eventually

_names = (f"bench_{number}" for number in itertools.count())

# The usual setting for a queue. A power cut can lose the last second, which neither SQL database does here.
REDIS_SETTINGS = {"appendonly": "yes", "appendfsync": "everysec", "save": ""}


class PostgresDatabase:
    def __init__(self, cluster: Cluster, template: str = "template1") -> None:
        self._cluster = cluster
        self.name = next(_names)
        self.url = cluster.url(self.name)
        # A file copy ends in a checkpoint, so no trial pays for the writes of the one before.
        self._administer(f"create database {self.name} template {template} strategy file_copy")

    def connect(self) -> psycopg.Connection[Any]:
        return psycopg.connect(self.url, autocommit=True)

    def settle(self) -> None:
        with self.connect() as connection:
            connection.execute("vacuum analyze")

    def copy(self) -> Self:
        return type(self)(self._cluster, self.name)

    def drop(self) -> None:
        self._administer(f"drop database {self.name} with (force)")

    @contextmanager
    def snapshot_held(self) -> Iterator[None]:
        """Keep every row version that dies meanwhile from being cleaned up."""
        with self.connect() as connection:
            connection.execute("begin isolation level repeatable read")
            connection.execute("select count(*) from pg_class")
            yield
            # Fails if something ended the session, which would have made the trial meaningless.
            connection.execute("commit")

    def _administer(self, statement: str) -> None:
        with psycopg.connect(self._cluster.url(), autocommit=True) as connection:
            connection.execute(statement)


class SqliteDatabase:
    def __init__(self, parent: Path) -> None:
        self._directory = parent / next(_names)
        self._directory.mkdir()
        self._file = self._directory / "jobs.db"
        self.url = f"sqlite:///{self._file}"

    def connect(self) -> closing[sqlite3.Connection]:
        return closing(sqlite3.connect(self._file, timeout=30))

    def settle(self) -> None:
        with self.connect() as connection:
            connection.execute("pragma wal_checkpoint(truncate)")

    def copy(self) -> Self:
        twin = type(self)(self._directory.parent)
        with self.connect() as source, twin.connect() as target:
            source.backup(target)
        return twin

    def drop(self) -> None:
        shutil.rmtree(self._directory)


class RedisDatabase:
    """A server of its own, which `stack` ends if `drop` has not."""

    def __init__(self, parent: Path, stack: ExitStack, template: Path | None = None) -> None:
        self._directory, self._stack = parent / next(_names), stack
        if template:
            shutil.copytree(template, self._directory)
        self._directory.mkdir(exist_ok=True)
        port = free_port()
        self.url = f"redis://127.0.0.1:{port}"
        command = [environments.redis_server(), "--bind", "127.0.0.1", "--port", str(port)]
        for name, value in REDIS_SETTINGS.items():
            command += [f"--{name}", value]
        self._server = subprocess.Popen(command, cwd=self._directory, stdout=subprocess.DEVNULL)
        stack.callback(self._stop)
        eventually(self._has_loaded, timeout=120)

    def connect(self) -> redis.Redis:
        return redis.Redis.from_url(self.url)

    def settle(self) -> None:
        """Leaves the files whole and the server stopped, as it is only copied from now on."""
        self._stop()

    def copy(self) -> Self:
        return type(self)(self._directory.parent, self._stack, self._directory)

    def drop(self) -> None:
        self._stop()
        shutil.rmtree(self._directory)

    def _has_loaded(self) -> bool:
        if self._server.poll() is not None:
            raise BenchmarkError(f"Redis exited with {self._server.returncode}")
        with suppress(redis.ConnectionError), self.connect() as connection:
            return not connection.info()["loading"]
        return False

    def _stop(self) -> None:
        self._server.terminate()
        self._server.wait()


Database = PostgresDatabase | SqliteDatabase | RedisDatabase


def finds_any(connection: Any, query: str) -> bool:
    """Whether SQL returns a row, or for Redis, whether a Lua script returns a number other than 0."""
    if isinstance(connection, redis.Redis):
        return bool(connection.eval(query, 0))
    return bool(connection.execute(query).fetchall())
