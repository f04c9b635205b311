import asyncio
import threading

import pytest

import oarlock
from oarlock import App, ConfigurationError, Retry, Workflow
from oarlock.store.jobs import controls
from oarlock.telemetry import events
from tests.support.helpers import advance_clock, drain, eventually


@pytest.fixture
def file_app(sqlite_url):
    app = App(sqlite_url)
    yield app
    app.close()


def test_a_job_s_life_is_told_in_order(app):
    seen, turns = [], iter([ValueError("boom"), oarlock.Snooze(0), None])
    app.on()(seen.append)

    @app.task(name="task", queue="q", tenant="acme", retry=Retry(delay=0), key="k")
    def task():
        if error := next(turns):
            raise error

    job = task.enqueue()
    assert not task.enqueue().created
    drain(app)

    assert {(e.job_id, e.task, e.queue, e.tenant) for e in seen} == {(job.id, "task", "q", "acme")}
    assert [e.attempt for e in seen if e.kind == "started"] == [1, 2, 2]
    told = [e for e in seen if e.kind != "started"]
    assert [(e.kind, e.attempt) for e in told] == [
        ("enqueued", 0),
        ("retrying", 1),
        ("deferred", 2),
        ("completed", 2),
    ]
    assert (told[1].error.type, told[1].error.message, told[1].delay) == ("ValueError", "boom", 0)
    assert (told[2].reason, told[3].duration > 0) == ("snoozed", True)


def test_endings_that_no_attempt_brings_about_are_told_too(app):
    seen = []
    app.on("failed", "cancelled")(lambda event: seen.append((event.kind, event.task, event.reason)))

    @app.task(name="bad")
    def bad():
        raise oarlock.Fail("no")

    app.enqueue("unwanted").cancel()
    bad.using(expires=5).enqueue()
    flow = Workflow("flow")
    flow.add("step", bad.bind())
    app.start(flow)
    advance_clock(app, 10)
    drain(app)
    assert sorted(seen) == [
        ("cancelled", "unwanted", "requested"),
        ("failed", "bad", "expired"),
        ("failed", "bad", "permanent"),
        ("failed", "oarlock.workflow", "step_failed"),
    ]


def test_what_is_rolled_back_is_not_told(app):
    seen = []
    app.on("cancelled")(lambda event: seen.append(event.job_id))
    first, second = app.enqueue("task"), app.enqueue("task")

    def cancel_and_fail():
        yield from controls.cancel([first.id])
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        app._database.run(cancel_and_fail())
    second.cancel()
    assert eventually(lambda: seen) == [second.id]


def test_subscribers_that_raise_harm_neither_jobs_nor_each_other(file_app, caplog):
    app, loops, seen = file_app, set(), []
    app.on_startup(lambda: loops.add(asyncio.get_running_loop()))

    @app.on()
    def exits(event):
        raise SystemExit

    @app.on("started", "completed")
    async def also_exits(event):
        loops.add(asyncio.get_running_loop())
        raise SystemExit

    app.on()(lambda event: seen.append(event.kind))
    job = app.task(name="task")(lambda: 7).enqueue()
    drain(app)
    assert (job.result(timeout=0), seen, len(loops)) == (7, ["enqueued", "started", "completed"], 1)
    assert caplog.text.count("A subscriber raised") == 5


def test_a_stuck_subscriber_delays_no_job_and_its_backlog_is_bounded(file_app, monkeypatch, caplog):
    monkeypatch.setattr(events, "MAX_BACKLOG", 5)
    monkeypatch.setattr(events, "FLUSH_SECONDS", 0.01)
    app, release, seen = file_app, threading.Event(), []
    app.on()(lambda event: release.wait(60) and seen.append(event))
    app.enqueue_many([app.task(name="task")(lambda: None).bind()] * 20)
    drain(app)
    assert (app.jobs.count(state="completed"), seen) == (20, [])
    release.set()
    eventually(app._hooks.events._idle.is_set)
    assert len(seen) in (5, 6)
    assert "newer events are dropped" in caplog.text


def test_a_short_script_delivers_its_events_before_it_exits(sqlite_url, make_project):
    project = make_project(sqlite_url)
    project.write("""
        @app.on("enqueued")
        async def slow(event):
            await asyncio.sleep(0.1)
            note("enqueued", id=event.job_id)

        app.enqueue("task")
    """)
    assert project.start(python=["tasks.py"]).wait() == 0
    assert [note["id"] for note in project.notes()] == [1]


@pytest.mark.parametrize(("kind", "cause"), [("finished", "they are enqueued, "), (print, "name the events")])
def test_a_mistaken_subscription_is_refused(kind, cause):
    with pytest.raises(ConfigurationError, match=cause):
        App().on(kind)
