"""SQLite's hot procedures. It leaves no dead rows to step over, so positions in a stream are ignored."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec

from oarlock.model.claims import INLINE_ARGUMENT_BYTES, Claim, Passed, Stream, Stretch, Survey
from oarlock.model.errors import DatabaseUnavailable
from oarlock.model.records import Spec
from oarlock.store.database.dialect import BETWEEN, Dialect, decode_claims
from oarlock.store.database.operation import Op, Topic, now, query
from oarlock.store.jobs.claim import take_quotas
from oarlock.store.sqlite.enqueue import put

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
        [(moment, next_due, next_hint, has_lanes)] = yield query("agenda")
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
        if heads and (paused := {queue for queue, tenant in (yield query("pauses")) if not tenant}):
            heads = [head for head in heads if head.queue not in paused]
        return Survey(moment, next_due, next_hint, bool(has_lanes), heads)

    def claim(self, lease: int, streams: list[Stream], count: int) -> Op[tuple[float, list[Claim], bool]]:
        quotas = {0: count} if len(streams) == 1 else (yield from _quotas(streams, count))
        claims: list[Claim] = []
        [(moment, has_lease, tenants_paused)] = yield query("claim_conditions", lease=lease)
        for number, quota in quotas.items():
            stream = streams[number]
            [(ids, *columns)] = yield query(
                "read_stream",
                **_bounds(stream),
                count=quota,
                stream=number,
                inline_bytes=INLINE_ARGUMENT_BYTES,
            )
            if ids != "[]":
                yield query("mark_running", lease=lease, ids=ids, now=moment)
                claims += _unpack(stream, number, ids, *columns)
        if claims and not has_lease:
            raise DatabaseUnavailable(f"lease {lease} has lapsed")
        return moment, claims, bool(tenants_paused)

    def claim_lap(self, lease: int, where: dict[str, Any], stretch: Stretch) -> Op[Passed]:
        listed = yield query("lanes_of_stretch", **where, **stretch._asdict())
        quotas = [(lane, room) for _, lane, room, _ in listed if room > 0]
        moment = yield from now()
        by_lane = (yield from take_quotas(lease, quotas, where["rank"])) if quotas else {}
        claims = [claim for taken in by_lane.values() for claim in taken]
        set_aside = [lane for _, lane, _, just_served in listed if not (just_served or lane in by_lane)]
        return Passed(moment, claims, len(listed), listed[-1][:2] if listed else stretch[:2], set_aside)

    def archive(
        self, jobs: Sequence[tuple[int, int, str]], state: str, reason: str | None, *, plain_only: bool
    ) -> Op[list[int]]:
        by_claim: defaultdict[int, dict[int, str]] = defaultdict(dict)
        for job_id, claim, body in jobs:
            by_claim[claim][job_id] = body
        bodies: dict[int, str] = {}
        for claim, given in by_claim.items():
            [(ids, in_lanes)] = yield query("archivable", ids=list(given), claim=claim, plain_only=plain_only)
            found = msgspec.json.decode(ids)
            if plain_only and in_lanes:
                yield query("hint_freed_limits", ids=found)
            bodies |= given if len(found) == len(given) else {job_id: given[job_id] for job_id in found}
        text = msgspec.json.encode(bodies).decode()
        yield query("archive", bodies=text, state=state, reason=reason)
        yield query("delete_live", ids=list(bodies))
        return list(bodies)


def _unpack(
    stream: Stream, number: int, ids: str, due: str, arguments: str, headers: str | None
) -> list[Claim]:
    unusual = {claim.id: claim for claim in decode_claims(f"[{headers or ''}]")}
    claims = []
    for job_id, microseconds, args in zip(
        msgspec.json.decode(ids), msgspec.json.decode(due), arguments.split(BETWEEN), strict=True
    ):
        claim = unusual.get(job_id) or Claim(job_id, 1, 1, stream.rank, microseconds / 1e6, number)
        claim.queue, claim.task, claim.args = stream.queue, stream.task, args
        claims.append(claim)
    return claims


def _bounds(stream: Stream) -> dict[str, object]:
    last_rank = _BELOW_EVERY_PRIORITY if stream.open_ended else stream.rank
    return {"queue": stream.queue, "task": stream.task, "rank": stream.rank, "last_rank": last_rank}


def _quotas(streams: list[Stream], count: int) -> Op[Counter[int]]:
    """How many of the first `count` jobs overall are in each stream."""
    deepest = min(count, max(64, 2 * count // len(streams)))
    heads = []
    for number, stream in enumerate(streams):
        heads += [(*job, number) for job in (yield query("peek_stream", **_bounds(stream), count=deepest))]
    return Counter(number for *_, number in sorted(heads)[:count])
