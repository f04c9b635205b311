"""Jobs held over HTTP.

A remote lease row is a deadline, shared by all the jobs that have it. Extending one job moves it
to the row of a later deadline, and so leaves the others where they were.
"""

import secrets
from collections.abc import Collection, Mapping
from typing import NamedTuple

from oarlock.model.claims import Claim
from oarlock.model.errors import DatabaseUnavailable
from oarlock.store.database.operation import Op, column, dialect, query
from oarlock.store.jobs.shared_context import SharedContexts


class JobStatus(NamedTuple):
    state: str
    attempts: int = 0
    parent_id: int | None = None


class Details(NamedTuple):
    """What a remote worker is told of a job besides its claim."""

    created_at: float
    retry: str | None
    last_error: str | None


class QueuePolicy(NamedTuple):
    retry: str | None = None
    timeout: float | None = None
    retention: float | None = None


def secret(name: str) -> Op[str]:
    """A random value that all servers share. The first to ask for it creates it."""
    if not (found := (yield from column("server_secret", name=name))):
        yield query("add_server_secret", name=name, value=secrets.token_hex(32))
        found = yield from column("server_secret", name=name)
    return str(found[0])


def details(claims: list[Claim]) -> Op[dict[int, Details]]:
    """Also adds any shared `_context` to the claims' arguments, in place."""
    contexts, ids = SharedContexts(), [claim.id for claim in claims]
    keyring = (yield from dialect()).keyring
    for claim in claims:
        if claim.meta:
            claim.args = yield from contexts.add_to(claim.args, claim.parent_id, claim.meta)
    return {
        job_id: Details(created_at, retry, keyring.cipher(meta, for_display=True).decrypt_text(last_error))
        for job_id, created_at, retry, last_error, meta in (yield query("leased_details", ids=ids))
    }


def statuses(ids: Collection[int]) -> Op[dict[int, JobStatus]]:
    return {row[0]: JobStatus(*row[1:]) for row in (yield query("job_statuses", ids=list(ids)))}


def extend(claims: Mapping[int, int], lease: int) -> Op[list[int]]:
    """Move jobs, given as id and claim number, to another lease. Gives those that were still held."""
    locked = yield query("lock_claims", ids=list(claims))
    held = {job_id: old for job_id, number, old in locked if number == claims[job_id] and old is not None}
    # Once its lease is reaped a job is on its way back to the queue, and nothing here would stop that.
    alive = set()
    for old in set(held.values()):
        alive.update((yield from column("hold_lease", lease=old)))
    moved = [job_id for job_id, old in held.items() if old in alive]
    if moved:
        if not (yield query("hold_lease", lease=lease)):
            raise DatabaseUnavailable(f"lease {lease} has lapsed")
        yield query("move_to_lease", lease=lease, ids=moved)
    return moved


def is_repeat(tenant: str, idempotency_key: str) -> Op[bool]:
    return bool((yield query("has_idempotency_key", tenant=tenant, key=idempotency_key)))


def count_waiting(tenant: str, most: int) -> Op[int]:
    return int((yield query("waiting_of_tenant", tenant=tenant, most=most))[0][0])


def queue_policies() -> Op[dict[str, QueuePolicy]]:
    return {row[0]: QueuePolicy(*row[1:]) for row in (yield query("queue_policies"))}
