"""Runs an `oarlock` command in a process of its own, forked from one that has done the slow imports.

Importing is most of a short command's time. Workers, servers and the manual's examples start the usual way.
"""

import atexit
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from oarlock.cli import main

TIMEOUT_SECONDS = 90
STREAMS = ("stdin", "stdout", "stderr")

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [__name__, "oarlock.cli.common", "oarlock.store.postgres.database", "oarlock.store.sqlite.database"]
)


def run(arguments, *, cwd, env, input=None):
    with tempfile.TemporaryDirectory() as folder:
        stdin, stdout, stderr = files = [Path(folder, name) for name in STREAMS]
        stdin.write_text(input or "")
        process = _context.Process(target=_become_the_command, args=(arguments, cwd, env, files))
        process.start()
        try:
            process.join(TIMEOUT_SECONDS)
            if process.exitcode is None:
                raise subprocess.TimeoutExpired(arguments, TIMEOUT_SECONDS)
        finally:
            process.kill()
            process.join()
        return subprocess.CompletedProcess(
            arguments, process.exitcode, stdout.read_text(), stderr.read_text()
        )


def _become_the_command(arguments, cwd, env, files):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = ["oarlock", *arguments]
    for name, path in zip(STREAMS, files, strict=True):
        with path.open("r" if name == "stdin" else "w") as file:
            os.dup2(file.fileno(), getattr(sys, name).fileno())
    try:
        main()
    finally:
        atexit._run_exitfuncs()  # multiprocessing would skip them
