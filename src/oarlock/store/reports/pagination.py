"""Pages in order of id, for the HTTP API's lists of jobs, workflows and schedules."""

from typing import Any, Literal, NamedTuple

from oarlock.store.database.operation import Op, query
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


def page(source: str, columns: str, selection: Selection, window: Window) -> Op[tuple[list[Any], int | None]]:
    """The page's rows and, if `window.with_total`, the number of all matches.

    It reads `window.limit + 1` rows, so that the caller can tell whether another page follows.
    """
    conditions = list(selection.conditions)
    if window.since is not None:
        conditions.append(f"{window.time_column} >= :since")
    if window.until is not None:
        conditions.append(f"{window.time_column} < :until")
    matches = f"from {source} where {' and '.join(conditions)}"
    values = selection.parameters | window._asdict() | {"limit": window.limit + 1}
    total = int((yield query(f"select count(*) {matches}", **values))[0][0]) if window.with_total else None
    if window.past is not None:
        matches += " and id > :past" if window.oldest_first else " and id < :past"
    order = "order by id" if window.oldest_first else "order by id desc"
    return (yield query(f"select {columns} {matches} {order} limit :limit offset :offset", **values)), total
