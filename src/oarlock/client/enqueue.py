"""The one operation that turns calls into jobs, for `enqueue`, `start`, `publish` and `spawn`."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar

from oarlock.client.declared import Declared
from oarlock.client.job import HasDatabase, Job
from oarlock.model import checks, codec, job_meta
from oarlock.model.call import Call
from oarlock.model.claims import Claim
from oarlock.model.graphs import as_child, in_tenant
from oarlock.store.database.deadline import DEFAULT_TIMEOUT
from oarlock.store.database.operation import Op, dialect
from oarlock.store.workflows import checkpoints, graphs, job_sets
from oarlock.store.workflows.checkpoints import Checkpoint

R = TypeVar("R")

# A bulk enqueue is sent in pieces of about this size, within one transaction.
_PIECE_JOBS = 10_000
_PIECE_BYTES = 16 * 1024 * 1024
_PIECE_SECONDS = 2.0


class Producer(HasDatabase, Protocol):
    """A `Client`."""

    _max_payload_bytes: int
    _declared: Declared


def in_pieces(calls: Iterable[Call[R]]) -> tuple[list[list[Call[R]]], bool, bool]:
    """The calls in one list for each statement, whether any has a key, and whether any is by name alone."""
    pieces: list[list[Call[R]]] = []
    size = _PIECE_BYTES
    keyed = by_name = False
    for call in calls:
        if type(call) is not Call:
            raise checks.refuse(
                "each of the calls", "made by task.bind(...), with no step's result in it", call
            )
        if size >= _PIECE_BYTES:
            pieces.append([])
            size = 0
        pieces[-1].append(call)
        size += len(call._args) + _PIECE_BYTES // _PIECE_JOBS
        keyed = keyed or call._spec.key is not None or call._spec.idempotency_key is not None
        by_name = by_name or call._given is not None
    # Keys are locked in order only within a piece, so two pieces could deadlock with another producer.
    return [[call for piece in pieces for call in piece]] if keyed else pieces, keyed, by_name


def timeout_for(pieces: list[list[Call[R]]]) -> float:
    """Longer for each extra piece, as the time that the server spends inserting counts as waiting."""
    return DEFAULT_TIMEOUT + _PIECE_SECONDS * max(len(pieces) - 1, 0)


def job_sets_of(pieces: list[list[Call[R]]]) -> set[int]:
    specs = {call._spec for piece in pieces for call in piece if call._spec.parent_id}
    return {spec.parent_id for spec in specs if spec.parent_id and "job_set" in job_meta.read(spec.meta)}


def insert(client: Producer, pieces: list[list[Call[R]]], *, advance: bool = False) -> Op[list[Job[R]]]:
    """With `advance` the calls are workflows, and their first steps are enqueued in the same transaction."""
    put, max_bytes = (yield from dialect()).put, client._max_payload_bytes
    jobs: list[Job[R]] = []
    if (joined := job_sets_of(pieces)) and any((tenants := (yield from job_sets.admit(joined))).values()):
        pieces = [[_in_tenant_of_set(call, tenants) for call in calls] for calls in pieces]
    for calls in pieces:
        placed = yield from put(
            [
                (call._spec.within(max_bytes) if call._spec.append else call._spec, call._args)
                for call in calls
            ]
        )
        jobs += [
            Job(client, job_id, created, call._load_result)
            for call, (job_id, created) in zip(calls, placed, strict=True)
        ]
    if advance and (created_ids := [job.id for job in jobs if job.created]):
        yield from graphs.advance(created_ids)
    return jobs


def _in_tenant_of_set(call: Call[R], tenants: dict[int, str]) -> Call[R]:
    if call._spec.tenant or not (tenant := tenants.get(call._spec.parent_id or 0)):
        return call
    return Call(in_tenant(call._spec, tenant), call._args, call._load_result)


def spawn(
    client: Producer,
    parent: Claim,
    name: str,
    call: Call[Any],
    inherit: Callable[[Call[Any]], Call[Any]],
    position: int,
) -> Op[Checkpoint]:
    """Enqueue a child of a running job, once for each `name`. The checkpoint holds `[id, created]`.

    `inherit` adds the parent's trace and secrets, which a published declaration would otherwise replace.
    """

    def insert_child() -> Op[Checkpoint]:
        inherited = inherit((yield from client._declared.applied(call)))
        spec = inherited._spec
        if "encrypted" in job_meta.read(parent.meta) and "encrypt" not in job_meta.read(spec.meta):
            spec = spec.with_meta(encrypt=True)  # as its arguments may hold the parent's data
        child: Call[Any] = Call(as_child(spec, parent.id, parent.tenant), inherited._args)
        [job] = yield from insert(client, [[child]])
        return Checkpoint("spawn", codec.encode([job.id, job.created]))

    return checkpoints.save_once(parent, name, insert_child(), position)
