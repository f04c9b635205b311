"""Reading another queue's tables: one read-only snapshot, a few rows at a time."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from oarlock.model.errors import ConfigurationError
from oarlock.store.database.database import DEFAULT_TIMEOUT, Connection, Database, DatabaseSettings
from oarlock.store.database.operation import Rows
from oarlock.store.database.statements import read_statements
from oarlock.store.location import open_database

# The first row of a large table comes only once all of it is sorted.
STATEMENT_TIMEOUT = 3600.0


@cache
def statement(name: str) -> str:
    """One of the statements in this package's `sql` folder. Their `{tables}` are the other queue's."""
    statements = read_statements(files("oarlock.store.transfer.other_queues") / "sql")
    return re.sub(r"\{@(\w+)\}", lambda match: statements[match[1]], statements[name])


class Source:
    def __init__(self, database: Database, connection: Connection) -> None:
        self.label = f"{database.label}, schema {database.dialect.schema}"
        self._dialect = database.dialect
        self._connection = connection

    def rows(self, name: str, /, **parameters: Any) -> Rows:
        return self._execute(statement(name), parameters)

    def stream(self, name: str) -> Iterator[Any]:
        self._execute(f"declare {name} no scroll cursor for\n{statement(name)}", {})
        while found := self._execute(f"fetch 100 from {name}", {}):
            yield from found

    def has_table(self, name: str) -> bool:
        return bool(self.rows("find_table", name=name))

    def _execute(self, text: str, parameters: dict[str, Any]) -> Rows:
        return self._connection.execute(self._dialect.statement(text), parameters)


@contextmanager
def open_source(url: str, schema: str) -> Iterator[Source]:
    database = open_database(url, DatabaseSettings(schema, migrate=False), Path.cwd())
    if database.dialect.name != "postgresql":
        raise ConfigurationError("--from must be a PostgreSQL URL. To leave SQLite, use `oarlock move`")
    with closing(database.connect(DEFAULT_TIMEOUT)) as connection:
        connection.timeout = STATEMENT_TIMEOUT
        source = Source(database, connection)
        source.rows("begin_snapshot")
        yield source
