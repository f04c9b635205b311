"""Running the event loop of a process that Oarlock started, and ending that process in bounded time."""

import asyncio
import atexit
import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Awaitable
from typing import Any, NoReturn, TypeVar

from oarlock.background import start_thread
from oarlock.worker.processes import subprocesses

T = TypeVar("T")

# How long an exit waits for threads that are not daemons, and how long it may take in all.
THREAD_WAIT = 1.0
EXIT_SECONDS = 4


def new_loop() -> asyncio.AbstractEventLoop:
    try:
        import uvloop
    except ImportError:
        loop = asyncio.new_event_loop()
    else:

        class Loop(uvloop.Loop):
            """uvloop starts programs without `subprocess.Popen`, which `subprocesses.track` wraps."""

            async def subprocess_exec(self, *args: Any, **options: Any) -> Any:
                return await _start_tracked(super().subprocess_exec, args, options)

            async def subprocess_shell(self, *args: Any, **options: Any) -> Any:
                return await _start_tracked(super().subprocess_shell, args, options)

        loop = Loop()
    asyncio.set_event_loop(loop)
    return loop


async def _start_tracked(start: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if group := subprocesses.group_for(options):
        options["preexec_fn"] = functools.partial(os.setpgid, 0, group)
    transport, protocol = await start(*args, **options)
    subprocesses.note(transport.get_pid())
    return transport, protocol


def run(loop: asyncio.AbstractEventLoop, work: Awaitable[T]) -> T:
    task = asyncio.ensure_future(work, loop=loop)
    while not task.done():
        try:
            loop.run_until_complete(asyncio.wait([task]))
        except (SystemExit, KeyboardInterrupt):  # asyncio lets these escape from any task that a job starts
            continue
    return task.result()


def exit_cleanly(loop: asyncio.AbstractEventLoop, status: int) -> NoReturn:
    """An ordinary exit, which runs `atexit` functions and flushes files."""
    bound_exit(status)
    if tasks := asyncio.all_tasks(loop):
        for task in tasks:
            task.cancel()
        run(loop, asyncio.wait(tasks, timeout=THREAD_WAIT / 2))
    sys.exit(status)


def bound_exit(status: int) -> None:
    """Call just before exiting, so that neither a thread nor an `atexit` function can hold the process up."""
    reached_atexit = threading.Event()
    atexit.register(reached_atexit.set)  # the last registered is the first to run

    def watch() -> None:
        if not reached_atexit.wait(THREAD_WAIT):
            start_thread("atexit", atexit._run_exitfuncs).join(EXIT_SECONDS - THREAD_WAIT - 0.5)
        else:
            time.sleep(EXIT_SECONDS - THREAD_WAIT)
        exit_at_once(status)

    start_thread("exit", watch)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # no Python thread runs while the interpreter is torn down
    signal.alarm(EXIT_SECONDS + 1)


def exit_at_once(status: int) -> NoReturn:
    try:
        subprocesses.terminate_descendants()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)
