"""Explaining why a job is not running, and what to do about it."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from oarlock.model.graphs import JOB_SET_TASK
from oarlock.model.limits import DEAD_LETTER_LABEL, Limit, limit_identity
from oarlock.model.records import FINAL_STATES, JobInfo, LimitInfo, PauseInfo, WorkerInfo
from oarlock.server import pausing
from oarlock.server.dashboard import job_lists
from oarlock.server.dashboard.http import local_url
from oarlock.server.dashboard.job_lists import is_workflow
from oarlock.server.dashboard.request_context import RequestContext
from oarlock.server.formatting import bounds, pause_end, plural, relative, span
from oarlock.store.reports import job_reads, limit_reads, stuck_jobs, worker_reads
from oarlock.store.workflows.job_sets import MEMBERS, OPEN
from oarlock.store.workflows.suspensions import CHILDREN, SIGNAL
from oarlock.store.workflows.wait_graph import MAX_NAMED, describe

NO_WORKER_REMEDY = "Start `oarlock worker`, with this queue in any `--queues`."
LABELS_REMEDY = "If that never comes, check the workers' `--labels` and `--exclude-labels`."
UNKNOWN_TASK_REMEDY = "Deploy a worker that declares the task, or add its old name to a task's aliases."


class Resume(NamedTuple):
    """A button that lifts a pause: its form's path and fields, and what it says that it resumes."""

    path: str
    name: str | None
    tenant: str | None
    about: str


class Reason(NamedTuple):
    """A problem or a wait, and what to do about it."""

    tone: Literal["bad", "warn", "info"]
    text: str
    remedy: str = ""
    # A label and a local URL.
    link: tuple[str, str] | None = None
    resume: Resume | None = None
    # The name of a signal, which a form can send.
    signal: str | None = None


def explain(context: RequestContext, job: JobInfo) -> list[Reason]:
    """Every reason that the job is not running, not only the first."""
    if job.state in FINAL_STATES:
        return []
    workers = context.run(worker_reads.workers())
    if job.state == "running":
        return list(_running(context, job, workers))
    found = [*cycles(context, job), *_waits(context, job)]
    if job.task == JOB_SET_TASK and job.blocked_on in (OPEN, MEMBERS):
        return found
    if is_workflow(context, job):
        return found or [Reason("info", "It is about to start.", "Any worker or server starts a workflow.")]
    for limit in job.limits:
        found += _limit(context, job, limit)
    found += [pause_reason(context, each) for each in job_lists.pauses_of(context, job)]
    return found + list(_workers(context, job, [each for each in workers if each.alive], not found))


def pause_reason(context: RequestContext, pause: PauseInfo, holding: str = "") -> Reason:
    """`holding` is a sentence about the jobs that the pause holds."""
    subject = f"The queue “{pause.queue}”" if pause.queue else f"The tenant “{pause.tenant}”"
    scope = f" for the tenant “{pause.tenant}”" if pause.queue and pause.tenant else ""
    text = f"{subject} is paused{scope if pause.queue else ' in every queue'}."
    remarks = [f"The pause lasts {pause_end(pause.until, context.now)}.", holding]
    resume = None
    if pausing.may_lift(context.viewer.actor, pause):
        path = "/queue/resume" if pause.queue else "/tenant/resume"
        resume = Resume(path, pause.queue, pause.tenant, pausing.label(pause.queue, pause.tenant))
    else:
        remarks.append("Only an operator can lift it.")
    if pause.by_tenant and context.is_operator:
        remarks.append("The tenant made it.")
    return Reason("warn", text, " ".join(filter(None, remarks)), resume=resume)


def limit_reason(context: RequestContext, limit: LimitInfo, holding: str = "") -> Reason:
    """For a limit that is paused or full."""
    name = f"The limit “{limit.name}”" + (
        f" of “{limit.tenant}”" if limit.tenant and context.is_operator else ""
    )
    if limit.paused:
        resume = Resume("/limit/resume", limit.name, limit.tenant, f"the limit “{limit.name}”")
        remedy = f"The pause lasts {pause_end(limit.paused_until, context.now)}. {holding}".strip()
        return Reason("warn", f"{name} is paused.", remedy, resume=resume if context.is_operator else None)
    in_use = f", and has {limit.running:,} in use" if limit.concurrency else ""
    remarks = [f"It allows {bounds(limit)}{in_use}.", holding]
    if is_rate_bound(limit) and (
        due := context.run(limit_reads.next_start(limit_identity(limit.name, limit.tenant or "")))
    ):
        remarks.append(f"The next start is due in {span(due.timestamp() - context.now)}.")
    page = local_url("/limit", name=limit.name, tenant=limit.tenant)
    link = ("Adjust", page) if context.is_operator and not context.viewer.read_only else None
    return Reason("warn", f"{name} is full.", " ".join(filter(None, remarks)), link)


def is_rate_bound(limit: LimitInfo) -> bool:
    """Whether a full limit's jobs wait for time to pass, and not for others to end."""
    return limit.rate is not None and limit.running < (limit.concurrency or math.inf)


def _running(context: RequestContext, job: JobInfo, workers: list[WorkerInfo]) -> Iterator[Reason]:
    if job.cancelling:
        yield Reason("warn", "It has been cancelled.", "It ends once its worker has stopped it.")
    for worker in workers:
        if worker.id == job.worker_id and not worker.alive:
            text = f"Its worker was last heard from {relative(worker.seen_at, context.now)}."
            yield Reason("bad", text, "Any other worker or server will release the job, to run again.")


def cycles(context: RequestContext, job: JobInfo) -> Iterator[Reason]:
    if cycle := context.run(stuck_jobs.cycle_behind(job.id)):
        ids = [wait.job_id for wait in cycle]
        text = "It is one of" if job.id in ids else "It is held up by"
        # A shared limit can put another tenant's job in the cycle.
        is_visible = len(job_lists.visible_jobs(context, ids[:MAX_NAMED])) == len(ids[:MAX_NAMED])
        waits = f": {describe(cycle)}" if is_visible else ""
        link = _job_link(next(i for i in ids if i != job.id)) if is_visible else None
        remedy = "A worker will break the cycle, or you can cancel one of them."
        yield Reason("bad", f"{text} {len(ids):,} jobs that wait for each other{waits}.", remedy, link)


def _waits(context: RequestContext, job: JobInfo) -> Iterator[Reason]:
    blocked_on = job.blocked_on or ""
    if job.state == "scheduled":
        due = relative(job.run_at, context.now)
        if context.run(job_reads.has_retrying_step(job.id)):
            yield Reason("warn", f"One of its steps failed, and its next attempt is due {due}.")
        elif job.errors and job.errors[-1].at >= (job.started_at or job.created_at):
            yield Reason(
                "warn", f"Attempt {job.attempts} of {job.retry.attempts} failed. The next is due {due}."
            )
        elif context.run(job_reads.is_suspended(job.id)):
            yield Reason("info", f"It is asleep, and is due to wake {due}.")
        elif job.snoozes:
            yield Reason("info", f"It has snoozed {plural(job.snoozes, 'time')}, and is due {due}.")
        else:
            yield Reason("info", f"It is due {due}.")
    elif blocked_on == "key" and job.key:
        holders = context.run(job_reads.key_holders(job.key, job.tenant))
        text = "Another job has the same key, and must end first."
        yield Reason("warn", text, link=_job_link(holders[0]) if holders else None)
    elif blocked_on == CHILDREN:
        awaited = context.run(job_reads.awaited(job.id, 101))
        jobs = "more than 100 jobs" if len(awaited) > 100 else plural(len(awaited), "job")
        yield Reason("info", f"It waits for {jobs} to end.", link=_job_link(awaited[0]) if awaited else None)
    elif blocked_on.startswith(SIGNAL):
        signal = blocked_on.removeprefix(SIGNAL)
        yield Reason("warn", f"It waits for the signal “{signal}”.", signal=signal)
    elif blocked_on == "steps":
        yield Reason("info", "It is a workflow, and waits for its steps.")
    elif blocked_on == OPEN:
        yield Reason(
            "info", "It is an open job set.", "It takes more jobs, and does not end until it is closed."
        )
    elif blocked_on == MEMBERS:
        yield Reason("info", "It is a closed job set, and waits for its last job to end.")
    elif blocked_on and not blocked_on.startswith("limit:"):
        yield Reason("info", f"It waits for: {blocked_on}.")


def _limit(context: RequestContext, job: JobInfo, declared: Limit) -> Iterator[Reason]:
    owner = None if declared.shared else job.tenant
    limit = context.run(limit_reads.limit(limit_identity(declared.name, owner or "")))
    holds_it = job.blocked_on == f"limit:{declared.name}"
    if limit and limit.paused:
        yield limit_reason(context, limit)
        holds_it = False
    if limit is None:
        if holds_it:
            yield Reason("warn", f"It waits for the limit “{declared.name}”.")
    elif limit.ordered and limit.head not in (None, job.id):
        text = f"The limit “{limit.name}” runs its jobs in order, and an older one"
        heads = job_lists.visible_jobs(context, [limit.head or 0])
        link = _job_link(heads[0].id) if heads else None
        if heads and heads[0].state == "failed":
            yield Reason(
                "bad", f"{text} has failed.", "Retry, replay or delete it to move the line on.", link
            )
        else:
            yield Reason("warn", f"{text} comes first.", link=link)
    elif holds_it or (
        not limit.paused and job.state == "ready" and limit.running >= (limit.concurrency or math.inf)
    ):
        yield limit_reason(context, limit)


def _workers(
    context: RequestContext, job: JobInfo, alive: list[WorkerInfo], is_free: bool
) -> Iterator[Reason]:
    is_copy = DEAD_LETTER_LABEL in job.labels  # which a worker takes only if it names the queue
    serving = [each for each in alive if (not is_copy if each.queues is None else job.queue in each.queues)]
    able = [worker for worker in serving if job.task in worker.tasks]
    link = ("Workers", "/workers") if context.is_operator else None
    if not able and job.queue in context.run(worker_reads.queues_leased_remotely()):
        if is_free:
            yield Reason("info", "It waits for one of the workers that lease from its queue over HTTP.")
    elif not serving and is_copy:
        redrive = local_url("/failures", queue=job.queue)
        yield Reason(
            "info",
            "It is a copy in a dead-letter queue, and waits to be redriven.",
            link=("Failures", redrive),
        )
    elif not serving:
        yield Reason("bad", f"No live worker serves the queue “{job.queue}”.", NO_WORKER_REMEDY, link)
    elif not able:
        yield Reason(
            "bad", f"No live worker of its queue knows the task “{job.task}”.", UNKNOWN_TASK_REMEDY, link
        )
    elif is_free and all(worker.running >= worker.concurrency for worker in able):
        remedy = "Higher priorities go first, and then older jobs. More workers would shorten the wait."
        yield Reason("warn", "Every worker that can run it is busy.", remedy, link)
    elif is_free:
        yield Reason("info", "Nothing holds it back: it waits for its turn.", LABELS_REMEDY)


def _job_link(job_id: int) -> tuple[str, str]:
    return f"Job #{job_id}", f"/jobs/{job_id}"
