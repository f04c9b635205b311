"""Running an attempt in a process of its own, so that a crash or a kill harms no other job."""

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
from oarlock.worker.spawning import ParentState

# Starting a process is slow, so one is kept for this long after its last attempt.
IDLE_SECONDS = 30.0
EXIT_WAIT = 2.0


class _Request(msgspec.Struct):
    parent_state: ParentState
    # The application's `module:app`, if the worker was given one; else the task is found in its module.
    target: str | None
    module: str
    claim: Claim


class _Process(NamedTuple):
    popen: subprocess.Popen[bytes]
    connection: Connection

    def exchange(self, request: _Request) -> Outcome | None:
        try:
            self.connection.send_bytes(msgspec.msgpack.encode(request))
            # A process that the task forked may keep the socket open, so EOF alone cannot show a death.
            while not self.connection.poll(0.5):
                if self.popen.poll() is not None:
                    raise EOFError
            return msgspec.msgpack.decode(self.connection.recv_bytes(), type=Outcome)
        except (EOFError, OSError):
            self.end()
            return None

    def end(self) -> None:
        self.connection.close()
        with suppress(subprocess.TimeoutExpired):
            self.popen.wait(EXIT_WAIT)
        self.popen.kill()
        self.popen.wait()


class Isolation:
    """A pool of processes, each of which runs one attempt at a time."""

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
        request = _Request(spawning.parent_state(job._client), self._target, module, claim)
        answer = in_thread(lambda: process.exchange(request))
        try:
            outcome = await asyncio.shield(answer)
        except asyncio.CancelledError:
            process.popen.kill()
            await answer
            return job._interrupted_outcome()
        if outcome is None:
            return Outcome(
                claim, "crashed", failure=spawning.exit_failure(process.popen.returncode), reason="alone"
            )
        self._idle[process] = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._end_idle, process)
        outcome.claim = claim
        return outcome

    def _take_idle(self) -> _Process | None:
        while self._idle:
            process, timer = self._idle.popitem()
            timer.cancel()
            if process.popen.poll() is None:
                return process
            process.connection.close()
        return None

    def _end_idle(self, process: _Process) -> None:
        del self._idle[process]
        start_thread("end-idle-process", process.end)


def main() -> None:
    connection, _ = spawning.attach()
    spawning.run_and_exit(_serve(connection))


async def _serve(connection: Connection) -> int:
    requests: SimpleQueue[_Request | None] = SimpleQueue()

    def listen() -> None:
        try:
            with suppress(EOFError, OSError):
                while True:
                    requests.put(msgspec.msgpack.decode(connection.recv_bytes(), type=_Request))
            requests.put(None)
            time.sleep(EXIT_WAIT)  # the worker is gone: allow the shutdown hooks, then end any task
        finally:
            os._exit(1)

    start_thread("requests", listen)
    async with AsyncExitStack() as stack:
        prepared: set[Binding] = set()
        while request := await in_thread(requests.get):
            try:
                task = _find_task(request)
                if task._binding not in prepared:
                    request.parent_state.apply(task._binding.client)
                    await stack.enter_async_context(lifespan(task._binding.hooks))
                    prepared.add(task._binding)
            except Exception as error:
                outcome = Outcome(request.claim, "error", failure=describe(error))
            else:
                outcome = await asyncio.create_task(attempt.run(RunningJob(task, request.claim)))
            sys.stdout.flush()
            connection.send_bytes(msgspec.msgpack.encode(outcome))
    return 0


def _find_task(request: _Request) -> Task[..., Any, Any]:
    """The names imported here come from the worker's own code, never from the database."""
    sys.path[:] = request.parent_state.path
    name = request.claim.task
    if request.target and (task := load_app(request.target).tasks.get(name)):
        return cast(Task[..., Any, Any], task)
    for member in vars(importlib.import_module(request.module)).values():
        owner = member._binding.client if isinstance(member, Task) else member
        if isinstance(owner, Registry) and name in owner._tasks:
            return owner._tasks[name]
    raise ConfigurationError(
        f"importing {request.module} does not declare {name}, so it cannot run in a process"
    )
