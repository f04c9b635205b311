"""Waiting, draining, making databases and moving their clocks."""

import asyncio
import time
import uuid
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import psutil
import psycopg

from oarlock.store.database.operation import now, rows
from tests.support import citus


def eventually(condition, timeout=30):
    """Gives the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.02)
    return value


async def aeventually(condition, timeout=30):
    return await asyncio.to_thread(eventually, condition, timeout)


def drain(app, **options):
    """Run a real worker in this process until nothing is ready or running."""
    asyncio.run(app.worker(drain=True, **options).run())


def drain_through_waits(app, job, step=3600):
    """Drain, moving the clock past each sleep and backoff, until the job has ended. Gives its record."""
    for _ in range(30):
        drain(app)
        if (info := job.info()).finished_at:
            return info
        advance_clock(app, step)
    raise AssertionError(f"the job did not end: {info}")


def sql(app, statement, **parameters):
    """Run SQL in the store's portable spelling, such as `select count(*) from {job}`."""
    return app._database.run(rows(statement, **parameters))


@contextmanager
def new_database(server_url, template="template1"):
    """If the server coordinates a Citus cluster, so does the new database, with the same workers."""
    name = f"test_{uuid.uuid4().hex}"
    url = urlsplit(server_url)._replace(path=f"/{name}").geturl()
    with ExitStack() as stack:
        admin = stack.enter_context(psycopg.connect(server_url, autocommit=True))
        workers = citus.workers(admin)
        nodes = [admin, *(stack.enter_context(citus.connect(server_url, each)) for each in workers)]
        execute = citus.execute_alone if workers else lambda node, statement, _: node.execute(statement)
        # From 15 on, the default is to log every page, which is slower than copying the files.
        strategy = "strategy file_copy" if admin.info.server_version >= 150000 else ""
        for node in nodes:
            execute(node, f"create database {name} template {template} {strategy}", template)
        if workers:
            citus.join(admin, url, workers)
        yield url
        for node in nodes:
            execute(node, f"drop database {name} with (force)", name)


def advance_clock(app, seconds):
    database = app._database
    offset = database.run(now()) - time.time() + seconds
    if database.remote:
        script = f"""
            create or replace function {{now}} returns double precision language sql stable
            as $$ select date_part('epoch', statement_timestamp()) + {offset} $$;
        """
    else:
        script = f"""
            drop view {{clock}};
            create view {{clock}} as select (julianday('now') - 2440587.5) * 86400 + {offset} as now;
        """
    connection = database.connect(30)
    connection.execute(database.begin, {})
    connection.run_script(database.dialect.expand(script))
    connection.run_script("commit;")
    connection.close()


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def dump(app):
    """Every row of Oarlock's tables, as text."""
    if app._database.remote:
        found = sql(app, "select tablename from pg_tables where schemaname = '{schema}'")
        tables = [f"{{{name}}}" for (name,) in found]
    else:
        tables = [name for (name,) in sql(app, "select name from sqlite_master where type = 'table'")]
    return "\n".join(f"{table} {row}" for table in tables for row in sql(app, f"select * from {table}"))
