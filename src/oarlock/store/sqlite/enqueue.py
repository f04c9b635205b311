"""Enqueueing on SQLite, where one writer at a time makes every read a locked read.

The rules of keys are in the trigger of the view `put`, where SQL producers share them.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import msgspec

from oarlock.model.records import Spec
from oarlock.store.database import hints
from oarlock.store.database.dialect import overgrown
from oarlock.store.database.operation import Op, now, query
from oarlock.store.flow.lanes import lane_identity

DEFAULT_RETENTION = 7 * 86400


class _Defaults(NamedTuple):
    priority: int | None = None
    expires: float | None = None
    timeout: float | None = None
    retention: float | None = None
    retry: str | None = None
    dead_letter: str | None = None


def put(jobs: Sequence[tuple[Spec, str]]) -> Op[list[tuple[int, bool]]]:
    runs = [(spec, [args for _, args in run]) for spec, run in groupby(jobs, key=lambda job: job[0])]
    found = yield query("defaults_of_queues", names=list({spec.queue for spec, _ in runs}))
    defaults = {name: _Defaults(*values) for name, *values in found}
    moment = yield from now()
    # A refused append must take the batch back, and leave the caller's transaction as it was.
    if may_be_refused := any(spec.max_bytes for spec, _ in runs):
        yield query("before_appending")
    results = []
    for spec, arguments in runs:
        row = _draft(spec, defaults.get(spec.queue, _Defaults()), moment)
        if spec.key is None and spec.idempotency_key is None:
            results += [(job_id, True) for job_id in (yield from _insert(spec, row, arguments))]
            continue
        for args in arguments:
            yield query("put_keyed", **row, args=args)
            [(job_id, created, too_large)] = yield query("placed", max_bytes=spec.max_bytes)
            if too_large:
                yield query("undo_appending")
                yield query("after_appending")
                raise overgrown(spec)
            results.append((job_id, bool(created)))
    if may_be_refused:
        yield query("after_appending")
    return results


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def _draft(spec: Spec, defaults: _Defaults, moment: float) -> dict[str, Any]:
    run_at = _first(spec.run_at, moment + (spec.delay or 0))
    retention = _first(spec.retention, defaults.retention)
    if spec.throttle:
        # A throttled enqueue answers with this job, which must therefore outlast the period.
        retention = max(_first(retention, DEFAULT_RETENTION), spec.throttle)
    return msgspec.structs.asdict(spec) | {
        "rank": -_first(spec.priority, defaults.priority, 0),
        "created_at": moment,
        "run_at": run_at,
        "expires_at": _first(
            spec.expires_at,
            spec.expires and moment + spec.expires,
            defaults.expires and max(run_at, moment) + defaults.expires,
        ),
        "timeout": _first(spec.timeout, defaults.timeout),
        "retention": retention,
        "retry": _first(spec.retry, defaults.retry),
        "dead_letter": _first(spec.dead_letter, defaults.dead_letter) or None,
        "lane": spec.flow and lane_identity(spec.queue, spec.task, spec.tenant, spec.flow),
    }


def _insert(spec: Spec, row: dict[str, Any], arguments: list[str]) -> Op[range]:
    state = "blocked" if spec.blocked_on else "scheduled" if row["run_at"] > row["created_at"] else "ready"
    yield query("insert_jobs", **row, state=state, arguments=arguments)
    [(last,)] = yield query("last_id")
    ids = range(last - len(arguments) + 1, last + 1)
    if spec.line:
        yield query("join_lines", places=[(spec.line, job_id) for job_id in ids])
    if row["lane"] and state == "ready":
        yield from hints.leave(("lane", row["lane"]))
    return ids
