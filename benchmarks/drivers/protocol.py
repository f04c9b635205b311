"""What every Python driver shares, so that all are timed by the same code. `protocol.mjs` is its twin.

A driver is run as `driver COMMAND JSON_ARGUMENTS` and prints its answer as JSON. It has one task, which
takes one integer and calls `observe`. The environment gives it a database and options. A worker tells
the harness what it saw by appending lines of numbers to a file.
"""

import asyncio
import itertools
import json
import os
import random
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, NamedTuple

import uvloop

DATABASE = os.environ["BENCH_DATABASE"]
OPTIONS: dict[str, Any] = json.loads(os.environ["BENCH_OPTIONS"])


class Producer(NamedTuple):
    enqueue: Callable[[int], Awaitable[object]]
    enqueue_many: Callable[[Sequence[int]], Awaitable[object]]


Connect = Callable[[int], AbstractAsyncContextManager[Producer]]


def blocking(enqueue: Callable[[int], object], enqueue_many: Callable[[Sequence[int]], object]) -> Connect:
    """For a system with no async API. If there are several connections, each gets a thread."""

    @asynccontextmanager
    async def connect(connections: int) -> AsyncIterator[Producer]:
        async def call(function: Callable[[Any], object], argument: object) -> object:
            if connections == 1:
                return function(argument)
            return await asyncio.wrap_future(threads.submit(function, argument))

        with ThreadPoolExecutor(connections) as threads:
            yield Producer(lambda n: call(enqueue, n), lambda numbers: call(enqueue_many, numbers))

    return connect


def _microseconds() -> int:
    return time.monotonic_ns() // 1000


def _report(*numbers: float) -> None:
    with open(OPTIONS["report_to"], "a") as report:
        report.write(" ".join(map(str, numbers)) + "\n")


def _report_delay(sent: int) -> None:
    _report(sent, _microseconds() - sent)


def _milestone_reporter(milestones: frozenset[int]) -> Callable[[int], None]:
    started = itertools.count(1)

    def count(_: int) -> None:
        if (number := next(started)) in milestones:
            _report(number, time.time())

    return count


observe = _milestone_reporter(frozenset(OPTIONS["milestones"])) if "milestones" in OPTIONS else _report_delay


async def bulk(connect: Connect, jobs: int, batch: int, warm_up: int = 0) -> float:
    """Enqueue in batches, one after another. Answers jobs per second."""
    async with connect(1) as producer:
        for _ in range(warm_up):
            await producer.enqueue_many(range(batch))
        began = time.perf_counter()
        for first in range(0, jobs, batch):
            await producer.enqueue_many(range(first, min(first + batch, jobs)))
        return jobs / (time.perf_counter() - began)


async def singly(connect: Connect, connections: int, seconds: float, warm_up: int) -> float:
    """Keep every connection busy with one enqueue per commit. Answers jobs per second."""
    async with connect(connections) as producer:

        async def enqueue_until(deadline: float) -> int:
            sent = 0
            while time.perf_counter() < deadline:
                await producer.enqueue(sent)
                sent += 1
            return sent

        async def warm() -> None:
            for number in range(warm_up // connections):
                await producer.enqueue(number)

        await asyncio.gather(*(warm() for _ in range(connections)))
        began = time.perf_counter()
        sent = await asyncio.gather(*(enqueue_until(began + seconds) for _ in range(connections)))
        return sum(sent) / (time.perf_counter() - began)


async def trickle(connect: Connect, gaps: list[float]) -> None:
    """After each gap, enqueue one job that carries the time. Jitter keeps them out of step with polling."""
    async with connect(1) as producer:
        for gap in gaps:
            await asyncio.sleep(gap * random.uniform(0.5, 1.5))
            await producer.enqueue(_microseconds())


async def stream(connect: Connect, batches: int, batch: int, period: float) -> float:
    """Enqueue jobs that carry the time, on a timetable that ignores the worker. Answers jobs per second."""
    async with connect(1) as producer:
        began = time.perf_counter()
        for number in range(1, batches + 1):
            await asyncio.sleep(began + number * period - time.perf_counter())
            await producer.enqueue_many([_microseconds()] * batch)
        return batches * batch / (time.perf_counter() - began)


def main(
    *, connect: Connect, work: Callable[[], None], install: Callable[[], Awaitable[None]] | None = None
) -> None:
    command, arguments = sys.argv[1], json.loads(sys.argv[2])
    if command == "work":
        work()
    elif command == "install":
        print(json.dumps(install and uvloop.run(install())))
    else:
        produce = {"bulk": bulk, "singly": singly, "trickle": trickle, "stream": stream}[command]
        print(json.dumps(uvloop.run(produce(connect, **arguments))))
