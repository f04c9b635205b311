"""A tenant's totals and queues, at a cost that does not grow with its history."""

from collections import Counter
from typing import NamedTuple

from oarlock.model.graphs import WORKFLOW_SPEC
from oarlock.model.records import QueueInfo
from oarlock.store.database.operation import Op, query
from oarlock.store.reports import browsing, rollups
from oarlock.store.reports.reads import Selection
from oarlock.store.workflows import graph_reads

# A tenant with more records than this is given estimates.
EXACT_UP_TO = 10_000


class Totals(NamedTuple):
    """By state."""

    jobs: Counter[str]
    retries: int
    workflows: Counter[str]


def exact(tenant: str | None) -> Op[Totals | None]:
    """Of the jobs on record, unless there are too many."""
    if not (yield from _has_few_records(tenant)):
        return None
    jobs, retries = yield from browsing.totals(browsing.select_jobs(tenant=tenant))
    workflows, _ = yield from browsing.totals(graph_reads.selecting({"tenant": tenant}))
    return Totals(jobs, retries, workflows)


def estimated(tenant: str | None, queues: list[QueueInfo]) -> Op[Totals]:
    """What is unfinished or failed now, and what else ended within a week: the default retention."""
    jobs, workflows, retries = Counter[str](), Counter[str](), 0
    for queue in queues:
        unfinished = queue.ready + queue.scheduled + queue.blocked + queue.running
        counts = workflows if queue.name == WORKFLOW_SPEC.queue else jobs
        counts.update(unfinished=unfinished, failed=queue.failed)
    for name, figures in (yield from rollups.by_queue("week", tenant)).items():
        counts = workflows if name == WORKFLOW_SPEC.queue else jobs
        counts.update(completed=figures.completed, cancelled=figures.cancelled)
        retries += figures.retried
    return Totals(jobs, retries, workflows)


def used_queues(tenant: str | None) -> Op[set[str]]:
    """The queues of the newest finished jobs, and those in which anything ended within a week."""
    yield query("pin_plans")
    statement = "sample_history" if tenant is None else "sample_tenant_history"
    newest = yield query(statement, tenant=tenant, most=EXACT_UP_TO)
    return {row[0] for row in newest} | (yield from rollups.by_queue("week", tenant)).keys()


def _has_few_records(tenant: str | None) -> Op[bool]:
    yield query("pin_plans")
    found = yield from Selection({"tenant": tenant}).select("1", "limit 1 offset :most", most=EXACT_UP_TO)
    return not found
