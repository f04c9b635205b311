"""Snapshots of jobs, queues and workers."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, get_args

import msgspec

from oarlock.model import checks, codec
from oarlock.model.errors import InvalidJob
from oarlock.model.limits import Limit, load_flow
from oarlock.model.records import (
    FINAL_STATES,
    JobError,
    JobFilter,
    JobInfo,
    QueueInfo,
    State,
    WorkerInfo,
    moment,
)
from oarlock.model.retry import load_retry
from oarlock.store.database.operation import Op, query
from oarlock.store.flow.queues import defaults
from oarlock.store.jobs.leases import About
from oarlock.store.reports import depths

MAX_ID = 2**63 - 1


class Ended(NamedTuple):
    state: str
    result: str
    reason: str
    error: str | None


class Selection:
    """A filter as SQL over the view of all jobs. Only fixed text goes in; values are parameters."""

    def __init__(self, filters: Mapping[str, Any]) -> None:
        self.conditions = ["true"]
        self.parameters: dict[str, Any] = {}
        for field, value in filters.items():
            checks.choice("a filter", field, JobFilter.__annotations__)
            if value is not None:
                self.add(field, value)

    def add(self, field: str, value: Any) -> None:
        match field:
            case "ids":
                condition = "id in bigint[:ids]"
                value = [checks.integer("a job id", each, -MAX_ID, MAX_ID) for each in value]
            case "state":
                condition, value = _state_condition([value] if isinstance(value, str) else value), None
            case "label":
                condition, value = "{@has_label}", checks.name(field, value)
            case "replayed":
                if not isinstance(value, bool):
                    raise checks.refuse(field, "True or False", value)
                condition = "{@is_replayed}" if value else "not {@is_replayed}"
            case "created_after":
                condition, value = "created_at >= :created_after", checks.timestamp(field, value)
            case "created_before":
                condition, value = "created_at < :created_before", checks.timestamp(field, value)
            case "parent_id":
                condition, value = "parent_id = :parent_id", checks.integer(field, value, 1, MAX_ID)
            case "tenant":  # spelled out for the partial index; "" selects jobs with no tenant
                condition = "tenant = :tenant and tenant <> ''" if value else "tenant = ''"
                value = value and checks.name(field, value)
            case _:
                condition, value = f"{field} = :{field}", checks.key(field, value)
        self.conditions.append(condition)
        self.parameters[field] = value

    def among(self, ids: Collection[int]) -> Op[list[int]]:
        """Those of the jobs that match now."""
        return [row[0] for row in (yield from self.select("id", "and id in bigint[:among]", among=list(ids)))]

    def select(self, columns: str, tail: str = "", **more: Any) -> Op[list[Any]]:
        sql = f"select {columns} from {{any_job}} listed where {' and '.join(self.conditions)} {tail}"
        return (yield query(sql, **self.parameters, **more))


def _state_condition(states: Collection[str]) -> str:
    wanted = sorted({checks.choice("state", state, get_args(State)) for state in states})
    if not wanted:
        raise InvalidJob("state names no state")
    # The stored state lets the database skip a table or use a partial index.
    stored = sorted({*wanted, *(["ready"] if "blocked" in wanted else [])})
    condition = f"state in ({str(wanted)[1:-1]}) and stored_state in ({str(stored)[1:-1]})"
    if "completed" not in wanted:
        condition += " and stored_state <> 'completed'"
    if not set(wanted) & set(FINAL_STATES):
        condition += " and finished_at is null"
    elif set(wanted) <= set(FINAL_STATES):
        condition += " and finished_at is not null"
    return condition


def count(selection: Selection) -> Op[int]:
    return int((yield from selection.select("count(*)"))[0][0])


def holder_of(key: str, tenant: str | None) -> Op[int | None]:
    holders = [
        (blocked_on == "key", job_id)
        for owner, _, job_id, _, blocked_on in (yield query("jobs_with_keys", keys=[key]))
        if owner == (tenant or "")
    ]
    return max(holders)[1] if holders else None


def newest_id() -> Op[int]:
    return int(max(job_id or 0 for job_id in (yield query("newest_ids"))[0]))


def ids_after(selection: Selection, after: int, limit: int) -> Op[list[int]]:
    found = yield from selection.select(
        "id", "and id > :after order by id limit :limit", after=after, limit=limit
    )
    return [row[0] for row in found]


def jobs(selection: Selection, limit: int, before: int = MAX_ID) -> Op[list[JobInfo]]:
    """The newest first."""
    # A key has few jobs. Sorting them beats looking for them down the index of all ids.
    job_id = "id + 0" if "key" in selection.parameters else "id"
    tail = f"and {job_id} < :before order by {job_id} desc limit :limit"
    return (
        yield from describe(
            (yield from selection.select("{@info_columns}", tail, before=before, limit=limit))
        )
    )


def describe(rows: list[Any]) -> Op[list[JobInfo]]:
    """Snapshots from rows of `info_columns`."""
    if not rows:
        return []
    ids = [row[0] for row in rows]
    errors = defaultdict(list)
    for job_id, attempt, at, *text in (yield query("errors_of", ids=ids)):
        errors[job_id].append(JobError(attempt, moment(at), *text))
    progress = dict((yield query("progress_of", ids=ids)))
    return [_info(row, errors[row[0]], progress.get(row[0])) for row in rows]


def _info(row: Any, errors: list[JobError], progress: str | None) -> JobInfo:
    job_id, task, queue, tenant, state, blocked_on, reason, cancelling, args, result, rank, *rest = row
    attempts, crashes, last_error, retry, timeout, key, stored_flow, parent_id, lease, meta, *times = rest
    created_at, run_at, expires_at, started_at, finished_at = times
    flow, notes = load_flow(stored_flow), codec.peek(meta) or {}
    replay_id, replayed_at = notes.pop("replay_id", None), notes.pop("replayed_at", None)
    return JobInfo(
        id=job_id,
        task=task,
        queue=queue,
        tenant=tenant or None,
        state=state,
        blocked_on=blocked_on,
        reason=reason,
        cancelling=bool(cancelling),
        args=codec.peek(args),
        result=codec.peek(result),
        progress=codec.peek(progress),
        priority=-rank,
        attempts=attempts,
        crashes=crashes,
        last_error=last_error,
        errors=errors,
        retry=load_retry(retry),
        timeout=timeout,
        key=key,
        limits=[Limit(**msgspec.structs.asdict(bound)) for bound in flow.limits],
        group=flow.group or None,
        labels=list(flow.labels),
        parent_id=parent_id,
        worker_id=lease,
        meta=notes,
        created_at=moment(created_at),
        run_at=moment(run_at),
        expires_at=moment(expires_at),
        started_at=moment(started_at),
        finished_at=moment(finished_at),
        replay_id=replay_id,
        replayed_at=moment(replayed_at),
    )


def endings_of(ids: Collection[int]) -> Op[dict[int, Ended | None]]:
    """How each job ended, or None if it has not. A job that does not exist is left out."""
    found = yield query("endings_of", ids=list(ids))
    return {job_id: None if ending[0] is None else Ended(*ending) for job_id, *ending in found}


def workers() -> Op[list[WorkerInfo]]:
    return [
        WorkerInfo(
            id=lease,
            **msgspec.structs.asdict(msgspec.json.decode(about, type=About)),
            running=running,
            alive=bool(alive),
            started_at=moment(started_at),
            seen_at=moment(renewed_at),
        )
        for lease, about, started_at, renewed_at, alive, running in (yield query("workers"))
    ]


def queues(tenant: str | None = None, budget: int = depths.THOROUGH) -> Op[list[QueueInfo]]:
    return (yield from describe_queues((yield from depths.count(tenant, budget)), tenant))


def describe_queues(
    counted: depths.Depths, tenant: str | None, also: Collection[str] = ()
) -> Op[list[QueueInfo]]:
    pauses = defaultdict(set)
    for queue, who in (yield query("pauses")):
        if tenant is None or who in ("", tenant):
            pauses[queue].add(who)
    configured = yield from defaults()
    alive = [worker for worker in (yield from workers()) if worker.alive]
    described = []
    for name in sorted({*counted.queues, *pauses, *configured, *also}):
        serving = [worker for worker in alive if worker.queues is None or name in worker.queues]
        # A worker takes the copies in a dead-letter queue only if it names the queue.
        is_named = any(worker.queues is not None for worker in serving)
        since, ready_tasks = counted.awaiting_workers(name, with_copies=is_named)
        described.append(
            QueueInfo(
                name=name,
                paused=not pauses[name].isdisjoint(("", tenant)),
                paused_tenants=sorted(pauses[name] - {""}),
                defaults=configured.get(name, {}),
                **{str(state): counted.jobs[name, state] for state in depths.STATES},
                capped=counted.capped(name),
                oldest_ready_age=None if since is None else max(0.0, counted.at - since),
                workers=len(serving),
                unserved_tasks=sorted(ready_tasks.difference(*(worker.tasks for worker in serving))),
            )
        )
    return described
