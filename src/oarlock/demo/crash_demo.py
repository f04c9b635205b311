"""The default demo: runs jobs while one fails and a worker is killed, then checks every result."""

import hashlib
import os
import signal
import sysconfig
import time
from collections import defaultdict
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from oarlock.client.job import Job
from oarlock.demo.tasks import COMPRESSORS, Measured, measure
from oarlock.demo.temporary_worker import DemoEnvironment
from oarlock.model.records import JobInfo, WorkerInfo

LIBRARY = Path(sysconfig.get_path("stdlib"))
NOT_LIBRARY = {"site-packages", "dist-packages", "test", "idle_test", "__pycache__"}
PROCESSES = 2
CONCURRENCY = 2
REFRESH = 0.05
KILL_AFTER = 0.4
PACKAGES_LISTED = 8


def library_files() -> list[Path]:
    found = []
    for folder, subfolders, names in os.walk(LIBRARY):
        subfolders[:] = set(subfolders) - NOT_LIBRARY
        found += [Path(folder, name) for name in names if name.endswith(".py")]
    return sorted(path for path in found if path.is_file())


class CrashDemo:
    def __init__(self, environment: DemoEnvironment, files: list[Path], console: Console) -> None:
        self._environment = environment
        self._app = environment.app
        self._files = files
        self._console = console
        self._began = time.monotonic()
        self._jobs: list[Job[Measured]] = []
        self._has_failed = self._recovered = False
        self._killed: WorkerInfo | None = None
        self._workers_seen: set[int] = set()

    def run(self) -> bool:
        """Returns whether every job ended with the right result."""
        self._console.print(
            f"[bold]Oarlock demo[/]: checksum and compress {len(self._files):,} files of Python's standard "
            "library.\nOne job will raise an error, and one worker process will be killed.\n"
        )
        # The failing job has a higher priority, so that its retry does not wait behind all the others.
        calls = [measure.using(priority=1).bind(self._files[0], fail_once=True)]
        self._jobs = self._app.enqueue_many(calls + [measure.bind(path) for path in self._files[1:]])
        self._log("cyan", f"Enqueued {len(self._jobs):,} jobs in {self._app._database.label}")
        self._environment.start_worker(f"--processes={PROCESSES}", f"--concurrency={CONCURRENCY}")
        self._log("cyan", f"Started `oarlock worker` with {PROCESSES} processes")
        self._watch()
        infos = self._app.jobs.list(limit=len(self._jobs))
        completed = {info.id for info in infos if info.state == "completed"}
        results = {
            path: job.result()
            for path, job in zip(self._files, self._jobs, strict=True)
            if job.id in completed
        }
        self._console.print("", _report(results), "")
        return self._print_totals(infos, results)

    def _log(self, colour: str, text: str) -> None:
        self._console.print(f"{time.monotonic() - self._began:5.1f} s  {text}", style=colour, markup=False)

    def _watch(self) -> None:
        columns = [BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}")]
        with Progress(*columns, console=self._console, transient=True) as progress:
            bar, ended = progress.add_task("", total=len(self._jobs)), 0
            while ended < len(self._jobs):
                time.sleep(REFRESH)
                self._environment.check_worker()
                ended = self._app.jobs.count(state=["completed", "failed", "cancelled"])
                workers = self._app.workers.list()
                holdings = ", ".join(f"pid {worker.pid} holds {worker.running}" for worker in workers)
                progress.update(bar, completed=ended, description=holdings)
                self._follow_failing_job()
                self._follow_workers(workers, ended / len(self._jobs))
        self._log("green", "Every job has ended")

    def _follow_failing_job(self) -> None:
        if self._recovered:
            return
        job = self._jobs[0].info()
        if not self._has_failed and any(error.type == "OSError" for error in job.errors):
            self._has_failed = True
            self._log("yellow", f"Job {job.id} raised {job.last_error}. It will be retried")
        if job.state == "completed":
            self._recovered = True
            self._log("green", f"Job {job.id} completed on attempt {job.attempts}")

    def _follow_workers(self, workers: list[WorkerInfo], done: float) -> None:
        newcomers = [worker for worker in workers if worker.id not in self._workers_seen]
        self._workers_seen.update(worker.id for worker in workers)
        if self._killed is None:
            busy = [worker for worker in workers if worker.running]
            if done >= KILL_AFTER and busy and self._kill_if_busy(busy[0]):
                self._killed = busy[0]
                self._log("red", f"Killed worker process {self._killed.pid} with SIGKILL, in mid-job")
        elif newcomers and len(self._workers_seen) > PROCESSES:
            self._log("green", f"Process {newcomers[-1].pid} took its place")

    def _kill_if_busy(self, worker: WorkerInfo) -> bool:
        """SIGSTOP comes first, or the worker could finish its last job between the check and SIGKILL."""
        busy = False
        os.kill(worker.pid, signal.SIGSTOP)
        try:
            time.sleep(REFRESH)
            busy = any(each.id == worker.id and each.running for each in self._app.workers.list())
        finally:
            os.kill(worker.pid, signal.SIGKILL if busy else signal.SIGCONT)
        return busy

    def _print_totals(self, infos: list[JobInfo], results: dict[Path, Measured]) -> bool:
        right = sum(
            result.sha256 == hashlib.sha256(path.read_bytes()).hexdigest() for path, result in results.items()
        )
        lost = len(self._jobs) - right
        counts = {
            "Enqueued": len(self._jobs),
            "Completed": len(results),
            "Retried after an error": sum(info.attempts > 1 for info in infos),
            "Recovered from the killed process": sum(info.crashes > 0 for info in infos),
            "Checksums that match a second reading": right,
        }
        table = Table.grid(padding=(0, 2))
        table.add_column()
        table.add_column(justify="right")
        for name, count in counts.items():
            table.add_row(name, f"{count:,}")
        table.add_row("Lost", f"{lost:,}", style="bold red" if lost else "bold green")
        self._console.print(table)
        return not lost


def _report(results: dict[Path, Measured]) -> Table:
    packages = defaultdict(list)
    for path, result in results.items():
        packages[path.relative_to(LIBRARY).parts[0]].append(result)
    largest = sorted(packages, key=lambda name: -sum(each.size for each in packages[name]))
    table = Table("largest packages", box=None, pad_edge=False, header_style="bold")
    for heading in ("files", "kB", *COMPRESSORS):
        table.add_column(heading, justify="right")
    for name in largest[:PACKAGES_LISTED]:
        table.add_row(name, *_figures(packages[name]))
    table.add_row("all", *_figures(list(results.values())), style="bold")
    return table


def _figures(results: list[Measured]) -> list[str]:
    size = sum(each.size for each in results)
    shares = [sum(each.compressed[name] for each in results) / max(size, 1) for name in COMPRESSORS]
    return [f"{len(results):,}", f"{size / 1000:,.0f}", *(f"{share:.1%}" for share in shares)]
