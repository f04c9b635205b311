"""Indexes that are bloated or invalid: finding them for `oarlock doctor`, and rebuilding them.

Vacuum lets an index use its pages again, but never gives them back. So after a backlog has drained, the
indexes of `job` stay as large as they were at its peak, and every vacuum reads all of them.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import psycopg

from oarlock.model.findings import Finding, fine, megabytes, problem
from oarlock.store.database.database import Database
from oarlock.store.database.operation import Op, dialect, query, rows
from oarlock.store.postgres import drift, health
from oarlock.store.postgres.connection import PostgresConnection

CHECK = "indexes"
# A smaller index is not worth rebuilding, as the next backlog would fill it again.
MIN_BLOATED_BYTES = 16 * 2**20
MIN_BLOAT = 5
_REMEDY = "Run `oarlock doctor --reindex` as the role that owns the schema."
# What an interrupted `reindex concurrently` leaves.
_LEFTOVER = re.compile(r"_cc(new|old)\d*$")


class _Faulty(NamedTuple):
    name: str
    size: int
    fault: str
    is_leftover: bool = False


def examine() -> Op[list[Finding]]:
    found = [problem(CHECK, f"{index.name} {index.fault}", _REMEDY) for index in (yield from _faulty())]
    if not found and (yield query("is_standby"))[0][0]:
        return [fine(CHECK, "none is invalid. Bloat is not checked on a standby, which has no statistics")]
    return found or [fine(CHECK, "none is bloated or invalid")]


def rebuild(database: Database, connection: PostgresConnection, old_after: float) -> Iterator[Finding]:
    """One at a time and concurrently, so that jobs are enqueued and run throughout."""
    faulty = database.run(_faulty())
    would_wait = database.run(health.has_old_transaction(old_after))
    if faulty and would_wait:
        remedy = "End what the check of the vacuum horizon names, and try again."
        yield problem("reindex", "not begun, as it would wait for an old transaction", remedy)
        return
    if faulty and connection.direct:  # behind a pooler the settings would pass to other clients
        connection.run_script("set statement_timeout = 0; set lock_timeout = 0")
    for index in sorted(faulty, key=lambda index: not index.is_leftover):
        command = "drop index concurrently if exists" if index.is_leftover else "reindex index concurrently"
        try:
            connection.raw.patience = math.inf
            connection.raw.execute(f"{command} {database.dialect.object_name(index.name)}")
        except psycopg.Error as error:
            cause = str(error).strip().partition("\n")[0]
            yield problem("reindex", f"cannot rebuild {index.name}: {cause}", _REMEDY)
            return
        if index.is_leftover:
            yield fine("reindex", f"dropped {index.name}")
        else:
            size = next(row[2] for row in database.run(rows("index_sizes")) if row[0] == index.name)
            yield fine("reindex", f"rebuilt {index.name}, from {megabytes(index.size)} to {megabytes(size)}")


def _faulty() -> Op[list[_Faulty]]:
    """Only Oarlock's own, as the schema may be shared."""
    own = {name for kind, name in drift.expected((yield from dialect())) if kind == "index"}
    faulty = []
    for name, is_valid, size, entries, width in (yield query("index_sizes")):
        if name not in own:
            if not is_valid and _LEFTOVER.sub("", name) in own:
                faulty.append(_Faulty(name, size, "is left from a rebuild that was interrupted", True))
        elif not is_valid:
            faulty.append(_Faulty(name, size, "is invalid, so no query uses it"))
        elif entries is not None and size >= max(MIN_BLOATED_BYTES, MIN_BLOAT * entries * (width or 0)):
            faulty.append(_Faulty(name, size, f"takes {megabytes(size)} for about {entries:,.0f} entries"))
    return faulty
