"""DBOS: queued workflows of three steps, each saved before the next begins."""

import asyncio
import threading
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from dbos import DBOS, DBOSClient

from benchmarks.drivers.protocol import DATABASE, OPTIONS, Producer, main, observe

QUEUE = "jobs"
VERSION = "1"


@DBOS.step()
def increment(n: int) -> int:
    return n + 1


@DBOS.workflow(name="job")
def job(n: int) -> int:
    observe(n)
    return increment(increment(increment(n)))


def launch() -> None:
    DBOS(
        config={
            "name": "bench",
            "system_database_url": DATABASE,
            "application_version": VERSION,
            "log_level": "ERROR",
            "max_executor_threads": OPTIONS["threads"],
        }
    )
    DBOS.launch()
    DBOS.register_queue(QUEUE, worker_concurrency=OPTIONS["prefetch"], polling_interval_sec=0.05)


async def install() -> None:
    await asyncio.to_thread(launch)
    await asyncio.to_thread(DBOS.destroy)


@asynccontextmanager
async def connect(_: int) -> AsyncIterator[Producer]:
    client = DBOSClient(system_database_url=DATABASE)

    async def enqueue(n: int) -> None:
        client.enqueue({"workflow_name": "job", "queue_name": QUEUE, "app_version": VERSION}, n)

    async def enqueue_many(numbers: Sequence[int]) -> None:
        for n in numbers:
            await enqueue(n)

    yield Producer(enqueue, enqueue_many)
    client.destroy()


def work() -> None:
    launch()
    threading.Event().wait()


main(install=install, connect=connect, work=work)
