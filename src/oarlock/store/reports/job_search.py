"""Finding jobs by filters, for `app.jobs`, the CLI, the HTTP API and the dashboard.

The dashboard's filters are a `Search`, which `_CONDITIONS` and `_conditions` turn into SQL. Few filters have
an index, as each index would slow every job's writes. So `find` and `group` scan down the ids of the
narrowest index that applies, test the other filters row by row, and say where they stopped if time ran out.

The other callers need every match, however long that takes. They pass a `Selection` to `newest`, `count`,
`ids_after` or a `page_of_` function.
"""

import time
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, Unpack

import msgspec

from oarlock.model.checks import MAX_ID
from oarlock.model.records import JobFilter, JobInfo, State
from oarlock.store.database.operation import Op, Rows, column, query
from oarlock.store.jobs.selection import Selection, filed_by
from oarlock.store.reports import causes, job_reads, pagination, secret_arguments
from oarlock.store.reports.causes import CauseReader
from oarlock.store.reports.job_reads import JobRow
from oarlock.store.reports.pagination import ALL_JOBS, Window

SECONDS = 0.08
FIRST_STRIDE = 250
# A stride is the number of ids that one statement scans. The deadline is checked only between strides, and
# each row may be a page that has to be read from disk, so strides are capped.
LONGEST_STRIDE = 4000
# An index that is not in id order is used only if it has fewer matches than this, as they must be sorted.
MAX_SORTED = 10_000
# Ids rise with `created_at`, except by the duration of the statement that creates the jobs. `since` and
# `until` are widened by this many seconds before they are turned into a range of ids.
CREATION_SLACK = 300.0

Table = Literal["job", "history"]
# A job state, or "retrying" (waiting again after an error), or "dead_letter" (a waiting dead-letter copy).
SearchState = State | Literal["retrying", "dead_letter"]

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
    "schedule": "meta like :filed_by",
    "since": "created_at >= :since",
    "until": "created_at < :until",
    "unreplayed": "not {@is_replayed}",
    "replayable": "{@can_be_replayed}",
    "message": "last_error is not null",
    "cause": "last_error is not null",
    "workflows": "{@is_workflow}",
}


class Search(msgspec.Struct, frozen=True, kw_only=True):
    """The dashboard's filters, already validated. `since` and `until` bound `created_at`."""

    state: SearchState | None = None
    queue: str | None = None
    task: str | None = None
    tenant: str | None = None
    key: str | None = None
    label: str | None = None
    error: str | None = None
    # Text in the last error, and a `CauseReader.fingerprint` of it. They are tested in Python.
    message: str | None = None
    cause: str | None = None
    parent: int | None = None
    schedule: int | None = None
    worker: int | None = None
    since: float | None = None
    until: float | None = None
    unreplayed: Literal[True] | None = None
    replayable: Literal[True] | None = None
    workflows: Literal[True] | None = None
    # Only ids with `down_to <= id < before` match.
    before: int = MAX_ID
    down_to: int = 0


class Found(NamedTuple):
    # The newest first.
    ids: list[int]
    # The `Search.before` of the next page, or None if there are no more matches.
    before: int | None
    # Whether the search stopped at its deadline, before the page was full.
    cut_short: bool


class Group(NamedTuple):
    """Jobs that have a task and one more thing in common, such as the type of their error."""

    task: str
    shared: str
    jobs: int
    newest_id: int
    first_at: float
    last_at: float
    cause: str = ""


class Grouped(NamedTuple):
    # The largest first.
    groups: list[Group]
    # The `Search.before` that continues the search, or None if it finished in time.
    before: int | None


def count(selection: Selection) -> Op[int]:
    return int((yield from selection.select("count(*)"))[0][0])


def ids_after(selection: Selection, after: int, limit: int) -> Op[list[int]]:
    found = yield from selection.select(
        "id", "and id > :after order by id limit :limit", after=after, limit=limit
    )
    return [row[0] for row in found]


def newest(selection: Selection, limit: int, before: int = MAX_ID) -> Op[list[JobInfo]]:
    """The matches with ids below `before`, newest first."""
    # `id + 0` hides the primary key from the planner. Sorting a key's few jobs beats scanning all ids.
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
    found, total = yield from pagination.page(ALL_JOBS, job_reads.ROW_COLUMNS, selection, window)
    return (yield from job_reads.as_rows(found)), total


def rows_by_id(ids: list[int]) -> Op[list[JobRow]]:
    return (yield from page_of_rows(without_workflows(ids=ids), Window(len(ids))))[0]


def page_of_ids(selection: Selection, window: Window) -> Op[list[int]]:
    return [row[0] for row in (yield from pagination.rows(ALL_JOBS, "id", selection, window))]


def find(search: Search, limit: int, seconds: float | None = None) -> Op[Found]:
    """The ids of up to `limit` matches, or of those found within `seconds`."""
    deadline = time.monotonic() + (SECONDS if seconds is None else seconds)
    scans = yield from _start_scans(search)
    ids: set[int] = set()
    while True:
        # Every table has been scanned down to `floor`. Below it, a match in one table could still be missing.
        floor = max((scan.floor for scan in scans), default=0)
        confirmed = [each for each in ids if each >= floor]
        if len(confirmed) > limit:
            shown = sorted(confirmed, reverse=True)[:limit]
            return Found(shown, shown[-1], cut_short=False)
        if not floor or (time.monotonic() > deadline and all(scan.has_moved for scan in scans)):
            return Found(sorted(confirmed, reverse=True), floor or None, cut_short=bool(floor))
        scan = max(scans, key=lambda scan: (not scan.has_moved, scan.floor))
        if search.message is None and search.cause is None:
            ids.update(row[0] for row in (yield from scan.advance("id", limit + 1)))
        else:
            ids.update((yield from _with_error(scan, search, limit + 1)))


def _with_error(scan: "_Scan", search: Search, limit: int) -> Op[list[int]]:
    """The newest matches in the scan's next stride, as `message` and `cause` select them."""
    reader = yield from CauseReader.load()
    ids = [
        job_id
        for job_id, error, meta, traceback in (yield from scan.advance("id, {@cause_columns}", MAX_ID))
        if (search.cause is None or reader.fingerprint(error, meta, traceback) == search.cause)
        and (search.message is None or causes.contains(reader.error(error, meta), search.message))
    ]
    if search.message is None:
        return ids
    # Tested again with secrets masked, or a viewer could find one out by searching for it piece by piece.
    matches: list[int] = []
    while ids and len(matches) < limit:
        jobs = yield from secret_arguments.hidden((yield from job_reads.by_id(ids[:FIRST_STRIDE])))
        matches += [job.id for job in jobs if causes.contains(job.last_error, search.message)]
        ids = ids[FIRST_STRIDE:]
    return matches


def group(
    search: Search, by: Literal["error", "cause", "queue"], seconds: float | None = None
) -> Op[Grouped]:
    """Count the matches by task and `by`. `search.state` must be set.

    Groups by cause have the type of their error as `shared`. A group's times are `finished_at` for finished
    jobs, and `run_at` for the others.
    """
    deadline = time.monotonic() + (SECONDS if seconds is None else seconds)
    [scan] = yield from _start_scans(search)
    shared = "queue" if by == "queue" else "{@error_type}"
    at = "finished_at" if scan.table == "history" else "run_at"
    columns, details, reader = f"id, task, {shared} as shared, {at} as at", "", None
    if by == "cause":
        columns, details = columns + ", {@cause_columns}", ", last_error, cipher, traceback"
        reader = yield from CauseReader.load()
    totals = f"select task, shared, count(*), max(id), min(at), max(at){details} from (ROWS) matches"
    groups: dict[tuple[str, str, str], Group] = {}
    while scan.floor and not (scan.has_moved and time.monotonic() > deadline):
        for row in (yield from scan.advance(columns, MAX_ID, f"{totals} group by task, shared{details}")):
            new = Group._make([*row[:6], reader.fingerprint(*row[6:]) if reader else ""])
            if old := groups.get(key := (new.task, new.shared, new.cause)):
                new = new._replace(
                    jobs=old.jobs + new.jobs,
                    newest_id=max(old.newest_id, new.newest_id),
                    first_at=min(old.first_at, new.first_at),
                    last_at=max(old.last_at, new.last_at),
                )
            groups[key] = new
    return Grouped(sorted(groups.values(), key=lambda each: (-each.jobs, each)), scan.floor or None)


class _Index(NamedTuple):
    """A condition and an order that make the planner use one particular index."""

    where: str = "true"
    order: str = "id desc"


class _Scan:
    """Scans one table's ids downwards. Ids from `floor` up have been scanned, and `floor` is 0 at the end."""

    def __init__(self, table: Table, search: Search, candidates: list[int] | None) -> None:
        self.table = table
        self.floor = search.before
        self.has_moved = not self.floor
        self._lowest_id = search.down_to
        self._candidates = candidates
        self._index = _ordered_index(search) if candidates is None else _Index("id in bigint[:candidates]")
        self._stride = FIRST_STRIDE
        # `coalesce` hides the filters from the planner, which could otherwise choose another index.
        self._matches = f"coalesce({' and '.join(_conditions(table, search))}, false)"
        self._values = _values(search)

    def advance(self, columns: str, limit: int, around: str = "ROWS") -> Op[Rows]:
        rows = f"from {{{self.table}}} listed where {self._index.where} and id < :top and id >= :bottom"
        order = f"order by {self._index.order}"
        values: dict[str, Any] = self._values | {"top": self.floor, "bottom": self._lowest_id, "limit": limit}
        if self._candidates is None:
            last = yield from column(
                f"select id {rows} {order} limit 1 offset :skip", **values, skip=self._stride - 1
            )
        else:
            values["candidates"], self._candidates = (
                self._candidates[: self._stride],
                self._candidates[self._stride :],
            )
            last = values["candidates"][-1:] if self._candidates else []
        if last:
            values["bottom"] = last[0]
        self.floor, self.has_moved = last[0] if last else 0, True
        self._stride = min(4 * self._stride, LONGEST_STRIDE)
        select = f"select {columns} {rows} and {self._matches} {order} limit :limit"
        return (yield query(around.replace("ROWS", select), **values))


def _start_scans(search: Search) -> Op[list[_Scan]]:
    yield query("pin_plans")
    # An imported job keeps its original `created_at`, so after an import ids say nothing about time.
    has_period = search.since is not None or search.until is not None
    in_order = has_period and not (yield query("any_imported"))
    scans = []
    for table in _tables(search):
        before, down_to = search.before, search.down_to
        if in_order and search.until is not None:
            before = min(before, (yield from _first_created_at(table, search.until + CREATION_SLACK)))
        if in_order and search.since is not None:
            down_to = max(down_to, (yield from _first_created_at(table, search.since - CREATION_SLACK)))
        narrowed = msgspec.structs.replace(search, before=before, down_to=down_to)
        scans.append(_Scan(table, narrowed, (yield from _candidates(table, narrowed))))
    return scans


def _tables(search: Search) -> list[Table]:
    # `job` is scanned before `history`, so that a job that finishes during the search is not missed.
    if search.state is None:
        return ["job"] if search.worker is not None else ["job", "history"]
    return ["job"] if search.state in _LIVE else ["history"]


def _values(search: Search) -> dict[str, Any]:
    lists = {"states": [search.state], "tenants": [search.tenant], "parents": [search.parent]}
    return msgspec.structs.asdict(search) | lists | {"filed_by": filed_by(search.schedule or 0)}


def _conditions(table: Table, search: Search) -> Iterator[str]:
    yield "true"
    yield from (sql for field, sql in _CONDITIONS.items() if getattr(search, field) is not None)
    if search.state:
        yield _LIVE.get(search.state, "state = :state")
    if search.worker is not None:
        yield "lease = :worker" if table == "job" else "false"
    if search.state == "dead_letter" and search.unreplayed:
        yield "not {@is_copy_of_redone_job}"


def _ordered_index(search: Search) -> _Index:
    # `in`, not `=`, or PostgreSQL sees that the primary key has the same order and may scan that instead.
    if search.parent is not None:
        return _Index("parent_id in bigint[:parents] and parent_id is not null", "parent_id desc, id desc")
    if search.workflows:
        return _Index("task = 'oarlock.workflow'")
    if search.state in ("retrying", "dead_letter"):
        return _Index("{@is_troubled}")
    if search.state in ("failed", "cancelled"):
        return _Index("state in text[:states] and state <> 'completed'", "state desc, id desc")
    if search.tenant:
        return _Index("tenant in text[:tenants] and tenant <> ''", "tenant desc, id desc")
    return _Index()


def _unordered_indexes(table: Table, search: Search) -> list[_Index]:
    """Indexes that are not in id order and together hold every match, or none if there are no such."""
    if search.key is not None:
        return [
            _Index(
                "key = :key and key is not null" + (" and tenant = :tenant" if search.tenant else ""),
                "tenant",
            )
        ]
    if table == "history" or search.parent is not None or search.workflows:
        return []
    if search.worker is not None:
        return [_Index("state = 'running' and lease = :worker", "lease")]
    in_queue = " and queue = :queue" if search.queue else ""
    of_task = " and task = :task" if search.queue and search.task else ""
    in_lanes = _Index("state = 'ready' and lane is not null", "lane, rank")
    indexes: dict[str | None, list[_Index]] = {
        "running": [_Index("state = 'running'", "lease")],
        "scheduled": [_Index("state = 'scheduled'", "run_at")],
        "blocked": [_Index(f"state = 'blocked'{in_queue}", "queue"), in_lanes],
        "ready": [
            _Index(f"state = 'ready' and lane is null{in_queue}{of_task}", "queue, task, rank"),
            in_lanes,
        ],
    }
    return indexes.get(search.state, [])


def _candidates(table: Table, search: Search) -> Op[list[int] | None]:
    """The ids of all possible matches, newest first, or None if no index narrows them to `MAX_SORTED`."""
    indexes, ids = _unordered_indexes(table, search), []
    for where, order in indexes:
        select = f"select id from {{{table}}} where {where} order by {order} limit :most"
        values = _values(search) | {"most": MAX_SORTED}
        if (yield query(f"select count(*) from ({select}) counted", **values))[0][0] == MAX_SORTED:
            return None
        ids += yield from column(select, **values)
    return sorted((i for i in ids if search.down_to <= i < search.before), reverse=True) if indexes else None


def _first_created_at(table: Table, moment: float) -> Op[int]:
    """The lowest id created at or after `moment`, found by bisection as `created_at` has no index."""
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
