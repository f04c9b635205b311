"""Which arguments of which tasks are secret, for readers that do not have the tasks' code.

A name is never removed: older jobs still hold the values that were secret when they were enqueued.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress

import msgspec

from oarlock.model import codec
from oarlock.model.checks import MAX_INTEGER
from oarlock.model.graphs import WORKFLOW_TASK
from oarlock.model.records import CheckpointInfo, JobInfo
from oarlock.model.secrets import redaction
from oarlock.model.secrets.redaction import Secrets
from oarlock.store.database.operation import Op, cipher_of, dialect, query
from oarlock.store.reports import job_reads
from oarlock.store.reports.workflow_reads import WorkflowInfo
from oarlock.store.schedules.schedules import ScheduleInfo, ScheduleNotFound, find

# Bounds on the search for a job's secrets in its checkpoints, and in a list's ancestors.
MAX_SEARCHED = 1000
MAX_SEARCHED_LENGTH = 100_000
MAX_ANCESTORS = 200


def declare(marks: redaction.Marks) -> Op[None]:
    if pairs := sorted((task, name) for task, names in marks.items() for name in names):
        yield query("declare_secrets", marks=pairs)


def stored() -> Op[redaction.Marks]:
    marks = defaultdict(set)
    for task, name in (yield query("secret_arguments")):
        marks[task].add(name)
    return dict(marks)


def hidden(jobs: Iterable[JobInfo]) -> Op[list[JobInfo]]:
    """The jobs with their secrets masked."""
    marks, shown = (yield from stored()), []
    ancestors: dict[int, Secrets | None] = {}
    for job in jobs:
        shown.append(redaction.hide(job, marks, (yield from _secrets(job, marks, ancestors))))
    return shown


def hidden_schedules(found: Iterable[ScheduleInfo]) -> Op[list[ScheduleInfo]]:
    """The schedules with their secrets masked. One deleted meanwhile is left out, as they are unknown."""
    marks, shown = (yield from stored()), []
    for schedule in found:
        with suppress(ScheduleNotFound):
            definition = (yield from find(schedule.id, None)).definition
            meta = codec.peek(definition.read_spec().meta) if schedule.task else None
            args = redaction.hide_arguments(schedule.task, schedule.args, marks, meta)
            shown.append(msgspec.structs.replace(schedule, args=args))
    return shown


def secrets_of(job: JobInfo) -> Op[Secrets]:
    """Takes the job as it was read, and not as `hidden` gives it."""
    return (yield from _secrets(job, (yield from stored()), {}))


def hidden_checkpoints(
    job: JobInfo, count: int = MAX_INTEGER, longest: int = MAX_INTEGER
) -> Op[list[CheckpointInfo]]:
    secrets, saved = (yield from secrets_of(job)), (yield from job_reads.checkpoints(job.id, count, longest))
    return [
        msgspec.structs.replace(
            each, name=secrets.scrubber(each.name), value=secrets.shown(each.value, "steps", each.name)
        )
        for each in saved
    ]


def hidden_workflows(flows: list[WorkflowInfo]) -> Op[list[WorkflowInfo]]:
    """The workflows with secrets masked. One deleted meanwhile is left out, as its secrets are unknown."""
    marks, shown = (yield from stored()), []
    jobs = {job.id: job for job in (yield from job_reads.by_id([flow.id for flow in flows]))} if flows else {}
    for flow in flows:
        if flow.id in jobs:
            shown.append(_scrubbed(flow, (yield from _secrets(jobs[flow.id], marks, {})).scrubber))
    return shown


def _secrets(job: JobInfo, marks: redaction.Marks, ancestors: dict[int, Secrets | None]) -> Op[Secrets]:
    """A job's own, with those of its steps and its parent, whose values may have been passed to it."""
    secrets = Secrets(job, marks)
    if secrets.names and job.started_at:
        for saved in (yield from job_reads.checkpoints(job.id, MAX_SEARCHED, MAX_SEARCHED_LENGTH)):
            secrets.learn(saved.value, "steps", saved.name)
    if job.task == WORKFLOW_TASK and (steps := redaction.names_by_step(job.args, marks)):
        cipher = yield from cipher_of((yield query("meta_of", ids=[job.id]))[0][1], for_display=True)
        for name, _, result, *_ in (yield query("step_states", id=job.id, revision=0)):
            secrets.values += redaction.values_in(
                codec.peek(cipher.decrypt_value(result)), steps.get(name, ()), "result"
            )
    source = job.undo_of or (None if job.job_set else job.parent_id)
    if source and source not in ancestors and len(ancestors) < MAX_ANCESTORS:
        ancestors[source] = None
        for parent in (yield from job_reads.by_id([source])):
            ancestors[source] = yield from _secrets(parent, marks, ancestors)
    if source and (inherited := ancestors.get(source)):
        secrets.values += inherited.values
    return secrets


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
    jobs = yield query("secret_marks_of", ids=list(ids))
    metas = {job_id: meta for job_id, _, meta in jobs}
    names = {
        job_id: found
        for job_id, task, meta in jobs
        if (found := redaction.names_of(meta, marks.get(task, ())))
    }
    arguments = (yield query("arguments_of", ids=list(names))) if names else []
    keyring = (yield from dialect()).keyring
    return {
        job_id: redaction.values_of(
            keyring.cipher(metas[job_id], for_display=True).decrypt_args(args), names[job_id]
        )
        for job_id, args in arguments
    }
