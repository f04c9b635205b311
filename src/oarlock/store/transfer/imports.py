"""Taking in jobs and settings from elsewhere, each exactly once."""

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
from oarlock.store.flow import queues
from oarlock.store.jobs import finalize
from oarlock.store.jobs.finalize import Ending, Locked
from oarlock.store.schedules.schedules import Stored
from oarlock.store.workflows import graphs


class Arrival(msgspec.Struct, frozen=True, kw_only=True):
    """A job with a past. `name` identifies it where it comes from."""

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
    # The arrivals that must complete first.
    after: tuple[str, ...] = ()


class Taken(NamedTuple):
    """The names of the arrivals that were brought in. The last two are among the first."""

    brought: set[str]
    changed: set[str]
    lost_key: set[str]


def foresee(origin: str, versions: Mapping[str, str]) -> Op[Taken]:
    """What taking these would bring in. It writes nothing."""
    known = yield query("imported_versions", origin=origin, names=list(versions))
    changed = {name for name, version, job_id in known if job_id is not None and version != versions[name]}
    return Taken((versions.keys() - {row[0] for row in known}) | changed, changed, set())


def take_jobs(origin: str, arrivals: Sequence[Arrival]) -> Op[Taken]:
    earlier = yield from _note(origin, {each.name: each.version for each in arrivals})
    if not (new := [each for each in arrivals if each.name in earlier]):
        return Taken(set(), set(), set())
    if outdated := [job_id for job_id in earlier.values() if job_id]:
        yield from _take_keys(new)
        yield from _supersede(outdated)

    put = (yield from dialect()).put
    placed = yield from put([(_plain(each, keyed=not each.ended), each.args) for each in new])
    ids = {each.name: job_id for each, (job_id, created) in zip(new, placed, strict=True) if created}
    # Neither job may be dropped for the other, and a key has room for only one that waits.
    if refused := [each for each in new if each.name not in ids]:
        placed = yield from put([(_plain(each, keyed=False), each.args) for each in refused])
        ids |= {each.name: job_id for each, (job_id, _) in zip(refused, placed, strict=True)}
    yield from _restore({ids[each.name]: each for each in new})
    yield query("link_arrivals", origin=origin, links=list(ids.items()))
    changed = {name for name, job_id in earlier.items() if job_id}
    return Taken(set(ids), changed, {each.name for each in refused})


def take_flow(origin: str, arrivals: Sequence[Arrival]) -> Op[Taken]:
    """Jobs that depend on one another become the steps of one workflow."""
    if not (yield from _note(origin, {each.name: each.version for each in arrivals})):
        return Taken(set(), set(), set())
    steps = [
        graph.Node(
            name=each.name,
            spec=replace(each.spec, key=None, key_while=None),
            args=graph.load_fields(each.args),
            after=list(each.after),
            on_failure="continue",
        )
        for each in arrivals
    ]
    stored = graph.dump(graph.Graph(f"{origin} flow", steps))
    [(workflow_id, _)] = yield from (yield from dialect()).put([(graph.WORKFLOW_SPEC, stored)])
    yield from graphs.advance([workflow_id])
    launched = dict((yield query("first_jobs_of_steps", id=workflow_id)))
    # A step's job has its meta already, with the workflow's marks added.
    first = [replace(each, spec=replace(each.spec, meta=None, key=None)) for each in arrivals]
    yield from _restore({launched[each.name]: each for each in first if each.name in launched})
    return Taken({each.name for each in arrivals}, set(), {each.name for each in arrivals if each.spec.key})


def once(origin: str, name: str, op: Op[bool] | None = None) -> Op[bool | None]:
    """Run `op` unless an earlier import has. So what was deleted or changed since then stays so."""
    if not (yield from _note(origin, {name: ""})):
        return None
    return op is None or (yield from op)


def add_schedule(definition: Definition, last_fired: float | None) -> Op[bool]:
    """Its `catch_up` applies to what came due since it last fired. False if the name is taken."""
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
        yield from queues.pause(name, "")
    if name in (yield from queues.defaults()):
        return False
    yield from queues.configure(name, defaults)
    return True


def add_subscription(event: str, task: str, options: str) -> Op[bool]:
    if task in [row[1] for row in (yield query("subscriptions_to", event=event))]:
        return False
    yield query("subscribe", event=event, task=task, options=options)
    return True


def _note(origin: str, versions: Mapping[str, str]) -> Op[dict[str, int | None]]:
    return dict((yield query("note_arrivals", origin=origin, arrivals=sorted(versions.items()))))


def _take_keys(arrivals: Sequence[Arrival]) -> Op[None]:
    """Before any job's row and in order, as producers do, or one of them could deadlock with this."""
    specs = [each.spec for each in arrivals if not each.ended]
    for key, tenant in sorted({(spec.key, spec.tenant or "") for spec in specs if spec.key}):
        yield query("claim_key", tenant=tenant, key=key, job_id=None)


def _supersede(ids: list[int]) -> Op[None]:
    """Cancel the earlier forms that still wait. One replaced through its key here is newer, and stays."""
    outdated: list[Locked] = []
    for job_id in sorted(ids):  # it waits for each lock, as a job that was passed over would run twice
        outdated += map(Locked._make, (yield query("lock_job", id=job_id)))
    waiting = [job for job in outdated if job.lease is None and not job.suspended]
    untouched = [job for job in waiting if "imported" in (codec.peek(job.meta) or {})]
    yield from finalize.end([Ending(job, "cancelled", "superseded") for job in untouched])


def _plain(arrival: Arrival, *, keyed: bool) -> Spec:
    """Without what differs from job to job, as a batch is enqueued far faster if it has few specs."""
    key = arrival.spec.key if keyed else None
    return replace(
        arrival.spec, run_at=None, expires_at=None, meta=None, key=key, key_while=key and "waiting"
    )


def _restore(jobs: Mapping[int, Arrival]) -> Op[None]:
    """Give jobs that were just enqueued their times, attempts, errors and endings."""
    pasts = {job_id: _past(job_id, arrival) for job_id, arrival in jobs.items()}
    yield from for_each("restore_past", list(pasts.values()))
    yield from for_each("restore_error", [past for past in pasts.values() if past["error"]])
    ended = yield from finalize.lock([job_id for job_id, arrival in jobs.items() if arrival.ended])
    # The other queue has made its own dead-letter copies.
    final = [(job._replace(dead_letter=None), jobs[job.id].ended) for job in ended.values()]
    reasons = {"failed": "exhausted", "cancelled": "requested"}
    yield from finalize.end([Ending(job, state, reasons[state]) for job, state in final if state])
    yield from for_each("restore_ending", [pasts[job_id] for job_id in ended])


def _past(job_id: int, arrival: Arrival) -> dict[str, Any]:
    error = arrival.error and arrival.error[:MAX_MESSAGE]
    return {
        "id": job_id,
        "created_at": arrival.created_at,
        "run_at": arrival.spec.run_at,
        "expires_at": arrival.spec.expires_at,
        "started_at": arrival.started_at,
        "at": arrival.failed_at or arrival.created_at,
        "attempts": arrival.attempts,
        "key": arrival.spec.key,
        "meta": arrival.spec.meta,
        "error": error,
        "traceback": arrival.traceback and arrival.traceback[:MAX_TRACEBACK],
    }
