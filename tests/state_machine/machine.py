"""The things that can happen, each done to Oarlock and to the reference model.

No rule has a precondition. One that needs a job takes a number, and counts that far among those it
could act on, so what is drawn never depends on a choice that the database made.
"""

import itertools
import json
import sys
from contextlib import suppress

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, rule

from oarlock import ClaimLost, DatabaseUnavailable, Workflow
from oarlock.client import enqueue
from oarlock.store.flow import limits
from oarlock.store.jobs import leases, outcomes
from oarlock.store.workflows import checkpoints
from tests.state_machine import requests
from tests.state_machine.engine import LEASE_PERIOD
from tests.state_machine.pair import ERROR, Pair
from tests.state_machine.reference import WEEK
from tests.store.jobs.sql_producer import cancel_by_sql, enqueue_by_sql

# In seconds on the database's clock: the longest that a runnable job may stay out of a worker's sight.
PATIENCE = 0.5
ROUNDS = 16
WRITES = ["progress", "checkpoint", "complete", "outcome"]

picks = st.integers(0, 30)
several = st.lists(picks, min_size=1, max_size=3)
endings = st.sampled_from(["complete", "error", "fail", "snooze", "release", "hand back", "crash alone"])
workers = st.integers(0, 2)


def chosen(among, numbers):
    return list({id(each): each for each in (among[-1 - n % len(among)] for n in numbers if among)}.values())


class Machine(Pair):
    has_been_crowded = False

    # Producers

    @initialize(batch=st.lists(requests.requests, min_size=3, max_size=6))
    def begin_with(self, batch):
        self.enqueue(batch)

    @rule(batch=st.lists(requests.requests, min_size=1, max_size=4))
    def enqueue(self, batch):
        batch = [self.with_args(request) for request in batch]
        placed = [(job.id, job.created) for job in self.app.enqueue_many(map(self.bind, batch))]
        self.expect(batch, placed)

    @rule(request=requests.requests)
    def enqueue_by_sql(self, request):
        request = self.with_args(request)
        self.expect([request | {"by_sql": True}], [enqueue_by_sql(self.app, request)])

    @rule(request=requests.keyed)
    def enqueue_with_a_key(self, request):
        self.enqueue([request])

    @rule(request=requests.unkeyed, gap=st.sampled_from([20, 45, 60]))
    def trickle_under_a_rate(self, request, gap):
        """A new job opens its lane before the rate's timer does."""
        for _ in range(3):
            self.enqueue([request | {"limits": [requests.RATE]}])
            self.claim_all_that_can_run(0, 2)
            self.pass_time(gap)

    @rule(kinds=st.lists(requests.unkeyed, min_size=1, max_size=2))
    def enqueue_a_crowd(self, kinds):
        """Large claims and large batches of outcomes take ways of their own."""
        if len(self.model.jobs) < 40:
            self.enqueue((kinds * 20)[:20])

    @rule(group=st.sampled_from([{}, {"group": "g"}]))
    def fill_and_free_a_wide_limit(self, group):
        if len(self.model.jobs) < 40:
            self.enqueue([{"task": "first", "limits": [requests.WIDE], "retention": 30} | group] * 20)
            self.work(["complete"], None)
            self.claim_all_that_can_run(0, 300)

    @rule(kinds=st.lists(requests.unkeyed, min_size=1, max_size=3), count=st.sampled_from([5, 40, 300]))
    def serve_hundreds_of_lanes(self, kinds, count):
        """More lanes than a claim looks at are taken by groups in turn. Three workers share them."""
        if len(self.model.jobs) > 40 or self.has_been_crowded:
            return
        self.has_been_crowded = True
        self.enqueue([requests.in_own_lane(kinds[n % len(kinds)], n % 200) for n in range(240)])
        for worker in range(3):
            self.claim(worker, count, looks_first=True)
        self.work(["complete", "complete", "hand back"], None)
        self.work(["complete"], None)
        self.delete_all(lambda job: job.request.get("group", "").startswith("own"))

    @rule(graph=requests.graphs)
    def start_a_workflow(self, graph):
        steps = {name: (after, self.with_args(request)) for name, (after, request) in graph.items()}
        flow = Workflow("flow")
        for name, (after, request) in steps.items():
            flow.add(name, self.bind(request), after=after)
        self.model.start_workflow(self.app.start(flow).id, steps)

    @rule(graph=requests.graphs)
    def leave_a_workflow_half_done_for_a_week(self, graph):
        self.start_a_workflow(graph)
        self.work(["complete"], None)
        self.expire_and_prune(WEEK)

    # Workers

    @rule()
    def catch_up(self):
        self.engine.catch_up()
        self.model.catch_up()
        self.follow_broken_deadlocks()
        assert self.engine.run(limits.miscounts()) == {}
        for job_id, info in self.compare().items():
            job = self.model.jobs[job_id]
            if job.state == "waiting":
                allowed = {
                    "time": [("scheduled", None)],
                    None: [("ready", None), *(("blocked", f"limit:{name}") for _, name in job.limits)],
                }.get(waits_for := self.model.waits_for(job), [("blocked", waits_for)])
                assert (info.state, info.blocked_on) in allowed, info

    @rule(worker=workers, count=st.sampled_from([1, 2, 5, 300]), looks_first=st.booleans())
    def claim(self, worker, count, looks_first):
        self.catch_up()
        self.take(self.workers[worker], count, looks_first)

    @rule(worker=workers, count=st.sampled_from([2, 300]))
    def claim_all_that_can_run(self, worker, count):
        worker, idle = self.workers[worker], 0
        self.catch_up()
        while left := [job.id for job in self.model.runnable() if worker.may_take(job)]:
            assert idle < ROUNDS, f"jobs {left} could run, but an idle worker does not find them"
            idle = 0 if self.take(worker, count, looks_first=False) else idle + 1
            if idle:
                self.pass_time(PATIENCE / ROUNDS)
            self.catch_up()
        self.take(worker, count, looks_first=False)

    @rule(numbers=several, hows=st.lists(endings, min_size=1, max_size=3))
    def finish(self, numbers, hows):
        self.report(
            [(each, how, 15) for each, how in zip(chosen(self.held(), numbers), itertools.cycle(hows))]
        )

    @rule(how=st.sampled_from(["complete", "complete", "error", "fail"]), late=st.lists(picks, max_size=2))
    def finish_all(self, how, late):
        """`late` adds the outcomes of attempts that are over."""
        over = [attempt for attempt in self.attempts if not self.model.held_by(attempt)]
        # A batch never has two outcomes for one job.
        batch = {attempt.claim.id: attempt for attempt in chosen(over, late) + self.held()}
        self.report([(attempt, how, next(self.numbers)) for attempt in batch.values()])

    @rule(number=picks, what=st.sampled_from(WRITES), how=endings)
    def write(self, number, what, how):
        """Any attempt may try, however long ago it lost its job."""
        for attempt in chosen(self.attempts, [number]):
            self.write_as(attempt, what, how)

    @rule(worker=workers, number=picks, how=endings)
    def write_after_being_overtaken(self, worker, number, how):
        self.claim(worker, 5, looks_first=True)
        old = [job.holder for job in self.model.where(lambda job: job.lease is self.workers[worker].lease)]
        self.lose_a_lease(worker, claims_late=False)
        self.claim_all_that_can_run(0, 300)
        for attempt, what in itertools.product(chosen(old, [number]), WRITES):
            self.write_as(attempt, what, how)

    def write_as(self, attempt, what, how):
        job, value = self.model.held_by(attempt), next(self.numbers)
        op = {
            "progress": outcomes.save_progress(attempt.claim, str(value)),
            "checkpoint": checkpoints.save(attempt.claim, "step", checkpoints.Checkpoint("step", "1")),
            "complete": outcomes.complete_now(attempt.claim, str(value)),
        }.get(what)
        if op is None:
            self.report([(attempt, how, value)])
        elif job is None or job.cancelling:
            with pytest.raises(ClaimLost):
                self.engine.run(op)
        else:
            self.engine.run(op)
            if what == "progress":
                job.progress = value
            elif what == "complete":
                self.model.finish(job, "complete", value)
            else:
                job.lone_crashes = 0

    @rule(hows=st.lists(endings, min_size=1, max_size=3), meanwhile=st.none() | requests.keyed)
    def work(self, hows, meanwhile):
        """A whole round in one step, so that short histories get somewhere."""
        self.claim_all_that_can_run(0, 300)
        if meanwhile:
            self.enqueue([meanwhile])
        self.report([(each, how, 15) for each, how in zip(self.held(), itertools.cycle(hows))])

    @rule(number=picks, request=requests.unkeyed, suspends=st.booleans())
    def spawn(self, number, request, suspends):
        for parent in chosen(self.model.where(lambda job: job.holder and not job.cancelling), [number]):
            request, claim = self.with_args(request), parent.holder.claim
            call = self.bind(request)
            name = str(request["args"])
            saved = self.engine.run(enqueue.spawn(self.engine.app, claim, name, call, lambda same: same, 1))
            child, _ = json.loads(saved.value)
            self.model.spawn(parent, request, child)
            if suspends:
                self.engine.run(checkpoints.gather(claim, [child], "gather", 1))
                self.report([(parent.holder, "gather", child)])

    @rule(request=requests.in_a_line, child=st.sampled_from([{}, {"limits": [requests.LINE]}]))
    def gather_from_a_line(self, request, child):
        self.enqueue([request])
        self.claim_all_that_can_run(0, 300)
        self.spawn(0, {"task": "first"} | child, suspends=True)

    @rule(request=requests.in_a_line)
    def retry_behind_a_suspended_job_with_the_same_key(self, request):
        request = request | {"key": f"own {next(self.numbers)}"}
        self.enqueue([request])
        self.cancel([0])
        self.gather_from_a_line(request, {})
        self.retry([0])

    @rule(worker=workers, claims_late=st.booleans())
    def lose_a_lease(self, worker, claims_late):
        lost = self.workers[worker]
        self.pass_time(LEASE_PERIOD + 1)
        self.engine.run(leases.renew([other.lease_id for other in self.workers if other is not lost]))
        self.engine.reap(self.model.now)
        lost.lease.alive = False
        if claims_late:
            self.catch_up()
            with suppress(DatabaseUnavailable):
                assert not lost.claimer.claim(lost.lease_id, 5)
        lost.start(self.engine)

    @rule(worker=workers, dies=st.booleans())
    def stop_a_worker(self, worker, dies):
        stopped = self.workers[worker]
        self.engine.run(leases.close(stopped.lease_id, death=ERROR if dies else None))
        for job in self.model.where(lambda job: job.lease is stopped.lease):
            self.model.finish(job, "crash" if dies else "release")
        stopped.start(self.engine)

    # Time

    @rule(seconds=st.sampled_from([1, 5, 10, 20, 50, 100, 103, WEEK]))
    def jump(self, seconds):
        self.pass_time(seconds)

    @rule(after=st.sampled_from([0, 30, 60, WEEK]))
    def expire_and_prune(self, after):
        self.pass_time(after)
        self.engine.expire()
        self.model.expire()
        self.catch_up()
        self.engine.prune()
        self.model.prune()

    # Operators

    def operate(self, call, numbers, test, **arguments):
        jobs = chosen(self.model.where(test), numbers)
        return jobs, call(ids=[job.id for job in jobs], **arguments)

    @rule(numbers=several)
    def cancel(self, numbers):
        jobs, count = self.operate(self.app.jobs.cancel, numbers, lambda job: job.live)
        assert count == len(jobs)
        for job in jobs:
            self.model.cancel(job)

    @rule(number=picks)
    def cancel_by_sql(self, number):
        for job in chosen(self.model.where(lambda job: job.live), [number]):
            which = {"key": job.key, "tenant": job.tenant} if job.key else {"id": job.id}
            cancel_by_sql(self.app, **which)
            self.model.mark_cancelled(which)

    @rule(numbers=several)
    def delete(self, numbers):
        jobs = chosen(self.model.where(lambda job: True), numbers)
        self.delete_all(lambda job: job in jobs)

    def delete_all(self, test):
        jobs = self.model.where(test)
        idle = [job for job in jobs if job.state != "running"]
        assert self.app.jobs.delete(ids=[job.id for job in jobs]) == len(idle)
        for job in idle:
            self.model.delete(job)

    @rule(numbers=several)
    def retry(self, numbers):
        jobs, count = self.operate(
            self.app.jobs.retry, numbers, lambda job: job.state in ("failed", "cancelled") and not job.steps
        )
        assert count == self.model.retry([job for job in jobs if not job.replayed])

    @rule(numbers=several)
    def replay(self, numbers):
        jobs, count = self.operate(
            self.app.jobs.replay, numbers, lambda job: job.state == "failed" and not job.steps
        )
        fresh = [job for job in jobs if not job.replayed]
        assert count == len(fresh)
        for job in fresh:
            self.model.replay(job)

    @rule(numbers=several, priority=st.sampled_from([None, -1, 1]), delay=st.sampled_from([0, 30]))
    def update(self, numbers, priority, delay):
        jobs, count = self.operate(
            self.app.jobs.update, numbers, lambda job: job.live, priority=priority, delay=delay
        )
        waiting = [job for job in jobs if not job.underway]
        assert count == len(waiting)
        for job in waiting:
            job.priority, job.run_at = priority or job.priority, self.model.now + delay

    @rule(whose=st.sampled_from([("default", "acme"), ("other", None), ("default", None)]))
    def pause_or_resume(self, whose):
        if self.model.paused:
            assert self.app.queues.resume(*self.model.paused.pop())
        else:
            assert self.app.queues.pause(*whose)
            self.model.paused.add(whose)

    @rule(name=st.sampled_from(["one", "two", "rate"]), concurrency=st.sampled_from([None, 1, 3]))
    def override_a_limit(self, name, concurrency):
        if concurrency:
            self.app.limits.set(name, concurrency=concurrency)
            self.model.overrides[None, name] = {"concurrency": concurrency}
        else:
            assert self.app.limits.reset(name) == bool(self.model.overrides.pop((None, name), None))

    @invariant()
    def jobs_are_as_the_model_says(self):
        self.compare()

    def teardown(self):
        if sys.exception() is None:
            self.run_to_the_end()
            self.leave_nothing_behind()

    def run_to_the_end(self):
        """All work ends, given workers whose jobs succeed and an operator who clears failed jobs away."""
        while self.model.paused:
            self.pause_or_resume(None)
        idle = 0
        while live := [job.id for job in self.model.where(lambda job: job.live)]:
            assert idle < 3, f"jobs {live} never end"
            self.delete_all(lambda job: job.state == "failed" and job.limits)
            self.pass_time(200)
            self.claim_all_that_can_run(0, 300)
            idle = 0 if self.held() else idle + 1
            self.finish_all("complete", [])
            self.catch_up()

    def leave_nothing_behind(self):
        for _, name in self.model.overrides:
            self.app.limits.reset(name)
        self.app.jobs.delete(state=["scheduled", "ready", "blocked", "completed", "failed", "cancelled"])
        worker = self.workers[0]
        for _ in range(ROUNDS):
            self.pass_time(200)
            self.engine.catch_up()
            self.engine.run(limits.forget_idle())
            assert not worker.claimer.claim(worker.lease_id, 300)
            if (in_use := self.engine.tables_in_use()) == {"lease"}:
                return
        left = {table: self.engine.rows(table) for table in in_use - {"lease"}}
        raise AssertionError(f"rows outlive their jobs: {left}")
