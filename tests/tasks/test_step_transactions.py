"""Steps that are saved in the task's own transaction, and the waits that follow them."""

import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Annotated

import pytest
import sqlalchemy
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

import oarlock
from oarlock import Depends, JobFailed, Retry
from tests.support.helpers import aeventually, drain, drain_through_waits, sql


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


@pytest.mark.slow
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


@pytest.fixture
def no_chance_collection():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_chance_collection")
@pytest.mark.parametrize(
    ("then", "message"),
    [("wait", "before the wait"), ("return", "step 'insert' open"), ("raise", "ValueError")],
)
def test_a_session_that_is_never_closed_fails_its_job_and_holds_no_lock(app, engine, then, message):
    @app.task(retry=Retry(attempts=1))
    def book():
        job, session = oarlock.current(), Session(engine)
        job.step("insert", insert, session, 1, tx=session)
        if then == "wait":
            job.sleep("nap", 60)
        if then == "raise":
            raise ValueError

    job = book.enqueue()
    drain(app)
    with pytest.raises(JobFailed, match=message):
        job.result(0)
    assert (sql(app, "select n from ledger"), job.checkpoints()) == ([], [])


async def test_a_transaction_that_outlives_its_attempt_is_named_in_the_log(app, engine, caplog):
    session = Session(engine)

    @app.task
    def book():
        oarlock.current().step("insert", insert, session, 1, tx=session)
        oarlock.current().sleep("nap", 60)

    job = book.enqueue()
    async with app.worker():
        await aeventually(lambda: "left the transaction of step 'insert' open" in caplog.text)
        session.close()
        with pytest.raises(JobFailed, match="before the wait"):
            await job.aresult(30)


def beside_other_steps(call):
    async def after(turns):
        for _ in range(turns):
            await asyncio.sleep(0.001)

    others = [oarlock.current().astep(f"other {turns}", after, turns) for turns in range(6)]
    return asyncio.gather(*others[:3], call, *others[3:])


@pytest.mark.parametrize("commits", [True, False])
@pytest.mark.parametrize("around", [lambda call: call, asyncio.gather, beside_other_steps])
def test_an_async_session_from_a_dependency_commits_at_a_wait(app, engine, around, commits):
    url = engine.url.set(drivername=engine.url.drivername.replace("sqlite", "sqlite+aiosqlite"))

    async def open_session():
        async with AsyncSession(create_async_engine(url, poolclass=sqlalchemy.NullPool)) as session:
            yield session
            if commits:
                await session.commit()

    @app.task
    async def book(session: Annotated[AsyncSession, Depends(open_session)]):
        job = oarlock.current()
        await around(job.astep("insert", lambda: session.run_sync(insert, 1), tx=session))
        await job.asleep("nap", 60)

    info = drain_through_waits(app, book.enqueue())
    assert (info.state, sql(app, "select n from ledger")) == (
        ("completed", [(1,)]) if commits else ("failed", [])
    )


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_a_wait_finds_the_transaction_of_a_finished_thread_and_past_a_savepoint(app, engine):
    def open_session():
        with Session(engine) as session, session.begin():
            yield session

    @app.task
    def book(session: Annotated[Session, Depends(open_session)]):
        job = oarlock.current()
        with ThreadPoolExecutor() as pool:
            pool.submit(job.step, "kept", insert, session, 1, tx=session).result()
        savepoint = session.begin_nested()
        job.step("dropped", insert, session, 2, tx=session)
        savepoint.rollback()
        job.sleep("nap", 60)

    assert drain_through_waits(app, book.enqueue()).state == "completed"
    assert sql(app, "select n from ledger") == [(1,)]


def test_threads_of_one_task_take_turns_with_transactions_of_their_own(app, engine):
    def branch(job, n):
        with Session(engine) as session, session.begin():
            job.step(f"insert {n}", insert, session, n, tx=session)
            job.step(f"inside {n}", int)
        job.step(f"after {n}", int)

    @app.task
    def book():
        with ThreadPoolExecutor() as pool:
            list(pool.map(branch, [oarlock.current()] * 3, range(3)))

    job = book.enqueue()
    drain(app)
    assert (job.info().attempts, len(job.checkpoints())) == (1, 9)
    assert sql(app, "select n from ledger order by n") == [(0,), (1,), (2,)]
