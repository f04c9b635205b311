"""A worker for the backlogs of `benchmarks.workloads`. The option `flags` goes to its command line."""

import asyncio
import os
import sys
from pathlib import Path

from benchmarks.drivers.oarlock import connect, install
from benchmarks.drivers.protocol import DATABASE, OPTIONS, main, observe
from oarlock import App

app = App(DATABASE)


async def job(n: int) -> None:
    pass


for number in range(OPTIONS["tasks"]):
    app.task(name=f"job{number}")(job)


@app.task(name="sleep")
async def sleep(n: int) -> None:
    await asyncio.sleep(0.05)


@app.task(name="timed")
async def timed(n: int) -> None:
    """With the argument 0, its report is the time of its start."""
    observe(0)


def work() -> None:
    command = Path(sys.executable).with_name("oarlock")
    os.execv(
        command, [command, "worker", "benchmarks.drivers.oarlock_workloads:app", *OPTIONS.get("flags", [])]
    )


if __name__ == "__main__":
    main(install=install, connect=connect, work=work)
