"""Taskiq on a Redis stream and uvloop. Its other Redis brokers lose the jobs of a worker that dies."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import uvloop
from taskiq.api import run_receiver_task
from taskiq_redis import RedisStreamBroker

from benchmarks.drivers.protocol import DATABASE, Producer, main, observe

# It has no call for many jobs, so a bulk enqueue sends this many at a time.
SENDERS = 25

broker = RedisStreamBroker(DATABASE, xread_count=1000)


@broker.task(task_name="job")
async def job(n: int) -> None:
    observe(n)


@asynccontextmanager
async def connect(_: int) -> AsyncIterator[Producer]:
    async def send(numbers: Sequence[int]) -> None:
        for n in numbers:
            await job.kiq(n)

    async def enqueue_many(numbers: Sequence[int]) -> None:
        await asyncio.gather(*(send(numbers[first::SENDERS]) for first in range(SENDERS)))

    await broker.startup()
    yield Producer(job.kiq, enqueue_many)
    await broker.shutdown()


def work() -> None:
    uvloop.run(run_receiver_task(broker, max_async_tasks=100, max_prefetch=100, run_startup=True))


main(connect=connect, work=work)
