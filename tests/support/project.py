"""A user's project in a folder: a `tasks.py`, and real `oarlock` processes that run it."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress

from oarlock import App
from tests.support import forked_cli
from tests.support.helpers import eventually

PRELUDE = '''\
import asyncio, json, os, signal, time
from pathlib import Path

import oarlock
from oarlock import App, Limit, Retry

app = App()
HERE = Path(__file__).parent


def note(event, **fields):
    """Append to a log kept outside Oarlock."""
    line = json.dumps({"event": event, "pid": os.getpid(), "at": time.time(), **fields}) + "\\n"
    with open(HERE / "notes.jsonl", "a") as file:
        file.write(line)


def gate(name):
    """Block until the test opens this gate."""
    while not (HERE / f"{name}.gate").exists():
        time.sleep(0.01)


async def agate(name):
    while not (HERE / f"{name}.gate").exists():
        await asyncio.sleep(0.01)

'''


class Process:
    """Runs in a process group of its own, so that a signal can reach it as it would a whole machine."""

    def __init__(self, command, log_path, **options):
        self._log_path = log_path
        with open(log_path, "w") as log:
            self.popen = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True, **options)
        self.pid = self.popen.pid

    @property
    def log(self):
        return self._log_path.read_text()

    def await_log(self, text, count=1):
        eventually(lambda: self.log.count(text) >= count or self.popen.poll() is not None)
        assert self.log.count(text) >= count, self.log

    def signal(self, number):
        self.popen.send_signal(number)

    def signal_group(self, number):
        os.killpg(self.pid, number)

    def wait(self, timeout=60):
        return self.popen.wait(timeout)

    def close(self):
        with suppress(ProcessLookupError):
            self.signal_group(signal.SIGKILL)
        self.popen.wait()


class Project:
    def __init__(self, folder, url):
        self.folder = folder
        self.url = url
        # Knows no task, as a producer without the code would not.
        self.app = App(url)
        self.processes = []
        folder.mkdir()

    def write(self, source, module="tasks"):
        (self.folder / f"{module}.py").write_text(PRELUDE + textwrap.dedent(source))

    def start(self, *arguments, url=None, python=("-m", "oarlock"), env=None):
        log_path = self.folder / f"process{len(self.processes)}.log"
        command = [sys.executable, *python, *map(str, arguments)]
        self.processes.append(Process(command, log_path, cwd=self.folder, env=self._env(url, env)))
        return self.processes[-1]

    def worker(self, *options, module="tasks", ready=True, **settings):
        process = self.start("worker", f"{module}:app", *options, **settings)
        if ready:
            process.await_log("is ready")
        return process

    def cli(self, *arguments, check=True, input=None):
        done = forked_cli.run(list(map(str, arguments)), cwd=self.folder, env=self._env(), input=input)
        assert not check or done.returncode == 0, done.stderr
        return done

    def cli_json(self, *arguments):
        return json.loads(self.cli(*arguments, "--json").stdout)

    def open_gate(self, name):
        (self.folder / f"{name}.gate").touch()

    def notes(self, event=None):
        path = self.folder / "notes.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [note for note in map(json.loads, lines) if event in (None, note["event"])]

    def await_notes(self, event, count=1, timeout=30):
        eventually(lambda: len(self.notes(event)) >= count, timeout)
        return self.notes(event)

    def close(self):
        for process in self.processes:
            process.close()
            print(process.log[-5000:])  # pytest shows it if the test failed
        self.app.close()

    def _env(self, url=None, more=None):
        return os.environ | {"OARLOCK_DATABASE_URL": url or self.url} | (more or {})
