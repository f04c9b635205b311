"""A job's stream, read from Python and the command line."""

import asyncio
import json
from contextlib import suppress

import pytest

import oarlock
from oarlock import Fail, InvalidJob, JobNotFound, Limit, Retry, Snooze
from oarlock.store.workflows import streams
from tests.support.helpers import advance_clock, drain, drain_through_waits, sql


def test_readers_get_every_value_in_order_while_the_job_runs(app, monkeypatch):
    monkeypatch.setattr(streams, "PAGE", 7)
    read_one = asyncio.Event()

    @app.task
    async def talk():
        stream = oarlock.current().stream
        await stream.awrite(None)
        await read_one.wait()
        for n in range(1, 100):
            await stream.awrite({"n": n})

    async def read(job):
        return [read_one.set() or value async for value in job.astream(timeout=30)]

    async def main(job):
        async with app.worker():
            return await asyncio.gather(read(job), asyncio.to_thread(lambda: list(job.stream(timeout=30))))

    job, values = talk.enqueue(), [None, *({"n": n} for n in range(1, 100))]
    assert asyncio.run(main(job)) == [values, values]
    assert [list(job.stream(after)) for after in (2, 93, 100, 500)] == [values[2:], values[93:], [], []]


def test_a_reader_times_out_ends_with_a_cancelled_job_and_misses_a_deleted_one(app):
    @app.task
    def talk():
        oarlock.current().stream.write("hello")
        oarlock.current().wait_for("never")

    job = talk.enqueue()
    drain(app)
    reader = job.stream(timeout=0.05)
    assert next(reader) == "hello"
    with pytest.raises(TimeoutError):
        next(reader)
    with pytest.raises(InvalidJob):
        job.stream(-1)
    job.cancel()
    assert list(job.stream()) == ["hello"]
    app.jobs.delete(ids=[job.id])
    with pytest.raises(JobNotFound):
        list(job.stream())
    assert sql(app, "select * from {stream_value}") == []


def written(job):
    return [(entry.run, entry.value) for entry in job.stream_entries()]


def test_waits_and_retries_that_repeat_nothing_begin_no_new_run(app):
    @app.task(retry=Retry(delay=0))
    def talk():
        job = oarlock.current()
        job.stream.write("a")
        job.using(limits=[Limit("api", concurrency=1)]).step("b", job.stream.write, "b")
        if job.attempt == 1:
            raise OSError
        job.stream.write("c")
        job.sleep("nap", 60)
        job.stream.write("d")

    job = talk.enqueue()
    drain_through_waits(app, job)
    assert written(job) == [(1, value) for value in "abcd"]


@pytest.mark.parametrize(
    ("error", "retry"),
    [
        (OSError(), None),
        (Snooze(60), None),
        (Fail(), None),
        (OSError(), Retry(delay=0)),
        (OSError(), Retry()),
    ],
    ids=["job's retry", "snooze", "retry by hand", "step's retry", "step's backoff"],
)
def test_work_that_is_done_again_begins_a_new_run(app, error, retry):
    errors = [error]

    def speak(stream):
        stream.write("a")
        if errors:
            raise errors.pop()
        stream.write("b")

    @app.task
    def talk():
        job = oarlock.current()
        job.step("greet", job.stream.write, "hello")
        job.using(retry=retry).step("speak", speak, job.stream)

    job = talk.enqueue()
    drain(app)
    job.retry()
    advance_clock(app, 100)
    drain(app)
    assert written(job) == [(1, "hello"), (1, "a"), (2, "a"), (2, "b")]


def test_a_plain_task_that_is_retried_writes_again_and_a_bad_value_is_refused(app):
    @app.task(retry=Retry(delay=0))
    def talk():
        job = oarlock.current()
        with suppress(InvalidJob):
            job.stream.write(object())
        job.stream.write(job.attempt)
        assert job.attempt == 3

    job = talk.enqueue()
    drain(app)
    assert written(job) == [(1, 1), (2, 2), (3, 3)]


@pytest.mark.slow
def test_the_commands_print_the_stream_and_checkpoints_and_rerun_from_a_step(project):
    project.write("""
        @app.task(name="talk", executor="process", secret=["steps.login.token"])
        def talk():
            job = oarlock.current()
            token = job.step("login", lambda: {"token": "hunter2"})["token"]
            job.using(undo=lambda _: note("undone")).step("speak", job.stream.write, f"line\\n{token}")
            raise oarlock.Fail("no")
    """)
    job = project.app.enqueue("talk", executor="process")
    assert "wrote nothing" in project.cli("jobs", "stream", job.id, "--timeout", "0.05", check=False).stderr
    project.worker()
    assert json.loads(project.cli("jobs", "stream", job.id).stdout) == "line\n[secret]"
    project.app.jobs.handle(job.info().undo_id).result(60)
    saved = project.cli_json("jobs", "show", job.id)["checkpoints"]
    assert [(each["name"], each["value"], each["undo"]) for each in saved] == [
        ("login", {"token": "[secret]"}, None),
        ("speak", None, "done"),
    ]
    shown = project.cli("jobs", "show", job.id).stdout
    assert ("speak" in shown, "undo_id" in shown, "hunter2" in shown) == (True, True, False)
    assert "no step named" in project.cli("jobs", "retry", job.id, "--from-step", "typo", check=False).stderr
    elsewhere = project.cli("jobs", "retry", job.id, "--from-step", "login", "--tenant", "x", check=False)
    assert "does not match" in elsewhere.stderr
    project.cli("jobs", "retry", job.id, "--from-step", "login")
    assert len(project.cli("jobs", "stream", job.id, "--after", 1).stdout.splitlines()) == 1
