"""A process that runs one attempt at a time for `Isolation`, on its main thread."""

import asyncio
import contextvars
import faulthandler
import importlib
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, cast

import msgspec

from oarlock.background import in_thread, start_thread
from oarlock.model.claims import Claim, Outcome
from oarlock.model.errors import ConfigurationError
from oarlock.tasks.registry import Registry
from oarlock.tasks.running_job import RunningJob
from oarlock.tasks.task import Binding, Task
from oarlock.telemetry.failures import describe
from oarlock.worker import attempt
from oarlock.worker.lifespan import lifespan
from oarlock.worker.loading import load_app
from oarlock.worker.processes import exiting, spawning
from oarlock.worker.processes.spawning import ParentState

# Raises CancelledError in the task. Few programs use this signal, and `faulthandler` can handle it.
INTERRUPT = signal.SIGXCPU
# How long the shutdown hooks may take.
HOOK_SECONDS = 2.0


class Request(msgspec.Struct):
    """It is answered with None as the task is called, and then with the Outcome."""

    parent_state: ParentState
    # The application's `module:app`, if the worker was given one; else the task is found in `modules`.
    target: str | None
    modules: list[str]
    claim: Claim


def main() -> None:
    connection, [stack_file] = spawning.attach()
    loop = exiting.new_loop()
    requests: SimpleQueue[Request | None] = SimpleQueue()

    def listen() -> None:
        try:
            with suppress(EOFError, OSError):
                while True:
                    requests.put(msgspec.msgpack.decode(connection.recv_bytes(), type=Request))
            requests.put(None)
            time.sleep(HOOK_SECONDS + exiting.EXIT_SECONDS)  # the worker is gone, so end any task
        finally:
            exiting.exit_at_once(1)

    async def next_request() -> Request | None:
        return await in_thread(requests.get)

    start_thread("requests", listen)
    runner = _Runner(loop, connection, stack_file)
    while request := exiting.run(loop, next_request()):
        outcome = runner.run(request)
        sys.stdout.flush()
        connection.send_bytes(msgspec.msgpack.encode(outcome))
    with suppress(TimeoutError):
        runner.in_hook_context(asyncio.wait_for(runner.hooks.aclose(), HOOK_SECONDS))
    exiting.exit_cleanly(loop, 0)


class _Runner:
    def __init__(self, loop: asyncio.AbstractEventLoop, connection: Connection, stack_file: int) -> None:
        self.hooks = AsyncExitStack()
        self._loop = loop
        self._connection = connection
        self._stack_file = stack_file
        self._prepared: set[Binding] = set()
        # Each attempt runs in a copy, so it sees the start-up hooks' context variables.
        self._context = contextvars.copy_context()

    def in_hook_context(self, work: Any) -> None:
        exiting.run(self._loop, self._loop.create_task(work, context=self._context))

    def run(self, request: Request) -> Outcome:
        try:
            task = self._context.run(_find_task, request)
            if task._binding not in self._prepared:
                request.parent_state.apply(task._binding.client)
                self.in_hook_context(self.hooks.enter_async_context(lifespan(task._binding.hooks)))
                self._prepared.add(task._binding)
        except Exception as error:
            return Outcome(request.claim, "error", failure=describe(error))
        job, context = RunningJob(task, request.claim), self._context.copy()
        if task._is_async:
            job._handle = handle = self._loop.create_task(attempt.run_on_loop(job), context=context)
            job._stop = handle.cancel
            with self._interruptible(job):
                return exiting.run(self._loop, handle)
        with self._loop_on_another_thread(), self._interruptible(job):
            return context.run(attempt.run_on_thread, job, self._loop)

    @contextmanager
    def _interruptible(self, job: RunningJob) -> Iterator[None]:
        def interrupt(*_: object) -> None:
            # A guess. `Isolation._interrupt` knows the real cause, and makes the outcome from that.
            job._interruption = "timeout" if job._claim.timeout else "cancel"
            if job._stop and asyncio.current_task(self._loop) is not (job._handle or False):
                self._loop.call_soon_threadsafe(job._stop)
            else:  # a def task, or an async one that is blocking the loop
                raise asyncio.CancelledError

        signal.signal(INTERRUPT, interrupt)
        # It writes the stack even from C code, which a Python handler must wait for.
        faulthandler.register(INTERRUPT, self._stack_file, all_threads=False, chain=True)
        self._connection.send_bytes(msgspec.msgpack.encode(None))
        try:
            yield
        finally:
            faulthandler.unregister(INTERRUPT)
            signal.signal(INTERRUPT, lambda *_: None)

    @contextmanager
    def _loop_on_another_thread(self) -> Iterator[None]:
        """Keep the loop running for async middleware and hooks while a def task has the main thread."""
        done = self._loop.create_future()
        thread = start_thread("loop", lambda: exiting.run(self._loop, done))
        try:
            yield
        finally:
            self._loop.call_soon_threadsafe(done.set_result, None)
            thread.join()


def _find_task(request: Request) -> Task[..., Any, Any]:
    """The names imported here come from the worker's own code, never from the database."""
    sys.path[:] = request.parent_state.path
    name = request.claim.task
    if request.target and (task := load_app(request.target).tasks.get(name)):
        return cast(Task[..., Any, Any], task)
    for module in [importlib.import_module(each) for each in request.modules]:
        for member in vars(module).values():
            owner = isinstance(member, Task | Registry) and member._binding.joined
            if isinstance(owner, Registry) and name in owner._tasks:
                return owner._tasks[name]
    raise ConfigurationError(
        f"importing {request.modules[0]} does not declare {name} in an App, so it cannot run in a process"
    )
