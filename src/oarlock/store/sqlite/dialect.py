"""SQLite's hot procedures. It leaves no dead rows to step over, so positions in a stream are ignored."""

import heapq
from collections.abc import Sequence
from itertools import islice

from oarlock.records import Spec
from oarlock.store.claim import Claim, Stream, Survey
from oarlock.store.dialect import Dialect
from oarlock.store.operation import Op, Topic, column, query
from oarlock.store.sqlite.put import put
from oarlock.store.taking import take

_BELOW_EVERY_PRIORITY = 2**31
_PRIORITIES_PER_TASK = 8


class SQLiteDialect(Dialect):
    name = "sqlite"
    package = "oarlock.store.sqlite"
    atomic_procedures = False

    def __init__(self, schema: str) -> None:
        macros = {"now": f"(select now from {schema}_clock)", "among": "in "}
        super().__init__(schema, macros | dict.fromkeys(["lock", "lock_or_skip", "once"], ""))

    def object_name(self, name: str) -> str:
        return f"{self.schema}_{name}"

    def membership(self, parameter: str, kind: str) -> str:
        return f"in (select value from json_each({parameter}))"

    def table_of(self, parameter: str, columns: list[list[str]]) -> str:
        fields = ", ".join(f"json_extract(value, '$[{n}]') as {name}" for n, (name, _) in enumerate(columns))
        return f"(select {fields} from json_each({parameter}))"

    def ring(self, topic: Topic) -> Op[None]:
        yield from ()  # every commit changes data_version, which is what listeners watch

    def put(self, jobs: Sequence[tuple[Spec, str]]) -> Op[list[tuple[int, bool]]]:
        return put(jobs)

    def survey(self, since: float, *, streams: bool) -> Op[Survey]:
        [(now, next_due, next_hint, has_lanes)] = yield query("agenda")
        heads: list[Stream] = []
        last, depth = Stream("", "", 0, 0, 0), 0
        while streams:
            rank = _BELOW_EVERY_PRIORITY if last.open_ended else last.rank
            if not (found := (yield query("next_stream", queue=last.queue, task=last.task, rank=rank))):
                break
            head = Stream(*found[0])
            depth = depth + 1 if (head.queue, head.task) == (last.queue, last.task) else 1
            head.open_ended = depth == _PRIORITIES_PER_TASK
            heads.append(last := head)
        return Survey(now, next_due, next_hint, bool(has_lanes), heads)

    def claim(self, lease: int, streams: list[Stream], count: int) -> Op[tuple[float, list[Claim], bool]]:
        deepest = min(count, max(64, 2 * count // len(streams)))
        candidates = []
        for stream in streams:
            last_rank = _BELOW_EVERY_PRIORITY if stream.open_ended else stream.rank
            where = {"queue": stream.queue, "task": stream.task, "rank": stream.rank, "last_rank": last_rank}
            candidates.append((yield query("read_stream", **where, count=deepest)))
        first = candidates[0] if len(streams) == 1 else islice(heapq.merge(*candidates), count)
        now, claims = yield from take(lease, [job_id for _, _, job_id in first])
        if len(streams) > 1:
            numbers = {job_id: n for n, jobs in enumerate(candidates) for _, _, job_id in jobs}
            for claim in claims:
                claim.stream = numbers[claim.id]
        return now, claims, bool((yield query("any_tenant_paused"))[0][0])

    def archive(
        self, jobs: Sequence[tuple[int, int, str]], state: str, reason: str | None, *, plain_only: bool
    ) -> Op[list[int]]:
        moved = yield from column(
            "archive", jobs=list(jobs), state=state, reason=reason, plain_only=plain_only
        )
        yield query("delete_live", ids=moved)
        return moved
