"""Oarlock through `oarlock serve`. The client is a bare one, as it shares the processors with the server."""

import asyncio
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, Self

import msgspec
import uvloop

from benchmarks.drivers.oarlock import install
from benchmarks.drivers.protocol import OPTIONS, Producer, main, observe

LONGEST_WAIT = 30


class Client:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, token: str) -> None:
        self._reader, self._writer = reader, writer
        self._headers = f"Host: localhost\r\nAuthorization: Bearer {token}\r\nContent-Type: application/json"

    @classmethod
    async def open(cls, token: str) -> Self:
        return cls(*await asyncio.open_connection("127.0.0.1", OPTIONS["port"]), token)

    async def post(self, path: str, body: object) -> Any:
        data = msgspec.json.encode(body)
        head = f"POST /api/v1{path} HTTP/1.1\r\n{self._headers}\r\nContent-Length: {len(data)}\r\n\r\n"
        self._writer.write(head.encode() + data)
        answer = await self._reader.readuntil(b"\r\n\r\n")
        content = await self._reader.readexactly(int(re.search(rb"content-length: (\d+)", answer)[1]))
        if not answer.startswith(b"HTTP/1.1 2"):
            raise RuntimeError(answer + content)
        return msgspec.json.decode(content)


@asynccontextmanager
async def connect(connections: int) -> AsyncIterator[Producer]:
    idle = [await Client.open(OPTIONS["api_key"]) for _ in range(connections)]

    async def enqueue(n: int) -> None:
        client = idle.pop()
        await client.post("/jobs", {"task_name": "job", "payload": {"n": n}})
        idle.append(client)

    async def enqueue_many(numbers: Sequence[int]) -> None:
        await idle[0].post(
            "/jobs/batch", {"jobs": [{"task_name": "job", "payload": {"n": n}} for n in numbers]}
        )

    yield Producer(enqueue, enqueue_many)


async def lease_and_settle(number: int) -> None:
    client = await Client.open(OPTIONS["worker_token"])
    # The first waits differ, so that idle polls come round evenly.
    wait = 1 + number % LONGEST_WAIT
    while True:
        leased = await client.post("/queues/default/lease", {"max_jobs": 100, "wait_secs": wait})
        wait, done = LONGEST_WAIT, []
        for each in leased["jobs"]:
            observe(each["job"]["payload"]["n"])
            done.append({"job_id": each["job"]["id"], "lease_token": each["lease_token"]})
        if done:
            await client.post("/jobs/settle", {"jobs": done})


async def work() -> None:
    await asyncio.gather(*map(lease_and_settle, range(OPTIONS["pollers"])))


if __name__ == "__main__":
    main(install=install, connect=connect, work=lambda: uvloop.run(work()))
