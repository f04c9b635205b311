"""PgQueuer on asyncpg and uvloop, with its default durable tables."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Job, Queries, QueueManager

from benchmarks.drivers.protocol import DATABASE, OPTIONS, Producer, main, observe


async def install() -> None:
    connection = await asyncpg.connect(DATABASE)
    queries = Queries(AsyncpgDriver(connection))
    await queries.install()
    await queries.optimize_autovacuum()
    await connection.close()


@asynccontextmanager
async def connect(connections: int) -> AsyncIterator[Producer]:
    # Not asyncpg's pool, which spends a second round trip resetting each connection it takes back.
    opened = [await asyncpg.connect(DATABASE) for _ in range(connections)]
    idle = [Queries(AsyncpgDriver(connection)) for connection in opened]

    async def enqueue(n: int) -> None:
        queries = idle.pop()
        await queries.enqueue("job", b"%d" % n)
        idle.append(queries)

    async def enqueue_many(numbers: Sequence[int]) -> None:
        await idle[0].enqueue(["job"] * len(numbers), [b"%d" % n for n in numbers], [0] * len(numbers))

    yield Producer(enqueue, enqueue_many)
    await asyncio.gather(*(connection.close() for connection in opened))


async def work() -> None:
    # A pool drains a quarter faster, but one connection saves a round trip on the way to an idle start.
    if OPTIONS.get("one_connection"):
        driver = AsyncpgDriver(await asyncpg.connect(DATABASE))
    else:
        driver = AsyncpgPoolDriver(await asyncpg.create_pool(DATABASE, min_size=4, max_size=4))
    manager = QueueManager(Queries(driver))

    @manager.entrypoint("job")
    async def job(job: Job) -> None:
        observe(int(job.payload))

    # Batches of 100, 1,000 and 2,000 are no faster.
    await manager.run(batch_size=500)


main(install=install, connect=connect, work=lambda: uvloop.run(work()))
