"""Oarlock and the reference model side by side: what both are told, and how they are compared."""

import itertools
import json
from typing import NamedTuple

from hypothesis.stateful import RuleBasedStateMachine

from oarlock.model.claims import UNSTARTED, Failure, Outcome, Scope
from oarlock.model.json_options import from_plain
from oarlock.store.fetching.claimer import Claimer
from tests.state_machine.engine import EPOCH, Engine
from tests.state_machine.reference import Lease, Model

ERROR = Failure("Error", "on purpose")


class Worker:
    def __init__(self, engine, scope, remote=False):
        self.scope, self.remote = scope, remote
        self.claimer = Claimer(engine.app._database, scope)
        self.start(engine)

    def start(self, engine):
        self.lease_id, self.lease = engine.open_lease(self.remote), Lease(self.remote)

    def may_take(self, job):
        return (
            job.queue in (self.scope.queues or [job.queue])
            and job.task in (self.scope.tasks or [job.task])
            and self.scope.except_labels.isdisjoint(job.request.get("labels", ()))
        )


class Attempt(NamedTuple):
    claim: object
    lease_id: int


def outcome_of(attempt, how, value):
    fields = {
        "complete": {"kind": "completed", "result": json.dumps(value)},
        "error": {"kind": "error", "failure": ERROR},
        "fail": {"kind": "failed", "failure": ERROR, "reason": "permanent"},
        "expire": {"kind": "failed", "failure": ERROR, "reason": "expired"},
        "snooze": {"kind": "snoozed", "delay": value},
        "release": {"kind": "released"},
        "hand back": {"kind": "released", "reason": UNSTARTED},
        "crash alone": {"kind": "crashed", "failure": ERROR, "reason": "alone"},
        "gather": {"kind": "suspended", "reason": "children"},
    }
    return Outcome(attempt.claim, **fields[how])


def origin_of(info):
    if source := info.meta.get("dead_letter_of"):
        return source, "copy"
    if source := info.meta.get("replay_of"):
        return source, "replay"
    return info.parent_id, info.meta.get("workflow_step")


def stream_of(job):
    """Jobs of one stream start in an exact order. Between streams there are turns."""
    flow = [job.request.get(option) for option in ("limits", "group", "weight", "labels")]
    return job.queue, job.task, job.tenant, flow, any(flow) and job.request.get("by_sql", False)


class Pair(RuleBasedStateMachine):
    def __init__(self, engine: Engine):
        super().__init__()
        engine.reset()
        self.engine, self.app = engine, engine.app
        self.model = Model(EPOCH, self.identify)
        picky = Scope(frozenset(["default"]), frozenset(["first"]), except_labels=frozenset(["slow"]))
        self.workers = [Worker(engine, Scope()), Worker(engine, picky), Worker(engine, Scope(), remote=True)]
        self.attempts = []
        self.numbers = itertools.count(1)
        self.newest_id = 0

    def identify(self, origin):
        new = [info for info in self.engine.jobs().values() if info.id not in self.model.jobs]
        found = [info.id for info in new if origin_of(info) == origin]
        assert len(found) == 1, f"expected one new job for {origin}, and found {found}"
        return found[0]

    def with_args(self, request):
        return request | {"args": {"items": [next(self.numbers)]}}

    def bind(self, request):
        options = {name: value for name, value in request.items() if name not in ("task", "args")}
        return self.app.bind(request["task"], request["args"], **from_plain(options))

    def pass_time(self, seconds):
        self.model.now += seconds
        self.engine.set_clock(self.model.now)

    def held(self):
        return [job.holder for job in self.model.where(lambda job: job.holder)]

    def expect(self, batch, placed):
        for request, (job_id, created) in zip(batch, placed, strict=True):
            assert (job_id, created) == self.model.enqueue(request, job_id)
            if created:
                assert job_id > self.newest_id
                self.newest_id = job_id

    def take(self, worker, count, looks_first):
        if looks_first:
            worker.claimer.scanner.scan()
        claims = worker.claimer.claim(worker.lease_id, count)
        assert len(claims) <= count
        jobs = [self.model.jobs[claim.id] for claim in claims]
        for claim, job in zip(claims, jobs, strict=True):
            assert worker.may_take(job), job
            self.attempts.append(Attempt(claim, worker.lease_id))
            self.model.start(job, self.attempts[-1], worker.lease)
            assert (claim.task, claim.queue, claim.tenant or None) == (job.task, job.queue, job.tenant)
            assert (claim.attempt, claim.crashes, claim.expires_at) == (
                job.attempts,
                job.crashes,
                job.expires_at,
            )
            assert json.loads(claim.args)["items"] == job.args["items"]
        if looks_first:
            self.check_order(jobs, [job for job in self.model.runnable() if worker.may_take(job)])
        self.report([(job.holder, "expire", None) for job in jobs if self.model.has_expired(job)])
        return jobs

    def check_order(self, taken, left):
        for job, passed in itertools.product(taken, left):
            if stream_of(job) == stream_of(passed):
                assert (-job.priority, job.run_at, job.id) < (-passed.priority, passed.run_at, passed.id)
            elif not any(limit.get("ordered") for limit in job.limits.values()):
                assert job.priority >= passed.priority, f"job {job.id} went before job {passed.id}"

    def report(self, reports):
        if not reports:
            return
        verdicts = self.engine.save(reports[0][0].lease_id, [outcome_of(*each) for each in reports])
        for (attempt, how, value), verdict in zip(reports, verdicts, strict=True):
            job = self.model.held_by(attempt)
            assert (verdict == "stale") == (job is None), (attempt, verdict)
            if job:
                self.model.finish(job, how, value)

    def follow_broken_deadlocks(self):
        while True:
            failed = {info.id for info in self.app.jobs.list(state="failed") if info.reason == "deadlock"}
            placed = self.engine.jobs_in_lines()
            for job in self.model.where(lambda job: job.state == "waiting"):
                is_ordered = any(limit.get("ordered") for limit in job.limits.values())
                if job.id in failed:
                    self.model.fail_as_deadlocked(job)
                    break
                if (
                    is_ordered
                    and job.id not in placed
                    and not job.stands_aside
                    and self.model.is_deadlocked(job)
                ):
                    self.model.stand_aside(job)
                    break
            else:
                return
            self.model.catch_up()

    def compare(self):
        found = self.engine.jobs()
        assert sorted(found) == sorted(self.model.jobs)
        for job_id, info in found.items():
            job = self.model.jobs[job_id]
            seen = {"state": "waiting" if info.state in ("scheduled", "ready", "blocked") else info.state}
            if not job.steps:
                names = ["task", "queue", "tenant", "key", "priority", "cancelling", "result", "progress"]
                names += ["attempts", "crashes"] if job.state != "cancelled" else []
                names += ["reason"] if job.reason else []
                seen |= {name: getattr(info, name) for name in names}
                seen |= {"args": {"items": info.args["items"]}, "run_at": info.run_at.timestamp()}
            assert seen == {name: getattr(job, name) for name in seen}, f"job {job_id}"
        return found
