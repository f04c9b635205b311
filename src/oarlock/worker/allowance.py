"""How much more a process may do before it is replaced: `--max-jobs-per-process` and `--max-memory`."""

import itertools

import psutil

from oarlock.worker.settings import WorkerSettings


class Allowance:
    """Any thread may use it. A process always gets one job, however much memory its imports take."""

    def __init__(self, settings: WorkerSettings, pid: int | None = None) -> None:
        self._max_jobs = settings.max_jobs_per_process
        self._max_memory = settings.max_memory
        self._process = psutil.Process(pid)
        self._counter = itertools.count(1)
        self._jobs = 0
        # Why the process is to be replaced, once it is.
        self.spent: str | None = None

    def take(self) -> bool:
        """Count a job that is about to start. False if it must go to another process."""
        if self.check():
            return False
        self._jobs = jobs = next(self._counter)
        if self._max_jobs and jobs >= self._max_jobs:
            self.spent = f"it has taken {self._max_jobs:,} jobs"
        return jobs <= (self._max_jobs or jobs)

    def check(self) -> str | None:
        if self._max_memory and self._jobs and not self.spent:
            used = self._process.memory_info().rss
            if used > self._max_memory:
                self.spent = f"it uses {used / 2**20:,.0f} MB of memory"
        return self.spent
