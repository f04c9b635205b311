"""Pages and totals for readers that choose their own order and offset, and want JSON left as text."""

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any, Literal, NamedTuple, Unpack

from oarlock.model.graphs import Graph, load_graph
from oarlock.model.records import JobFilter
from oarlock.store.database.operation import Op, query
from oarlock.store.jobs.remote_leases import SharedContexts, standings
from oarlock.store.reports.reads import Selection
from oarlock.store.schedules.schedules import Stored
from oarlock.store.workflows import graph_reads
from oarlock.store.workflows.graph_reads import WorkflowInfo


class Window(NamedTuple):
    """A page of records in order of id. It finds one record too many if there are more."""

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


class JobRow(NamedTuple):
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
    progress: str | None


class WorkflowRow(NamedTuple):
    info: WorkflowInfo
    graph: Graph
    # By the name of each step that has begun.
    first_jobs: dict[str, int | None]


_JOB_COLUMNS = ", ".join(JobRow._fields[:-1])
_ALL_JOBS = "{any_job} listed"


def select_jobs(*, tried: bool | None = None, **filters: Unpack[JobFilter]) -> Selection:
    """Leaves out the jobs that stand for workflows. `tried` is whether a job has spent an attempt."""
    selection = Selection(filters)
    selection.conditions.append("not coalesce({@is_workflow}, false)")
    if tried is not None:
        selection.conditions.append("attempts > 0" if tried else "attempts = 0")
    return selection


def jobs(selection: Selection, window: Window) -> Op[tuple[list[JobRow], int | None]]:
    found, total = yield from _page(_ALL_JOBS, _JOB_COLUMNS, selection, window)
    progress = dict((yield query("progress_of", ids=[row[0] for row in found]))) if found else {}
    contexts, rows = SharedContexts(), []
    for row in (JobRow._make([*values, progress.get(values[0])]) for values in found):
        rows.append(row._replace(args=(yield from contexts.add_to(row.args, row.parent_id, row.meta))))
    return rows, total


def jobs_by_id(ids: list[int]) -> Op[list[JobRow]]:
    return (yield from jobs(select_jobs(ids=ids), Window(len(ids))))[0]


def job_ids(selection: Selection, window: Window) -> Op[list[int]]:
    found, _ = yield from _page(_ALL_JOBS, "id", selection, window)
    return [row[0] for row in found[: window.limit]]


def schedules(tenant: str | None, window: Window) -> Op[tuple[list[Stored], int | None]]:
    found, total = yield from _page(
        "{schedule}", "{@schedule_columns}", Selection({"tenant": tenant}), window
    )
    return list(map(Stored.of, found)), total


def workflows(selection: Selection, window: Window) -> Op[tuple[list[WorkflowRow], int | None]]:
    found, total = yield from _page(_ALL_JOBS, "id, args", selection, window)
    if not (stored := dict(found)):
        return [], total
    chosen = graph_reads.selecting({}, *stored)
    infos = yield from graph_reads.page(chosen, len(stored), oldest_first=window.oldest_first)
    first_jobs: defaultdict[int, dict[str, int | None]] = defaultdict(dict)
    for workflow_id, name, _, first_job in (yield query("step_marks", ids=list(stored))):
        first_jobs[workflow_id][name] = first_job
    return [WorkflowRow(info, load_graph(stored[info.id]), first_jobs[info.id]) for info in infos], total


def job_marks(ids: Collection[int]) -> Op[dict[int, object]]:
    """For each job, a value that changes when its state or its progress does."""
    found = yield from standings(ids)
    progress = dict((yield query("progress_of", ids=list(ids))))
    return {job_id: (standing, progress.get(job_id)) for job_id, standing in found.items()}


def workflow_marks(ids: Collection[int]) -> Op[dict[int, object]]:
    """For each workflow, a value that changes when it or a step does, or when one of its jobs ends."""
    parts: defaultdict[int, set[object]] = defaultdict(set)
    for statement in ("step_marks", "ended_children"):
        for workflow_id, *part in (yield query(statement, ids=list(ids))):
            parts[workflow_id].add(tuple(part))
    return {i: (standing, parts[i]) for i, standing in (yield from standings(ids)).items()}


def totals(selection: Selection) -> Op[tuple[Counter[str], int]]:
    """How many jobs there are in each state, and how many retries they have had or are waiting for."""
    waits = "finished_at is null and lease is null"
    retries = f"case when ({waits}) or attempts = 0 then attempts else attempts - 1 end"
    found = yield from selection.select(f"stored_state, count(*), sum({retries})", "group by stored_state")
    return Counter({state: count for state, count, _ in found}), sum(int(row[2]) for row in found)


def _page(
    source: str, columns: str, selection: Selection, window: Window
) -> Op[tuple[list[Any], int | None]]:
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
