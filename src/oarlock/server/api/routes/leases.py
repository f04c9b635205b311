"""The routes of HTTP workers: leasing jobs, heartbeats, and reporting outcomes."""

import asyncio
from contextlib import suppress
from typing import Annotated, Any
from urllib.parse import unquote

import msgspec
from litestar import Router, post
from litestar.params import FromPath, JSONBody
from msgspec import Meta

from oarlock.model import checks, codec
from oarlock.model.claims import Claim, Failure, Outcome, Scope
from oarlock.model.control_flow import checked_pause
from oarlock.model.errors import ClaimLost, InvalidJob
from oarlock.model.limits import checked_cost
from oarlock.model.options import MAX_LABELS, MAX_LIMITS
from oarlock.model.records import FINAL_STATES
from oarlock.server.api.dispatch import Poll
from oarlock.server.api.ids import LeaseTokens, id_in_path, parse_id
from oarlock.server.api.job_config import Name, Seconds
from oarlock.server.api.job_views import REMOTE_ERROR, Job, Status, show_leased, status_of
from oarlock.server.api.paging import clamp
from oarlock.server.api.reporting import Receipt, Report, make_failures_storable
from oarlock.server.api.requests import ApiRequest, workers_only
from oarlock.server.errors import HttpError
from oarlock.store.jobs import remote_leases
from oarlock.store.jobs.outcomes import save_progress

MAX_JOBS = 100
MAX_LEASE_SECS = 3600
MAX_WAIT_SECS = 30

_STALE = "the lease token is not that of the job's current lease"

_Labels = Annotated[list[Name], Meta(max_length=MAX_LABELS)]


class Lease(msgspec.Struct):
    max_jobs: int | None = None
    lease_secs: int | None = None
    wait_secs: int | None = None
    # The fields below are Oarlock's additions to QueueFlow's protocol.
    task_names: Annotated[list[Name], Meta(min_length=1, max_length=1000)] | None = None
    labels: _Labels | None = None
    exclude_labels: _Labels | None = None


class LeasedJob(msgspec.Struct, gc=False):
    job: Job
    lease_token: str


class LeasedJobs(msgspec.Struct):
    jobs: list[LeasedJob]


class Heartbeat(msgspec.Struct):
    lease_token: str
    extend_secs: int
    progress: Any = None


class HeartbeatAnswer(msgspec.Struct):
    status: Status


class Completion(msgspec.Struct):
    lease_token: str
    result: Any = None


class Failing(msgspec.Struct):
    lease_token: str
    error: str
    retryable: bool | None = None
    traceback: str | None = None


class PauseRequest(msgspec.Struct, forbid_unknown_fields=True):
    """What to pause until the job comes back. True stands for the job's own queue or tenant."""

    limit: Name | None = None
    queue: Name | bool = False
    tenant: Name | bool = False


class Settlement(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """A failure if it has `error`, a snooze if it has `snooze_secs`, and else a completion."""

    job_id: str
    lease_token: str
    result: Any = None
    error: str | None = None
    retryable: bool | None = None
    traceback: str | None = None
    snooze_secs: Seconds | None = None
    # With `error`, in place of the delay that the job's policy gives.
    retry_in_secs: Seconds | None = None
    pause: PauseRequest | None = None
    # What the attempt really used of its rate limits, by name.
    costs: Annotated[dict[Name, float], Meta(max_length=MAX_LIMITS)] | None = None


class Settlements(msgspec.Struct, forbid_unknown_fields=True):
    jobs: list[Settlement]


class Settled(msgspec.Struct, omit_defaults=True, gc=False):
    job_id: str
    # What the route for one job would have answered.
    code: int
    status: Status | None = None
    error: str | None = None


class SettledJobs(msgspec.Struct):
    results: list[Settled]


@post("/queues/{queue:str}/lease", status_code=200)
async def lease_jobs(
    request: ApiRequest, queue: FromPath[str], data: JSONBody[Lease | None] = None
) -> LeasedJobs:
    """Lease jobs, waiting up to wait_secs for the first."""
    service, data = request.service, data or Lease()
    scope = Scope(
        queues=frozenset([checks.name("the queue", unquote(queue))]),
        tasks=_names("a task's name", data.task_names) or None,
        labels=_names("a label", data.labels),
        except_labels=_names("a label", data.exclude_labels),
    )
    wait = clamp(data.wait_secs, 0, 0, MAX_WAIT_SECS)
    count, seconds = clamp(data.max_jobs, 1, 1, MAX_JOBS), clamp(data.lease_secs, 30, 1, MAX_LEASE_SECS)
    tokens, poll = await service.tokens(), Poll(scope, count, seconds, waits=wait > 0)
    service.dispatcher.submit(poll)
    try:
        await request.wait_for(asyncio.wrap_future(poll.answer), wait or None)
    finally:
        withdrawn = poll.answer.cancel()
    # If `cancel` failed, the dispatcher is setting the result right now, so this does not block for long.
    leased = [] if withdrawn else poll.answer.result()
    return LeasedJobs(
        [LeasedJob(show_leased(c, details), tokens.issue(c.id, c.number)) for c, details in leased]
    )


@post("/jobs/{id:str}/heartbeat", status_code=200)
async def heartbeat_job(request: ApiRequest, id: FromPath[str], data: JSONBody[Heartbeat]) -> HeartbeatAnswer:
    """Extend one job's lease, and perhaps save its progress. Any status but running means stop."""
    service, job_id = request.service, id_in_path(id)
    progress = None if data.progress is None else _dump(request, "progress", data.progress)
    number = (await service.tokens()).claim_number(job_id, data.lease_token)
    seconds = clamp(data.extend_secs, 1, 1, MAX_LEASE_SECS)
    if number is not None and job_id in await service.call(
        service.deadlines.extend, {job_id: number}, seconds
    ):
        with suppress(ClaimLost):
            if progress is not None:
                await service.run(save_progress(_claim(job_id, number), progress))
            return HeartbeatAnswer("running")
    if (job := (await service.run(remote_leases.statuses([job_id]))).get(job_id)) is None:
        raise HttpError(404, "no such job")
    if job.state == "running":
        raise HttpError(409, _STALE)
    return HeartbeatAnswer(status_of(job.state, job.attempts))


@post("/jobs/{id:str}/complete", status_code=204)
async def complete_job(request: ApiRequest, id: FromPath[str], data: JSONBody[Completion]) -> None:
    """Complete a job. If it has already ended, nothing changes."""
    await _settle_one(request, Settlement(id, data.lease_token, data.result))


@post("/jobs/{id:str}/fail", status_code=204)
async def fail_job(request: ApiRequest, id: FromPath[str], data: JSONBody[Failing]) -> None:
    """Fail an attempt. The job is retried by its policy, unless retryable is false."""
    await _settle_one(
        request, Settlement(id, data.lease_token, None, data.error, data.retryable, data.traceback)
    )


@post("/jobs/settle", status_code=200)
async def settle_jobs(request: ApiRequest, data: JSONBody[Settlements]) -> SettledJobs:
    """Complete, fail or snooze many jobs. Each has its own answer, and none holds up another."""
    request.check_batch("jobs", data.jobs)
    return SettledJobs(await _settle(request, data.jobs))


async def _settle_one(request: ApiRequest, settlement: Settlement) -> None:
    [settled] = await _settle(request, [settlement])
    if settled.error:
        raise HttpError(settled.code, settled.error)


async def _settle(request: ApiRequest, settlements: list[Settlement]) -> list[Settled]:
    tokens = await request.service.tokens()
    answers, reports = {}, {}
    for n, settlement in enumerate(settlements):
        try:
            reports[n] = _report(request, tokens, settlement)
        except InvalidJob as error:
            answers[n] = Settled(settlement.job_id, 400, error=str(error))
    if failed := [report.outcome for report in reports.values() if report.outcome and report.outcome.failure]:
        await request.service.call(make_failures_storable, request.service.database, failed)
    receipts = await request.service.report(list(reports.values())) if reports else []
    for n, receipt in zip(reports, receipts, strict=True):
        answers[n] = _answer(settlements[n].job_id, receipt)
    return [answers[n] for n in range(len(settlements))]


def _report(request: ApiRequest, tokens: LeaseTokens, given: Settlement) -> Report:
    job_id = parse_id(given.job_id) or 0
    if (given.result is not None) + (given.error is not None) + (given.snooze_secs is not None) > 1:
        raise InvalidJob("give only one of result, error and snooze_secs")
    if given.retry_in_secs is not None and (given.error is None or given.retryable is False):
        raise InvalidJob("retry_in_secs needs an error that is retryable")
    if (number := tokens.claim_number(job_id, given.lease_token)) is None:
        return Report(job_id, None)
    claim = _claim(job_id, number)
    if given.error is not None:
        failure = Failure(REMOTE_ERROR, given.error, given.traceback)
        outcome = Outcome(
            claim,
            "failed" if given.retryable is False else "error",
            "null",
            failure,
            "permanent",
            given.retry_in_secs,
        )
    elif given.snooze_secs is not None:
        outcome = Outcome(claim, "snoozed", delay=given.snooze_secs)
    else:
        outcome = Outcome(
            claim, "completed", "{}" if given.result is None else _dump(request, "result", given.result)
        )
    if asked := given.pause:
        if outcome.delay is None:
            raise InvalidJob("pause needs snooze_secs or retry_in_secs")
        pause = checked_pause(outcome.delay, asked.limit, asked.queue, asked.tenant)
        outcome.pauses = (pause,) if pause else ()
    if given.costs:
        outcome.costs = tuple((name, checked_cost(name, used)) for name, used in given.costs.items())
        claim.needs_settling = True
    return Report(job_id, outcome)


def _answer(job_id: str, receipt: Receipt) -> Settled:
    if (job := receipt.job) is None:
        return Settled(job_id, 404, error="no such job")
    status = status_of(job.state, job.attempts)
    if receipt.applied or job.state in FINAL_STATES:
        return Settled(job_id, 204, status)
    return Settled(job_id, 409, status, _STALE)


def _claim(job_id: int, number: int) -> Claim:
    return Claim(job_id, number, 0, 0, 0, 0)


def _dump(request: ApiRequest, field: str, value: object) -> str:
    with codec.refusing(field):
        return codec.dump(value, request.service.app._max_payload_bytes)


def _names(what: str, names: list[str] | None) -> frozenset[str]:
    return frozenset(checks.name(what, name) for name in names or ())


router = Router(
    "/",
    tags=["Workers"],
    before_request=workers_only,
    route_handlers=[lease_jobs, heartbeat_job, complete_job, fail_job, settle_jobs],
)
