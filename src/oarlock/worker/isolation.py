"""Running an attempt in a process that has nothing else to lose, and that can be killed alone."""

import asyncio
import importlib
import os
import subprocess
import sys
import time
from contextlib import AsyncExitStack, suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, NamedTuple, Self, cast

import msgspec

from oarlock.background import in_thread, start_thread
from oarlock.model.claims import Claim, Outcome
from oarlock.model.errors import ConfigurationError
from oarlock.tasks.registry import Registry
from oarlock.tasks.running_job import RunningJob
from oarlock.tasks.task import Binding, Task, importable_name
from oarlock.telemetry.failures import describe
from oarlock.worker import attempt, spawning
from oarlock.worker.lifespan import lifespan
from oarlock.worker.loading import load_app
from oarlock.worker.spawning import Inheritance

# Starting a process is slow, so one is kept for this long after its last attempt.
IDLE_SECONDS = 30.0
EXIT_WAIT = 2.0


class _Assignment(msgspec.Struct):
    inheritance: Inheritance
    # The application's `module:app`, if the worker was given one; else the task is found in its module.
    target: str | None
    module: str
    claim: Claim


class _Process(NamedTuple):
    popen: subprocess.Popen[bytes]
    line: Connection

    def exchange(self, assignment: _Assignment) -> Outcome | None:
        try:
            self.line.send_bytes(msgspec.msgpack.encode(assignment))
            # A process that the task forked may hold the line open after the task's own has died.
            while not self.line.poll(0.5):
                if self.popen.poll() is not None:
                    raise EOFError
            return msgspec.msgpack.decode(self.line.recv_bytes(), type=Outcome)
        except (EOFError, OSError):
            self.end()
            return None

    def end(self) -> None:
        self.line.close()
        with suppress(subprocess.TimeoutExpired):
            self.popen.wait(EXIT_WAIT)
        self.popen.kill()
        self.popen.wait()


class Isolation:
    """Processes run one attempt at a time, and are used again."""

    def __init__(self, target: str | None) -> None:
        self._target = target
        self._idle: dict[_Process, asyncio.TimerHandle] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.gather(*(in_thread(process.end) for process in iter(self._take_idle, None)))

    async def run(self, job: RunningJob) -> Outcome:
        claim = job._claim
        try:
            process = self._take_idle() or _Process(*spawning.spawn(__name__))
        except OSError as error:
            return Outcome(claim, "error", failure=describe(error))
        module = importable_name(job._task.function.__module__)
        assignment = _Assignment(spawning.inheritance(job._client), self._target, module, claim)
        answer = in_thread(lambda: process.exchange(assignment))
        try:
            outcome = await asyncio.shield(answer)
        except asyncio.CancelledError:
            process.popen.kill()
            await answer
            return job._interrupted_outcome()
        if outcome is None:
            return Outcome(claim, "crashed", failure=spawning.death(process.popen.returncode), reason="alone")
        self._idle[process] = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._dismiss, process)
        outcome.claim = claim
        return outcome

    def _take_idle(self) -> _Process | None:
        while self._idle:
            process, dismissal = self._idle.popitem()
            dismissal.cancel()
            if process.popen.poll() is None:
                return process
            process.line.close()
        return None

    def _dismiss(self, process: _Process) -> None:
        del self._idle[process]
        start_thread("dismissal", process.end)


def main() -> None:
    line, _ = spawning.attach()
    spawning.run_and_exit(_serve(line))


async def _serve(line: Connection) -> int:
    assignments: SimpleQueue[_Assignment | None] = SimpleQueue()

    def listen() -> None:
        try:
            with suppress(EOFError, OSError):
                while True:
                    assignments.put(msgspec.msgpack.decode(line.recv_bytes(), type=_Assignment))
            assignments.put(None)
            time.sleep(EXIT_WAIT)  # for the shutdown hooks; a task that is still running has lost its worker
        finally:
            os._exit(1)

    start_thread("line", listen)
    loop = asyncio.get_running_loop()
    async with AsyncExitStack() as stack:
        prepared: set[Binding] = set()
        while assignment := await in_thread(assignments.get):
            try:
                task = _find_task(assignment)
                if task._binding not in prepared:
                    assignment.inheritance.take_up(task._binding.client)
                    await stack.enter_async_context(lifespan(task._binding.hooks))
                    prepared.add(task._binding)
            except Exception as error:
                outcome = Outcome(assignment.claim, "error", failure=describe(error))
            else:
                job = RunningJob(task, assignment.claim)
                if task._is_async:
                    outcome = await asyncio.create_task(attempt.run_on_loop(job))
                else:
                    outcome = await asyncio.to_thread(attempt.run_on_thread, job, loop)
            sys.stdout.flush()
            line.send_bytes(msgspec.msgpack.encode(outcome))
    return 0


def _find_task(assignment: _Assignment) -> Task[..., Any, Any]:
    """The names imported here come from the worker's own code, never from the database."""
    sys.path[:] = assignment.inheritance.path
    name = assignment.claim.task
    if assignment.target and (task := load_app(assignment.target).tasks.get(name)):
        return cast(Task[..., Any, Any], task)
    for member in vars(importlib.import_module(assignment.module)).values():
        owner = member._binding.client if isinstance(member, Task) else member
        if isinstance(owner, Registry) and name in owner._tasks:
            return owner._tasks[name]
    raise ConfigurationError(
        f"importing {assignment.module} does not declare {name}, so it cannot run in a process"
    )
