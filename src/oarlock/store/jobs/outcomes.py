"""Applying the outcomes of attempts. Every one is fenced by its claim number."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from oarlock.model import job_meta
from oarlock.model.claims import MAX_CRASHES, MAX_LONE_CRASHES, UNSTARTED, Claim, Failure, Outcome
from oarlock.model.errors import ClaimLost, DatabaseLocked, InvalidJob
from oarlock.model.limits import Pause
from oarlock.model.retry import load_retry
from oarlock.model.secrets.encryption import Keyring
from oarlock.store.database import hints
from oarlock.store.database.database import BACKGROUND_TIMEOUT, Database
from oarlock.store.database.operation import Op, cipher_of, dialect, for_each, notify, now, query
from oarlock.store.flow import lanes, limits, pauses, step_limits
from oarlock.store.jobs import deploys, event_feed, finalize, keys
from oarlock.store.jobs.finalize import Ending, Locked

_SPEND_NO_ATTEMPT = ("snoozed", "suspended", "released", "crashed")


class Verdict(NamedTuple):
    """What became of an outcome: the job's new state, "stale" if refused, or "busy" if it must be resent."""

    state: str
    reason: str | None = None
    # How long until it runs again.
    delay: float | None = None


STALE = Verdict("stale")
BUSY = Verdict("busy")
COMPLETED = Verdict("completed")


def save(database: Database, outcomes: Sequence[Outcome]) -> Iterator[tuple[list[Outcome], list[Verdict]]]:
    """Save outcomes, of which no two are for one job. Yields those of each commit, with their verdicts."""
    rest = list(outcomes)
    if pausing := [each for each in rest if each.pauses]:
        # Pauses are saved first, or a claim could use a place that another outcome frees before they begin.
        yield pausing, database.run(settle(pausing), timeout=BACKGROUND_TIMEOUT)
        rest = [each for each in rest if not each.pauses]
    if simple := [each for each in rest if each.kind == "completed" and not each.claim.needs_settling]:
        ids: Collection[int] = ()
        with suppress(DatabaseLocked):  # an open transaction has locked a job, which `settle` will skip
            ids = database.run(complete(simple), single=True, timeout=BACKGROUND_TIMEOUT)
        if len(ids) == len(rest):
            rest = []
        else:
            ids = set(ids)
            simple = [each for each in simple if each.claim.id in ids]
            rest = [each for each in rest if each.claim.id not in ids or each.kind != "completed"]
        yield simple, [COMPLETED] * len(simple)
    if rest:
        yield rest, database.run(settle(rest), timeout=BACKGROUND_TIMEOUT)


def complete(outcomes: Sequence[Outcome]) -> Op[list[int]]:
    """Complete jobs and free their keys and limits at once. Gives their ids; the rest need `settle`."""
    database = yield from dialect()
    jobs = [(outcome.claim.id, outcome.claim.number, outcome.result) for outcome in outcomes]
    if database.keyring.ids:
        ciphers = [database.keyring.cipher(outcome.claim.meta) for outcome in outcomes]
        jobs = [(*job[:2], cipher.encrypt_value(job[2])) for job, cipher in zip(jobs, ciphers, strict=True)]
    return (yield from database.archive(jobs, "completed", None, completing=True))


def settle(outcomes: Sequence[Outcome]) -> Op[list[Verdict]]:
    """Apply outcomes of any kind, without waiting for a job that another transaction has locked."""
    locked = yield from finalize.lock({outcome.claim.id for outcome in outcomes})
    elsewhere = set()
    if skipped := [outcome.claim.id for outcome in outcomes if outcome.claim.id not in locked]:
        elsewhere = {
            (i, n) for i, n, lease in (yield query("current_claims", ids=skipped)) if lease is not None
        }
    changes = _Changes((yield from now()), (yield from dialect()).keyring)
    verdicts = []
    for outcome in outcomes:
        claim, job = outcome.claim, locked.get(outcome.claim.id)
        if job is not None and job.claim == claim.number and job.lease is not None:
            if outcome.args:
                yield query("set_arguments", id=claim.id, args=outcome.args)
            if outcome.forget:
                yield query("forget_checkpoints", id=claim.id, names=list(outcome.forget))
            if outcome.misfit:
                yield from deploys.defer_misfit(job, outcome)
            verdicts.append(changes.apply(locked.pop(claim.id), outcome))
        elif (claim.id, claim.number) in elsewhere:
            # Keep the locked job out of `complete`, which would time out on every batch that resends it.
            claim.needs_settling = True
            verdicts.append(BUSY)
        else:
            verdicts.append(STALE)
    yield from changes.write()
    return verdicts


def lock_claimed(claim: Claim, *, or_cancelling: bool = False) -> Op[Locked]:
    """Lock a job for a write by the attempt that holds it, or raise ClaimLost."""
    for row in (yield query("lock_job", id=claim.id)):
        job = Locked(*row)
        if job.claim == claim.number and job.lease is not None and (or_cancelling or not job.cancelling):
            return job
    raise claim_lost(claim)


def claim_lost(claim: Claim) -> ClaimLost:
    return ClaimLost(f"job {claim.id} was cancelled, or is no longer held by this attempt")


def complete_now(claim: Claim, result: str) -> Op[None]:
    yield from finalize.end([Ending((yield from lock_claimed(claim)), "completed", result=result)])


def save_progress(claim: Claim, value: str) -> Op[None]:
    job = yield from lock_claimed(claim)
    yield query("set_progress", id=claim.id, value=(yield from cipher_of(job.meta)).encrypt_value(value))


def report_cost(claim: Claim, limit: str, used: int, counted: int | None) -> Op[None]:
    job = yield from lock_claimed(claim, or_cancelling=True)
    yield from hints.leave(
        *limits.correction_hints(job.tenant, job.flow, job.started_at or 0, limit, used, counted)
    )
    yield from notify("work")


def pause(claim: Claim, asked: Sequence[Pause]) -> Op[None]:
    job = yield from lock_claimed(claim, or_cancelling=True)
    yield from pauses.apply_requests([((job.queue, job.tenant, job.flow), each) for each in asked])


def release_step_limits(claim: Claim) -> Op[None]:
    job = yield from lock_claimed(claim, or_cancelling=True)
    own = step_limits.columns(job.queue, job.task, job.tenant, job.flow, job.meta, None)
    if job.meta != own["meta"]:
        yield query("set_flow", id=job.id, **own)
        yield from hints.leave(*limits.release_hints([(job.tenant, job.flow, None)], keeping=own["flow"]))
        yield from notify("work")


class _Changes:
    def __init__(self, moment: float, keyring: Keyring) -> None:
        self._keyring = keyring
        self._now = moment
        self._endings: list[Ending] = []
        self._recounts: list[dict[str, Any]] = []
        self._notes: list[dict[str, Any]] = []
        self._requeues: list[dict[str, Any]] = []
        self._requeued: list[tuple[Locked, bool]] = []
        self._errors: list[dict[str, Any]] = []
        self._retries: list[event_feed.Change] = []
        self._timers: dict[hints.Hint, float] = {}
        self._pauses: list[tuple[pauses.Place, Pause]] = []
        self._corrections: list[hints.Hint] = []

    def apply(self, held: Locked, outcome: Outcome) -> Verdict:
        failure = outcome.failure
        if stored := self._stored_failure(held, outcome):
            self._errors.append(
                {"job_id": held.id, "claim": held.claim, "attempt": held.attempts}
                | msgspec.structs.asdict(stored)
            )
        self._pauses += [((held.queue, held.tenant, held.flow), pause) for pause in outcome.pauses]
        for limit, used in outcome.costs:
            with suppress(InvalidJob):  # the work is done, so a wrong name must not keep its outcome out
                self._corrections += limits.correction_hints(
                    held.tenant, held.flow, held.started_at or 0, limit, used
                )
        job = _recounted(held, outcome)
        policy = load_retry(job.retry)
        match outcome.kind:
            case _ if job.cancelling:
                if outcome.kind == "completed":
                    self._notes.append({"id": job.id, "meta": job_meta.changed(job.meta, ran_to_end=True)})
                ending = Ending(job, "cancelled", "requested")
            case "completed":
                ending = Ending(job, "completed", result=outcome.result)
            case "failed":
                ending = Ending(job, "failed", outcome.reason, failure=failure)
            case "error" if job.attempts >= policy.attempts:
                ending = Ending(job, "failed", "exhausted", failure=failure)
            case "crashed" if job.lone_crashes >= MAX_LONE_CRASHES or job.crashes >= MAX_CRASHES:
                ending = Ending(job, "failed", "crashed", failure=failure)
            case "error":
                delay = policy._delay_after(job.attempts) if outcome.delay is None else outcome.delay
                return self._requeue(job, outcome, delay)
            case _:
                return self._requeue(job, outcome, outcome.delay)
        self._endings.append(ending._replace(unstarted=_never_began(outcome)))
        if job != held:
            self._recounts.append({"id": job.id, "attempts": job.attempts, "crashes": job.crashes})
        return Verdict(ending.state, ending.reason)

    def _stored_failure(self, job: Locked, outcome: Outcome) -> Failure | None:
        return finalize.encrypted(outcome.failure, self._keyring.cipher(job.meta))

    def _requeue(self, job: Locked, outcome: Outcome, delay: float | None) -> Verdict:
        suspends = outcome.kind == "suspended"
        blocked_on = outcome.reason if suspends else None
        state = "blocked" if blocked_on else "scheduled" if delay else "ready"
        if blocked_on:
            # The signal or ending that it waits for may have come before this suspension was saved.
            self._timers["suspended", str(job.id)] = 0.0
            if delay is not None:
                self._timers["suspension_due", f"{job.id} {job.claim}"] = delay
        if outcome.kind in ("error", "crashed"):
            self._retries.append(event_feed.Change("retried", job, None, outcome.failure, delay or 0.0))
        self._requeued.append((job, _never_began(outcome)))
        columns, failure = job._asdict(), self._stored_failure(job, outcome)
        if outcome.step_limits or (suspends and job.meta and '"step_limits"' in job.meta):
            columns |= step_limits.columns(
                job.queue, job.task, job.tenant, job.flow, job.meta, outcome.step_limits
            )
        if outcome.misfit:
            columns["meta"] = deploys.marked(job.meta, self._now)
        elif outcome.kind == "snoozed" and not outcome.failure:
            columns["meta"] = job_meta.changed(
                job.meta, snoozes=job_meta.read(job.meta).get("snoozes", 0) + 1
            )
        self._requeues.append(
            columns
            | {
                "state": state,
                "blocked_on": blocked_on,
                # With no delay, a job that was interrupted keeps its place in the queue.
                "run_at": job.run_at if delay is None or blocked_on else self._now + delay,
                "suspended": bool(job.suspended or suspends),
                "handed_back": outcome.kind == "released",
                "last_error": failure and str(failure),
            }
        )
        return Verdict(state, blocked_on, delay)

    def write(self) -> Op[None]:
        yield from for_each("record_error", self._errors)
        yield from for_each("set_counts", self._recounts)
        yield from for_each("set_meta", self._notes)
        yield from finalize.end(self._endings)
        if self._requeued:
            yield from for_each("requeue", self._requeues)
            yield from event_feed.record(self._retries)
            yield from lanes.announce([job["id"] for job in self._requeues if job["lane"]])
            freed = finalize.release_hints(self._requeued)
            yield from hints.leave_timed(dict.fromkeys(freed, 0.0) | self._timers)
            # At once, or a job that has a successor could be claimed again before it is superseded.
            yield from keys.put_in_order({subject for kind, subject in freed if kind == "key"})
            yield from notify("work")
        for hint in self._corrections:  # one by one, as `leave` would merge two jobs' equal hints
            yield from hints.leave(hint)
            yield from notify("work")
        if self._pauses:  # last, as it locks limits, and nothing may wait while holding those locks
            yield from pauses.apply_requests(self._pauses)


def _never_began(outcome: Outcome) -> bool:
    return outcome.kind in ("released", "failed") and outcome.reason in (UNSTARTED, "expired")


def _recounted(job: Locked, outcome: Outcome) -> Locked:
    if outcome.kind in _SPEND_NO_ATTEMPT or outcome.reason == "expired":
        job = job._replace(attempts=job.attempts - 1)
    if outcome.kind == "crashed":
        # A job that runs apart still dies with its worker, which some other job may have killed.
        alone = outcome.reason == "alone"
        job = job._replace(crashes=job.crashes + 1, lone_crashes=job.lone_crashes + alone)
    return job
