"""Enqueueing and completing inside the caller's transaction, through each library."""

import asyncio
import inspect
import sqlite3
from contextlib import closing

import asyncpg
import psycopg
import pytest
import sqlalchemy
from psycopg.rows import dict_row
from sqlalchemy import Column, Integer, Table
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session, registry

import oarlock
from oarlock import App, ClaimLost, InvalidJob, JobNotFound, Retry, SchemaError
from oarlock.store.database.callers import Caller
from tests.support.helpers import aeventually, drain, new_database, sql

KINDS = [
    "sqlite:sqlite3",
    "sqlite:Connection",
    "sqlite:Session",
    "sqlite:AsyncConnection",
    "sqlite:AsyncSession",
    "postgres:psycopg",
    "postgres:async psycopg",
    "postgres:asyncpg",
    "postgres:Connection",
    "postgres:Session",
    "postgres:AsyncConnection",
    "postgres:AsyncSession",
    "postgres:AsyncSession on asyncpg",
]
every_kind = pytest.mark.parametrize(
    ("url", "client"), [kind.split(":") for kind in KINDS], indirect=True, ids=KINDS
)


async def settled(value):
    return await value if inspect.isawaitable(value) else value


class Client:
    """One library's connection, behind the same few coroutines."""

    def __init__(self, kind, url):
        self.kind, self.url = kind, url
        self.is_async = kind.lower().startswith("async")
        self.engine = None

    async def open(self, *, autocommit=False):
        kind, url = self.kind, self.url
        if kind == "sqlite3":
            self.tx = sqlite3.connect(file_of(url), isolation_level=None if autocommit else "")
            self.tx.row_factory = lambda cursor, row: dict(enumerate(row))
        elif kind.endswith("psycopg"):
            factory = psycopg.AsyncConnection if self.is_async else psycopg.Connection
            self.tx = await settled(factory.connect(url, autocommit=autocommit, row_factory=dict_row))
        elif kind == "asyncpg":
            self.pool = await asyncpg.create_pool(url, min_size=1)
            self.tx = await self.pool.acquire()
            if not autocommit:
                await self.tx.execute("begin")
        else:
            await self._open_sqlalchemy({"isolation_level": "AUTOCOMMIT"} if autocommit else {})
        return self.tx

    async def _open_sqlalchemy(self, options):
        driver = "asyncpg" if self.kind.endswith("asyncpg") else "psycopg"
        url = self.url.replace("postgresql:", f"postgresql+{driver}:")
        if self.is_async:
            self.engine = create_async_engine(url.replace("sqlite:", "sqlite+aiosqlite:"), **options)
        else:
            self.engine = sqlalchemy.create_engine(url, **options)
        if "Session" in self.kind:
            self.tx = (AsyncSession if self.is_async else Session)(self.engine)
        else:
            self.tx = await settled(self.engine.connect())

    async def execute(self, statement):
        await settled(self.tx.execute(sqlalchemy.text(statement) if self.engine else statement))

    async def end(self, how):
        if self.kind == "asyncpg":
            await self.tx.execute(f"{how}; begin")
        else:
            await settled(getattr(self.tx, how)())

    async def enqueue(self, app, **options):
        return await settled((app.aenqueue if self.is_async else app.enqueue)("t", tx=self.tx, **options))

    async def close(self):
        if self.kind == "asyncpg":
            return self.pool.terminate()
        await settled(self.tx.close())
        return self.engine and await settled(self.engine.dispose())


def file_of(url):
    return url.removeprefix("sqlite:///")


def connect(url):
    return closing(sqlite3.connect(file_of(url)) if url.startswith("sqlite") else psycopg.connect(url))


@pytest.fixture
def orders(app, url):
    app.migrate()
    with connect(url) as connection:
        connection.execute("create table orders (id integer check (id >= 0))")
        connection.commit()
    return lambda: [order for (order,) in sql(app, "select id from orders order by id")]


@pytest.fixture
async def client(request, url, orders):
    client = Client(request.param, url)
    yield client
    await client.close()


def job_ids(app):
    return sorted(job.id for job in app.jobs.list())


@every_kind
async def test_a_job_exists_only_if_the_callers_transaction_commits(app, client, orders):
    await client.open()
    job = await client.enqueue(app)  # as the transaction's first statement
    await client.execute("insert into orders values (1)")
    with pytest.raises(JobNotFound):
        job.info()
    await client.end("rollback")
    assert (job_ids(app), orders()) == ([], [])

    await client.execute("insert into orders values (2)")
    first = await client.enqueue(app, key="k")
    duplicate = await client.enqueue(app, key="k")
    assert (duplicate.id, first.created, duplicate.created) == (first.id, True, False)
    await client.execute("savepoint inner_work")
    await client.enqueue(app)
    await client.execute("rollback to savepoint inner_work")
    calls = [app.bind("t", {"text": "50% :off $1 ?"}, labels=["x"]), app.bind("t", idempotency_key="i")]
    bulk = await app.aenqueue_many(calls, tx=client.tx)
    assert job_ids(app) == []
    await client.end("commit")
    assert (job_ids(app), orders()) == ([first.id, *(job.id for job in bulk)], [2])
    assert bulk[0].info().args == {"text": "50% :off $1 ?"}


class Order:
    def __init__(self, id):
        self.id = id


mapping = registry()
mapping.map_imperatively(Order, Table("orders", mapping.metadata, Column("id", Integer, primary_key=True)))


@pytest.mark.parametrize(
    ("url", "client"), [kind.split(":") for kind in KINDS if "Session" in kind], indirect=True
)
async def test_a_job_shares_the_fate_of_a_sessions_unflushed_objects(app, client, orders):
    session = await client.open()

    async def both(number):
        session.add(Order(number))
        await client.enqueue(app, args={"order": number})

    await both(-1)
    with pytest.raises(IntegrityError):
        await client.end("commit")
    await client.end("rollback")

    await both(2)
    for number, ending in [(3, "rollback"), (4, "commit")]:
        savepoint = await settled(session.begin_nested())
        await both(number)
        await settled(getattr(savepoint, ending)())
    assert (job_ids(app), orders()) == ([], [])
    await client.end("commit")
    assert sorted(job.args["order"] for job in app.jobs.list()) == orders() == [2, 4]


@every_kind
async def test_an_autocommit_connection_commits_the_job_and_is_left_with_no_transaction(app, client, orders):
    await client.open(autocommit=True)
    jobs = [await client.enqueue(app, key="k")]
    jobs += await app.aenqueue_many([app.bind("t"), app.bind("t")], tx=client.tx)
    await client.execute("insert into orders values (1)")
    assert (job_ids(app), orders()) == ([job.id for job in jobs], [1])


@every_kind
async def test_complete_commits_with_the_tasks_writes_or_not_at_all(app, client, orders):
    @app.task(retry=Retry(delay=0))
    async def fulfil() -> int:
        job = oarlock.current()
        await client.execute(f"insert into orders values ({job.attempt})")
        await job.acomplete(tx=client.tx, result=job.attempt)
        await client.end("rollback" if job.attempt == 1 else "commit")
        return -1

    await client.open()
    job = await fulfil.using(key="k").aenqueue()
    await app.worker(drain=True).run()
    assert (job.result(0), orders()) == (2, [2])
    assert [error.type for error in job.info().errors] == ["Uncommitted"]
    assert fulfil.using(key="k").enqueue().created


def test_complete_is_refused_once_another_attempt_has_the_job(app, url, orders):
    attempts, refusals = [], []

    @app.task(retry=Retry(delay=0))
    def fulfil() -> None:
        attempts.append(oarlock.current())
        if len(attempts) == 1:
            raise ConnectionError
        for n, attempt in enumerate(attempts, 1):
            with connect(url) as connection:
                connection.execute(f"insert into orders values ({n})")
                try:
                    attempt.complete(tx=connection)
                    connection.commit()
                except ClaimLost:
                    refusals.append(n)

    job = fulfil.enqueue()
    drain(app)
    assert (job.info().state, refusals, orders()) == ("completed", [1], [2])


def test_a_connection_that_cannot_hold_the_job_is_refused_untouched(app, tmp_path):
    for target in (tmp_path / "other.db", ":memory:"):
        with closing(sqlite3.connect(target)) as connection:
            with pytest.raises(InvalidJob, match="but the jobs are in"):
                app.enqueue("t", tx=connection)
            assert not connection.in_transaction
    with pytest.raises(InvalidJob, match=r"tx must be .* not sqlalchemy\.engine\.base\.Engine"):
        app.enqueue("t", tx=sqlalchemy.create_engine("sqlite://"))
    with pytest.raises(InvalidJob, match="async twin"):
        app.enqueue("t", tx=AsyncSession())
    assert job_ids(app) == []


def test_a_psycopg_pipeline_is_refused(postgres_url):
    refused = pytest.raises(InvalidJob, match="pipeline")
    with psycopg.connect(postgres_url) as connection, connection.pipeline(), refused:
        App(postgres_url).enqueue("t", tx=connection)


def test_a_first_use_migrates_outside_the_callers_transaction(app, url):
    with connect(url) as connection:
        app.enqueue("t", tx=connection)
        connection.rollback()
    assert (app.migrate(), job_ids(app)) == ([], [])


@pytest.mark.slow
def test_a_first_use_behind_the_callers_sqlite_lock_says_to_migrate_first(sqlite_url):
    with connect(sqlite_url) as connection:
        connection.execute("begin immediate")
        with pytest.raises(SchemaError, match="migrate first"):
            App(sqlite_url).enqueue("t", tx=connection)
        assert connection.in_transaction


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
async def test_an_open_transaction_stalls_no_other_job_and_its_own_runs_after_the_commit(app, url):
    task = app.task(name="t")(lambda: None)
    async with app.worker():
        with connect(url) as connection:
            late = task.using(tx=connection, key="k").enqueue()
            await (await task.aenqueue()).aresult(20)
            await asyncio.sleep(0.3)  # so that the worker's position in the queue passes the late job
            await (await task.aenqueue()).aresult(20)
            connection.commit()
        await aeventually(lambda: late.info().state == "completed")


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_the_databases_own_errors_reach_the_caller_unchanged(app, url):
    with connect(url) as connection:
        connection.execute("set transaction read only")
        with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
            app.enqueue("t", tx=connection)


@pytest.mark.parametrize(
    "client", [kind.split(":")[1] for kind in KINDS if "postgres" in kind], indirect=True
)
@pytest.mark.parametrize("url", ["postgres"], indirect=True)
async def test_a_connection_to_another_database_is_refused(app, client, server_url):
    app.enqueue("the other database's")
    with new_database(server_url) as url, closing(App(url)) as elsewhere:
        job = elsewhere.enqueue("t")
        tx = await client.open()
        for twin, arguments in ("enqueue", ["t"]), ("signal", [job.id, "go"]):
            with pytest.raises(
                InvalidJob, match=r"tx is a connection to the database 'test_\w+', but the jobs"
            ):
                await settled(getattr(elsewhere, "a" * client.is_async + twin)(*arguments, tx=tx))
        assert (await settled((app.aenqueue if client.is_async else app.enqueue)("t", tx=tx))).id == 2


@pytest.mark.slow
def test_completing_in_another_database_leaves_its_job_alone(postgres_url, server_url):
    with new_database(server_url) as url, closing(App(url)) as other, closing(App(postgres_url)) as app:

        @app.task(name="t", retry=Retry(attempts=1))
        def task():
            with psycopg.connect(url) as tx:
                oarlock.current().complete(tx=tx)

        bystander, job = other.enqueue("t"), task.enqueue()
        sql(other, "update {job} set state = 'running', claim = 1, lease = 1")
        drain(app)
        assert (bystander.id, bystander.info().state) == (job.id, "running")
        assert "tx is a connection to the database" in job.info().errors[0].message


@pytest.mark.unpooled
def test_checking_a_callers_connection_costs_at_most_one_query_in_its_life(postgres_url, monkeypatch):
    sent, execute = [], Caller.execute
    monkeypatch.setattr(Caller, "execute", lambda self, step: sent.append(step) or execute(self, step))
    with closing(App(postgres_url)) as app:
        task = app.task(name="t")(lambda: None)
        for address, checks in (postgres_url, 0), (postgres_url.replace("127.0.0.1", "localhost"), 1):
            sent.clear()
            with psycopg.connect(address) as tx:
                for _ in range(3):
                    task.using(tx=tx).enqueue()
            assert len(sent) == 3 + (checks if address != postgres_url else 0)


def test_a_session_with_binds_needs_to_have_one_engine(app, url):
    engines = [sqlalchemy.create_engine(url.replace("postgresql:", "postgresql+psycopg:")) for _ in range(2)]
    tables = [Table(name, sqlalchemy.MetaData()) for name in "ab"]
    app.migrate()
    with Session(binds=dict.fromkeys(tables, engines[0])) as session:
        app.enqueue("rolled back", tx=session)
        session.rollback()
        app.enqueue("kept", tx=session)
        session.commit()
    with pytest.raises(InvalidJob, match="no single engine"):
        app.enqueue("t", tx=Session(binds=dict(zip(tables, engines, strict=True))))
    assert [job.task for job in app.jobs.list()] == ["kept"]
    engines[0].dispose()
