import os
import shutil
import sys

import pytest

from tests.support.project import Process

# Django's test runner runs these, in a process of its own.
collect_ignore = ["site"]


class Checkout:
    """A copy of a project's folder, and the processes that run in it."""

    def __init__(self, source, folder, python, env):
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("__pycache__", "*.db*"))
        self.folder, self.python, self.env = folder, python, env
        self.processes = []

    def start(self, *arguments, **env):
        log = self.folder / f"process{len(self.processes)}.log"
        command = [self.python, *map(str, arguments)]
        self.processes.append(Process(command, log, cwd=self.folder, env=os.environ | self.env | env))
        return self.processes[-1]

    def run(self, *arguments, status=0, **env):
        process = self.start(*arguments, **env)
        assert process.wait(100) == status, process.log
        return process.log


@pytest.fixture
def checkout(tmp_path):
    made = []

    def make(source, python=sys.executable, **env):
        made.append(Checkout(source, tmp_path / f"checkout{len(made)}", python, env))
        return made[-1]

    yield make
    for process in (process for each in made for process in each.processes):
        process.close()
        print(process.log[-8000:])
