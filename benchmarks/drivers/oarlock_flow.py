"""An Oarlock worker for backlogs of `job`, which does nothing, among which a `probe` reports its delay."""

import os
import sys
from pathlib import Path

from benchmarks.drivers.oarlock import connect, install
from benchmarks.drivers.protocol import DATABASE, main, observe
from oarlock import App

app = App(DATABASE)


@app.task(name="job")
async def job(n: int) -> None:
    pass


@app.task(name="probe")
async def probe(n: int) -> None:
    observe(n)


def work() -> None:
    command = Path(sys.executable).with_name("oarlock")
    os.execv(command, [command, "worker", "benchmarks.drivers.oarlock_flow:app"])


if __name__ == "__main__":
    main(install=install, connect=connect, work=work)
