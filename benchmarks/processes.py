"""Runs drivers: a producer to its end, or a worker in the background."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from benchmarks.databases import Database
from benchmarks.errors import BenchmarkError
from benchmarks.systems import System

PATIENCE_SECONDS = 300
POLL_SECONDS = 0.005


def run_driver(
    system: System,
    database: Database,
    command: str,
    *,
    timeout: float = PATIENCE_SECONDS,
    **arguments: object,
) -> Any:
    """Run one of a driver's commands and return its answer."""
    invocation = _invocation(system, database, command, arguments)
    outcome = subprocess.run(**invocation, capture_output=True, text=True, timeout=timeout)
    if outcome.returncode != 0:
        raise BenchmarkError(f"{system.label} failed to {command}:\n{outcome.stderr[-3000:]}")
    return json.loads(outcome.stdout.splitlines()[-1])


class Worker:
    """A running worker and the reports that its jobs have written."""

    def __init__(self, system: System, process: subprocess.Popen[bytes], report: Path, log: Path) -> None:
        self._system = system
        self._process = process
        self._report = report
        self._log = log

    def processes(self) -> list[psutil.Process]:
        """The process that was started, then its descendants."""
        first = psutil.Process(self._process.pid)
        return [first, *first.children(recursive=True)]

    def reports(self) -> list[list[float]]:
        *whole_lines, _ = self._report.read_text().split("\n")
        return [[float(number) for number in line.split()] for line in whole_lines]

    def wait_for_reports(self, count: int) -> list[list[float]]:
        for _ in self.polling():
            if len(reports := self.reports()) >= count:
                break
        return reports

    def polling(self, period: float = POLL_SECONDS) -> Iterator[None]:
        """Yield now and after every period. Raises if the worker dies or the wait drags on."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            yield
            time.sleep(period)
        trouble = "took too long" if self._process.poll() is None else "exited"
        raise BenchmarkError(
            f"The worker of {self._system.label} {trouble}:\n{self._log.read_text()[-3000:]}"
        )

    def stop(self) -> None:
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


@contextlib.contextmanager
def start_worker(
    system: System, database: Database, *, milestones: list[int] | None = None
) -> Iterator[Worker]:
    """Run a worker for the length of the block.

    With `milestones`, it reports (n, Unix time) as it starts its nth job, for each n listed. Without, it
    takes each job's argument for the time it was sent and reports (sent, delay) in microseconds.
    """
    with tempfile.TemporaryDirectory(prefix="oarlock-bench-") as directory:
        report, log = Path(directory, "report"), Path(directory, "log")
        report.touch()
        options = {"report_to": str(report)} | ({} if milestones is None else {"milestones": milestones})
        invocation = _invocation(system.variant(system.qualifier, **options), database, "work", {})
        with log.open("wb") as output:
            process = subprocess.Popen(**invocation, stdout=output, stderr=output, process_group=0)
        worker = Worker(system, process, report, log)
        try:
            yield worker
        finally:
            worker.stop()


def _invocation(system: System, database: Database, command: str, arguments: object) -> dict[str, Any]:
    launcher, directory = system.launcher()
    settings = {"BENCH_DATABASE": database.url, "BENCH_OPTIONS": json.dumps(system.options)}
    return {
        "args": [*launcher, command, json.dumps(arguments)],
        "cwd": directory,
        "env": os.environ | settings,
        "stdin": subprocess.DEVNULL,
    }
