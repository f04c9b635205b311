"""Enqueueing on SQLite, where one writer at a time makes every read a locked read.

The PostgreSQL twin of these rules is the `put` family of functions in its first migration.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import msgspec

from oarlock.flow import load_flow
from oarlock.records import Spec
from oarlock.store import hints
from oarlock.store.lanes import lane_identity
from oarlock.store.operation import Op, now, query

DEFAULT_RETENTION = 7 * 86400


class _Defaults(NamedTuple):
    priority: int | None = None
    expires: float | None = None
    timeout: float | None = None
    retention: float | None = None
    retry: str | None = None
    dead_letter: str | None = None


class _Holder(NamedTuple):
    id: int
    underway: bool
    blocked_on: str | None
    attempts: int
    run_at: float
    created_at: float
    flow: str | None


def put(jobs: Sequence[tuple[Spec, str]]) -> Op[list[tuple[int, bool]]]:
    runs = [(spec, [args for _, args in run]) for spec, run in groupby(jobs, key=lambda job: job[0])]
    found = yield query("defaults_of_queues", names=list({spec.queue for spec, _ in runs}))
    defaults = {name: _Defaults(*values) for name, *values in found}
    moment = yield from now()
    results = []
    for spec, arguments in runs:
        row = _draft(spec, defaults.get(spec.queue, _Defaults()), moment)
        if spec.key is None and spec.idempotency_key is None:
            results += [(job_id, True) for job_id in (yield from _insert(spec, row, arguments))]
        else:
            for args in arguments:
                results.append((yield from _put_keyed(spec, dict(row), args)))
    return results


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def _state(row: dict[str, Any]) -> str:
    return "blocked" if row["blocked_on"] else "scheduled" if row["run_at"] > row["created_at"] else "ready"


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
    yield query("insert_jobs", **row, state=_state(row), arguments=arguments)
    [(last,)] = yield query("last_id")
    ids = range(last - len(arguments) + 1, last + 1)
    yield from _line_up(spec, row, ids)
    return ids


def _line_up(spec: Spec, row: dict[str, Any], ids: Sequence[int]) -> Op[None]:
    if spec.line:
        yield query("join_lines", places=[(spec.line, job_id) for job_id in ids])
    if row["lane"] and _state(row) == "ready":
        yield from hints.leave(("lane", row["lane"]))


def _put_keyed(spec: Spec, row: dict[str, Any], args: str) -> Op[tuple[int, bool]]:
    moment = row["created_at"]
    repeat = {"tenant": spec.tenant, "kind": "idempotency", "key": spec.idempotency_key}
    throttle = {"tenant": spec.tenant, "kind": "throttle", "key": spec.key}
    if spec.idempotency_key and (found := (yield query("remembered_job", **repeat, now=moment))):
        return found[0][0], False
    if spec.throttle and (found := (yield query("remembered_job", **throttle, now=moment))):
        job_id, created = found[0][0], False
    else:
        job_id, created, accepted = yield from _apply_key(spec, row, args)
        if spec.throttle and accepted:
            yield query("remember_job", **throttle, job_id=job_id, expires_at=moment + spec.throttle)
    if spec.idempotency_key:
        yield query("remember_job", **repeat, job_id=job_id, expires_at=None)
    return job_id, created


def _apply_key(spec: Spec, row: dict[str, Any], args: str) -> Op[tuple[int, bool, bool]]:
    """Gives the job's id, whether it is new, and whether it will run with these arguments."""
    holders = [_Holder(*found) for found in (yield query("key_holders", key=spec.key, tenant=spec.tenant))]
    waiting = next((holder for holder in reversed(holders) if not holder.underway), None)
    underway = next((holder for holder in holders if holder.underway), None)
    replaces = spec.on_conflict not in (None, "skip")
    if waiting:
        if replaces:
            yield from _replace(spec, row, args, waiting)
        return waiting.id, False, replaces
    if underway:
        if not replaces and spec.key_while != "waiting":
            return underway.id, False, False
        row["blocked_on"] = "key"
        yield from hints.leave(hints.about_key(spec.tenant, row["key"]))
    return (yield from _insert(spec, row, [args]))[0], True, True


def _replace(spec: Spec, row: dict[str, Any], args: str, waiting: _Holder) -> Op[None]:
    if spec.on_conflict == "preserve_run_at" and waiting.attempts == 0:
        row["run_at"] = waiting.run_at
    if spec.max_wait:
        row["run_at"] = min(row["run_at"], waiting.created_at + spec.max_wait)
    if spec.append:
        [(_, earlier)] = yield query("arguments_of", ids=[waiting.id])
        args = _append_list(earlier, args, spec.append)
    row["blocked_on"] = waiting.blocked_on
    for statement in ("delete_checkpoints", "delete_steps"):  # they belong to the old arguments
        yield query(statement, ids=[waiting.id])
    yield query("replace_job", **row, id=waiting.id, state=_state(row), args=args)
    for bound in load_flow(waiting.flow).limits:
        if bound.ordered and waiting.flow != spec.flow:
            yield query("leave_line", limit_id=bound.identity(spec.tenant), job_id=waiting.id)
            yield from hints.leave(("limit", bound.identity(spec.tenant)))
    yield from _line_up(spec, row, [waiting.id])


def _append_list(earlier: str, later: str, field: str) -> str:
    old, new = (msgspec.json.decode(text, type=dict[str, msgspec.Raw]) for text in (earlier, later))
    try:
        lists = [msgspec.json.decode(fields[field], type=list[msgspec.Raw]) for fields in (old, new)]
    except (KeyError, msgspec.ValidationError):
        return later
    return msgspec.json.encode({**new, field: lists[0] + lists[1]}).decode()
