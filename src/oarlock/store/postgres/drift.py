"""Whether the catalog is what schema.sql and the migrations' functions say that it should be.

Both sides are compared as text. Building a schema to compare with would need privileges, and a primary.
"""

import re
from functools import lru_cache
from importlib.resources import files

from oarlock.model.findings import Finding
from oarlock.store.database import drift, migrations
from oarlock.store.database.dialect import Dialect
from oarlock.store.database.drift import Definition
from oarlock.store.database.operation import Op, dialect, query

_COMMENT = re.compile(r"--.*")
_TABLE = re.compile(r"^create table (\w+) \(\n(.*?)^\)", re.MULTILINE | re.DOTALL)
_INDEX = re.compile(r"^create index (\w+) on (\w+) (.*);", re.MULTILINE)
_CONSTRAINT = re.compile(r"(primary key|unique) (\(.*\))")
# In the migrations: what is made or dropped, other than tables and indexes.
_CHANGE = re.compile(
    r"^create (?:or replace )?(?P<kind>function|view|type|sequence|trigger) (?:\S+?\.)?(?P<name>\w+)"
    r"|^drop (?P<dropped_kind>function|view|type|sequence) (?P<dropped>[^;]+)",
    re.MULTILINE,
)
_BODY = re.compile(r"\sas\s+(\$\w*\$)(.*?)\1", re.DOTALL)
# PostgreSQL adds these to what it is given.
_ADDED = re.compile(r'::\w+|[()"\s]|using btree|pg_catalog\.')


def source() -> str:
    return (files(__package__) / "schema.sql").read_text("utf-8")


def tables() -> list[str]:
    return [name for name, _ in _TABLE.findall(source())]


def examine() -> Op[list[Finding]]:
    ours, own_tables = (yield from dialect()), set(tables())
    wanted, found = expected(ours), (yield from catalog())

    def is_harmful(kind: str, name: str) -> bool:
        text = found[kind, name].shown
        if kind == "column":
            return name.partition(".")[0] in own_tables and text.endswith("not null")
        table = re.match(r"CREATE UNIQUE INDEX (?!\S+_cc(?:new|old)\d* )\S+ ON \S+\.(\w+) ", text)
        return kind == "index" and table is not None and table[1] in own_tables

    return (yield from drift.examine(wanted, found, is_harmful))


def catalog() -> Op[dict[tuple[str, str], Definition]]:
    schema = (yield from dialect()).schema
    found = yield query("catalog_objects")
    return {(kind, name): _definition(kind, name, text, schema) for kind, name, text in found}


@lru_cache(maxsize=8)
def expected(ours: Dialect) -> dict[tuple[str, str], Definition]:
    text, objects = _COMMENT.sub("", source()), {}

    def add(kind: str, name: str, definition: str, remedy: str = drift.RESTORE) -> None:
        objects[kind, name] = _definition(kind, name, definition, ours.schema)._replace(remedy=remedy)

    for table, body in _TABLE.findall(text):
        add("table", table, "replica identity full" * (f"alter table {table} replica identity full" in text))
        for line in filter(None, (line.strip().removesuffix(",") for line in body.splitlines())):
            if constraint := _CONSTRAINT.fullmatch(line):
                kind, columns = constraint.groups()
                suffix = "pkey" if kind == "primary key" else "_".join([*re.findall(r"\w+", columns), "key"])
                name, remedy = f"{table}_{suffix}", f"Run: alter table {ours.object_name(table)} add {line}"
                add("index", name, f"create unique index {name} on {table} {columns}", remedy)
            else:
                column, definition = line.split(" ", 1)
                add("column", f"{table}.{column}", definition)
    for name, table, rest in _INDEX.findall(text):
        remedy = f"Run: create index concurrently {name} on {ours.object_name(table)} {rest}"
        add("index", name, f"create index {name} on {table} {rest}", remedy)

    script = "\n".join(migration.script for migration in migrations.shipped(ours))
    for change in _CHANGE.finditer(script):
        if change["dropped"]:
            for name in re.findall(r"\.(\w+)", change["dropped"]):
                del objects[change["dropped_kind"], name]
        else:
            body = change["kind"] == "function" and _BODY.search(script, change.end())
            add(change["kind"], change["name"], body[2] if body else "")
    return objects


def _definition(kind: str, name: str, text: str, schema: str) -> Definition:
    if kind == "function":
        # `now` is the clock, which a Sandbox replaces. Some migration tools drop comments and blank lines.
        return Definition("" if name == "now" else "".join(_COMMENT.sub("", text).split()))
    essence = _ADDED.sub("", text.lower()).replace(f"{schema.lower()}.", "")
    return Definition(essence, text or "an ordinary table" * (kind == "table"))
