"""Keeps SQLite's planner to the indexes.

`ANALYZE` or `PRAGMA optimize` may find the queue empty, and recent versions of SQLite then read whole tables
however much they grow. With no statistics, it assumes that a table is large.
"""

from oarlock.store.database.operation import Op, column, query


def forget() -> Op[None]:
    """Delete what is recorded about Oarlock's tables, and nothing about the application's."""
    kept_in = yield from column("statistics_tables")
    if not kept_in or not (yield query("has_statistics")):
        return
    for table in kept_in:
        yield query(f"forget_{table}")
    # Other connections read the statistics again only when the schema has changed.
    yield query("change_schema")
    yield query("change_schema_back")
    yield query("reload_statistics")
