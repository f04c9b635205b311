"""Copying every table of a SQLite file to PostgreSQL, in one transaction.

The tables are found by asking the databases, so one that a later version adds is carried too.
"""

import hashlib
import re
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from oarlock.model.errors import ConfigurationError, DatabaseUnavailable, SchemaError
from oarlock.store.database import migrations
from oarlock.store.database.database import DEFAULT_TIMEOUT, Database
from oarlock.store.database.operation import Rows, rows
from oarlock.store.database.runner import COMMIT
from oarlock.store.sqlite.database import SQLite

ORIGIN = "sqlite"
# Each database has its own `migration` rows, and `placed` is scratch space for SQLite's enqueue trigger.
NOT_MOVED = ("migration", "placed")
# Starting a server on the target is enough to fill this table. The source's rows replace the target's, so
# that lease tokens and sessions issued before the move stay valid.
OVERWRITTEN = "server_secret"
# libpq buffers whatever a slow server has not taken yet, so a table is not sent in one COPY.
CHUNK_BYTES = 1024 * 1024
# Long enough to wait for the table locks and to analyse large tables.
STATEMENT_TIMEOUT = 600.0


class Moved(NamedTuple):
    """The digest of the source's rows and its highest job id, by which a repeated move detects changes."""

    digest: str
    last_job: int


def has_schema(database: Database) -> bool:
    """Whether Oarlock's tables exist. It creates nothing, not even an empty SQLite file."""
    if isinstance(database, SQLite) and not database.path.exists():
        return False
    return bool(database.run_unchecked(rows("has_schema"))[0][0])


class Snapshot:
    """A read-only transaction on a SQLite file."""

    def __init__(self, database: SQLite, connection: sqlite3.Connection) -> None:
        self.label = database.label
        self._dialect = database.dialect
        self._connection = connection
        connection.execute("begin")
        if not self.read("has_schema")[0][0]:
            schema = database.dialect.schema
            raise ConfigurationError(
                f"{self.label} has no tables with the prefix {schema}_: see --from-schema"
            )
        self._data_version = self.read("pragma data_version")
        shipped = migrations.shipped(database.dialect)
        if (version := self.read("schema_version")[0][0]) != shipped[-1].version:
            raise SchemaError(
                f"{self.label} has schema version {version}, and this Oarlock moves version "
                f"{shipped[-1].version}: upgrade whichever is older"
            )
        # The application's tables may share the prefix,
        # so Oarlock's are listed from a freshly migrated database.
        with closing(sqlite3.connect(":memory:")) as blank:
            blank.executescript("\n".join(migration.script for migration in shipped))
            names = [name for (name,) in blank.execute("select name from sqlite_master where type = 'table'")]
        own = (re.fullmatch(f"{database.dialect.schema}_(.*)", name) for name in sorted(names))
        self.columns = {
            table: [row[1] for row in self.read(f"pragma table_info({{{table}}})")]
            for table in (match[1] for match in own if match and match[1] not in NOT_MOVED)
        }
        self.sizes = {table: self.read(f"select count(*) from {{{table}}}")[0][0] for table in self.columns}
        # Stored in the file, so that a copied or renamed file is still recognised as already moved.
        self.identity = self.read("own_identity")[0][0]

    def read(self, statement: str, /, **parameters: Any) -> Rows:
        return list(self.stream(statement, **parameters))

    def stream(self, statement: str, /, **parameters: Any) -> Iterator[Any]:
        return self._connection.execute(self._dialect.statement(statement).text["named"], parameters)

    def last_id(self, table: str, column: str) -> int:
        """The highest id ever issued in the column, even if its row has been deleted."""
        given_out = self.read("last_autoincrement", name=self._dialect.object_name(table))
        return int(
            max(each or 0 for (each,) in [*given_out, *self.read(f"select max({column}) from {{{table}}}")])
        )

    def scan(self, write: Callable[[str, Rows], None], progress: Callable[[int, int], None]) -> Moved:
        """Hand every row to `write`, a chunk of a table at a time."""
        digest, done, total = hashlib.sha256(), 0, sum(self.sizes.values())
        progress(done, total)
        for table in self.columns:
            chunk, size = [], 0
            for number, row in enumerate(self.stream(f"select * from {{{table}}}"), 1):
                digest.update(text := ascii(row).encode())
                chunk.append(row)
                size += len(text)
                if size >= CHUNK_BYTES or number == self.sizes[table]:
                    write(table, chunk)
                    progress(done := done + len(chunk), total)
                    chunk, size = [], 0
        return Moved(digest.hexdigest(), self.last_id("job", "id"))

    def has_changed(self) -> bool:
        """Whether another connection has written to the file since the snapshot began. Ends the snapshot."""
        self._connection.execute("rollback")
        return self.read("pragma data_version") != self._data_version


@contextmanager
def open_snapshot(source: Database, target: Database) -> Iterator[Snapshot]:
    if not isinstance(source, SQLite) or isinstance(target, SQLite):
        raise ConfigurationError("a move goes --from a sqlite:/// URL to a postgresql:// one, in --database")
    if not source.path.is_file():
        raise ConfigurationError(f"there is no file {source.path}")
    uri = f"{source.path.absolute().as_uri()}?mode=ro"
    try:
        with closing(sqlite3.connect(uri, uri=True, isolation_level=None)) as connection:
            # As a worker would read it: SQL lets in bytes that are not UTF-8.
            connection.text_factory = lambda data: data.decode(errors="backslashreplace")
            yield Snapshot(source, connection)
    except sqlite3.Error as error:
        raise ConfigurationError(f"cannot read {source.path}: {error}") from None


def earlier_move(snapshot: Snapshot, target: Database) -> Moved | None:
    if not has_schema(target):
        return None
    found = target.run_unchecked(rows("imported_versions", origin=ORIGIN, names=[snapshot.identity]))
    return Moved(*found[0][1:]) if found else None


def check_target(snapshot: Snapshot, target: Database) -> None:
    if has_schema(target):
        _check_target(snapshot, target, lambda statement: target.run_unchecked(rows(statement)))


def _check_target(snapshot: Snapshot, target: Database, read: Callable[[str], Rows]) -> None:
    columns = defaultdict(set)
    for table, column, _ in read("own_columns"):
        columns[table].add(column)
    for table, wanted in snapshot.columns.items():
        if odd := set(wanted) - columns[table]:
            raise SchemaError(f"the two databases differ in the table {table}: {', '.join(sorted(odd))}")
    tables = [table for table in snapshot.columns if table != OVERWRITTEN]
    if used := [table for table in tables if read(f"select 1 from {{{table}}} limit 1")]:
        raise ConfigurationError(
            f"the schema {target.dialect.schema} in {target.label} has rows in {', '.join(used)}, and jobs "
            "can keep their ids only in an empty one: drop it, or name another in OARLOCK_SCHEMA"
        )


def copy(snapshot: Snapshot, target: Database, progress: Callable[[int, int], None]) -> None:
    import psycopg

    from oarlock.store.postgres.connection import PostgresConnection

    target.ensure_schema()
    check_target(snapshot, target)  # checked before locking too, as the lock would stall a schema in use
    with closing(target.connect(DEFAULT_TIMEOUT)) as connection:
        assert isinstance(connection, PostgresConnection)
        connection.timeout = STATEMENT_TIMEOUT

        def execute(statement: str, /, **parameters: Any) -> Rows:
            return connection.execute(target.dialect.statement(statement), parameters)

        def write(table: str, chunk: Rows) -> None:
            columns = ", ".join(f'"{column}"' for column in snapshot.columns[table])
            statement = target.dialect.expand(f"copy {{{table}}} ({columns}) from stdin")
            try:
                with connection.raw.cursor() as cursor, cursor.copy(statement.encode()) as stream:
                    for row in chunk:
                        stream.write_row(row)
            except (psycopg.OperationalError, TimeoutError) as error:
                raise connection.unavailable(error) from None
            except psycopg.Error as error:
                raise ConfigurationError(
                    f"nothing was moved: the table {table} was refused: {error}"
                ) from None

        execute("begin_move")
        # The lock excludes readers too. A producer reads its queue's defaults before it takes an id, so it
        # waits here and cannot take an id that a copied job has.
        execute("lock table " + ", ".join(f"{{{table}}}" for table in snapshot.columns))
        _check_target(snapshot, target, execute)
        execute(f"delete from {{{OVERWRITTEN}}}")
        moved = snapshot.scan(write, progress)
        execute("add_key_rows")
        for table, column, sequence in execute("own_columns"):
            if sequence and table in snapshot.columns and (last := snapshot.last_id(table, column)):
                execute("advance_sequence", name=sequence, last=last)
        execute("record_move", origin=ORIGIN, name=snapshot.identity, **moved._asdict())
        execute("analyze " + ", ".join(f"{{{table}}}" for table in snapshot.columns))
        if snapshot.has_changed():
            raise DatabaseUnavailable(
                f"nothing was moved, as {snapshot.label} was written to meanwhile: stop whatever uses it"
            )
        connection.execute(COMMIT, {})
