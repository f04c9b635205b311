"""A step's own retry policy, timeout and limits, and its transaction."""

import asyncio
import threading
from contextlib import closing
from contextvars import ContextVar

import pytest
import sqlalchemy
from sqlalchemy.orm import Session

import oarlock
from oarlock import Fail, JobFailed, Limit, Retry, RetryIn
from tests.support.helpers import advance_clock, aeventually, drain, drain_through_waits, sql

both_kinds = pytest.mark.parametrize("is_async", [False, True], ids=["def", "async"])


def task_of_one_step(app, is_async, function, **options):
    def sync_task():
        return oarlock.current().using(**options).step("only", function)

    async def async_task():
        return await oarlock.current().using(**options).astep("only", function)

    return app.task(name="one", retry=Retry(attempts=5, delay=0))(async_task if is_async else sync_task)


def raising(*errors):
    def function():
        function.calls += 1
        if function.calls <= len(errors):
            raise errors[function.calls - 1]
        return "done"

    function.calls = 0
    return function


@both_kinds
def test_a_long_backoff_suspends_the_job_and_spends_none_of_its_attempts(app, is_async):
    flaky = raising(OSError("one"), RetryIn(7200))
    job = task_of_one_step(app, is_async, flaky, retry=Retry(attempts=3, delay=600)).enqueue()
    drain(app)
    [saved], info = job.checkpoints(), job.info()
    assert (info.state, info.attempts, info.last_error) == ("scheduled", 0, "OSError: one")
    assert (saved.kind, saved.value["attempts"]) == ("retrying", 1)
    for seconds, calls in [(500, 1), (200, 2), (7000, 2), (300, 3)]:
        advance_clock(app, seconds)
        drain(app)
        assert flaky.calls == calls
    assert (job.result(0), job.info().attempts, len(job.info().errors)) == ("done", 1, 2)


@both_kinds
@pytest.mark.parametrize("delay", [0, 600])
def test_a_step_out_of_tries_fails_its_job_and_a_retry_gives_it_new_ones(app, is_async, delay):
    flaky = raising(*[OSError("down")] * 3)
    job = task_of_one_step(app, is_async, flaky, retry=Retry(attempts=2, delay=delay)).enqueue()
    info = drain_through_waits(app, job)
    assert (info.state, info.last_error, flaky.calls) == ("failed", "OSError: down", 2)
    assert job.retry()
    assert (drain_through_waits(app, job).result, flaky.calls) == ("done", 4)


@pytest.mark.parametrize("final", [Fail("no"), KeyError("no")])
def test_fail_and_retry_on_stop_a_steps_retries(app, final):
    flaky = raising(OSError(), final)
    job = task_of_one_step(app, False, flaky, retry=Retry(delay=0), retry_on=(OSError, Fail)).enqueue()
    drain(app)
    assert (job.info().state, flaky.calls) == ("failed", 2)


@pytest.mark.parametrize(("is_async", "awaits"), [(False, False), (True, False), (True, True)])
def test_a_step_that_hangs_times_out_and_is_tried_again(app, is_async, awaits):
    released = threading.Event()

    async def hang():
        await asyncio.Event().wait()

    options = {"timeout": 0.02, "retry": Retry(attempts=2, delay=600)}
    job = task_of_one_step(app, is_async, hang if awaits else released.wait, **options).enqueue()
    info = drain_through_waits(app, job)
    released.set()
    assert [f"{e.type}: {e.message}" for e in info.errors] == ["TimeoutError: the step exceeded 0.02 s"] * 2


def test_a_full_limit_holds_no_slot_and_is_freed_when_the_step_ends(app):
    inside, after, leave, finish = [], [], asyncio.Event(), asyncio.Event()

    async def call(n):
        inside.append(n)
        await leave.wait()

    @app.task
    async def work(n: int):
        await oarlock.current().using(limits=[Limit("api", concurrency=1)]).astep("call", call, n)
        after.append(n)
        await finish.wait()

    @app.task
    def bystander(): ...

    async def main():
        jobs = [work.enqueue(n) for n in range(2)]
        async with app.worker(concurrency=2):
            await aeventually(lambda: inside and app.jobs.count(state="blocked") == 1)
            await bystander.enqueue().aresult(30)
            assert len(inside) == 1
            leave.set()
            await aeventually(lambda: len(after) == 2)  # both are running, so the first gave the limit up
            assert [job.info().limits for job in jobs] == [[], []]
            finish.set()
            for job in jobs:
                await job.aresult(30)
        assert [job.info().attempts for job in jobs] == [1, 1]

    asyncio.run(main())
    assert not any(limit.running for limit in app.limits.list())


@both_kinds
def test_each_try_of_a_step_takes_from_its_rate(app, is_async):
    flaky = raising(OSError(), OSError())
    limits = [Limit("api", rate=1, per=1000)]
    job = task_of_one_step(app, is_async, flaky, limits=limits, retry=Retry(delay=0)).enqueue()
    for calls in (1, 2, 3):
        drain(app)
        assert flaky.calls == calls
        advance_clock(app, 1100)
    assert job.result(0) == "done"


def test_steps_that_run_at_once_each_get_their_limit(app):
    @app.task(limits=[Limit("own", concurrency=1)])
    async def fan():
        job = oarlock.current()
        calls = [job.using(limits=[Limit(name, concurrency=1)]).astep(name, held) for name in "abc"]
        return await asyncio.gather(*calls)

    async def held():
        return sorted(limit.name for limit in (await app.ajob(oarlock.current().id)).limits)

    job = fan.enqueue()
    drain(app)
    assert job.result(0) == [["a", "own"], ["b", "own"], ["c", "own"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"retries": 3}, "an option of a step"),
        ({"retry": 3}, "a Retry"),
        ({"timeout": -1}, "timeout"),
        ({"undo": "refund"}, "a function"),
        ({"retry_on": OSError}, "without retry"),
        ({"limits": [Limit("line", ordered=True)]}, "ordered"),
    ],
)
def test_a_wrong_option_fails_the_job_at_once(sqlite_url, options, message):
    with closing(oarlock.App(sqlite_url)) as app:
        job = task_of_one_step(app, False, int, **options).enqueue()
        drain(app)
        with pytest.raises(JobFailed, match=message):
            job.result(0)
        assert job.info().attempts == 1


@pytest.fixture
def engine(app, url):
    app.migrate()
    engine = sqlalchemy.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    with engine.begin() as connection:
        connection.exec_driver_sql("create table ledger (n integer)")
    yield engine
    engine.dispose()


def insert(session, n):
    session.execute(sqlalchemy.text(f"insert into ledger values ({n})"))


@pytest.mark.parametrize(
    ("url", "with_tx"), [("sqlite", True), ("postgres", True), ("postgres", False)], indirect=["url"]
)
def test_middleware_commits_the_steps_that_came_before_a_wait(app, engine, with_tx):
    current_session = ContextVar("session")

    @app.middleware
    def transaction(job):
        with Session(engine) as session, session.begin():
            current_session.set(session)
            yield

    @app.task
    def book(n: int):
        job, session = oarlock.current(), current_session.get()
        job.step("insert", insert, session, n, tx=session if with_tx else None)
        job.progress("inserted")
        job.stream.write("inserted")
        job.step("without tx", int)
        job.sleep("nap", 60)

    jobs = [book.enqueue(n) for n in range(4)]
    assert [drain_through_waits(app, job).state for job in jobs] == ["completed"] * 4
    assert sql(app, "select n from ledger order by n") == [(n,) for n in range(4)]
    assert [job.info().attempts for job in jobs] == [1] * 4


@both_kinds
def test_middleware_sees_a_suspension_as_a_normal_exit(app, is_async):
    exits = []

    @app.middleware
    def watch(job):
        yield
        exits.append("normal")
        if len(exits) == 1:
            raise OSError("the commit failed")

    job = task_of_one_step(app, is_async, int, limits=[Limit("api", concurrency=1)]).enqueue()
    drain(app)
    assert (job.result(0), len(exits), job.info().errors[0].message) == (0, 3, "the commit failed")


def test_a_wait_inside_a_steps_own_transaction_fails_at_once_with_the_remedy(app, engine):
    @app.task
    def book():
        job = oarlock.current()
        with Session(engine) as session, session.begin():
            job.step("insert", insert, session, 1, tx=session)
            job.sleep("nap", 60)

    job = book.enqueue()
    drain(app)
    with pytest.raises(JobFailed, match="end that transaction before the wait"):
        job.result(0)
    assert (sql(app, "select n from ledger"), job.checkpoints()) == ([], [])


def test_a_wait_after_a_steps_transaction_has_ended_does_not_use_it(app, engine):
    @app.task
    def book():
        job = oarlock.current()
        with Session(engine) as session:
            job.step("insert", insert, session, 1, tx=session)
            session.commit()
            job.sleep("nap", 60)

    assert drain_through_waits(app, book.enqueue()).state == "completed"
    assert sql(app, "select n from ledger") == [(1,)]
