"""Scratch databases on both engines, with the same few operations."""

import itertools
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Self

import psycopg

from tests.support.cluster import Cluster

_names = (f"bench_{number}" for number in itertools.count())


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


Database = PostgresDatabase | SqliteDatabase
