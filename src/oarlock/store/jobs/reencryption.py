"""Encrypting stored data anew with the current key, so that an old key can be dropped."""

import msgspec

from oarlock.model import codec, job_meta
from oarlock.model.errors import ConfigurationError
from oarlock.model.limits import with_encryption_key
from oarlock.model.secrets.encryption import Keyring
from oarlock.store.database import hints
from oarlock.store.database.operation import Op, column, dialect, for_each, notify, query
from oarlock.store.flow import lanes
from oarlock.store.schedules.schedules import Stored

BATCH = 100
# How many rows one batch looks through for jobs with an old key.
WINDOW = 20_000

# The other tables with a job's data: the column of its id, the rest of the primary key, and the data.
_DATA = {
    "job_error": ("job_id", ["claim"], ["message", "traceback"]),
    "job_progress": ("job_id", [], ["value"]),
    "checkpoint": ("job_id", ["name"], ["value"]),
    "signal": ("job_id", ["name", "id"], ["value"]),
    "stream_value": ("job_id", ["position"], ["value"]),
    "workflow_step": ("workflow_id", ["name"], ["error", "result", "shared_context"]),
}
_HAS_OLD_KEY = "{0} like :any_key and {0} not like :current_key"
# An append takes the job to the producer's key, and leaves the earlier items under theirs.
_HAS_OLD_ITEMS = "meta like :any_key and replace(args, :current_token, '') like '%$enc:%'"


def _patterns(key_id: str) -> dict[str, str]:
    return {"any_key": '%"encrypted":"%', "current_key": f'%"encrypted":"{key_id}"%'}


def next_jobs(table: str, after: int) -> Op[tuple[list[int], int | None]]:
    """Jobs of `job` or `history` that have an old key, and where to go on from, if anywhere."""
    window = f"(select id, meta, args from {{{table}}} where id > :after order by id limit :window) seen"
    [(last,)] = yield query(f"select max(id) from {window}", after=after, window=WINDOW)
    key_id = (yield from dialect()).keyring.current()
    ids = yield from column(
        f"select id from {window} where id <= :last and ({_HAS_OLD_KEY.format('meta')} or {_HAS_OLD_ITEMS}) "
        "order by id limit :count",
        **_patterns(key_id),
        current_token=f"$enc:{key_id}:",
        after=after,
        last=last or 0,
        window=WINDOW,
        count=BATCH,
    )
    return ids, ids[-1] if len(ids) == BATCH else last


def reencrypt_jobs(table: str, ids: list[int]) -> Op[int]:
    """Passes over jobs that are running or locked, and those whose key is not at hand. Counts the rest."""
    keyring, done = (yield from dialect()).keyring, []
    data = ["args", "last_error", *(["result"] if table == "history" else [])]
    found = yield query(
        f"select id, queue, task, tenant, flow, lane, meta, {', '.join(data)} from {{{table}}} "
        f"where id in bigint[:ids] {'and lease is null' if table == 'job' else ''} {{lock_or_skip}}",
        ids=ids,
    )
    for job_id, queue, task, tenant, flow, lane, meta, *values in found:
        if keyring.cipher(meta).has_key and keyring.can_read(values[0]):
            if (rekeyed := with_encryption_key(flow, keyring.current())) != flow:
                lane = lanes.lane_of(queue, task, tenant, rekeyed or "")
            fields = dict(zip(data, map(keyring.reencrypted, values), strict=True))
            done.append(
                {"id": job_id, "flow": rekeyed, "lane": lane, "meta": _rekeyed(meta, keyring), **fields}
            )
    yield from for_each(_update(table, ["id"], ["flow", "lane", "meta", *data]), done)
    if ids := [job["id"] for job in done]:
        for other, (owner, key, data) in _DATA.items():
            names = [owner, *key, *data]
            rows = yield query(
                f"select {', '.join(names)} from {{{other}}} where {owner} in bigint[:ids]", ids=ids
            )
            changed = [dict(zip(names, row, strict=True)) for row in rows]
            for row in changed:
                row.update({name: keyring.reencrypted(row[name]) for name in data})
            yield from for_each(_update(other, [owner, *key], data), changed)
        # No worker may have the old key to find these lanes empty. The hints reopen those that are not.
        old_lanes = {row[5] for row in found if row[5]} if table == "job" else set()
        yield query("drop_markers", ids=list(old_lanes))
        yield from hints.leave(*(("lane", lane) for lane in old_lanes))
        yield from lanes.announce(ids)
        yield from notify("work")
    return len(ids)


def schedules_with_old_keys() -> Op[list[int]]:
    # In a schedule's `spec`, its `meta` is a JSON string.
    patterns = _patterns((yield from dialect()).keyring.current())
    return (
        yield from column(
            f"select id from {{schedule}} where {_HAS_OLD_KEY.format('spec')}",
            **{name: pattern.replace('"', '_"').replace("%_", "%", 1) for name, pattern in patterns.items()},
        )
    )


def reencrypt_schedules(ids: list[int]) -> Op[int]:
    keyring, changed = (yield from dialect()).keyring, []
    for stored in map(Stored.of, (yield query("lock_schedules", ids=ids))):
        spec = stored.definition.read_spec()
        try:
            args = keyring.reencrypted(stored.definition.args)
        except ConfigurationError:
            continue
        flow, meta = with_encryption_key(spec.flow, keyring.current()), _rekeyed(spec.meta, keyring)
        spec = msgspec.structs.replace(spec, flow=flow, meta=meta)
        changed.append(stored.values | {"spec": codec.encode(spec), "args": args})
    yield from for_each("redefine_schedule", changed)
    return len(changed)


def _rekeyed(meta: str | None, keyring: Keyring) -> str | None:
    if held := job_meta.read(meta).get("step_limits"):
        held["flow"] = with_encryption_key(held["flow"], keyring.current())
    return job_meta.changed(meta, encrypted=keyring.current(), step_limits=held)


def _update(table: str, key: list[str], data: list[str]) -> str:
    changes, where = ([f"{name} = :{name}" for name in names] for names in (data, key))
    return f"update {{{table}}} set {', '.join(changes)} where {' and '.join(where)}"
