"""Pages and totals for readers that choose their own order, offset and columns."""

from collections.abc import Collection
from typing import Any, NamedTuple

from oarlock.store import reads
from oarlock.store.operation import Op, query
from oarlock.store.reads import Selection


class Window(NamedTuple):
    """A page of records in order of id."""

    limit: int
    offset: int = 0
    # The last id of the page before.
    past: int | None = None
    oldest_first: bool = False
    # Whether to count the matches on all pages.
    with_total: bool = False
    since: float | None = None
    until: float | None = None


class JobRow(NamedTuple):
    """A job with its JSON still as text."""

    id: int
    task: str
    queue: str
    tenant: str
    state: str
    blocked_on: str | None
    reason: str | None
    cancelling: bool
    args: str
    result: str | None
    rank: int
    attempts: int
    crashes: int
    last_error: str | None
    retry: str | None
    timeout: float | None
    key: str | None
    flow: str | None
    parent_id: int | None
    meta: str | None
    created_at: float
    run_at: float
    started_at: float | None
    finished_at: float | None
    progress: str | None = None


_JOB_COLUMNS = ", ".join(JobRow._fields[:-1])


def page(
    source: str,
    columns: str,
    conditions: list[str],
    parameters: dict[str, Any],
    window: Window,
    time_column: str = "created_at",
) -> Op[tuple[list[Any], int | None]]:
    """The window's rows, one more if there is one, and the total. Only fixed text goes into the SQL."""
    conditions = ["true", *conditions]
    if window.since is not None:
        conditions.append(f"{time_column} >= :since")
    if window.until is not None:
        conditions.append(f"{time_column} < :until")
    matches = f"from {source} where {' and '.join(conditions)}"
    values = parameters | window._asdict() | {"limit": window.limit + 1}
    total = int((yield query(f"select count(*) {matches}", **values))[0][0]) if window.with_total else None
    if window.past is not None:
        matches += " and id > :past" if window.oldest_first else " and id < :past"
    order = "order by id" if window.oldest_first else "order by id desc"
    return (yield query(f"select {columns} {matches} {order} limit :limit offset :offset", **values)), total


def jobs(selection: Selection, window: Window) -> Op[tuple[list[JobRow], int | None]]:
    found, total = yield from page(
        "{any_job}", _JOB_COLUMNS, selection.conditions, selection.parameters, window
    )
    return (yield from _with_progress(found)), total


def job_ids(selection: Selection, window: Window) -> Op[list[int]]:
    found, _ = yield from page("{any_job}", "id", selection.conditions, selection.parameters, window)
    return [row[0] for row in found[: window.limit]]


def job(job_id: int) -> Op[JobRow | None]:
    found = yield query(f"select {_JOB_COLUMNS} from {{any_job}} where id = :id", id=job_id)
    return next(iter((yield from _with_progress(found))), None)


def tried_before(selection: Selection, tried: bool) -> None:
    """Narrow a selection to the jobs that have, or have not, spent an attempt."""
    selection.conditions.append("attempts > 0" if tried else "attempts = 0")


def marks(ids: Collection[int]) -> Op[dict[int, object]]:
    """For each job, a value that changes when its state or its progress does."""
    found = yield query("job_standings", ids=list(ids))
    progress = dict((yield query("progress_of", ids=list(ids))))
    return {job_id: (state, attempts, progress.get(job_id)) for job_id, state, attempts, _ in found}


def totals(selection: Selection) -> Op[dict[str, tuple[int, int]]]:
    """By state: how many jobs there are, and how many retries they have had or are waiting for."""
    retries = (
        "case when finished_at is null and lease is null or attempts = 0 then attempts else attempts - 1 end"
    )
    found = yield from selection.select(f"stored_state, count(*), sum({retries})", "group by stored_state")
    return {state: (int(jobs), int(retried)) for state, jobs, retried in found}


def queue_names(tenant: str | None) -> Op[set[str]]:
    """The queues in which a tenant has any job on record, or which it has paused."""
    found = yield from reads.Selection({"tenant": tenant}).select("distinct queue")
    paused = {queue for queue, who in (yield query("pauses")) if tenant in (None, who)}
    return {row[0] for row in found} | paused


def _with_progress(found: list[Any]) -> Op[list[JobRow]]:
    progress = dict((yield query("progress_of", ids=[row[0] for row in found]))) if found else {}
    return [JobRow._make([*row, progress.get(row[0])]) for row in found]
