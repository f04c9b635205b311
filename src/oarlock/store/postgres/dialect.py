"""PostgreSQL's hot procedures are SQL functions. A batch travels as a few long strings each way."""

import time
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import msgspec

from oarlock.model.claims import (
    INLINE_ARGUMENT_BYTES,
    Claim,
    LabelFilter,
    LaneReport,
    LaneRequest,
    PlainClaims,
    Scan,
    Scope,
    Stream,
)
from oarlock.model.records import Spec
from oarlock.store.database.dialect import BETWEEN, Dialect, decode_claims, refused_append
from oarlock.store.database.encoding import NarrowEncoding
from oarlock.store.database.operation import Op, Topic, query

# Single enqueues ask for NOTIFY at most this often. A woken worker polls again this soon, and finds the rest.
NOTIFY_INTERVAL = 0.003

_SIMPLE_OPTIONS = ("task", "queue", "tenant", "priority", "timeout", "retry", "meta")
_encode = msgspec.json.Encoder().encode
_decode_streams = msgspec.json.Decoder(list[Stream]).decode
_decode_report = msgspec.json.Decoder(LaneReport).decode
_decode = msgspec.json.Decoder().decode


def _array(numbers: list[int]) -> str:
    return "{" + _encode(numbers)[1:-1].decode() + "}"


def _claims(headers: str | None, arguments: str) -> list[Claim]:
    if headers is None:
        return []
    claims = decode_claims(headers)
    for claim, args in zip(claims, arguments.split(BETWEEN), strict=True):
        claim.args = args
    return claims


@lru_cache(maxsize=256)
def _simple_options(spec: Spec) -> dict[str, Any] | None:
    options = {name: getattr(spec, name) for name in _SIMPLE_OPTIONS}
    return options if Spec(**options) == spec else None


@lru_cache(maxsize=256)
def _fitted(spec: Spec, encoding: NarrowEncoding) -> Spec:
    for name, value in msgspec.structs.asdict(spec).items():
        if isinstance(value, str) and name != "meta":
            encoding.check(
                "the group, limit or label in" if name in ("flow", "line") else f"the {name}", value
            )
    return msgspec.structs.replace(spec, meta=spec.meta and encoding.escape(spec.meta))


class PostgresDialect(Dialect):
    name = "postgresql"
    package = "oarlock.store.postgres"
    atomic_procedures = True
    # Citus would otherwise take charge of the new tables. Without it, its settings are accepted and ignored.
    script_preamble = (
        "set local standard_conforming_strings = on;\n"
        "set local citus.enable_schema_based_sharding = off;\n"
        "set local citus.use_citus_managed_tables = off;\n"
    )

    def __init__(self, schema: str, *, notify: bool) -> None:
        macros = {
            "now": f'"{schema}".now()',
            "lock": "for update",
            "lock_shared": "for key share",
            "lock_or_skip": "for update skip locked",
            "among": "= any(array",
            "once": ")",
            "schema": schema,
            "pinned_plans": (
                "set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off\n"
                "set enable_hashjoin = off set enable_mergejoin = off set jit = off\n"
                "set plan_cache_mode = force_generic_plan"
            ),
        }
        super().__init__(schema, macros)
        self._notify = notify
        self._notified_at = 0.0

    def object_name(self, name: str) -> str:
        return f'"{self.schema}".{name}'

    def membership(self, parameter: str, kind: str) -> str:
        elements = f"json_array_elements_text(cast(cast({parameter} as text) as json))"
        return f"= any(array(select cast(value as {kind}) from {elements}))"

    def table_of(self, parameter: str, columns: list[list[str]]) -> str:
        fields = ", ".join(
            f"cast(value ->> {n} as {kind}) as {name}" for n, (name, kind) in enumerate(columns)
        )
        return f"(select {fields} from json_array_elements(cast(cast({parameter} as text) as json)))"

    def notify(self, topic: Topic) -> Op[None]:
        if self._notify:
            yield query("notify", topic=topic)

    def insert(self, jobs: Sequence[tuple[Spec, str]]) -> Op[list[tuple[int, bool]]]:
        if self.encoding:
            jobs = [(_fitted(spec, self.encoding), args) for spec, args in jobs]
        if len(jobs) == 1 and not jobs[0][0].max_bytes:
            return [(yield from self._put_one(*jobs[0]))]
        specs: dict[Spec, int] = {}
        picks = []
        last, pick = None, 0
        for spec, _ in jobs:
            if spec is not last:
                last, pick = spec, specs.setdefault(spec, len(specs) + 1)
            picks.append(pick)
        appending = next((spec for spec in specs if spec.max_bytes), None)
        [(ids,)] = yield query(
            "put_appending" if appending else "put_many",
            specs=list(specs),
            picks=_array(picks),
            args=BETWEEN.join([args for _, args in jobs]),
            notify=self._notify,
        )
        if appending and not ids:
            raise refused_append(appending, too_large=ids is None)
        return [(abs(signed), signed > 0) for signed in _decode(ids)]

    def _put_one(self, spec: Spec, args: str) -> Op[tuple[int, bool]]:
        moment = time.monotonic()
        if notify := self._notify and moment - self._notified_at > NOTIFY_INTERVAL:
            self._notified_at = moment
        if simple := _simple_options(spec):
            [(job_id, _)] = yield query("put_simple", **simple, args=args, notify=notify)
            return job_id, True
        [(job_id, created)] = yield query("put", spec=_encode(spec).decode(), args=args, notify=notify)
        return job_id, created

    def scan(self, since: float, scope: Scope | None, labels: LabelFilter) -> Op[Scan]:
        served = scope and _encode({"queues": scope.queues, "tasks": scope.tasks, "labels": labels}).decode()
        [(*agenda, plain, lanes)] = yield query("find_work", since=since, scope=served)
        return Scan._make([*agenda, _decode_streams(plain or "[]"), _decode_streams(lanes or "[]")])

    def claim_plain(self, lease: int, streams: list[Stream], count: int) -> Op[PlainClaims]:
        [(now, headers, arguments, has_more, tenants_paused)] = yield query(
            "claim_plain", lease=lease, streams=streams, count=count, inline_bytes=INLINE_ARGUMENT_BYTES
        )
        claims = _claims(headers, arguments)
        for claim in claims:
            stream = streams[claim.source]
            claim.queue, claim.task, claim.claimed_at = stream.queue, stream.task, now
        return PlainClaims(now, claims, has_more, tenants_paused)

    def claim_from_lanes(
        self, request: LaneRequest, streams: list[Stream], labels: LabelFilter
    ) -> Op[tuple[float, list[Claim], LaneReport]]:
        [(now, headers, arguments, report)] = yield query(
            "claim_from_lanes",
            request=_encode(request).decode(),
            streams=streams,
            labels=_encode(labels).decode(),
        )
        return now, _claims(headers, arguments), _decode_report(report)

    def wake_limits(self, since: float, count: int) -> Op[bool]:
        return bool((yield query("wake_limits", since=since, count=count, notify=self._notify))[0][0])

    def archive(
        self, jobs: Sequence[tuple[int, int, str]], state: str, reason: str | None, *, completing: bool
    ) -> Op[list[int]]:
        if self.encoding:  # the bodies travel inside JSON, whose own escapes the server would undo
            jobs = [(job_id, claim, self.encoding.escape(body)) for job_id, claim, body in jobs]
        usual = "null" if state == "completed" else ""
        [(moved,)] = yield query(
            "archive",
            ids=_array([job_id for job_id, _, _ in jobs]),
            claims=_encode({job_id: claim for job_id, claim, _ in jobs if claim != 1}).decode(),
            bodies=_encode({job_id: body for job_id, _, body in jobs if body != usual}).decode(),
            state=state,
            reason=reason,
            completing=completing,
            notify=self._notify,
        )
        return list(_decode(f"[{moved[1:-1]}]"))
