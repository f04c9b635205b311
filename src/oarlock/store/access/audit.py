"""The record of who changed what."""

from collections.abc import Collection
from datetime import datetime
from typing import NamedTuple

from oarlock.model.checks import MAX_ID
from oarlock.model.records import moment
from oarlock.store.database.operation import Op, query

RETENTION = 90 * 86400
# Each write deletes up to this many old entries more than it adds, so that no upkeep has to.
PRUNED = 1000


class Actor(NamedTuple):
    name: str
    # None for an operator.
    tenant: str | None = None


class Entry(NamedTuple):
    id: int
    at: datetime
    actor: Actor
    action: str


def record(actor: Actor, summary: str) -> Op[None]:
    """Add a sentence to the list of changes."""
    yield query("add_audit_summary", actor=actor.name, tenant=actor.tenant or "", action=summary)
    yield query("prune_audit", retention=RETENTION, count=PRUNED)


def record_on_jobs(actor: Actor, action: str, ids: Collection[int]) -> Op[None]:
    """`action` is a past participle, such as "cancelled"."""
    if ids:
        jobs = [(job_id,) for job_id in ids]
        yield query("add_audit_of_jobs", actor=actor.name, tenant=actor.tenant or "", action=action, ids=jobs)
        yield query("prune_audit", retention=RETENTION, count=PRUNED + len(ids))


def of_job(job_id: int, count: int) -> Op[list[Entry]]:
    """The newest first."""
    return _entries("audit_of_job", id=job_id, count=count)


def summaries(tenant: str | None, count: int, before: int = MAX_ID) -> Op[list[Entry]]:
    """The newest first: those of one tenant's credentials, or with None everyone's."""
    statement = "audit_summaries" if tenant is None else "audit_summaries_of_tenant"
    return _entries(statement, tenant=tenant, before=before, count=count)


def _entries(statement: str, **parameters: object) -> Op[list[Entry]]:
    return [
        Entry(entry_id, moment(at), Actor(name, tenant or None), action)
        for entry_id, at, name, tenant, action in (yield query(statement, **parameters))
    ]
