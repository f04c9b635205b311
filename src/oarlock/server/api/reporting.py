"""Saving the outcomes that HTTP workers report."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from oarlock.background import suppress_and_log
from oarlock.client.workflows import advance_once_unlocked
from oarlock.model.claims import MAX_MESSAGE, MAX_TRACEBACK, Failure, Outcome
from oarlock.model.errors import DatabaseUnavailable
from oarlock.model.records import FINAL_STATES
from oarlock.model.secrets.redaction import Scrubber
from oarlock.store.database.database import BACKGROUND_TIMEOUT, Database
from oarlock.store.database.operation import rows
from oarlock.store.jobs import remote_leases
from oarlock.store.jobs.outcomes import BUSY, COMPLETED, STALE, Verdict, save
from oarlock.store.jobs.remote_leases import JobStatus
from oarlock.store.reports import secret_arguments
from oarlock.store.workflows import graphs
from oarlock.telemetry.failures import storable
from oarlock.telemetry.recording import Recorder

BUSY_PAUSE = 0.02
# The least `Outcome.seconds`, because an attempt with no duration counts as never started.
SHORTEST_ATTEMPT = 1e-6


class Report(NamedTuple):
    job_id: int
    # None if the lease token is not valid for this job.
    outcome: Outcome | None


class Receipt(NamedTuple):
    applied: bool
    # None if there is no such job.
    job: JobStatus | None
    # Another transaction has the job locked.
    busy: bool = False


def make_failures_storable(database: Database, failed: list[Outcome]) -> None:
    """Mask secrets and then truncate. In the other order, a secret cut in two would not be found."""
    read = secret_arguments.of_unfinished({outcome.claim.id for outcome in failed})
    secrets = database.run(read, timeout=BACKGROUND_TIMEOUT)
    for outcome in failed:
        if given := outcome.failure:
            scrub = Scrubber(secrets.get(outcome.claim.id, ())).within
            message = storable(scrub(given.message), MAX_MESSAGE)
            traceback = given.traceback and storable(scrub(given.traceback), MAX_TRACEBACK)
            outcome.failure = Failure(given.type, message, traceback)


def apply_reports(database: Database, reports: list[Report], recorder: Recorder) -> list[Receipt]:
    """A locked job gets a `busy` receipt, because waiting for it would hold up other workers' reports."""
    outcomes = {n: report.outcome for n, report in enumerate(reports) if report.outcome}
    _fill_in_claims(database, list(outcomes.values()))
    verdicts: dict[int, Verdict] = {}
    while unsaved := [n for n in reversed(outcomes) if n not in verdicts]:
        first = {outcomes[n].claim.id: n for n in unsaved}  # of two reports on one job, the first counts
        for saved, given in save(database, [outcomes[n] for n in reversed(first.values())]):
            judged = {first[outcome.claim.id]: verdict for outcome, verdict in zip(saved, given, strict=True)}
            applied = [n for n, verdict in judged.items() if verdict not in (STALE, BUSY)]
            recorder.saved([outcomes[n] for n in applied], [judged[n] for n in applied])
            verdicts |= judged
    receipts = {
        n: Receipt(True, JobStatus("completed", outcomes[n].claim.attempt, outcomes[n].claim.parent_id))
        for n, verdict in verdicts.items()
        if verdict == COMPLETED
    }
    if unsure := [n for n in range(len(reports)) if n not in receipts]:
        found = database.run(
            remote_leases.statuses({reports[n].job_id for n in unsure}), timeout=BACKGROUND_TIMEOUT
        )
        for n in unsure:
            verdict, job = verdicts.get(n, STALE), found.get(reports[n].job_id)
            if verdict in (STALE, BUSY):
                receipts[n] = Receipt(False, job, busy=verdict == BUSY)
            else:  # a job that keeps no record is gone by now
                receipts[n] = Receipt(True, job or JobStatus(verdict.state))
    _advance(database, [receipt.job for receipt in receipts.values() if receipt.applied and receipt.job])
    return [receipts[n] for n in range(len(reports))]


def _fill_in_claims(database: Database, outcomes: list[Outcome]) -> None:
    """Fill in the claim's fields for telemetry and encryption, which a lease token lacks."""
    if outcomes:
        read = rows("reported_attempts", ids=[outcome.claim.id for outcome in outcomes])
        found = {row[0]: row[1:] for row in database.run(read, timeout=BACKGROUND_TIMEOUT)}
        for outcome in outcomes:
            claim = outcome.claim
            if row := found.get(claim.id):
                claim.task, claim.queue, claim.tenant, claim.attempt, claim.run_at, claim.claimed_at = row[:6]
                now, claim.parent_id, claim.meta = row[6:]
                outcome.seconds = max(now - claim.claimed_at, SHORTEST_ATTEMPT)


def _advance(database: Database, statuses: list[JobStatus]) -> None:
    """Advance workflows before answering, as clients expect. If this fails, `child_ended` hints do it."""
    parents = {str(each.parent_id) for each in statuses if each.parent_id and each.state in FINAL_STATES}
    with suppress_and_log("advancing a workflow"):
        advance_once_unlocked(database, graphs.follow_endings, parents)


async def until_unlocked(
    apply: Callable[[list[Report]], Awaitable[list[Receipt]]], reports: list[Report]
) -> list[Receipt]:
    receipts, deadline = await apply(reports), time.monotonic() + BACKGROUND_TIMEOUT
    while busy := [n for n, receipt in enumerate(receipts) if receipt.busy]:
        if time.monotonic() > deadline:
            raise DatabaseUnavailable(f"job {reports[busy[0]].job_id} stayed locked by another transaction")
        await asyncio.sleep(BUSY_PAUSE)
        for n, receipt in zip(busy, await apply([reports[n] for n in busy]), strict=True):
            receipts[n] = receipt
    return receipts
