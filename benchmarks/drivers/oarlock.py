"""Oarlock with its default settings, through its public API and its own command line."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from benchmarks.drivers.protocol import DATABASE, OPTIONS, Producer, main, observe
from oarlock import App, Task


async def async_job(n: int) -> None:
    observe(n)


def def_job(n: int) -> None:
    observe(n)


def declare(**settings: int) -> tuple[App, Task]:
    app = App(DATABASE, notify=OPTIONS.get("notify", True), **settings)
    return app, app.task(name="job")(def_job if OPTIONS.get("def_task") else async_job)


app, _ = declare()


async def install() -> None:
    await app.amigrate()
    app.close()


@asynccontextmanager
async def connect(connections: int) -> AsyncIterator[Producer]:
    app, job = declare(pool_size=connections)

    async def enqueue_many(numbers: Sequence[int]) -> None:
        await app.aenqueue_many([job.bind(n) for n in numbers])

    yield Producer(job.aenqueue, enqueue_many)
    app.close()


@asynccontextmanager
async def connect_with_asyncpg(connections: int) -> AsyncIterator[Producer]:
    # Imported here to keep it out of the worker, whose memory is measured.
    import asyncpg

    app, job = declare()
    opened = [await asyncpg.connect(DATABASE) for _ in range(connections)]
    idle = [job.using(tx=connection) for connection in opened]

    async def enqueue(n: int) -> None:
        task = idle.pop()
        await task.aenqueue(n)
        idle.append(task)

    async def enqueue_many(numbers: Sequence[int]) -> None:
        await app.aenqueue_many([job.bind(n) for n in numbers], tx=opened[0])

    yield Producer(enqueue, enqueue_many)
    await asyncio.gather(*(connection.close() for connection in opened))


def work() -> None:
    command = Path(sys.executable).with_name("oarlock")
    os.execv(command, [command, "worker", "benchmarks.drivers.oarlock:app"])


if __name__ == "__main__":
    main(install=install, connect=connect_with_asyncpg if OPTIONS.get("asyncpg") else connect, work=work)
