"""A tenant's totals and queues, at a cost that does not grow with its history."""

from collections import Counter
from typing import NamedTuple

from oarlock.model.graphs import WORKFLOW_SPEC
from oarlock.model.records import QueueInfo
from oarlock.store.database.operation import Op, query
from oarlock.store.jobs.selection import Selection
from oarlock.store.reports import job_search, rollups, workflow_reads

# A tenant with more records than this is given estimates.
EXACT_UP_TO = 10_000


class Totals(NamedTuple):
    """`jobs` and `workflows` are counts by state."""

    jobs: Counter[str]
    retries: int
    workflows: Counter[str]


def exact(tenant: str | None) -> Op[Totals | None]:
    """Totals counted from the stored jobs, or None if there are more than `EXACT_UP_TO`."""
    if not (yield from _has_few_records(tenant)):
        return None
    jobs, retries = yield from _count_by_state(job_search.without_workflows(tenant=tenant))
    workflows, _ = yield from _count_by_state(workflow_reads.selecting({"tenant": tenant}))
    return Totals(jobs, retries, workflows)


def estimated(tenant: str | None, queues: list[QueueInfo]) -> Op[Totals]:
    """Totals from the current queue depths, plus the rollups of the last week (the default retention)."""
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


def _count_by_state(selection: Selection) -> Op[tuple[Counter[str], int]]:
    """How many jobs there are in each state, and how many retries they have had or are waiting for."""
    waits = "finished_at is null and lease is null"
    retries = f"case when ({waits}) or attempts = 0 then attempts else attempts - 1 end"
    found = yield from selection.select(f"stored_state, count(*), sum({retries})", "group by stored_state")
    return Counter({state: count for state, count, _ in found}), sum(int(row[2]) for row in found)
