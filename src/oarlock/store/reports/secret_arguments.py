"""Which arguments of which tasks are secret, for readers that do not have the tasks' code.

A name is never removed: older jobs still hold the values that were secret when they were enqueued.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable

import msgspec

from oarlock.model import redaction
from oarlock.model.records import JobInfo
from oarlock.store.database.operation import Op, query
from oarlock.store.reports import job_reads
from oarlock.store.reports.workflow_reads import WorkflowInfo


def declare(marks: redaction.Marks) -> Op[None]:
    if pairs := sorted((task, name) for task, names in marks.items() for name in names):
        yield query("declare_secrets", marks=pairs)


def stored() -> Op[redaction.Marks]:
    marks = defaultdict(set)
    for task, name in (yield query("secret_arguments")):
        marks[task].add(name)
    return dict(marks)


def hidden(jobs: Iterable[JobInfo]) -> Op[list[JobInfo]]:
    """The jobs with their secret arguments masked."""
    marks = yield from stored()
    return [redaction.hide(job, marks) for job in jobs]


def hidden_workflows(flows: list[WorkflowInfo]) -> Op[list[WorkflowInfo]]:
    """The workflows with secrets masked. One deleted meanwhile is left out, as its secrets are unknown."""
    marks = yield from stored()
    jobs = {job.id: job for job in (yield from job_reads.by_id([flow.id for flow in flows]))} if flows else {}
    return [_scrubbed(flow, redaction.scrubber_of(jobs[flow.id], marks)) for flow in flows if flow.id in jobs]


def _scrubbed(flow: WorkflowInfo, scrub: redaction.Scrubber) -> WorkflowInfo:
    return msgspec.structs.replace(
        flow,
        error=scrub.within(flow.error),
        steps=[msgspec.structs.replace(step, error=scrub.within(step.error)) for step in flow.steps],
        context={scrub.within(name): scrub.within(value) for name, value in flow.context.items()},
    )


def of_unfinished(ids: Collection[int]) -> Op[dict[int, list[object]]]:
    """The secret values in each unfinished job's arguments, for the jobs that have any."""
    marks = yield from stored()
    names = {
        job_id: found
        for job_id, task, meta in (yield query("secret_marks_of", ids=list(ids)))
        if (found := redaction.names_of(meta, marks.get(task, ())))
    }
    arguments = (yield query("arguments_of", ids=list(names))) if names else []
    return {job_id: redaction.values_of(args, names[job_id]) for job_id, args in arguments}
