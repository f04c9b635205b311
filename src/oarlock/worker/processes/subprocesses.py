"""Stopping the programs that tasks start, when their attempt is interrupted or the worker ends."""

import contextvars
import functools
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import psutil

from oarlock.model.attempt import running_batch, running_job, timed_try

# Waits until nobody holds the other end of its standard input, and then kills its process group.
_GUARD = "import os, signal; signal.signal(signal.SIGTERM, signal.SIG_IGN); os.read(0, 1); os.killpg(0, 9)"


class ProcessGroup:
    """A process group that is killed when this process ends, even by SIGKILL."""

    def __init__(self) -> None:
        command = [sys.executable, "-I", "-S", "-c", _GUARD]
        # In an empty context, or the guard would count as the running job's.
        self._guard = contextvars.Context().run(
            subprocess.Popen, command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, process_group=0
        )
        self.id: int = self._guard.pid

    @property
    def exists(self) -> bool:
        return self._guard.poll() is None

    def kill(self) -> None:
        if self._guard.returncode is None:  # once the guard is reaped, its id may be another's
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.id, signal.SIGKILL)
        self._guard.communicate()


class _Tracker:
    def __init__(self) -> None:
        self.owns_process = False
        self._group: ProcessGroup | None = None
        self._lock = threading.Lock()

    def group_for(self, options: dict[str, Any]) -> int | None:
        """The process group for a program that a job starts, unless it asks for one of its own."""
        chooses = options.get("start_new_session") or options.get("preexec_fn")
        if chooses or options.get("process_group") is not None or not (self.owns_process and _jobs()):
            return None
        with self._lock:
            if not (self._group and self._group.exists):
                self._group = ProcessGroup()
            return self._group.id


_tracker = _Tracker()
group_for = _tracker.group_for


def track(*, owns_process: bool = False) -> None:
    """Note each `subprocess.Popen` on the job that makes it. No audit hook gives the process's id."""
    _tracker.owns_process |= owns_process
    _wrap_popen()


@functools.cache
def _wrap_popen() -> None:
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_and_note(popen: Any, /, *args: Any, **options: Any) -> None:
        if group := group_for(options):
            options["process_group"] = group
        start(popen, *args, **options)
        note(popen.pid)

    subprocess.Popen.__init__ = start_and_note  # type: ignore[method-assign,assignment]


def note(pid: int) -> None:
    for job in _jobs():
        with suppress(psutil.Error):
            job._subprocesses = (*filter(psutil.Process.is_running, job._subprocesses), psutil.Process(pid))
            if this_try := timed_try.get():
                this_try.on_timeout(functools.partial(signal_trees, job._subprocesses[-1:], signal.SIGKILL))


def signal_trees(roots: Iterable[psutil.Process], number: signal.Signals) -> tuple[psutil.Process, ...]:
    """Signal processes and their descendants, and return those that were alive."""
    found, signalled = [], []
    for root in roots:
        with suppress(psutil.Error):
            found += [root, *root.children(recursive=True)]
    for process in dict.fromkeys(found):
        with suppress(psutil.Error):
            process.send_signal(number)
            signalled.append(process)
    return tuple(signalled)


def kill_tree(popen: subprocess.Popen[bytes]) -> None:
    with suppress(psutil.Error):  # another thread may reap it after `poll`
        if popen.poll() is None:
            signal_trees([psutil.Process(popen.pid)], signal.SIGKILL)


def kill_descendants(popen: subprocess.Popen[bytes]) -> None:
    with suppress(psutil.Error):
        signal_trees(psutil.Process(popen.pid).children(), signal.SIGKILL)


def terminate_descendants() -> None:
    """For what `os.system` and `multiprocessing` start. A daemon, with a session of its own, is spared."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == os.getsid(0):
                process.terminate()


def _jobs() -> tuple[Any, ...]:
    job = running_job.get()
    return (job,) if job else running_batch.get()
