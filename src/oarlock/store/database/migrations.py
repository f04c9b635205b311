"""Numbered migrations, and the check that every process makes before its first query."""

import re
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import lru_cache
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import TYPE_CHECKING, NamedTuple

from oarlock.model.errors import DatabaseLocked, DatabaseUnavailable, SchemaError
from oarlock.store.database.deadline import Deadline, Timeout
from oarlock.store.database.dialect import Dialect
from oarlock.store.database.operation import Op, column, query
from oarlock.store.database.runner import COMMIT, ROLLBACK

if TYPE_CHECKING:
    from oarlock.store.database.database import Connection, Database

RETRY_DELAY = 0.5
# If the caller's own transaction holds the lock, no wait will help.
TIMEOUT_BEHIND_CALLER = 2.0
# Indexes go with their tables.
_CREATION = re.compile(r"^create (table|view|sequence|type|function) ([^\s(]+)", re.MULTILINE)
# On PostgreSQL, a trigger keeps its function from being dropped before its table.
_TRIGGER = re.compile(r"^create trigger (\S+)[^;]*?\son (\S+)[^;]*\sexecute function", re.MULTILINE)


class Migration(NamedTuple):
    version: int
    script: str


def _folders(dialect: Dialect) -> dict[int, Traversable]:
    folders = (files(dialect.package) / "migrations").iterdir()
    return {int(each.name.split("_")[0]): each for each in sorted(folders, key=lambda entry: entry.name)}


@lru_cache(maxsize=8)
def shipped(dialect: Dialect) -> list[Migration]:
    """Each migration is a folder of SQL files, which run in the order of their names."""
    migrations = []
    for version, folder in _folders(dialect).items():
        parts = sorted(folder.iterdir(), key=lambda entry: entry.name)
        script = "\n".join(part.read_text("utf-8") for part in parts)
        migrations.append(Migration(version, dialect.script_preamble + dialect.expand(script)))
    return migrations


def script(dialect: Dialect, after: int = 0, last: int | None = None, *, transaction: bool = True) -> str:
    migrations = shipped(dialect)
    if max(after, last or 0) > (newest := migrations[-1].version):
        raise SchemaError(f"this Oarlock knows only the schema versions up to {newest}")
    begin, commit = ("begin;\n", "commit;\n") if transaction else ("", "")
    return "\n".join(
        f"-- Migration {m.version}\n{begin}\n{m.script}\n{commit}" for m in migrations[after:last]
    )


def pending(migrations: Sequence[Migration]) -> Op[list[Migration]]:
    version = yield from _stored_version(migrations[-1].version)
    return [migration for migration in migrations if migration.version > version]


def _stored_version(known: int) -> Op[int]:
    """A newer schema is accepted as long as it says that this version can still use it."""
    version = oldest_reader = 0
    if (yield query("has_schema"))[0][0]:
        version, oldest_reader = (yield query("schema_version"))[0]
    if oldest_reader > known:
        raise SchemaError(
            f"the database has schema version {version}, and this Oarlock knows only {known}: upgrade Oarlock"
        )
    return version


def ensure(database: "Database", deadline: Deadline, *, caller_may_block: bool) -> None:
    behind_caller = caller_may_block and not database.remote
    if behind_caller:
        deadline = Deadline(min(deadline.left(), TIMEOUT_BEHIND_CALLER))
    try:
        known = max(_folders(database.dialect))  # not `shipped`, whose reading would slow every first query
        if database.run_unchecked(_stored_version(known), timeout=deadline) >= known:
            return
        if not database.settings.migrate:
            raise SchemaError(f"the schema in {database.label} is missing or old: run `oarlock migrate`")
        migrate(database, timeout=deadline)
    except DatabaseLocked as error:
        if not behind_caller:
            raise
        raise SchemaError(
            f"Oarlock cannot set up its tables while your transaction is open ({error}): "
            "migrate first, with app.migrate() or `oarlock migrate`"
        ) from None


def migrate(database: "Database", migrations: Sequence[Migration] = (), *, timeout: Timeout) -> list[int]:
    """Apply what is missing, and give the versions applied. An up-to-date schema is only read."""
    migrations = migrations or shipped(database.dialect)
    deadline = Deadline.of(timeout)
    applied: list[int] = []
    while database.run_unchecked(pending(migrations), timeout=deadline):
        connection = database.pool.take(deadline)
        try:
            applied += _apply_next(database, connection, migrations, deadline)
            deadline.restart()  # the time went on work, and not on waiting
        except DatabaseUnavailable:
            # A migration gives up its locks quickly and tries again, rather than hold up live traffic.
            if deadline.left() < RETRY_DELAY:
                raise
            time.sleep(RETRY_DELAY)
        except Exception as error:
            raise SchemaError(f"cannot migrate {database.label}: {error}") from error
        finally:
            database.pool.discard(connection)
    return applied


def undoing(migrations: Sequence[Migration]) -> list[str]:
    """Statements that drop what these created and no more. None cascades, as the schema may be shared."""
    created = [each for migration in migrations for each in _CREATION.findall(migration.script)]
    triggers = [each for migration in migrations for each in _TRIGGER.findall(migration.script)]
    created += [("trigger", f"{name} on {table}") for name, table in triggers]
    return [f"drop {kind} if exists {name}" for kind, name in reversed(created)]


def remove(database: "Database", timeout: float = 30.0) -> None:
    """Drop a throwaway schema with everything in it, whoever put it there."""
    drops = database.run_unchecked(column("removal_script"), timeout=timeout)
    with closing(database.connect(timeout)) as connection:
        connection.execute(database.begin, {})
        connection.run_script("\n".join(drops))
        connection.execute(COMMIT, {})


def _apply_next(
    database: "Database", connection: "Connection", migrations: Sequence[Migration], deadline: Deadline
) -> list[int]:
    connection.timeout = deadline.seconds
    connection.share_deadline(deadline)
    connection.execute(database.dialect.statement("begin_migration"), {})
    try:
        # Read again under the lock: another process may have come first.
        due = database.run_on(connection, pending(migrations), timeout=deadline)[:1]
        for migration in due:
            connection.run_script(migration.script)
        connection.execute(COMMIT, {})
    except BaseException:
        with suppress(Exception):
            connection.execute(ROLLBACK, {})
        raise
    return [migration.version for migration in due]
