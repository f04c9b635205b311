"""Writing jobs and settings from another queue. The `imported` table keeps each from coming twice."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from oarlock.model import codec
from oarlock.model import graphs as graph
from oarlock.model.claims import MAX_MESSAGE, MAX_TRACEBACK
from oarlock.model.records import Spec
from oarlock.model.recurrence.definition import Definition
from oarlock.store.database.operation import Op, column, dialect, for_each, now, query
from oarlock.store.flow import lanes, pauses, queues
from oarlock.store.jobs import finalize
from oarlock.store.jobs.finalize import Ending, Locked
from oarlock.store.schedules.schedules import Stored
from oarlock.store.workflows import graphs


class ImportedJob(msgspec.Struct, frozen=True, kw_only=True):
    """A job read from another queue, with its attempts so far.

    `name` identifies it in the source. If `version` differs in a later import, the job is imported again and
    the earlier copy is cancelled.
    """

    name: str
    version: str
    spec: Spec
    args: str
    created_at: float
    attempts: int = 0
    started_at: float | None = None
    error: str | None = None
    traceback: str | None = None
    # When it last failed.
    failed_at: float | None = None
    ended: Literal["failed", "cancelled"] | None = None
    # The names of the imported jobs that must complete first.
    after: tuple[str, ...] = ()


class BatchResult(NamedTuple):
    """Names of `ImportedJob`s. `changed` and `lost_key` are subsets of `imported`."""

    imported: set[str]
    changed: set[str]
    lost_key: set[str]


def preview(origin: str, versions: Mapping[str, str]) -> Op[BatchResult]:
    """What `import_jobs` would do with these names and versions. It writes nothing."""
    known = yield query("imported_versions", origin=origin, names=list(versions))
    changed = {name for name, version, job_id in known if job_id is not None and version != versions[name]}
    return BatchResult((versions.keys() - {row[0] for row in known}) | changed, changed, set())


def import_jobs(origin: str, jobs: Sequence[ImportedJob]) -> Op[BatchResult]:
    earlier = yield from _record_versions(origin, {each.name: each.version for each in jobs})
    if not (new := [each for each in jobs if each.name in earlier]):
        return BatchResult(set(), set(), set())
    if outdated := [job_id for job_id in earlier.values() if job_id]:
        yield from _lock_keys(new)
        yield from _supersede(outdated)

    put = (yield from dialect()).put
    placed = yield from put([(_common_spec(each, keyed=not each.ended), each.args) for each in new])
    ids = {each.name: job_id for each, (job_id, created) in zip(new, placed, strict=True) if created}
    # A key allows one waiting job. A job whose key is taken is enqueued without it, and not dropped.
    if refused := [each for each in new if each.name not in ids]:
        placed = yield from put([(_common_spec(each, keyed=False), each.args) for each in refused])
        ids |= {each.name: job_id for each, (job_id, _) in zip(refused, placed, strict=True)}
    yield from _restore({ids[each.name]: each for each in new})
    yield query("link_imported_jobs", origin=origin, links=list(ids.items()))
    changed = {name for name, job_id in earlier.items() if job_id}
    return BatchResult(set(ids), changed, {each.name for each in refused})


def import_workflow(origin: str, jobs: Sequence[ImportedJob]) -> Op[BatchResult]:
    """Import jobs that depend on one another as the steps of one workflow."""
    if not (yield from _record_versions(origin, {each.name: each.version for each in jobs})):
        return BatchResult(set(), set(), set())
    steps = [
        graph.Node(
            name=each.name,
            spec=replace(each.spec, key=None, key_while=None),
            args=codec.load_fields(each.args),
            after=list(each.after),
            on_failure="continue",
        )
        for each in jobs
    ]
    stored = codec.encode(graph.Graph(f"{origin} flow", steps))
    [(workflow_id, _)] = yield from (yield from dialect()).put([(graph.WORKFLOW_SPEC, stored)])
    yield from graphs.advance([workflow_id])
    launched = dict((yield query("first_jobs_of_steps", id=workflow_id)))
    # `meta=None` keeps the meta that the step's job already has, which includes its workflow's fields.
    first = [replace(each, spec=replace(each.spec, meta=None, key=None)) for each in jobs]
    yield from _restore({launched[each.name]: each for each in first if each.name in launched})
    return BatchResult({each.name for each in jobs}, set(), {each.name for each in jobs if each.spec.key})


def once(origin: str, name: str, op: Op[bool] | None = None) -> Op[bool | None]:
    """Run `op` unless an earlier import has, so that a repeat undoes no later change. None if skipped."""
    if not (yield from _record_versions(origin, {name: ""})):
        return None
    return op is None or (yield from op)


def add_schedule(definition: Definition, last_fired: float | None) -> Op[bool]:
    """Create a schedule whose `catch_up` applies from `last_fired`. False if the name is taken."""
    at = yield from now()
    stored = Stored(definition, 0, at, missed_until=at)
    stored.start_from(at if last_fired is None else last_fired)
    if inserted := (yield from column("insert_schedule", **stored.values)):
        stored.id = inserted[0]
        yield query("advance_schedule", **stored.values)
    return bool(inserted)


def add_queue(name: str, defaults: Mapping[str, Any], *, paused: bool) -> Op[bool]:
    """False if the queue has defaults of its own, which it keeps."""
    if paused:
        yield from pauses.pause(name, "")
    if name in (yield from queues.defaults()):
        return False
    yield from queues.configure(name, defaults)
    return True


def add_subscription(event: str, task: str, options: str) -> Op[bool]:
    if task in [row[1] for row in (yield query("subscriptions_to", event=event))]:
        return False
    yield query("subscribe", event=event, task=task, options=options)
    return True


def _record_versions(origin: str, versions: Mapping[str, str]) -> Op[dict[str, int | None]]:
    return dict((yield query("record_imported_versions", origin=origin, jobs=sorted(versions.items()))))


def _lock_keys(jobs: Sequence[ImportedJob]) -> Op[None]:
    """Lock keys before job rows and in sorted order, as producers do, so that neither can deadlock."""
    specs = [each.spec for each in jobs if not each.ended]
    for key, tenant in sorted({(spec.key, spec.tenant or "") for spec in specs if spec.key}):
        yield query("claim_key", tenant=tenant, key=key, job_id=None)


def _supersede(ids: list[int]) -> Op[None]:
    """Cancel the earlier imports of changed jobs, if they still wait.

    A job that a producer has since replaced through its key has lost its `imported` meta. It is newer, and
    stays.
    """
    outdated: list[Locked] = []
    for job_id in sorted(ids):  # waits for each lock, as a skipped job would run twice
        outdated += map(Locked._make, (yield query("lock_job", id=job_id)))
    waiting = [job for job in outdated if job.lease is None and not job.suspended]
    untouched = [job for job in waiting if "imported" in (codec.peek(job.meta) or {})]
    yield from finalize.end([Ending(job, "cancelled", "superseded") for job in untouched])


def _common_spec(job: ImportedJob, *, keyed: bool) -> Spec:
    """The spec without per-job fields, which `_restore` sets later: a batch with few specs is far faster."""
    key = job.spec.key if keyed else None
    return replace(job.spec, run_at=None, expires_at=None, meta=None, key=key, key_while=key and "waiting")


def _restore(jobs: Mapping[int, ImportedJob]) -> Op[None]:
    """Give jobs that were just enqueued their times, attempts, errors and endings."""
    histories = {job_id: _history(job_id, job) for job_id, job in jobs.items()}
    yield from for_each("restore_job", list(histories.values()))
    # `restore_job` has changed their `run_at`, so their lanes need new markers.
    yield from lanes.announce([job_id for job_id, job in jobs.items() if job.spec.flow])
    yield from for_each("restore_error", [history for history in histories.values() if history["error"]])
    ended = yield from finalize.lock([job_id for job_id, job in jobs.items() if job.ended])
    # The other queue has made its own dead-letter copies.
    final = [(job._replace(dead_letter=None), jobs[job.id].ended) for job in ended.values()]
    reasons = {"failed": "exhausted", "cancelled": "requested"}
    yield from finalize.end([Ending(job, state, reasons[state]) for job, state in final if state])
    yield from for_each("restore_ending", [histories[job_id] for job_id in ended])


def _history(job_id: int, job: ImportedJob) -> dict[str, Any]:
    error = job.error and job.error[:MAX_MESSAGE]
    return {
        "id": job_id,
        "created_at": job.created_at,
        "run_at": job.spec.run_at,
        "expires_at": job.spec.expires_at,
        "started_at": job.started_at,
        "at": job.failed_at or job.created_at,
        "attempts": job.attempts,
        "key": job.spec.key,
        "meta": job.spec.meta,
        "error": error,
        "traceback": job.traceback and job.traceback[:MAX_TRACEBACK],
    }
