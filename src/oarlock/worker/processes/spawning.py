"""Starting a Python process that talks over a socket and dies with its parent.

A fresh interpreter, not a fork: the parent has threads, and perhaps the application's connections.
"""

import atexit
import ctypes
import io
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import cast

import msgspec

from oarlock.client.client import Client
from oarlock.model.claims import Failure
from oarlock.telemetry import logs
from oarlock.telemetry.logs import LogFormat, configure_logging
from oarlock.worker.processes import subprocesses

_PR_SET_PDEATHSIG = 1


class ParentState(msgspec.Struct, kw_only=True):
    """What a new process needs in order to see the application as its parent does."""

    path: list[str]
    url: str
    schema: str
    logging: tuple[LogFormat, str] | None

    def apply(self, client: Client) -> None:
        client._point_at(self.url, self.schema)
        if self.logging:
            configure_logging(*self.logging)


def parent_state(client: Client) -> ParentState:
    database = client._database
    return ParentState(
        path=list(map(str, sys.path)),
        url=database.url,
        schema=database.settings.schema,
        logging=logs.configured,
    )


def spawn(
    module: str, more_files: Sequence[int] = (), group: int | None = None
) -> tuple[subprocess.Popen[bytes], Connection]:
    """Call from a long-lived thread: on Linux, the child is killed when the calling thread ends."""
    ours, theirs = socket.socketpair()
    with theirs:
        files = [theirs.fileno(), *more_files]
        # -P keeps the working directory off the path until Oarlock itself is imported.
        command = [
            sys.executable,
            "-P",
            "-c",
            f"import {module} as m; m.main()",
            str(os.getpid()),
            *map(str, files),
        ]
        popen = subprocess.Popen(command, pass_fds=files, stdin=subprocess.DEVNULL, process_group=group)
        return popen, Connection(ours.detach())


def attach() -> tuple[Connection, list[int]]:
    """Call first in the child. Returns the connection to the parent, and the parent's `more_files`."""
    parent, connection, *files = map(int, sys.argv[1:])
    if sys.platform == "linux":  # works even while a task holds the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    for number in (signal.SIGINT, signal.SIGTERM):
        # The parent handles signals to the process group. Not SIG_IGN, which subprocesses would inherit.
        signal.signal(number, lambda *_: None)
    atexit.register(subprocesses.terminate_descendants)  # registered first, so it runs last
    os.register_at_fork(after_in_child=_restore_default_signals)
    cast(io.TextIOWrapper, sys.stdout).reconfigure(line_buffering=True)  # or a kill loses what tasks printed
    for file in (connection, *files):
        os.set_inheritable(file, False)
    return Connection(connection), files


def _restore_default_signals() -> None:
    """A process that a task forks must obey SIGTERM, which is how multiprocessing terminates it."""
    signal.set_wakeup_fd(-1)
    atexit.unregister(subprocesses.terminate_descendants)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def exit_failure(returncode: int) -> Failure:
    if returncode >= 0:
        return Failure("ProcessDied", f"its process exited with status {returncode}")
    return Failure(
        "ProcessDied", f"its process was killed by signal {-returncode} ({signal.strsignal(-returncode)})"
    )
