"""Pausing and resuming on someone's behalf, and saying what a pause covers.

A pause has a queue, a tenant or both. None stands for all.
"""

from datetime import datetime

from oarlock.client import queues
from oarlock.model import checks
from oarlock.model.records import PauseInfo
from oarlock.store.access.audit import Actor
from oarlock.store.database.operation import Op
from oarlock.store.flow import pauses


def pause(
    actor: Actor, queue: str | None, tenant: str | None, duration: float | None, until: datetime | None
) -> Op[bool]:
    """False if the same pause was in force, or if a tenant would replace an operator's."""
    return queues.pause(*_names(queue, tenant), duration, until, by_tenant=actor.tenant is not None)


def resume(actor: Actor, queue: str | None, tenant: str | None) -> Op[bool]:
    return pauses.resume(*_names(queue, tenant), by_tenant=actor.tenant is not None)


def may_lift(actor: Actor, pause: PauseInfo) -> bool:
    return actor.tenant is None or (pause.by_tenant and pause.tenant == actor.tenant)


def overlapping(found: list[PauseInfo], queue: str | None, tenant: str | None) -> list[PauseInfo]:
    """The pauses that hold any of the jobs that a pause of this queue and tenant would."""
    return [
        each
        for each in found
        if (None in (queue, each.queue) or queue == each.queue)
        and (None in (tenant, each.tenant) or tenant == each.tenant)
    ]


def label(queue: str | None, tenant: str | None) -> str:
    if queue is None:
        return f"the tenant “{tenant}” in every queue"
    return f"the queue “{queue}”" + (f" for the tenant “{tenant}”" if tenant else "")


def limit_label(name: str, tenant: str | None) -> str:
    return f"the limit “{name}”" + (f" of the tenant “{tenant}”" if tenant else "")


def _names(queue: str | None, tenant: str | None) -> tuple[str, str]:
    if queue is None:
        return "", checks.name("tenant", tenant)
    return checks.name("a queue", queue), "" if tenant is None else checks.name("tenant", tenant)
