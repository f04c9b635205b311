"""`manage.py oarlock ...`: the `oarlock` command, on the project's database and tasks."""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.core.management.base import BaseCommand, CommandError
from django.db import connections
from typer.main import get_command

from oarlock.cli import cli
from oarlock.contrib.django import app
from oarlock.model.errors import OarlockError
from oarlock.telemetry.logs import printable

TARGET = "oarlock.contrib.django.worker:app"


class Command(BaseCommand):  # type: ignore[misc]
    help = "Run an `oarlock` command, such as worker, jobs or serve. With none, list them."

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("args", nargs=argparse.REMAINDER, metavar="COMMAND ...")

    def run_from_argv(self, argv: list[str]) -> None:
        """Remove --settings and --pythonpath, which manage.py has applied and `oarlock` would refuse."""
        djangos = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        djangos.add_argument("--settings")
        djangos.add_argument("--pythonpath")
        super().run_from_argv(argv[:2] + djangos.parse_known_args(argv[2:])[1])

    def handle(self, *arguments: str, **_: Any) -> None:
        handles = app._current_handles()
        if handles.in_memory:
            raise CommandError("the database is in memory, where no other connection can reach it")
        for connection in connections.all(initialized_only=True):
            if not connection.in_atomic_block:
                connection.close()  # or the supervisor would keep it open and unused for ever
        environment = {
            "OARLOCK_DATABASE_URL": handles.own.url,
            "OARLOCK_SCHEMA": handles.own.settings.schema,
            "OARLOCK_LISTEN_URL": handles.own.settings.listen_url or "",
        }
        if "--reload" in arguments:  # which starts Python afresh, without the folder of manage.py
            environment["PYTHONPATH"] = os.pathsep.join(sys.path)
        command, root = list(arguments or ["--help"]), get_command(cli)
        if command[0] == "worker":
            command.insert(1, TARGET)
        try:
            with _as_if_run_alone(command, environment):
                root(command, prog_name="manage.py oarlock", default_map=_app_defaults(root))
        except OarlockError as error:
            # A plain `oarlock migrate` would not find this project's database.
            message = str(error).replace("`oarlock migrate`", "`manage.py migrate`")
            raise CommandError(printable(message)) from error
        except SystemExit as ending:
            if ending.code:
                raise


def _app_defaults(command: Any) -> dict[str, Any]:
    """Makes the project's app the default of every command that takes --app."""
    defaults: dict[str, Any] = {each.name: TARGET for each in command.params if "--app" in each.opts}
    return defaults | {name: _app_defaults(each) for name, each in getattr(command, "commands", {}).items()}


@contextmanager
def _as_if_run_alone(command: list[str], environment: dict[str, str]) -> Iterator[None]:
    """Commands find the database in the environment, and --reload runs the command line again."""
    argv, before = sys.argv, {name: os.environ.get(name) for name in environment}
    sys.argv = ["oarlock", *command]
    os.environ.update(environment)
    try:
        yield
    finally:
        sys.argv = argv
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
