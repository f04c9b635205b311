"""Databases as SQL files, one for each engine and schema version."""

import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg

from oarlock.store.database import migrations

FOLDER = Path(__file__).parent / "databases"
_HEADING = "-- Written by `python -m tests.upgrades`. Once its version is released, it must never change.\n"

_POSTGRES_TABLES = "select tablename from pg_tables where schemaname = 'oarlock' and tablename <> 'migration'"
_POSTGRES_SEQUENCES = """
    select format('select setval(%L, %s);', 'oarlock.' || sequencename, last_value) from pg_sequences
    where schemaname = 'oarlock' and last_value is not null order by sequencename
"""
_POSTGRES_SCHEMA = """
    with relation as (select * from pg_class where relnamespace = 'oarlock'::regnamespace)
    select relname::text, concat_ws(' ', relkind, reloptions, pg_get_indexdef(oid), pg_get_viewdef(oid))
    from relation
    union all
    select relname || '.' || attname, concat_ws(' ', format_type(atttypid, atttypmod),
        attcollation::regcollation, attnotnull, attidentity,
        (select pg_get_expr(adbin, adrelid) from pg_attrdef where (adrelid, adnum) = (attrelid, attnum)))
    from relation join pg_attribute on attrelid = oid where attnum > 0 and not attisdropped
    union all
    select conname, pg_get_constraintdef(oid) from pg_constraint where connamespace = 'oarlock'::regnamespace
    union all
    select tgname, pg_get_triggerdef(t.oid) from pg_trigger t join relation r on tgrelid = r.oid
    union all
    select oid::regprocedure::text, pg_get_functiondef(oid) from pg_proc
    where pronamespace = 'oarlock'::regnamespace
"""


def engine_of(url):
    return "sqlite" if url.startswith("sqlite") else "postgres"


def connect(url):
    if engine_of(url) == "sqlite":
        return closing(sqlite3.connect(url.removeprefix("sqlite:///")))
    return psycopg.connect(url, autocommit=True)


def path_for(app):
    """Where a database of today's schema belongs."""
    version = migrations.shipped(app._database.dialect)[-1].version
    return FOLDER / f"{engine_of(app._database.url)}-{version:03}.sql"


def save(app):
    url = app._database.url
    with connect(url) as connection:
        if engine_of(url) == "sqlite":
            lines = list(connection.iterdump())
        else:
            # What pg_dump writes needs psql, and a server as new as itself.
            lines = [migrations.script(app._database.dialect)]
            for (table,) in sorted(connection.execute(_POSTGRES_TABLES)):
                name = f"oarlock.{table}"
                for (row,) in connection.execute(f"select quote_literal(t) from {name} t order by t"):
                    lines.append(f"insert into {name} overriding system value select ({row}::{name}).*;")
            lines += [line for (line,) in connection.execute(_POSTGRES_SEQUENCES)]
    path_for(app).write_text(_HEADING + "\n".join(lines) + "\n", "utf-8")


def load(url, version):
    script = (FOLDER / f"{engine_of(url)}-{version}.sql").read_text("utf-8")
    with connect(url) as connection:
        (connection.executescript if engine_of(url) == "sqlite" else connection.execute)(script)


def schema_of(url):
    """The definition of each object, by name."""
    on_sqlite = "select name, sql from sqlite_master where name like 'oarlock%'"
    with connect(url) as connection:
        return dict(
            connection.execute(on_sqlite if engine_of(url) == "sqlite" else _POSTGRES_SCHEMA).fetchall()
        )
