"""Whether the file has the objects that the migrations make in an empty database."""

import re
import sqlite3
from contextlib import closing

from oarlock.model.findings import Finding
from oarlock.store.database import drift, migrations
from oarlock.store.database.drift import Definition
from oarlock.store.database.operation import Op, Rows, dialect, query

# A tool that copies a schema may drop comments, and SQLite may quote names when it alters a table.
_SPELLING = re.compile(r'--.*|[\s"]')


def examine() -> Op[list[Finding]]:
    ours = yield from dialect()
    with closing(sqlite3.connect(":memory:")) as empty:
        empty.executescript(migrations.script(ours))
        made = empty.execute(ours.statement("catalog_objects").text["named"]).fetchall()
    present, clock = (yield query("catalog_objects")), ours.object_name("clock")
    own_tables = {table for _, _, table, _ in made}
    unique = {
        ("index", name)
        for _, name, table, sql in present
        if table in own_tables and sql.lower().startswith("create unique")
    }
    return (
        yield from drift.examine(_objects(made, clock), _objects(present, clock), lambda *it: it in unique)
    )


def _objects(rows: Rows, clock: str) -> drift.Objects:
    """A Sandbox replaces the clock, so its definition does not count."""
    return {
        (kind, name): Definition(
            "" if name == clock else _SPELLING.sub("", sql).lower(),
            remedy=f"Run: {sql}" if kind == "index" else drift.RESTORE,
        )
        for kind, name, _, sql in rows
    }
