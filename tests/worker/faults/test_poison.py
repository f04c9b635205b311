"""Whatever one job or workflow holds, the work that all share goes on."""

import asyncio

import pytest

import oarlock
from oarlock import JobFailed, Limit, Retry, Workflow
from oarlock.store.database import hints
from tests.support.helpers import advance_clock, drain, sql


def test_a_hint_that_cannot_be_handled_is_put_off_and_holds_up_no_other(app, caplog):
    job = app.task(name="task", group="g")(lambda: "ran").enqueue()
    app._database.run(hints.leave(("lease", "not a number")))
    drain(app)
    assert job.result(0) == "ran"
    assert sql(app, "select subject from {hint} where at > {now}") == [("not a number",)]
    assert "Cannot act on the lease hint" in caplog.text


def test_a_rate_of_any_period_can_be_claimed(app):
    job = app.task(name="task", limits=[Limit("l", rate=1, per=1e-300)])(lambda: "ran").enqueue()
    drain(app)
    assert job.result(0) == "ran"


def test_a_queues_default_timeout_is_a_deadline_for_workflows(app):
    app.queues.configure("oarlock.workflows", timeout=60)
    app.task(name="task")(lambda: None)
    flow = Workflow("late")
    flow.add("step", app.bind("unknown"))
    job = app.start(flow)
    advance_clock(app, 61)
    drain(app)
    with pytest.raises(JobFailed, match="timed out"):
        job.result(0)


def test_a_fan_out_that_would_expand_to_gigabytes_fails(app):
    task = app.task(name="task")(lambda item, blob: None)
    flow = Workflow("wide")
    flow.map("step", task, over=list(range(10_000)), args={"blob": "x" * 200_000})
    with pytest.raises(JobFailed, match="would take over"):
        app.start(flow).result(0)


def test_a_replayed_job_of_a_wide_fan_out_keeps_its_context(app):
    @app.task(retry=Retry(attempts=1))
    def task(item: int):
        if item == 0 and oarlock.current().id not in replays:
            raise ValueError
        return len(oarlock.current().context["first"])

    replays = []
    flow = Workflow("wide")
    first = flow.add("first", app.task(name="first")(lambda: "x" * 100_000).bind())
    flow.map("step", task, over=[0, 1, 2], after=[first], on_failure="continue")
    app.start(flow)
    drain(app)
    app.jobs.replay(task=task.name)
    replays += [job.id for job in app.jobs.list(state="ready")]
    drain(app)
    assert [app.job(job_id).result for job_id in replays] == [100_000]


def test_a_replaced_job_does_not_replay_the_steps_of_its_old_arguments(app):
    @app.task(key="k", on_conflict="replace")
    def render(version: int) -> int:
        rendered = oarlock.current().step("render", lambda: version)
        if version == 1:
            raise ValueError
        return rendered

    render.using(retry=Retry(delay=3600)).enqueue(1)
    drain(app)
    job = render.enqueue(2)
    drain(app)
    assert (job.created, job.result(0)) == (False, 2)


def test_two_waits_at_once_fail_the_job_rather_than_lose_a_timer(app):
    @app.task
    async def task():
        job = oarlock.current()
        await asyncio.gather(job.await_for("a"), job.await_for("b", timeout=5))

    job = task.enqueue()
    drain(app)
    with pytest.raises(JobFailed, match="only one sleep"):
        job.result(0)
