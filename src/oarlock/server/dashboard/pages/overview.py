"""The first page: what is wrong, how things have gone, and every queue."""

from collections.abc import Iterator
from typing import Any, cast

from oarlock.model.findings import Finding
from oarlock.model.graphs import JOB_SET_TASK, WORKFLOW_TASK
from oarlock.model.limits import limit_identity
from oarlock.server.dashboard import charts, queue_health
from oarlock.server.dashboard.http import Response, local_url
from oarlock.server.dashboard.request_context import RequestContext, Routes
from oarlock.server.dashboard.wait_reasons import Reason, pause_reason
from oarlock.server.formatting import listed, plural, sentence
from oarlock.store.reports import job_search, limit_reads, rollups, worker_reads
from oarlock.store.reports.job_search import Search, SearchState
from oarlock.store.reports.rollups import Period

# Seconds: the default of `oarlock doctor --old-after`.
OLD_TRANSACTION = 60
DOCTOR_CACHE_SECONDS = 15
MAX_QUEUES = 100
_TONES = ["bad", "warn", "info", "good", "idle"]

routes = Routes()


@routes.get("/")
def show_overview(context: RequestContext) -> Response:
    tenant = context.tenant_in(context.query)
    queues = queue_health.queues(context, tenant)
    checks = _doctor_findings(context) if context.is_operator else []
    workers = context.run(worker_reads.workers())
    alive = sum(worker.alive for worker in workers)
    pressing = sorted(queues, key=lambda queue: _TONES.index(queue.tone))[:MAX_QUEUES]
    concerns = [
        *_missing_workers(context, alive, len(workers) - alive, queues),
        *(concern for queue in pressing for concern in queue_health.concerns(context, queue, tenant)),
        *(
            pause_reason(context, each)
            for each in context.pauses
            if not each.queue and tenant in (None, each.tenant)
        ),
        *(
            Reason("bad", sentence(f"{each.check}: {each.message}"), each.remedy or "")
            for each in checks
            if not each.ok
        ),
        *_failures(context, tenant, queues),
    ]
    return context.render(
        "overview.html",
        concerns=sorted(dict.fromkeys(concerns), key=lambda concern: _TONES.index(concern.tone)),
        passed=[check for check in checks if check.ok],
        alive=alive,
        queues=sorted(pressing, key=lambda queue: queue.info.name),
        all_queues=len(queues),
        **history(context, tenant),
    )


def history(context: RequestContext, tenant: str | None, queue: str | None = None) -> dict[str, Any]:
    period = cast(Period, context.query.choice("period", *rollups.GRIDS) or "hour")
    return {
        "period": period,
        "charts": charts.draw(period, context.run(rollups.series(period, tenant, queue))),
    }


def _doctor_findings(context: RequestContext) -> list[Finding]:
    database = context.app._database
    return context.site.cached(
        "doctor", DOCTOR_CACHE_SECONDS, lambda: context.run(database.examine(OLD_TRANSACTION))
    )


def _missing_workers(
    context: RequestContext, alive: int, silent: int, queues: list[queue_health.Queue]
) -> Iterator[Reason]:
    if silent and context.is_operator:
        text = f"{plural(silent, 'worker')} stopped sending heartbeats."
        yield Reason("bad", text, "Any other worker or server releases their jobs.", ("Workers", "/workers"))
    if not alive and not any(queue.tone in ("bad", "good") for queue in queues):
        yield Reason(
            "warn", "No worker is running.", "Start `oarlock worker`, unless jobs are leased over HTTP."
        )


def _failures(
    context: RequestContext, tenant: str | None, queues: list[queue_health.Queue]
) -> Iterator[Reason]:
    for job_id, name in context.run(limit_reads.failed_line_heads(limit_identity("", tenant or ""))).items():
        text, remedy = f"A failed job holds up the ordered limit “{name}”.", "Retry, replay or delete it."
        yield Reason("bad", text, remedy, (f"Job #{job_id}", f"/jobs/{job_id}"))
    failed, retrying = (_by_error(context, state, tenant) for state in ("failed", "retrying"))
    # Failed jobs are counted as in the table of queues, none of which holds workflows or sets.
    depths = [queue.depth("failed") for queue in queues]
    tallies = [("failed job", sum(jobs for jobs, _ in depths), any(capped for _, capped in depths))]
    for noun, task in ("failed workflow", WORKFLOW_TASK), ("failed job set", JOB_SET_TASK):
        tallies.append(
            (noun, sum(each.jobs for each in failed.groups if each.task == task), bool(failed.before))
        )
    tallies.append(("retrying job", sum(each.jobs for each in retrying.groups), bool(retrying.before)))
    if counts := [("at least " if capped else "") + plural(n, noun) for noun, n, capped in tallies if n]:
        groups = [
            each for each in failed.groups + retrying.groups if each.task not in (WORKFLOW_TASK, JOB_SET_TASK)
        ]
        worst, recent = (
            max(groups, key=lambda each: each.jobs, default=None),
            failed.before or retrying.before,
        )
        scope = "Among the newest, the" if recent else "The"
        cause = f"{scope} most common error is {worst.shared or 'unknown'} in {worst.task}." if worst else ""
        link = "Failures", local_url("/failures", tenant=context.query.name("tenant"))
        yield Reason("warn", sentence(listed(counts)), cause, link)


def _by_error(context: RequestContext, state: SearchState, tenant: str | None) -> job_search.Grouped:
    search = Search(state=state, tenant=tenant, unreplayed=True)
    return context.run(job_search.group(search, "error", queue_health.SEARCH_SECONDS))
