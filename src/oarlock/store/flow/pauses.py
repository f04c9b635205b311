"""Pauses of queues and tenants, and what an attempt asks to have paused. `limits` keeps those of limits.

In the table `pause`, an empty queue stands for all queues and an empty tenant for all tenants. A claim does
not look at `until`: a `pause_over` hint deletes the row when that time comes.
"""

import logging
from collections.abc import Collection, Iterable

from oarlock.model.limits import Pause, bounds_by_identity, limit_identity
from oarlock.model.records import PauseInfo, moment
from oarlock.store.database import hints
from oarlock.store.database.operation import Op, column, notify, now, query
from oarlock.store.flow import limits

log = logging.getLogger("oarlock")

# A job's queue, tenant and flow.
Place = tuple[str, str, str | None]


def covering(queue: str, tenant: str) -> set[tuple[str, str]]:
    """The pauses that would hold a job of this queue and tenant."""
    return {(queue, ""), (queue, tenant), ("", tenant)}


def current() -> Op[set[tuple[str, str]]]:
    return {(queue, tenant) for queue, tenant in (yield query("pauses"))}


def describe() -> Op[list[PauseInfo]]:
    return [
        PauseInfo(queue or None, tenant or None, moment(until), bool(by_tenant))
        for queue, tenant, until, by_tenant in (yield query("pauses_described"))
    ]


def pause(queue: str, tenant: str, until: float | None = None, *, by_tenant: bool = False) -> Op[bool]:
    """Replaces an earlier pause, unless a tenant would replace an operator's. Says whether it did."""
    changed = yield query("pause", queue=queue, tenant=tenant, until=until, by_tenant=by_tenant)
    if changed and until is not None:
        yield from _set_timer(until)
    return bool(changed)


def resume(queue: str, tenant: str, *, by_tenant: bool = False) -> Op[bool]:
    """A tenant lifts only a pause that it made."""
    lifted = yield from column("resume", queue=queue, tenant=tenant, by_tenant=by_tenant)
    yield from notify("work")
    return bool(lifted) and (lifted[0] is None or lifted[0] > (yield from now()))


def lift_ended(subjects: set[str]) -> Op[set[str]]:
    """The handler of `pause_over` hints."""
    yield query("drop_ended_pauses")
    return subjects if (yield query("any_ended_pause")) else set()


def apply_requests(requests: Iterable[tuple[Place, Pause]]) -> Op[None]:
    """Pause what attempts have asked for. None of these cuts a longer pause short."""
    of_limits: dict[str, float] = {}
    of_queues: dict[tuple[str, str], float] = {}
    began = yield from now()
    for (own_queue, own_tenant, flow), asked in requests:
        queue = own_queue if asked.queue is True else asked.queue or ""
        tenant, until = own_tenant if asked.tenant is True else asked.tenant or "", began + asked.seconds
        if asked.limit:
            limit_id = _limit_meant(asked.limit, tenant or own_tenant, flow)
            of_limits[limit_id] = max(until, of_limits.get(limit_id, 0))
        elif asked.tenant and not tenant:
            log.warning("A job that has no tenant asked to pause its tenant, so nothing was paused")
        else:
            of_queues[queue, tenant] = max(until, of_queues.get((queue, tenant), 0))
    for (queue, tenant), until in sorted(of_queues.items()):  # in one order, or two workers could deadlock
        if (yield query("extend_pause", queue=queue, tenant=tenant, until=until)):
            yield from _set_timer(until)
    yield from limits.extend_pauses(of_limits)


def ends_for(places: Collection[Place]) -> Op[dict[Place, float]]:
    """When the last pause that holds each place ends. Those with no pause, or no end to one, are left out."""
    if not places:
        return {}
    ends: dict[object, float] = {
        (queue, tenant): until or limits.FOR_GOOD
        for queue, tenant, until, _ in (yield query("pauses_described"))
    }
    if ids := {limit_id for _, tenant, flow in places for limit_id in bounds_by_identity(flow, tenant)}:
        ends |= dict((yield query("paused_limits", ids=list(ids))))
    last = {
        (queue, tenant, flow): max(
            ends.get(each, 0) for each in (*covering(queue, tenant), *bounds_by_identity(flow, tenant))
        )
        for queue, tenant, flow in places
    }
    return {place: end for place, end in last.items() if 0 < end < limits.FOR_GOOD}


def _limit_meant(name: str, tenant: str, flow: str | None) -> str:
    for limit_id, bound in bounds_by_identity(flow, tenant).items():
        if bound.name == name:
            return limit_id
    log.warning("A job paused the limit %r, which is not one of its own", name)
    return limit_identity(name, tenant)


def _set_timer(until: float) -> Op[None]:
    yield from hints.leave(("pause_over", ""), delay=max(until - (yield from now()), 0))
    yield from notify("work")  # so that idle workers learn when to look again
