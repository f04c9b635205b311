"""Oarlock's durable tasks of three steps or, with the option `width`, workflows that fan out that wide."""

import os
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

import oarlock
from benchmarks.drivers.protocol import DATABASE, OPTIONS, Producer, main, observe

app = oarlock.App(DATABASE)


def increment(n: int) -> int:
    return n + 1


@app.task(name="durable")
def durable(n: int) -> int:
    observe(n)
    job = oarlock.current()
    for name in ("first", "second", "third"):
        n = job.step(name, increment, n)
    return n


@app.task(name="split")
async def split(width: int) -> list[int]:
    observe(width)
    return list(range(width))


@app.task(name="square")
async def square(n: int) -> int:
    return n * n


@app.task(name="total")
async def total() -> int:
    squares = oarlock.current().context["square"]["results"]
    observe(len(squares))
    return sum(squares)


def call(n: int) -> oarlock.Call[object]:
    if "width" not in OPTIONS:
        return durable.bind(n)
    flow = oarlock.Workflow("squares")
    squares = flow.map("square", square, over=flow.add("split", split.bind(OPTIONS["width"])))
    flow.add("total", total.bind(), after=[squares])
    return flow.bind()


async def install() -> None:
    await app.amigrate()
    app.close()


@asynccontextmanager
async def connect(_: int) -> AsyncIterator[Producer]:
    async def enqueue_many(numbers: Sequence[int]) -> None:
        await app.aenqueue_many(map(call, numbers))

    yield Producer(lambda n: enqueue_many([n]), enqueue_many)
    app.close()


def work() -> None:
    command = Path(sys.executable).with_name("oarlock")
    os.execv(command, [command, "worker", "benchmarks.drivers.oarlock_workflows:app"])


if __name__ == "__main__":
    main(install=install, connect=connect, work=work)
