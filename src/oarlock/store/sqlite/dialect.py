"""SQLite's hot procedures, each a few statements in one transaction.

SQLite leaves no dead rows to step over, so positions within a rank are ignored.
"""

from collections import defaultdict
from collections.abc import Sequence

import msgspec

from oarlock.model.claims import (
    LOWEST_RANK,
    Claim,
    LabelFilter,
    LaneReport,
    LaneRequest,
    PlainClaims,
    Scan,
    Scope,
    Stream,
)
from oarlock.model.limits import bounds_by_identity
from oarlock.model.records import Spec
from oarlock.store.database.dialect import Dialect
from oarlock.store.database.operation import Op, Topic, query
from oarlock.store.flow.limits import Release
from oarlock.store.sqlite import lane_claim, limits
from oarlock.store.sqlite.batches import json_rows, read_ranges, start_chosen, start_jobs
from oarlock.store.sqlite.enqueue import put

# A task's last stream stands for all its lower priorities.
_STREAMS_PER_TASK = 8


class SQLiteDialect(Dialect):
    name = "sqlite"
    package = "oarlock.store.sqlite"
    atomic_procedures = False

    def __init__(self, schema: str) -> None:
        macros = {"now": f"(select now from {schema}_clock)", "among": "in "}
        super().__init__(schema, macros | dict.fromkeys(["lock", "lock_shared", "lock_or_skip", "once"], ""))

    def object_name(self, name: str) -> str:
        return f"{self.schema}_{name}"

    def membership(self, parameter: str, kind: str) -> str:
        return f"in (select value from json_each({parameter}))"

    def table_of(self, parameter: str, columns: list[list[str]]) -> str:
        fields = ", ".join(f"json_extract(value, '$[{n}]') as {name}" for n, (name, _) in enumerate(columns))
        return f"(select {fields} from json_each({parameter}))"

    def notify(self, topic: Topic) -> Op[None]:
        yield from ()  # every commit changes data_version, which is what listeners watch

    def insert(self, jobs: Sequence[tuple[Spec, str]]) -> Op[list[tuple[int, bool]]]:
        return put(jobs)

    def scan(self, since: float, scope: Scope | None, labels: LabelFilter) -> Op[Scan]:
        [(*agenda, has_lanes)] = yield query("agenda")
        plain = (yield from _plain_streams()) if scope else []
        lanes = (yield from _lane_streams(scope, labels)) if scope and has_lanes else []
        return Scan._make([*agenda, plain, lanes])

    def claim_plain(self, lease: int, streams: list[Stream], count: int) -> Op[PlainClaims]:
        [(moment, tenants_paused)] = yield query("claim_conditions")
        if len(streams) == 1:
            [only] = streams
            where = {"queue": only.queue, "task": only.task, "last_rank": only.last_rank}
            claims = yield from start_jobs(lease, moment, "read_stream", only.rank, **where, count=count)
            has_more = len(claims) == count
        else:
            ranges = [(each.depth, (each.queue, each.task, each.rank, each.last_rank)) for each in streams]
            found = yield from read_ranges("jobs_of_streams", ranges)
            # A stream that was read to its depth has more jobs of this rank, and no worse one may pass them.
            cuts = [rows[-1][1] for number, rows in found.items() if len(rows) == streams[number].depth]
            cut = min(cuts, default=LOWEST_RANK)
            jobs = sorted(
                (rank, at, i, n) for rows in found.values() for n, rank, at, i in rows if rank <= cut
            )
            sources = {job_id: number for _, _, job_id, number in jobs[:count]}
            claims = (yield from start_chosen(lease, moment, sources, jobs[0][0])) if jobs else []
            has_more = bool(cuts) or len(claims) == count
        for claim in claims:
            stream = streams[claim.source]
            claim.queue, claim.task, claim.claimed_at = stream.queue, stream.task, moment
        return PlainClaims(moment, claims, has_more, bool(tenants_paused))

    def claim_from_lanes(
        self, request: LaneRequest, streams: list[Stream], labels: LabelFilter
    ) -> Op[tuple[float, list[Claim], LaneReport]]:
        return lane_claim.claim(request, streams, labels)

    def wake_limits(self, since: float, count: int) -> Op[bool]:
        return limits.wake(count)

    def archive(
        self, jobs: Sequence[tuple[int, int, str]], state: str, reason: str | None, *, completing: bool
    ) -> Op[list[int]]:
        by_claim: defaultdict[int, dict[int, str]] = defaultdict(dict)
        for job_id, claim, body in jobs:
            by_claim[claim][job_id] = body
        bodies: dict[int, str] = {}
        has_followers = has_flows = False
        for claim, given in by_claim.items():
            [(ids, followed, flows)] = yield query(
                "archivable", ids=list(given), claim=claim, completing=completing
            )
            found = msgspec.json.decode(ids)
            bodies |= given if len(found) == len(given) else {job_id: given[job_id] for job_id in found}
            has_followers, has_flows = has_followers or followed, has_flows or flows
        ids = list(bodies)
        yield query("archive", bodies=msgspec.json.encode(bodies).decode(), state=state, reason=reason)
        yield query("delete_live", ids=ids)
        if completing and has_followers:
            yield query("hint_followers", ids=ids)
        if completing and has_flows:
            yield from _free_limits(ids)
        return ids


def _plain_streams() -> Op[list[Stream]]:
    heads: list[Stream] = []
    last, depth = Stream("", "", 0, 0, 0, 0), 0
    while found := (yield query("next_stream", queue=last.queue, task=last.task, rank=last.last_rank)):
        [(queue, task, rank, run_at, job_id)] = found
        depth = depth + 1 if (queue, task) == (last.queue, last.task) else 1
        last = Stream(queue, task, rank, run_at, job_id, rank if depth < _STREAMS_PER_TASK else LOWEST_RANK)
        heads.append(last)
    paused = {queue for queue, tenant in (yield query("pauses")) if not tenant} if heads else ()
    return [head for head in heads if head.queue not in paused]


def _lane_streams(scope: Scope, labels: LabelFilter) -> Op[list[Stream]]:
    heads: list[Stream] = []
    queue = task = ""
    while found := (yield query("next_lane_task", queue=queue, task=task)):
        [(queue, task)] = found
        where, rank = {"queue": queue, "task": task, **msgspec.structs.asdict(labels)}, -LOWEST_RANK - 1
        for depth in range(1, _STREAMS_PER_TASK + 1) if scope.serves(queue) and scope.knows(task) else ():
            if not (found := (yield query("next_lane_stream", **where, rank=rank))):
                break
            [(rank, opened_at)] = found
            heads.append(
                Stream(queue, task, rank, opened_at, 0, rank if depth < _STREAMS_PER_TASK else LOWEST_RANK)
            )
    return heads


def _free_limits(ids: list[int]) -> Op[None]:
    releases, places = [], []
    for flow, tenant, job_ids in (yield from json_rows("flows_of_finished", ids=ids)):
        for limit_id, bound in bounds_by_identity(flow, tenant).items():
            releases.append(Release(limit_id, 0, len(job_ids) * bound.cost, 0))
            if bound.ordered:
                places += [(limit_id, job_id) for job_id in job_ids]
    if places:
        yield query("leave_lines", places=places)
    yield from limits.release(releases)
