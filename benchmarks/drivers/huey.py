"""Huey on SQLite, with durable commits."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from huey import SqliteHuey

from benchmarks.drivers.protocol import DATABASE, OPTIONS, Producer, main, observe

huey = SqliteHuey(filename=DATABASE.removeprefix("sqlite:///"), fsync=True, results=False)


@huey.task()
def job(n: int) -> None:
    observe(n)


async def install() -> None:
    huey.storage.initialize_schema()


@asynccontextmanager
async def connect(connections: int) -> AsyncIterator[Producer]:
    async def enqueue(n: int) -> None:
        job(n)

    async def enqueue_many(numbers: Sequence[int]) -> None:
        job.map(numbers)

    yield Producer(enqueue, enqueue_many)
    huey.storage.close()


def work() -> None:
    # By default an idle consumer backs off to one poll in ten seconds. This one keeps its first pace.
    poll = OPTIONS.get("poll_seconds", 0.1)
    # One thread is fastest: more only contend for the write lock.
    huey.create_consumer(workers=1, periodic=False, initial_delay=poll, max_delay=poll, backoff=1).run()


main(install=install, connect=connect, work=work)
