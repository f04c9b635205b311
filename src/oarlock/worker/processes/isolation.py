"""Running an attempt in a process of its own, so that a crash or a kill harms no other job."""

import asyncio
import os
import subprocess
import tempfile
import time
from contextlib import suppress
from typing import Self

import msgspec

from oarlock.background import in_thread
from oarlock.model.claims import MAX_TRACEBACK, Outcome
from oarlock.tasks.running_job import RunningJob
from oarlock.tasks.task import importable_name
from oarlock.telemetry.failures import describe, storable
from oarlock.worker.allowance import Allowance
from oarlock.worker.processes import exiting, isolated, spawning, subprocesses
from oarlock.worker.settings import WorkerSettings

# Starting a process is slow, so one is kept for this long after its last attempt.
IDLE_SECONDS = 30.0
# For a job with a timeout, how long a new process may take over its imports and start-up hooks.
START_SECONDS = 120.0
# How long an interrupted task has for its `finally` blocks. A worker that is stopping cannot wait as long.
UNWIND_SECONDS = {"timeout": 3.0, "cancel": 3.0, "release": 0.7}


class _Process:
    def __init__(self, settings: WorkerSettings) -> None:
        self._stack = tempfile.TemporaryFile()  # noqa: SIM115 - `end` closes it
        self._group = subprocesses.ProcessGroup()
        try:
            self.popen, self._connection = spawning.spawn(
                isolated.__name__, [self._stack.fileno()], self._group.id
            )
        except OSError:
            self._group.kill()
            raise
        self.allowance = Allowance(settings, self.popen.pid)

    def exchange(self, request: isolated.Request, job: RunningJob) -> Outcome | None:
        """None if the process died."""
        with suppress(EOFError, OSError):
            self._connection.send_bytes(msgspec.msgpack.encode(request))
            start_by = time.monotonic() + START_SECONDS
            while self.popen.poll() is None or self._connection.poll():
                # A process that the task forked may keep the socket open, so EOF alone cannot show a death.
                if self._connection.poll(0.5):
                    answer: Outcome | None = msgspec.msgpack.decode(
                        self._connection.recv_bytes(), type=Outcome | None
                    )
                    if answer:
                        return answer
                    job._timed_from = time.monotonic()
                elif job._claim.timeout and not job._timed_from and time.monotonic() > start_by:
                    subprocesses.kill_tree(self.popen)
        return None

    def stack_at_interrupt(self) -> str:
        return os.pread(self._stack.fileno(), MAX_TRACEBACK, 0).decode(errors="replace")

    def end(self) -> None:
        self._connection.close()
        with suppress(subprocess.TimeoutExpired):
            self.popen.wait(isolated.HOOK_SECONDS + exiting.EXIT_SECONDS)
        self._group.kill()
        self.popen.kill()  # in case it has left the group
        self.popen.wait()
        self._stack.close()


class Isolation:
    """A pool of processes, each of which runs one attempt at a time."""

    def __init__(self, target: str | None, settings: WorkerSettings) -> None:
        self._target = target
        self._settings = settings
        self._idle: dict[_Process, asyncio.TimerHandle] = {}
        self._busy: set[_Process] = set()
        self._ending: set[asyncio.Future[None]] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for process in self._busy:
            subprocesses.kill_tree(process.popen)
        for process in iter(self._take_idle, None):
            self._end(process)
        await asyncio.gather(*self._ending)

    async def run(self, job: RunningJob) -> Outcome:
        try:
            process = self._take_idle() or _Process(self._settings)
        except OSError as error:
            return Outcome(job._claim, "error", failure=describe(error))
        process.allowance.take()
        self._busy.add(process)
        request = isolated.Request(
            spawning.parent_state(job._client), self._target, _modules(job), job._claim
        )
        answer = in_thread(lambda: process.exchange(request, job))
        try:
            outcome = await asyncio.shield(answer)
        except asyncio.CancelledError:
            return await self._interrupt(process, job, answer)
        finally:
            self._busy.discard(process)
        if outcome is None:
            await in_thread(process.end)
            failure = spawning.exit_failure(process.popen.returncode)
            return Outcome(job._claim, "crashed", failure=failure, reason="alone")
        if process.popen.poll() is not None or process.allowance.check():
            self._end(process)
        else:
            self._idle[process] = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._end, process)
        outcome.claim = job._claim
        return outcome

    async def _interrupt(
        self, process: _Process, job: RunningJob, answer: asyncio.Future[Outcome | None]
    ) -> Outcome:
        """Raise CancelledError in the task, so that its `finally` blocks run, then kill its processes."""
        if job._timed_from:
            process.popen.send_signal(isolated.INTERRUPT)
            seconds = UNWIND_SECONDS[job._interruption or "release"]
            await asyncio.wait([answer], timeout=seconds * 0.8)
            if not answer.done() and process.popen.poll() is None:
                subprocesses.kill_descendants(process.popen)  # `os.system` holds the error back until then
                await asyncio.wait([answer], timeout=seconds * 0.2)
        subprocesses.kill_tree(process.popen)
        unwound = await answer
        traceback = unwound and unwound.failure and unwound.failure.traceback
        job._hung_at = traceback or storable(process.stack_at_interrupt(), MAX_TRACEBACK) or None
        await in_thread(process.end)
        return job._interrupted_outcome()

    def _take_idle(self) -> _Process | None:
        while self._idle:
            process, timer = self._idle.popitem()
            timer.cancel()
            if process.popen.poll() is None:
                return process
            self._end(process)
        return None

    def _end(self, process: _Process) -> None:
        self._idle.pop(process, None)
        ending = in_thread(process.end)
        self._ending.add(ending)
        ending.add_done_callback(self._ending.discard)


def _modules(job: RunningJob) -> list[str]:
    declared_in = job._task._declared_in
    names = [job._task.function.__module__, declared_in and declared_in.included_by]
    return [importable_name(name) for name in names if name]
