"""Finding jobs by any mix of filters in a bounded time, however many there are.

Few filters have an index, as each would cost every job. So a search walks down the ids of the narrowest
index that applies, tests the other filters row by row, and says where it stopped if its time ran out.
"""

import time
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, Unpack

import msgspec

from oarlock.model.records import JobFilter, JobInfo, State
from oarlock.store.database.operation import Op, Rows, column, query
from oarlock.store.jobs.selection import MAX_ID, Selection
from oarlock.store.reports import job_reads
from oarlock.store.reports.job_reads import JobRow
from oarlock.store.reports.pagination import ALL_JOBS, Window, page

SECONDS = 0.08
FIRST_STRIDE = 250
# Time is checked only between strides, and each row of one may be a page that has to be read from disk.
LONGEST_STRIDE = 4000
# An index that is not in order of id serves a search if it has no more matches than this.
MOST_SORTED = 10_000
# Ids rise with the time of creation, but for the length of the statement that creates the jobs.
CREATION_SLACK = 300.0

Table = Literal["job", "history"]
# Beside the states: waiting again after an error, and waiting as a copy in a dead-letter queue.
Standing = State | Literal["retrying", "dead_letter"]

_LIVE = {
    "scheduled": "state = 'scheduled'",
    "ready": "state = 'ready' and not {@is_gated}",
    "blocked": "(state = 'blocked' or {@is_gated})",
    "running": "state = 'running'",
    "retrying": "last_error is not null and lease is null and attempts > 0",
    "dead_letter": "{@is_dead_letter_copy} and lease is null",
}
_CONDITIONS = {
    "queue": "queue = :queue",
    "task": "task = :task",
    "tenant": "tenant = :tenant",
    "key": "key = :key",
    "label": "flow like '%\"labels\"%' and {@has_label}",
    "error": "{@error_type} = :error",
    "parent": "parent_id = :parent",
    "since": "created_at >= :since",
    "until": "created_at < :until",
    "unreplayed": "not {@is_replayed}",
    "workflows": "{@is_workflow}",
}


class Search(msgspec.Struct, frozen=True, kw_only=True):
    """Its values must have been checked. `since` and `until` bound the time of creation."""

    state: Standing | None = None
    queue: str | None = None
    task: str | None = None
    tenant: str | None = None
    key: str | None = None
    label: str | None = None
    error: str | None = None
    parent: int | None = None
    worker: int | None = None
    since: float | None = None
    until: float | None = None
    ended_by: float | None = None
    unreplayed: Literal[True] | None = None
    workflows: Literal[True] | None = None
    # Only ids below the first, and from the second up.
    before: int = MAX_ID
    down_to: int = 0


class Found(NamedTuple):
    # The newest first.
    ids: list[int]
    # Where to go on from, if there may be more.
    before: int | None
    # Whether that is because time ran out.
    cut_short: bool


class Group(NamedTuple):
    """Jobs that have a task and one more thing in common, such as the type of their error."""

    task: str
    shared: str
    jobs: int
    newest_id: int
    first_at: float
    last_at: float


class Grouped(NamedTuple):
    # The largest first.
    groups: list[Group]
    # Where to go on from, if time ran out.
    before: int | None


def count(selection: Selection) -> Op[int]:
    return int((yield from selection.select("count(*)"))[0][0])


def ids_after(selection: Selection, after: int, limit: int) -> Op[list[int]]:
    found = yield from selection.select(
        "id", "and id > :after order by id limit :limit", after=after, limit=limit
    )
    return [row[0] for row in found]


def newest(selection: Selection, limit: int, before: int = MAX_ID) -> Op[list[JobInfo]]:
    """The newest first."""
    # A key has few jobs. Sorting them beats looking for them down the index of all ids.
    job_id = "id + 0" if "key" in selection.parameters else "id"
    tail = f"and {job_id} < :before order by {job_id} desc limit :limit"
    return (
        yield from job_reads.describe(
            (yield from selection.select("{@info_columns}", tail, before=before, limit=limit))
        )
    )


def without_workflows(*, tried: bool | None = None, **filters: Unpack[JobFilter]) -> Selection:
    """Leaves out the jobs that stand for workflows. `tried` is whether a job has spent an attempt."""
    selection = Selection(filters)
    selection.conditions.append("not coalesce({@is_workflow}, false)")
    if tried is not None:
        selection.conditions.append("attempts > 0" if tried else "attempts = 0")
    return selection


def page_of_rows(selection: Selection, window: Window) -> Op[tuple[list[JobRow], int | None]]:
    """A page of the matches and, if `window.with_total`, how many there are in all."""
    found, total = yield from page(ALL_JOBS, job_reads.ROW_COLUMNS, selection, window)
    return (yield from job_reads.as_rows(found)), total


def rows_by_id(ids: list[int]) -> Op[list[JobRow]]:
    return (yield from page_of_rows(without_workflows(ids=ids), Window(len(ids))))[0]


def page_of_ids(selection: Selection, window: Window) -> Op[list[int]]:
    found, _ = yield from page(ALL_JOBS, "id", selection, window)
    return [row[0] for row in found[: window.limit]]


def find(search: Search, limit: int, seconds: float | None = None) -> Op[Found]:
    deadline = time.monotonic() + (SECONDS if seconds is None else seconds)
    walks = yield from _begin(search)
    ids: set[int] = set()
    while True:
        # Only above this has every table been searched.
        floor = max((walk.floor for walk in walks), default=0)
        sure = [each for each in ids if each >= floor]
        if len(sure) > limit:
            shown = sorted(sure, reverse=True)[:limit]
            return Found(shown, shown[-1], cut_short=False)
        if not floor or (time.monotonic() > deadline and all(walk.has_moved for walk in walks)):
            return Found(sorted(sure, reverse=True), floor or None, cut_short=bool(floor))
        walk = max(walks, key=lambda walk: (not walk.has_moved, walk.floor))
        ids.update(row[0] for row in (yield from walk.advance("id", limit + 1)))


def group(search: Search, by: Literal["error", "queue"], seconds: float | None = None) -> Op[Grouped]:
    """For a search of one state. Times are when the jobs ended, or else when they are due."""
    deadline = time.monotonic() + (SECONDS if seconds is None else seconds)
    [walk] = yield from _begin(search)
    shared = "{@error_type}" if by == "error" else "queue"
    at = "finished_at" if walk.table == "history" else "run_at"
    totals = "select task, shared, count(*), max(id), min(at), max(at) from (ROWS) matches group by 1, 2"
    groups: dict[tuple[str, str], Group] = {}
    while walk.floor and not (walk.has_moved and time.monotonic() > deadline):
        for row in (yield from walk.advance(f"id, task, {shared} as shared, {at} as at", MAX_ID, totals)):
            new = Group(*row)
            if old := groups.get(row[:2]):
                times = min(old.first_at, new.first_at), max(old.last_at, new.last_at)
                new = Group(old.task, old.shared, old.jobs + new.jobs, old.newest_id, *times)
            groups[row[:2]] = new
    return Grouped(sorted(groups.values(), key=lambda each: (-each.jobs, each)), walk.floor or None)


class _Route(NamedTuple):
    """The rows of one index, and the order that it has them in."""

    where: str = "true"
    order: str = "id desc"


class _Walk:
    """Goes down one table's ids. Those from `floor` up have been searched, and at 0 all have."""

    def __init__(self, table: Table, search: Search, few: list[int] | None) -> None:
        self.table = table
        self.floor = search.before
        self.has_moved = not self.floor
        self._ground = search.down_to
        self._few = few
        self._route = _route(search) if few is None else _Route("id in bigint[:few]")
        self._stride = FIRST_STRIDE
        # Wrapped, so that no planner can see in it a reason to take another index.
        self._matches = f"coalesce({' and '.join(_conditions(table, search))}, false)"
        self._values = _values(search)

    def advance(self, columns: str, limit: int, around: str = "ROWS") -> Op[Rows]:
        rows = f"from {{{self.table}}} listed where {self._route.where} and id < :top and id >= :bottom"
        order = f"order by {self._route.order}"
        values: dict[str, Any] = self._values | {"top": self.floor, "bottom": self._ground, "limit": limit}
        if self._few is None:
            last = yield from column(
                f"select id {rows} {order} limit 1 offset :skip", **values, skip=self._stride - 1
            )
        else:
            values["few"], self._few = self._few[: self._stride], self._few[self._stride :]
            last = values["few"][-1:] if self._few else []
        if last:
            values["bottom"] = last[0]
        self.floor, self.has_moved = last[0] if last else 0, True
        self._stride = min(4 * self._stride, LONGEST_STRIDE)
        select = f"select {columns} {rows} and {self._matches} {order} limit :limit"
        return (yield query(around.replace("ROWS", select), **values))


def _begin(search: Search) -> Op[list[_Walk]]:
    yield query("pin_plans")
    # An imported job keeps its time of creation, which its id then says nothing about.
    has_period = search.since is not None or search.until is not None
    in_order = has_period and not (yield query("any_imported"))
    walks = []
    for table in _tables(search):
        before, down_to = search.before, search.down_to
        if in_order and search.until is not None:
            before = min(before, (yield from _first_created_at(table, search.until + CREATION_SLACK)))
        if in_order and search.since is not None:
            down_to = max(down_to, (yield from _first_created_at(table, search.since - CREATION_SLACK)))
        narrowed = msgspec.structs.replace(search, before=before, down_to=down_to)
        walks.append(_Walk(table, narrowed, (yield from _few(table, narrowed))))
    return walks


def _tables(search: Search) -> list[Table]:
    # In the order in which a job goes through them, so that one that ends meanwhile is not missed.
    if search.state is None:
        return ["job"] if search.worker is not None else ["job", "history"]
    return ["job"] if search.state in _LIVE else ["history"]


def _values(search: Search) -> dict[str, Any]:
    lists = {"states": [search.state], "tenants": [search.tenant], "parents": [search.parent]}
    return msgspec.structs.asdict(search) | lists


def _conditions(table: Table, search: Search) -> Iterator[str]:
    yield "true"
    yield from (sql for field, sql in _CONDITIONS.items() if getattr(search, field) is not None)
    if search.state:
        yield _LIVE.get(search.state, "state = :state")
    if search.worker is not None:
        yield "lease = :worker" if table == "job" else "false"
    if search.ended_by is not None and table == "history":
        yield "finished_at <= :ended_by"


def _route(search: Search) -> _Route:
    # Given `=`, PostgreSQL would see that the index of all ids has the same order, and might take that.
    if search.parent is not None:
        return _Route("parent_id in bigint[:parents] and parent_id is not null", "parent_id desc, id desc")
    if search.workflows:
        return _Route("task = 'oarlock.workflow'")
    if search.state in ("retrying", "dead_letter"):
        return _Route("{@is_troubled}")
    if search.state in ("failed", "cancelled"):
        return _Route("state in text[:states] and state <> 'completed'", "state desc, id desc")
    if search.tenant:
        return _Route("tenant in text[:tenants] and tenant <> ''", "tenant desc, id desc")
    return _Route()


def _unordered_routes(table: Table, search: Search) -> list[_Route]:
    """Indexes that between them have every match."""
    if search.key is not None:
        return [
            _Route(
                "key = :key and key is not null" + (" and tenant = :tenant" if search.tenant else ""),
                "tenant",
            )
        ]
    if table == "history" or search.parent is not None or search.workflows:
        return []
    if search.worker is not None:
        return [_Route("state = 'running' and lease = :worker", "lease")]
    in_queue = " and queue = :queue" if search.queue else ""
    of_task = " and task = :task" if search.queue and search.task else ""
    in_lanes = _Route("state = 'ready' and lane is not null", "lane, rank")
    routes: dict[str | None, list[_Route]] = {
        "running": [_Route("state = 'running'", "lease")],
        "scheduled": [_Route("state = 'scheduled'", "run_at")],
        "blocked": [_Route(f"state = 'blocked'{in_queue}", "queue"), in_lanes],
        "ready": [
            _Route(f"state = 'ready' and lane is null{in_queue}{of_task}", "queue, task, rank"),
            in_lanes,
        ],
    }
    return routes.get(search.state, [])


def _few(table: Table, search: Search) -> Op[list[int] | None]:
    """The ids of all possible matches, the newest first, if an index shows that they are few."""
    routes, ids = _unordered_routes(table, search), []
    for where, order in routes:
        select = f"select id from {{{table}}} where {where} order by {order} limit :most"
        values = _values(search) | {"most": MOST_SORTED}
        if (yield query(f"select count(*) from ({select}) counted", **values))[0][0] == MOST_SORTED:
            return None
        ids += yield from column(select, **values)
    return sorted((i for i in ids if search.down_to <= i < search.before), reverse=True) if routes else None


def _first_created_at(table: Table, moment: float) -> Op[int]:
    """By bisection, the id that parts the jobs created before a time from the rest."""
    nearest = f"select id, created_at from {{{table}}} where id <= :id order by id desc limit 1"
    newest = yield query(nearest, id=MAX_ID)
    low, high = 0, newest[0][0] + 1 if newest else 0
    while low < high:
        middle = (low + high) // 2
        found = yield query(nearest, id=middle)
        if found and found[0][1] >= moment:
            high = found[0][0]
        else:
            low = middle + 1
    return low
