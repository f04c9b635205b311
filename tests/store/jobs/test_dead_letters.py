"""Why jobs fail, and the ways back: retry, replay and redrive."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import oarlock
from oarlock import Fail, InvalidJob, Limit, Retry, Workflow
from oarlock.model.claims import Scope
from oarlock.store.fetching.claimer import Claimer
from oarlock.store.jobs import controls, remote_leases
from oarlock.store.jobs.selection import Selection
from tests.support.helpers import advance_clock, drain, sql


@pytest.fixture
def flaky(app):
    """Fails for good while its argument is in `flaky.broken`."""

    @app.task(name="flaky")
    def flaky(n: int):
        if n in flaky.broken:
            raise Fail("broken")
        flaky.ran.append(n)

    flaky.broken, flaky.ran = {0, 1, 2}, []
    return flaky


def test_each_dead_letter_has_its_reason(app, flaky):
    always = app.task(name="always", retry=Retry(attempts=1))(lambda: 1 / 0)
    expired = flaky.using(expires=1).enqueue(9)
    jobs = [always.enqueue(), flaky.enqueue(0), expired, app.enqueue("gone")]
    advance_clock(app, 5)
    drain(app)
    assert jobs[3].info().state == "ready"
    assert app.jobs.fail_unknown(task="gone", dry_run=True) == app.jobs.fail_unknown(task="gone") == 1
    assert [job.info().reason for job in jobs] == ["exhausted", "permanent", "expired", "unknown_task"]


async def test_a_task_that_a_live_worker_declares_is_not_unknown(app, flaky):
    job = flaky.using(delay=60).enqueue(9)
    async with app.worker():
        with pytest.raises(InvalidJob, match="declares it"):
            await app.jobs.afail_unknown(task="flaky")
    with pytest.raises(InvalidJob, match="give the task"):
        await app.jobs.afail_unknown(queue="default")
    assert job.info().state == "scheduled"


def test_a_replay_is_a_new_job_and_happens_once(app, flaky):
    options = {"queue": "q", "priority": 4, "tenant": "acme", "timeout": 9, "labels": ["x"], "key": "k"}
    job = flaky.using(**options).enqueue(0)
    drain(app)
    flaky.broken.clear()
    assert app.jobs.replay(ids=[job.id], dry_run=True) == app.jobs.count(replayed=False) == 1
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(lambda _: app.jobs.replay(ids=[job.id]), range(4))) == 1
    assert not job.retry()

    [old] = app.jobs.list(replayed=True)
    new = app.job(old.replay_id)
    assert (old.id, old.state, old.meta) == (job.id, "failed", {})
    assert old.replayed_at >= old.finished_at
    assert (new.queue, new.priority, new.tenant, new.timeout, new.labels) == ("q", 4, "acme", 9, ["x"])
    assert (new.key, new.attempts, new.meta) == (None, 0, {"replay_of": job.id})
    drain(app)
    assert flaky.ran == [0]


def test_a_replay_frees_the_line_and_joins_its_end(app, flaky):
    in_line = flaky.using(limits=[Limit("line", ordered=True)])
    app.enqueue_many([in_line.bind(0), in_line.bind(5)])
    drain(app)
    assert flaky.ran == []
    flaky.broken.clear()
    app.jobs.replay(task="flaky")
    drain(app)
    assert flaky.ran == [5, 0]


def test_redrive_moves_copies_back_and_runs_nothing_twice(app, flaky):
    task = flaky.using(queue="q", dead_letter="dead", timeout=9)
    kept, deleted, retried = (task.enqueue(n) for n in range(3))
    app.enqueue("stranger", queue="dead")
    drain(app)
    copies = app.jobs.list(queue="dead", task="flaky")
    assert {copy.meta["dead_letter_of"] for copy in copies} == {kept.id, deleted.id, retried.id}
    flaky.broken.clear()
    app.jobs.delete(ids=[deleted.id])
    retried.retry()

    assert app.jobs.redrive(queue="dead", dry_run=True) == 2
    assert app.jobs.count(queue="dead", state="ready") == 3
    assert (app.jobs.redrive(queue="dead"), app.jobs.redrive(queue="dead")) == (2, 0)
    assert app.jobs.count(reason="redriven") == 2
    assert app.job(kept.info().replay_id).timeout == 9
    drain(app, queues=["q"])
    assert sorted(flaky.ran) == [0, 1, 2]


def test_replay_and_redrive_take_another_queue(app, flaky):
    app.queues.configure("default", dead_letter="dead")
    first, second = flaky.enqueue(0), flaky.enqueue(1)
    drain(app, queues=["default"])
    assert app.jobs.replay(ids=[first.id], to="a") == app.jobs.redrive(queue="dead", to="b") == 1
    assert [app.job(job.info().replay_id).queue for job in (first, second)] == ["a", "b"]


def test_only_a_worker_that_names_the_queue_runs_its_copies(app, flaky):
    flaky.using(dead_letter="dead").enqueue(0)
    flaky.using(queue="dead").enqueue(9)
    drain(app)
    [copy] = app.jobs.list(label="oarlock.dead_letter")
    assert (copy.queue, copy.state, copy.attempts, flaky.ran) == ("dead", "ready", 0, [9])
    drain(app, queues=["dead"])
    assert (app.job(copy.id).state, app.jobs.count()) == ("failed", 3)

    flaky.broken.clear()
    app.jobs.replay(ids=[copy.id], to="default")
    drain(app)
    assert flaky.ran == [9, 0]


def test_the_copies_of_a_wide_fan_out_keep_its_context(app):
    seen = []

    @app.task(dead_letter="dead")
    def item(n: int):
        seen.append((oarlock.current().queue, oarlock.current().context))
        if oarlock.current().queue == "default":
            raise Fail

    context = {"large": "x" * 100_000}
    flow = Workflow("wide", context=context)
    flow.map("items", item, over=range(3), on_failure="continue")
    app.start(flow)
    drain(app)
    first, second, third = reversed(app.jobs.list(queue="dead"))
    assert first.args.keys() == {"n", "_index"}

    [(lease,)] = sql(app, "open_lease", kind="remote", period=3600, about=None)
    [leased] = Claimer(app._database, Scope(frozenset(["dead"]))).claim(lease, 1)
    app._database.run(remote_leases.details([leased]))
    assert json.loads(leased.args)["_context"] == context

    waiting = second if leased.id == first.id else first
    app.jobs.delete(ids=[waiting.meta["dead_letter_of"]])
    assert app.jobs.redrive(ids=[waiting.id], to="again") == 1
    app.jobs.cancel(ids=[leased.id])
    drain(app, queues=["dead", "again"])
    assert sorted(seen[3:]) == [("again", context), ("dead", context)]
    assert app.job(third.id).state == "completed"


@pytest.mark.parametrize("action", ["retry", "replay"])
def test_a_copy_cannot_run_work_that_has_been_redone(app, flaky, action):
    job = flaky.using(queue="q", dead_letter="dead").enqueue(0)
    drain(app)
    [copy] = app.jobs.list(queue="dead")
    flaky.broken.clear()
    assert getattr(app.jobs, action)(ids=[job.id]) == 1
    drain(app)
    app.jobs.delete(ids=[job.id])
    assert app.jobs.redrive(queue="dead") == 0
    drain(app, queues=["q", "dead"])
    assert (flaky.ran, app.job(copy.id).reason) == ([0], "superseded")


def test_a_retried_workflow_takes_over_from_its_failed_jobs(app, flaky):
    inner = Workflow("inner")
    inner.add("deep", flaky.using(limits=[Limit("line", ordered=True)]).bind(1))
    flow = Workflow("outer")
    flow.map("items", flaky.using(dead_letter="dead"), over=[0, 7], on_failure="continue")
    flow.add("inner", inner, on_failure="continue")
    workflow = app.start(flow)
    drain(app)
    old = [job.id for job in app.jobs.list(state="failed") if job.id != workflow.id]
    flaky.broken.clear()
    assert app.workflows.retry(workflow.id)
    drain(app)
    assert workflow.info().state == "completed"
    assert [app.job(job_id).replay_id for job_id in old] == [workflow.id] * 3
    assert app.jobs.retry(state="failed") == app.jobs.replay(state="failed") == 0
    assert app.jobs.count(queue="dead", state="ready") == 0
    assert sum(queue.failed - queue.replayed for queue in app.queues.list()) == 0


def test_a_retry_says_why_it_left_a_job_failed(app, flaky):
    keyed, replayed, free = flaky.using(key="k", retention=0).enqueue(0), flaky.enqueue(1), flaky.enqueue(2)
    drain(app)
    newer = flaky.using(key="k").enqueue(9)
    app.jobs.replay(ids=[replayed.id])
    assert app.jobs.retry(task="flaky") == 1
    assert (keyed.info().state, free.info().state) == ("failed", "ready")
    assert app.jobs.retry_obstacles(task="flaky") == {
        keyed.id: f"job {newer.id} is waiting with the same key",
        replayed.id: f"job {replayed.info().replay_id} has taken over its work",
    }


def test_running_a_scheduled_job_now_does_not_revive_it_if_it_is_cancelled_meanwhile(app):
    job = app.enqueue("later", delay=60)
    retry = controls.retry(Selection({"state": "scheduled"}), [job.id])

    def with_a_cancel_after_its_first_read():
        answer = yield next(retry)
        yield from controls.cancel([job.id])
        try:
            while True:
                answer = yield retry.send(answer)
        except StopIteration as done:
            return done.value

    assert app._database.run(with_a_cancel_after_its_first_read()) == ([], [])
    assert job.info().state == "cancelled"
