"""Pages in order of id, for lists of jobs, workflows and schedules."""

from typing import Literal, NamedTuple

from oarlock.store.database.operation import Op, Rows, query
from oarlock.store.jobs.selection import Selection

ALL_JOBS = "{any_job} listed"


class Window(NamedTuple):
    """Which page to read, in order of id."""

    limit: int
    offset: int = 0
    # The last id of the page before.
    past: int | None = None
    oldest_first: bool = False
    # Whether to count the matches on all pages.
    with_total: bool = False
    since: float | None = None
    until: float | None = None
    time_column: Literal["created_at", "finished_at"] = "created_at"


def rows(source: str, columns: str, selection: Selection, window: Window) -> Op[Rows]:
    """Up to `window.limit` matches."""
    sql = f"select {columns} {_matches(source, selection, window)}"
    if window.past is not None:
        sql += " and id > :past" if window.oldest_first else " and id < :past"
    sql += f" order by id {'asc' if window.oldest_first else 'desc'} limit :limit offset :offset"
    return (yield query(sql, **selection.parameters | window._asdict()))


def count(source: str, selection: Selection, window: Window) -> Op[int]:
    """The matches on all pages."""
    sql = f"select count(*) {_matches(source, selection, window)}"
    return int((yield query(sql, **selection.parameters | window._asdict()))[0][0])


def page(source: str, columns: str, selection: Selection, window: Window) -> Op[tuple[Rows, int | None]]:
    """The page's rows and, if `window.with_total`, the number of all matches.

    It reads `window.limit + 1` rows, so that the caller can tell whether another page follows.
    """
    total = (yield from count(source, selection, window)) if window.with_total else None
    return (yield from rows(source, columns, selection, window._replace(limit=window.limit + 1))), total


def _matches(source: str, selection: Selection, window: Window) -> str:
    conditions = list(selection.conditions)
    if window.since is not None:
        conditions.append(f"{window.time_column} >= :since")
    if window.until is not None:
        conditions.append(f"{window.time_column} < :until")
    return f"from {source} where {' and '.join(conditions)}"
