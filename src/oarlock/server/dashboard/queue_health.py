"""Each queue's status, and the warnings about it that pages show."""

from collections.abc import Iterator
from typing import NamedTuple

from oarlock.model.graphs import WORKFLOW_SPEC
from oarlock.model.records import QueueInfo
from oarlock.server.dashboard.http import local_url
from oarlock.server.dashboard.request_context import RequestContext
from oarlock.server.dashboard.wait_reasons import NO_WORKER_REMEDY, UNKNOWN_TASK_REMEDY, Reason
from oarlock.server.formatting import clip, plural, span
from oarlock.store.reports import job_search, queue_reads, rollups, worker_reads
from oarlock.store.reports.depths import STATES
from oarlock.store.reports.job_search import Search
from oarlock.store.reports.rollups import Figures

# A ready job that has waited for this many seconds is late.
LATE_AFTER = 300
SEARCH_SECONDS = 0.01


class Queue(NamedTuple):
    info: QueueInfo
    last_hour: Figures
    # A word or two, and the CSS class that colours them.
    status: str
    tone: str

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
    listed = [
        Queue(info, hour.get(info.name) or Figures(), *_status(info, remote, dead_letters))
        for info in context.site.queue_stats.queues(tenant, used)
        if info.name != WORKFLOW_SPEC.queue  # no worker claims from it
    ]
    # A queue that an operator has only configured or paused is hidden, so that a tenant cannot learn its
    # name.
    return [
        queue
        for queue in listed
        if not tenant
        or queue.info.name in used
        or queue.depth(*STATES)[0]
        or tenant in queue.info.paused_tenants
    ]


def _status(info: QueueInfo, remote: set[str], dead_letters: set[str]) -> tuple[str, str]:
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
    if (info.oldest_ready_age or 0) > LATE_AFTER:
        return "behind", "warn"
    if info.running or info.ready:
        return "working", "good"
    return "waiting" if info.blocked or info.scheduled else "empty", "idle"


def concerns(context: RequestContext, queue: Queue, tenant: str | None) -> Iterator[Reason]:
    info, name = queue.info, f"“{queue.info.name}”"
    count, capped = queue.depth("ready", "scheduled", "blocked", "running")
    jobs = ("at least " if capped and count else "") + plural(count, "unfinished job")
    link = "Jobs", local_url("/jobs", queue=info.name, state="ready" if info.ready else None, tenant=tenant)
    match queue.status:
        case "paused":
            paused_for = context.run(queue_reads.paused_tenants(info.name))
            whose = tenant if tenant in paused_for else None
            resume = (info.name, whose) if whose or context.is_operator else None
            yield Reason("warn", f"The queue {name} is paused, with {jobs}.", resume=resume)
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
            yield Reason(
                "warn", text, "It is paused for some tenants." if info.paused_tenants else remedy, link
            )
