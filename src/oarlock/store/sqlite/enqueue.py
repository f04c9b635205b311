"""Enqueueing on SQLite, where one writer at a time makes every read a locked read.

The rules of keys are in the trigger of the view `put`, where SQL producers share them. Jobs whose keys nobody
else has need none of those rules, and are inserted together.
"""

from collections.abc import Sequence
from functools import cache
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from oarlock.model.records import Spec
from oarlock.store.database.dialect import refused_append
from oarlock.store.database.operation import Op, now, query
from oarlock.store.flow import lanes
from oarlock.store.sqlite.batches import json_rows

DEFAULT_RETENTION = 7 * 86400


class _Defaults(NamedTuple):
    priority: int | None = None
    expires: float | None = None
    timeout: float | None = None
    retention: float | None = None
    retry: str | None = None
    dead_letter: str | None = None


class _Draft(NamedTuple):
    """The columns that a spec and its queue's defaults decide, except `key`, `lane` and `flow`."""

    rank: int
    run_at: float
    state: str
    queue: str
    task: str
    tenant: str
    blocked_on: str | None
    expires_at: float | None
    timeout: float | None
    retention: float | None
    retry: str | None
    dead_letter: str | None
    append: str | None
    parent_id: int | None
    meta: str | None


# Jobs in a row that have the same spec, and their arguments.
_Run = tuple[Spec, _Draft, list[str]]


def put(jobs: Sequence[tuple[Spec, str]]) -> Op[list[tuple[int, bool]]]:
    alike = [(spec, [args for _, args in run]) for spec, run in groupby(jobs, key=itemgetter(0))]
    found = yield query("defaults_of_queues", names=list({spec.queue for spec, _ in alike}))
    defaults, no_defaults = {name: _Defaults(*values) for name, *values in found}, _Defaults()
    moment = yield from now()
    draft_of = cache(lambda spec: _draft(spec, defaults.get(spec.queue, no_defaults), moment))
    runs = [
        (spec, draft_of(replace(spec, key=None, idempotency_key=None, flow=None, line=None)), args)
        for spec, args in alike
    ]
    # A refused append must take the batch back, and leave the caller's transaction as it was.
    if may_be_refused := any(spec.max_bytes for spec, _ in alike):
        yield query("before_appending")
    results = []
    for contested, together in groupby(
        zip((yield from _contested(runs)), runs, strict=True), key=itemgetter(0)
    ):
        batch = [run for _, run in together]
        results += yield from (_put_keyed if contested else _insert)(batch, moment)
    if may_be_refused:
        yield query("after_appending")
    return results


def _first(*values: Any) -> Any:
    for value in values:
        if value is not None:
            return value
    return None


def _draft(spec: Spec, defaults: _Defaults, moment: float) -> _Draft:
    run_at = moment + (spec.delay or 0) if spec.run_at is None else spec.run_at
    retention = _first(spec.retention, defaults.retention)
    if spec.throttle:
        # A throttled enqueue answers with this job, which must therefore outlast the period.
        retention = max(_first(retention, DEFAULT_RETENTION), spec.throttle)
    expires_at = _first(
        spec.expires_at,
        spec.expires and moment + spec.expires,
        defaults.expires and max(run_at, moment) + defaults.expires,
    )
    return _Draft(
        -_first(spec.priority, defaults.priority, 0),
        run_at,
        "blocked" if spec.blocked_on else "scheduled" if run_at > moment else "ready",
        *(spec.queue, spec.task, spec.tenant, spec.blocked_on, expires_at),
        *(spec.timeout or defaults.timeout, retention, spec.retry or defaults.retry),
        _first(spec.dead_letter, defaults.dead_letter) or None,
        *(spec.append, spec.parent_id, spec.meta),
    )


def _lane(spec: Spec) -> str | None:
    return spec.flow and lanes.lane_of(spec.queue, spec.task, spec.tenant, spec.flow)


def _contested(runs: list[_Run]) -> Op[list[bool]]:
    """Whether each run has a throttle, or a key that a stored job or an earlier one of the batch also has."""
    contested = [False] * len(runs)
    seen: set[tuple[str, str, str]] = set()
    wanted = []
    for number, (spec, _, arguments) in enumerate(runs):
        if spec.key is not None or spec.idempotency_key is not None:
            expected = len(seen)
            for kind, key in ("key", spec.key), ("idempotency", spec.idempotency_key):
                if key is not None:
                    seen.add((kind, spec.tenant, key))
                    expected += 1
            if len(runs) == 1 or len(arguments) > 1 or spec.throttle or len(seen) < expected:
                contested[number] = True
            else:
                wanted.append((number, spec.tenant, spec.key, spec.idempotency_key))
    for number in (yield from json_rows("keys_in_use", wanted=wanted)) if wanted else ():
        contested[number] = True
    return contested


def _put_keyed(runs: list[_Run], moment: float) -> Op[list[tuple[int, bool]]]:
    results = []
    for spec, draft, arguments in runs:
        row = msgspec.structs.asdict(spec) | draft._asdict() | {"lane": _lane(spec)}
        for args in arguments:
            yield query("put_keyed", **row, created_at=moment, args=args)
            [(job_id, created, too_large, drops_items)] = yield query("placed", max_bytes=spec.max_bytes)
            if too_large or drops_items:
                yield query("undo_appending")
                yield query("after_appending")
                raise refused_append(spec, too_large=too_large)
            results.append((job_id, bool(created)))
    return results


def _insert(runs: list[_Run], moment: float) -> Op[list[tuple[int, bool]]]:
    # Each column that is read from JSON for every job costs about a microsecond.
    spec, common, arguments = runs[0]
    if len(runs) == 1:
        own = {"key": spec.key, "lane": _lane(spec), "flow": spec.flow}
        yield query("insert_identical", **common._asdict(), **own, created_at=moment, arguments=arguments)
    elif all(draft is common for _, draft, _ in runs):
        jobs = [(spec.key, _lane(spec), spec.flow, args) for spec, _, arguments in runs for args in arguments]
        yield query("insert_alike", **common._asdict(), created_at=moment, jobs=jobs)
    else:
        rows = [
            (*draft, spec.key, _lane(spec), spec.flow, args)
            for spec, draft, arguments in runs
            for args in arguments
        ]
        yield query("insert_jobs", jobs=rows, created_at=moment)
    [(last,)] = yield query("last_id")
    first = job_id = last + 1 - sum(len(arguments) for _, _, arguments in runs)
    places, remembered, in_lanes = [], [], []
    for spec, _, arguments in runs:
        if spec.line:
            places += [(spec.line, each) for each in range(job_id, job_id + len(arguments))]
        if spec.idempotency_key is not None:
            remembered.append((spec.tenant, spec.idempotency_key, job_id))
        if spec.flow:
            in_lanes.append(job_id)
        job_id += len(arguments)
    if places:
        yield query("join_lines", places=places)
    if remembered:
        yield query("remember_keys", keys=remembered)
    yield from lanes.announce(in_lanes)
    return [(job_id, True) for job_id in range(first, last + 1)]
