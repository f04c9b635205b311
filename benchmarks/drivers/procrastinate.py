"""Procrastinate on psycopg and uvloop."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import uvloop
from procrastinate import App, PsycopgConnector
from procrastinate.tasks import Task

from benchmarks.drivers.protocol import DATABASE, Producer, main, observe


@asynccontextmanager
async def open_app(connections: int) -> AsyncIterator[tuple[App, Task]]:
    connector = PsycopgConnector(conninfo=DATABASE, min_size=connections, max_size=connections)
    app = App(connector=connector)

    @app.task(name="job")
    async def job(n: int) -> None:
        observe(n)

    async with app.open_async():
        yield app, job


async def install() -> None:
    async with open_app(1) as (app, _):
        await app.schema_manager.apply_schema_async()


@asynccontextmanager
async def connect(connections: int) -> AsyncIterator[Producer]:
    async with open_app(connections) as (_, job):
        yield Producer(
            lambda n: job.defer_async(n=n),
            lambda numbers: job.batch_defer_async(*({"n": n} for n in numbers)),
        )


async def work() -> None:
    # Its rate is flat from 4 to 32 concurrent jobs.
    async with open_app(4) as (app, _):
        await app.run_worker_async(concurrency=8)


main(install=install, connect=connect, work=lambda: uvloop.run(work()))
