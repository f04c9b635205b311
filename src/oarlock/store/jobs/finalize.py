"""The one path by which a job ends, whatever the cause, and by which its record is deleted."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from oarlock.model import codec, job_meta
from oarlock.model.claims import Failure
from oarlock.model.graphs import WORKFLOW_MARK
from oarlock.model.limits import DEAD_LETTER_LABEL, Flow, dump_flow, load_flow
from oarlock.model.records import Spec
from oarlock.model.secrets.encryption import Cipher
from oarlock.store.database import hints
from oarlock.store.database.operation import Op, column, dialect, for_each, notify, query
from oarlock.store.flow import limits
from oarlock.store.jobs import event_feed, undos

RELEASE_BATCH = 5000

_FORGETTING = (
    *("delete_errors", "delete_progress", "forget_keys", "delete_stream_values"),
    *("delete_steps", "delete_checkpoints", "delete_signals", "delete_awaited"),
)


class Locked(NamedTuple):
    """An unfinished job whose row this transaction has locked."""

    id: int
    state: str
    claim: int
    attempts: int
    crashes: int
    lone_crashes: int
    cancelling: bool
    suspended: bool
    lease: int | None
    run_at: float
    queue: str
    task: str
    tenant: str
    blocked_on: str | None
    retry: str | None
    retention: float | None
    dead_letter: str | None
    key: str | None
    lane: str | None
    flow: str | None
    parent_id: int | None
    meta: str | None
    started_at: float | None
    # The list argument that its last enqueue appended to.
    append: str | None
    # Whether its last claim ended in a release, after which a successor does not supersede it.
    handed_back: bool | None

    @property
    def is_workflow(self) -> bool:
        return self.flow is not None and self.flow.startswith(WORKFLOW_MARK)


class Ending(NamedTuple):
    job: Locked
    state: str
    reason: str | None = None
    result: str = "null"
    failure: Failure | None = None
    # It was claimed but never began.
    unstarted: bool = False


def lock(ids: Collection[int]) -> Op[dict[int, Locked]]:
    """The jobs that could be locked at once. Waiting would let one open transaction stall a whole batch."""
    return {row[0]: Locked(*row) for row in (yield query("lock_jobs", ids=list(ids)))} if ids else {}


def lock_at_claims(subjects: set[str]) -> Op[tuple[list[Locked], set[str]]]:
    """For timers, named "ID CLAIM": the jobs that are still at that claim, and the timers to try again."""
    claims = yield query("current_claims", ids=[int(subject.split()[0]) for subject in subjects])
    current = {i: subject for i, claim, _ in claims if (subject := f"{i} {claim}") in subjects}
    locked = yield from lock(current)
    jobs = [job for job in locked.values() if f"{job.id} {job.claim}" in subjects]
    return jobs, {subject for job_id, subject in current.items() if job_id not in locked}


def end(endings: Collection[Ending]) -> Op[None]:
    if not endings:
        return
    alike, keyring = defaultdict(list), (yield from dialect()).keyring
    for job, state, reason, result, failure, _ in endings:
        cipher = keyring.cipher(job.meta)
        body = cipher.encrypt_value(result) if state == "completed" else str(encrypted(failure, cipher) or "")
        alike[state, reason].append((job.id, job.claim, body))
    for (state, reason), jobs in alike.items():
        yield from (yield from dialect()).archive(jobs, state, reason, completing=False)

    reported = [e for e in endings if e.state != "completed" or e.job.is_workflow]
    yield from event_feed.record([event_feed.Change(e.state, e.job, e.reason, e.failure) for e in reported])
    notes = release_hints([(ending.job, ending.unstarted) for ending in endings])
    notes += yield from _leave_lines(
        (e.job.id, e.job.tenant, e.job.flow)
        for e in endings
        if e.state != "failed" or not holds_line(e.job.flow)
    )
    notes += [("cancel_children", str(e.job.id)) for e in endings if e.state == "cancelled" and e.job.claim]
    notes += [("child_ended", str(e.job.parent_id)) for e in endings if e.job.parent_id]
    started = [e.job for e in endings if e.state != "completed" and e.job.claim]
    notes += [
        ("undo", str(job.id)) for job in started if job.is_workflow and "has_undo" in job_meta.read(job.meta)
    ]
    yield from hints.leave(*notes)
    undoing = yield from undos.start([job.id for job in started])
    copied = [e.job.id for e in endings if e.state == "failed" and e.job.dead_letter]
    yield from _copy_dead_letters(copied)
    yield from purge(
        [e.job.id for e in endings if e.job.retention == 0 and e.state != "failed" and not e.job.parent_id]
    )
    if notes or copied or undoing:
        yield from notify("work")


def release_hints(stopped: Collection[tuple[Locked, bool]]) -> list[hints.Hint]:
    """The hints that free the limits and keys of jobs that stop, each given with whether it never began."""
    running = [
        (job.tenant, job.flow, job.started_at if unstarted else None)
        for job, unstarted in stopped
        if job.flow and job.lease is not None
    ]
    return limits.release_hints(running) + [
        hints.about_key(job.tenant, job.key) for job, _ in stopped if job.key
    ]


def purge(ids: list[int]) -> Op[int]:
    """Delete finished jobs and all that is kept about them."""
    gone = (yield query("delete_history", ids=ids)) if ids else []
    if gone:
        ids = [row[0] for row in gone]
        for statement in _FORGETTING:
            yield query(statement, ids=ids)
        yield from hints.leave(*(("child_ended", each) for each in (yield from _release_children(ids))))
        failed = [(job_id, tenant, flow) for job_id, state, tenant, flow, _ in gone if state == "failed"]
        if notes := (yield from _leave_lines(failed)):
            yield from hints.leave(*notes)
            yield from notify("work")
    return len(gone)


def adopt_orphans(subjects: set[str]) -> Op[set[str]]:
    """Start the retention of finished children whose parent's record has been deleted."""
    parents = set(map(int, subjects))
    if gone := parents - set((yield from column("existing_jobs", ids=list(parents)))):
        return (yield from _release_children(list(gone)))
    return set()


def _release_children(parents: list[int]) -> Op[set[str]]:
    """Start the retention of up to `RELEASE_BATCH` children. Gives the parents that may have more."""
    released = yield from column("release_children", ids=parents, count=RELEASE_BATCH)
    return set(map(str, parents)) if len(released) == RELEASE_BATCH else set()


def encrypted(failure: Failure | None, cipher: Cipher) -> Failure | None:
    """A process without the key has not run the job, so its failures hold none of the job's data."""
    if not (failure and cipher.key_id and cipher.has_key):
        return failure
    return Failure(failure.type, cipher.encrypt_text(failure.message), cipher.encrypt_text(failure.traceback))


def holds_line(flow: str | None) -> bool:
    """Whether a job that has failed for good keeps its place in an ordered line."""
    return any(bound.ordered and bound.on_failure == "hold" for bound in load_flow(flow).limits)


def places_in_lines(jobs: Iterable[tuple[int, str, str | None]]) -> list[tuple[str, int]]:
    return [
        (bound.identity(tenant), job_id)
        for job_id, tenant, flow in jobs
        for bound in load_flow(flow).limits
        if bound.ordered
    ]


def _leave_lines(jobs: Iterable[tuple[int, str, str | None]]) -> Op[list[hints.Hint]]:
    places = places_in_lines(jobs)
    yield from for_each("leave_line", [{"limit_id": line, "job_id": job_id} for line, job_id in places])
    return [("limit", line) for line, _ in places]


def copy_failed_in_sql(subjects: set[str]) -> Op[set[str]]:
    """graphile-worker's SQL interface fails jobs without `end`, and leaves a hint for their copies."""
    ids = list(map(int, subjects))
    locked = yield from column("lock_history", ids=ids)
    yield from _copy_dead_letters(locked)
    return set(map(str, set((yield from column("finished_among", ids=ids))) - set(locked)))


def _copy_dead_letters(ids: list[int]) -> Op[None]:
    """A copy takes its new queue's defaults, and has no key, limits or dead-letter queue of its own."""
    if not (failed := sorted((yield query("copied_fields", ids=ids))) if ids else []):
        return
    copies, metas = {}, {}
    for job_id, rank, args, task, queue, tenant, dead_letter, parent_id, stored_meta in failed:
        metas[job_id], marks = stored_meta, codec.peek(stored_meta) or {}
        meta = {"dead_letter_of": job_id, "source_queue": queue}
        meta |= {name: marks[name] for name in job_meta.LASTING if name in marks}
        if marks.get("shared_context"):
            # Point to the workflow's `_context`. Copying it could take megabytes for each of 10,000 jobs.
            meta |= {
                "shared_context": True,
                "workflow_step": marks["workflow_step"],
                "workflow_id": parent_id,
            } | job_meta.pick(stored_meta, "context_at")
        spec = Spec(
            task=task,
            queue=dead_letter,
            tenant=tenant,
            priority=-rank,
            dead_letter="",
            flow=dump_flow(Flow(encryption_key=marks.get("encrypted", ""), labels=(DEAD_LETTER_LABEL,))),
            meta=codec.encode(meta),
        )
        copies[job_id] = spec, args
    placed = yield from (yield from dialect()).put(list(copies.values()))
    links = [
        {"id": job_id, "meta": job_meta.changed(metas[job_id], copy_id=copy_id)}
        for job_id, (copy_id, _) in zip(copies, placed, strict=True)
    ]
    yield from for_each("set_history_meta", links)


def withdraw_copies(metas: Iterable[str | None]) -> Op[None]:
    """Cancel the waiting dead-letter copies of the failed jobs with these metas, which are being redone."""
    copies = yield from lock([copy for meta in metas for copy in job_meta.pick(meta, "copy_id").values()])
    yield from end([Ending(job, "cancelled", "superseded") for job in copies.values() if job.lease is None])
