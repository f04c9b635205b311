"""The first page: what is wrong, how things have gone, and every queue."""

from collections.abc import Iterator
from typing import Any, cast

from oarlock.model.findings import Finding
from oarlock.model.limits import limit_identity
from oarlock.server.dashboard import charts, queue_health
from oarlock.server.dashboard.reasons import Reason
from oarlock.server.dashboard.request_context import Routes, Visit
from oarlock.server.dashboard.web import Response, local_url
from oarlock.server.dashboard.wording import plural, sentence
from oarlock.store.reports import limit_reads, rollups, worker_reads
from oarlock.store.reports.job_search import SearchState
from oarlock.store.reports.rollups import Period

# As `oarlock doctor` has it by default.
OLD_TRANSACTION = 60
EXAMINATION_AGE = 15
MOST_QUEUES = 100
_TONES = ["bad", "warn", "info", "good", "idle"]

routes = Routes()


@routes.get("/")
def show_overview(visit: Visit) -> Response:
    tenant = visit.tenant_in(visit.query)
    queues = queue_health.queues(visit, tenant)
    checks = _examine(visit) if visit.is_operator else []
    workers = visit.run(worker_reads.workers())
    alive = sum(worker.alive for worker in workers)
    pressing = sorted(queues, key=lambda queue: _TONES.index(queue.tone))[:MOST_QUEUES]
    concerns = [
        *_missing_workers(visit, alive, len(workers) - alive, queues),
        *(concern for queue in pressing for concern in queue_health.concerns(visit, queue, tenant)),
        *(
            Reason("bad", sentence(f"{each.check}: {each.message}"), each.remedy or "")
            for each in checks
            if not each.ok
        ),
        *_failures(visit, tenant),
    ]
    return visit.show(
        "overview.html",
        concerns=sorted(concerns, key=lambda concern: _TONES.index(concern.tone)),
        passed=[check for check in checks if check.ok],
        alive=alive,
        queues=sorted(pressing, key=lambda queue: queue.info.name),
        all_queues=len(queues),
        **history(visit, tenant),
    )


def history(visit: Visit, tenant: str | None, queue: str | None = None) -> dict[str, Any]:
    period = cast(Period, visit.query.choice("period", *rollups.GRIDS) or "hour")
    return {"period": period, "charts": charts.draw(period, visit.run(rollups.series(period, tenant, queue)))}


def _examine(visit: Visit) -> list[Finding]:
    database = visit.app._database
    return visit.site.remember(
        "doctor", EXAMINATION_AGE, lambda: visit.run(database.examine(OLD_TRANSACTION))
    )


def _missing_workers(
    visit: Visit, alive: int, silent: int, queues: list[queue_health.Queue]
) -> Iterator[Reason]:
    if silent and visit.is_operator:
        text = f"{plural(silent, 'worker')} stopped sending heartbeats."
        yield Reason("bad", text, "Any other worker or server releases their jobs.", ("Workers", "/workers"))
    if not alive and not any(queue.tone in ("bad", "good") for queue in queues):
        yield Reason(
            "warn", "No worker is running.", "Start `oarlock worker`, unless jobs are leased over HTTP."
        )


def _failures(visit: Visit, tenant: str | None) -> Iterator[Reason]:
    for job_id, name in visit.run(limit_reads.failed_line_heads(limit_identity("", tenant or ""))).items():
        text, remedy = f"A failed job holds up the ordered limit “{name}”.", "Retry, replay or delete it."
        yield Reason("bad", text, remedy, (f"Job #{job_id}", f"/jobs/{job_id}"))
    counts, causes = [], []
    states: list[SearchState] = ["failed", "retrying"]
    for state in states:
        groups, before = queue_health.troubled(visit, state, tenant)
        if jobs := sum(group.jobs for group in groups):
            counts.append(("at least " if before else "") + plural(jobs, f"{state} job"))
            causes.append(groups[0])
    if counts:
        worst = max(causes, key=lambda group: group.jobs)
        cause = f"The most common cause is {worst.shared or 'unknown'} in {worst.task}."
        link = "Failures", local_url("/failures", tenant=visit.query.name("tenant"))
        yield Reason("warn", sentence(" and ".join(counts)), cause, link)
