"""`oarlock.testing`, as an application's tests would use it."""

import asyncio
import os
import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from uuid import UUID, uuid4

import psycopg
import pytest

import oarlock
from oarlock import App, InvalidJob, JobFailed, Limit, OarlockError, Retry, Workflow
from oarlock.testing import Sandbox, stepper

MONDAY = datetime(2020, 3, 2, 12, tzinfo=UTC)


@pytest.fixture
def app(tmp_path):
    """Its own database must never be touched."""
    yield App(tmp_path / "real.db", migrate=False)
    assert not (tmp_path / "real.db").exists()


@pytest.fixture
def sandbox(app, url):
    with Sandbox(app, url, now=MONDAY) as sandbox:
        yield sandbox


def process_id() -> int:
    return os.getpid()


def test_each_sandbox_is_empty_and_leaves_the_real_jobs_and_clock_alone(url):
    app = App(url)
    real = app.enqueue("real", delay=60)
    for database in (None, url):
        with Sandbox(app, database) as sandbox:
            sandbox.assert_not_enqueued()
            app.enqueue("pretend")
            sandbox.advance(3600)
            assert [job.task for job in sandbox.enqueued()] == ["pretend"]
    assert [(job.id, job.state) for job in app.jobs.list()] == [(real.id, "scheduled")]
    with pytest.raises(OarlockError, match="only inside"):
        sandbox.drain()
    app.close()
    with connect(url) as connection:
        names = "sqlite_master" if url.startswith("sqlite") else "(select nspname name from pg_namespace) n"
        assert connection.execute(f"select * from {names} where name like '%sandbox%'").fetchall() == []


def connect(url):
    sqlite = url.startswith("sqlite")
    return closing(sqlite3.connect(url.removeprefix("sqlite:///")) if sqlite else psycopg.connect(url))


def test_the_tests_own_transactions_decide(app, url, sandbox):
    with connect(url) as connection:
        app.enqueue("lost", tx=connection)
        connection.rollback()
        app.enqueue("kept", tx=connection)
        connection.commit()
    assert [job.task for job in sandbox.enqueued()] == ["kept"]


def test_assertions_match_typed_arguments_and_say_what_is_there(app):
    @app.task(name="greet", queue="mail")
    def greet(user: UUID, at: datetime) -> None: ...

    one, other = uuid4(), uuid4()
    with Sandbox(app) as sandbox:
        with pytest.raises(AssertionError, match=r"found 0\. The queue is empty"):
            sandbox.assert_enqueued(greet)
        job = greet.enqueue(one, MONDAY)
        greet.using(delay=60).enqueue(other, MONDAY)
        assert sandbox.assert_enqueued(greet, {"user": one}, queue="mail").id == job.id
        assert len(sandbox.enqueued("greet", {"at": MONDAY})) == 2
        with pytest.raises(AssertionError, match="found 2"):
            sandbox.assert_enqueued(greet)
        with pytest.raises(AssertionError, match=f"(?s)found 0.*{other}.*scheduled in mail"):
            sandbox.assert_enqueued(greet, {"user": uuid4()})
        with pytest.raises(AssertionError, match="expected no job of greet"):
            sandbox.assert_not_enqueued(greet, {"user": other})
        with pytest.raises(InvalidJob, match="a task or its name"):
            sandbox.assert_not_enqueued(process_id)
        sandbox.drain()
        sandbox.assert_not_enqueued(greet, {"user": one})
        assert sandbox.assert_enqueued(greet, state="completed").id == job.id


def test_a_drain_runs_each_kind_of_task_in_order_inside_hooks_and_middleware(app, sandbox):
    seen = []
    app.on_startup(lambda: seen.append("start"))
    app.on_shutdown(lambda: seen.append("stop"))
    completed = []
    app.on("completed")(completed.append)
    apart = app.task(name="apart", executor="process", priority=-2)(process_id)

    @app.middleware
    def announce(job):
        seen.append(job.task)
        yield

    @app.task(name="parent", priority=5)
    def parent() -> None:
        child.enqueue()

    @app.task(name="child", priority=9, limits=[Limit("one", concurrency=1)])
    async def child() -> None: ...

    @app.batch(name="sizes", size=2, wait=3600)
    def sizes(items: list[int]) -> list[int]:
        return [len(items)] * len(items)

    apart.enqueue()
    app.enqueue_many(sizes.bind(n) for n in range(3))
    parent.enqueue()
    parent.using(queue="other").enqueue()
    ran = sandbox.drain(queues=["default"])
    assert seen == ["start", "parent", "child", "sizes", "sizes", "sizes", "apart", "stop"]
    assert len(completed) == 6
    assert [job.result for job in ran] == [None, None, 2, 2, 1, os.getpid()]
    assert sandbox.assert_enqueued(parent).queue == "other"


def test_an_error_fails_the_test_unless_allowed_and_retries_wait_for_the_clock(app, sandbox):
    @app.task(retry=Retry(attempts=4, delay=100, jitter=0))
    def flaky() -> None:
        raise KeyError("no such user")

    events = []
    app.on("retrying", "failed")(lambda event: events.append(event.kind))
    job = flaky.enqueue()
    with pytest.raises(AssertionError, match=r"(?s)attempt 1 .*raise KeyError.*no such user"):
        sandbox.drain()
    assert sandbox.drain() == sandbox.advance(60) == []
    [after] = sandbox.advance(300, allow_errors=True)
    assert (after.state, after.attempts) == ("scheduled", 3)
    with pytest.raises(JobFailed, match="exhausted"):
        sandbox.finish(job)
    assert events == ["retrying"] * 3 + ["failed"]
    assert 700 <= (sandbox.now() - MONDAY).total_seconds() < 760


def test_time_limits_apply(app):
    @app.task(timeout=0.05, retry=Retry(attempts=1))
    def slow() -> None:
        while not oarlock.current().cancelled:
            time.sleep(0.01)

    with Sandbox(app) as sandbox, pytest.raises(JobFailed, match="TimeoutError"):
        sandbox.finish(slow.enqueue())


def test_finish_passes_through_sleeps_children_and_graphs_and_names_a_wait_that_never_ends(app, sandbox):
    @app.task
    def double(n: int) -> int:
        return 2 * n

    @app.task
    def onboard() -> tuple[int, str]:
        job = oarlock.current()
        job.sleep("cool-off", timedelta(days=30))
        [doubled] = job.gather([job.spawn("double", double.using(delay=60).bind(4))])
        return doubled, job.wait_for("approved")

    job = onboard.enqueue()
    with pytest.raises(AssertionError, match="waits for signal"):
        sandbox.finish(job)
    app.signal(job.id, "approved", "yes")
    assert sandbox.finish(job) == (8, "yes")
    assert (sandbox.now() - MONDAY).days == 30

    flow = Workflow("pair")
    flow.add("second", double.bind(2), after=[flow.add("first", double.bind(1))])
    assert sandbox.finish(app.start(flow).id) == {"first": 2, "second": 4}
    with pytest.raises(AssertionError, match="no such task"):
        sandbox.finish(app.enqueue("unknown"))


def test_advance_fires_each_occurrence_on_time_and_drain_fires_none(app, sandbox):
    @app.task
    def report() -> tuple[datetime, bool]:
        run = oarlock.current().schedule
        return run.due_at, run.catch_up

    app.schedule("monthly", "0 3 1 * *", report.bind(), tz="America/Chicago")
    assert sandbox.drain() == []
    ran = sandbox.advance(datetime(2020, 6, 1, 8, tzinfo=UTC))
    assert [job.result for job in ran] == [[f"2020-0{month}-01T08:00:00Z", False] for month in (4, 5, 6)]
    with pytest.raises(InvalidJob, match="after 2020-06-01"):
        sandbox.advance(MONDAY)


def test_rate_limits_and_expiry_follow_the_clock(app, sandbox):
    @app.task(limits=[Limit("api", rate=2, per=3600)])
    def call() -> None: ...

    app.enqueue_many(call.bind() for _ in range(5))
    late = call.using(expires=5400).enqueue()
    assert [len(sandbox.drain()), len(sandbox.advance(3700)), len(sandbox.advance(3700))] == [2, 2, 1]
    assert late.info().reason == "expired"


def test_work_that_never_ends_fails_the_test(app, monkeypatch):
    monkeypatch.setattr(stepper, "MAX_ATTEMPTS", 5)

    @app.task(name="poll")
    def poll() -> None:
        raise oarlock.Snooze(60)

    with Sandbox(app) as sandbox:
        with pytest.raises(AssertionError, match="still work after 5 attempts, such as poll"):
            sandbox.finish(poll.enqueue())
        assert sandbox.assert_enqueued(poll).state == "ready"


async def test_a_real_worker_can_serve_a_sandbox(app, sandbox):
    both = asyncio.Barrier(2)

    @app.task
    async def meet() -> int:
        return await both.wait()

    jobs = await app.aenqueue_many([meet.bind(), meet.bind()])
    async with app.worker():
        assert {await job.aresult(30) for job in jobs} == {0, 1}


async def test_an_async_test_runs_tasks_on_its_own_loop(app, sandbox):
    loop = asyncio.get_running_loop()

    @app.task
    async def same_loop() -> bool:
        return asyncio.get_running_loop() is loop

    job = await same_loop.using(delay=60).aenqueue()
    assert (await sandbox.aassert_enqueued(same_loop)).id == job.id
    with pytest.raises(OarlockError, match="await the async twin"):
        sandbox.drain()
    assert await sandbox.adrain() == []
    assert await sandbox.afinish(job) is True
    await sandbox.aassert_not_enqueued()
    assert await sandbox.anow() >= MONDAY + timedelta(seconds=60)


def test_a_dead_letters_copy_waits_as_it_would_for_a_worker(app, sandbox):
    job = app.task(name="t", retry=Retry(attempts=1), dead_letter="dead")(lambda: 1 / 0).enqueue()
    sandbox.drain(allow_errors=True)
    assert (job.info().state, app.jobs.count(queue="dead", state="ready")) == ("failed", 1)
