"""Each queue's status, and the warnings about it that pages show."""

from collections.abc import Iterator
from itertools import chain, zip_longest
from typing import NamedTuple

import msgspec

from oarlock.model.graphs import WORKFLOW_SPEC
from oarlock.model.records import LimitInfo, PauseInfo, QueueInfo
from oarlock.server import pausing
from oarlock.server.dashboard.http import local_url
from oarlock.server.dashboard.request_context import RequestContext
from oarlock.server.dashboard.wait_reasons import (
    NO_WORKER_REMEDY,
    UNKNOWN_TASK_REMEDY,
    Reason,
    is_rate_bound,
    limit_reason,
    pause_reason,
)
from oarlock.server.formatting import clip, plural, span
from oarlock.store.reports import job_search, limit_reads, rollups, worker_reads
from oarlock.store.reports.depths import STATES
from oarlock.store.reports.job_search import Search
from oarlock.store.reports.rollups import Figures

# A ready job that has waited for this many seconds is late.
LATE_AFTER = 300
SEARCH_SECONDS = 0.01
# The most paused tenants whose jobs one page counts, and the most limits that it reads.
MAX_TENANTS_COUNTED = 10
MAX_LIMITS_READ = 30


class Queue(NamedTuple):
    info: QueueInfo
    last_hour: Figures
    # A word or two, and the CSS class that colours them.
    status: str
    tone: str
    # The pauses that hold any of the queue's jobs, each with the number held, or None if not counted.
    pauses: dict[PauseInfo, int | None]
    # The paused limits and the full rate limits that its jobs wait for.
    limits: list[LimitInfo]

    def depth(self, *states: str) -> tuple[int, bool]:
        """Its jobs in these states, and whether there may be more. Replayed ones do not count."""
        jobs = sum(getattr(self.info, state) for state in states) - self.info.replayed * ("failed" in states)
        return jobs, any(state in self.info.capped for state in states)


def queues(context: RequestContext, tenant: str | None, *also: str) -> list[Queue]:
    """The queues that have jobs, settings or workers of their own, or had jobs in the last day."""
    hour = context.run(rollups.by_queue("hour", tenant))
    day = context.site.cached(("queues", tenant), 30, lambda: context.run(rollups.by_queue("day", tenant)))
    named = {
        name for worker in context.run(worker_reads.workers()) if worker.alive for name in worker.queues or ()
    }
    used = {*also, *hour, *day, *(named if tenant is None else ())}
    remote = context.run(worker_reads.queues_leased_remotely())
    # A worker takes the copies in a dead-letter queue only if it names the queue.
    copies = context.run(
        job_search.group(Search(state="dead_letter", tenant=tenant), "queue", SEARCH_SECONDS)
    )
    dead_letters = {group.shared for group in copies.groups} - named
    infos = [
        info
        for info in context.site.queue_stats.queues(tenant, used)
        if info.name != WORKFLOW_SPEC.queue  # no worker claims from it
    ]
    if tenant:
        infos = list(_seen_by_tenant(context, infos, tenant, used, {*hour, *day}))
    held, limits = _held_by_tenant(context, tenant), _holding_limits(context, tenant, infos)
    listed = []
    for info in infos:
        pauses = _pauses(context, info, tenant, held)
        tenants = {pause.tenant for pause in pauses if pause.tenant in held}
        paused_ready = sum(
            held[each][info.name].ready for each in tenants if each and info.name in held[each]
        )
        holding = limits.get(info.name, [])
        status = _status(info, remote, dead_letters) or _pace(info, pauses, paused_ready, holding)
        listed.append(Queue(info, hour.get(info.name) or Figures(), *status, pauses, holding))
    return listed


def _seen_by_tenant(
    context: RequestContext, infos: list[QueueInfo], tenant: str, named: set[str], recent: set[str]
) -> Iterator[QueueInfo]:
    """A tenant learns neither the name nor the defaults of a queue that it has had no jobs in."""
    paused = {each.queue for each in context.pauses if each.tenant == tenant}
    for info in infos:
        if info.name in recent or any(getattr(info, state) for state in STATES):
            yield info
        elif info.name in named or info.name in paused:
            yield info if context.is_operator else msgspec.structs.replace(info, defaults={})


def _held_by_tenant(context: RequestContext, tenant: str | None) -> dict[str, dict[str, QueueInfo]]:
    """The queues of paused tenants, as each of them sees them."""
    paused = sorted({each.tenant for each in context.pauses if each.tenant and tenant in (None, each.tenant)})
    return {
        name: {info.name: info for info in context.site.queue_stats.queues(name)}
        for name in paused[:MAX_TENANTS_COUNTED]
    }


def _pauses(
    context: RequestContext, info: QueueInfo, tenant: str | None, held: dict[str, dict[str, QueueInfo]]
) -> dict[PauseInfo, int | None]:
    """A pause of a whole tenant is left out of the queues that the tenant has no jobs waiting in."""
    found: dict[PauseInfo, int | None] = {}
    for pause in pausing.overlapping(context.pauses, info.name, tenant):
        if pause.tenant and pause.tenant not in held:
            if pause.queue or _waiting(info):
                found[pause] = None
        elif (jobs := _waiting(held[pause.tenant].get(info.name) if pause.tenant else info)) or (
            pause.queue or tenant
        ):
            found[pause] = jobs
    return found


def _waiting(info: QueueInfo | None) -> int:
    return info.ready + info.scheduled + info.blocked if info else 0


def _holding_limits(
    context: RequestContext, tenant: str | None, infos: list[QueueInfo]
) -> dict[str, list[LimitInfo]]:
    blocked = [info.name for info in infos if info.blocked]
    gates = context.run(limit_reads.gates(tenant)) if blocked else {}
    # Each queue's first limit comes before any queue's second.
    in_turn = chain.from_iterable(zip_longest(*(gates.get(name, []) for name in blocked)))
    identities = list(dict.fromkeys(filter(None, in_turn)))[:MAX_LIMITS_READ]
    holding = {
        identity: limit
        for identity in identities
        if (limit := context.run(limit_reads.limit(identity)))
        and limit.blocked
        and (limit.paused or is_rate_bound(limit))
    }
    return {name: [holding[each] for each in gates.get(name, []) if each in holding] for name in blocked}


def _status(info: QueueInfo, remote: set[str], dead_letters: set[str]) -> tuple[str, str] | None:
    """The status and tone of a queue that is paused or lacks a worker. None for any other."""
    leased_remotely = info.name in remote
    if info.paused:
        return "paused", "warn"
    # `oldest_ready_age` leaves out dead-letter copies, unless a worker names their queue.
    has_other_jobs = info.oldest_ready_age is not None or info.scheduled or info.blocked
    if info.name in dead_letters and not has_other_jobs and not leased_remotely:
        return "dead letters", "info"
    if not info.workers and not leased_remotely:
        return "no worker", "bad" if info.ready + info.scheduled + info.blocked + info.running else "warn"
    if info.unserved_tasks and not leased_remotely:
        return "unknown task", "bad"
    return None


def _pace(
    info: QueueInfo, pauses: dict[PauseInfo, int | None], paused_ready: int, limits: list[LimitInfo]
) -> tuple[str, str]:
    if (info.oldest_ready_age or 0) > LATE_AFTER and info.ready > paused_ready:
        return "behind", "warn"
    if _waiting(info) and any(jobs != 0 for jobs in pauses.values()):
        return "tenant paused", "warn"
    if limits:
        return "limit paused" if any(limit.paused for limit in limits) else "rate limited", "warn"
    if info.running or info.ready:
        return "working", "good"
    return "waiting" if info.blocked or info.scheduled else "empty", "idle"


def concerns(context: RequestContext, queue: Queue, tenant: str | None) -> Iterator[Reason]:
    info, name = queue.info, f"“{queue.info.name}”"
    count, capped = queue.depth("ready", "scheduled", "blocked", "running")
    jobs = ("at least " if capped and count else "") + plural(count, "unfinished job")
    link = "Jobs", local_url("/jobs", queue=info.name, state="ready" if info.ready else None, tenant=tenant)
    for pause, held in queue.pauses.items():
        # A tenant's pause is worded alike in every queue, so that the overview can list it once.
        is_counted = pause.queue and held is not None and not capped
        yield pause_reason(context, pause, f"It holds {plural(held or 0, 'job')}." if is_counted else "")
    for limit in queue.limits:
        waiting = ("at least " if limit.blocked >= limit_reads.MAX_BLOCKED_COUNTED else "") + plural(
            limit.blocked, "job"
        )
        yield limit_reason(
            context, limit, f"It holds {waiting}." if limit.tenant or context.is_operator else ""
        )
    match queue.status:
        case "no worker" if queue.tone == "bad":
            yield Reason("bad", f"The queue {name} has {jobs} and no live worker.", NO_WORKER_REMEDY, link)
        case "unknown task":
            tasks = clip(", ".join(f"“{task}”" for task in info.unserved_tasks), 300)
            link = (
                "Jobs",
                local_url(
                    "/jobs", queue=info.name, state="ready", task=info.unserved_tasks[0], tenant=tenant
                ),
            )
            yield Reason(
                "bad", f"No live worker of the queue {name} knows {tasks}.", UNKNOWN_TASK_REMEDY, link
            )
        case "behind":
            text = f"A ready job has waited {span(info.oldest_ready_age or 0)} in the queue {name}."
            remedy = "Add workers, or raise their `--concurrency`."
            yield Reason("warn", text, "That job may be a paused tenant's." if queue.pauses else remedy, link)
