"""The `oarlock` command. Only the subcommand that is asked for is loaded, so that each starts quickly."""

import gc
import pkgutil
import sys
from collections.abc import Iterable
from typing import Annotated

import typer

from oarlock.model.errors import OarlockError
from oarlock.telemetry.logs import printable

# Where each subcommand's function, or group of functions, is in this package.
SUBCOMMANDS = {
    "worker": "worker:worker",
    "serve": "serve:serve",
    "enqueue": "enqueue:enqueue",
    "jobs": "jobs:cli",
    "job-sets": "job_sets:cli",
    "queues": "queues:cli",
    "schedules": "schedules:cli",
    "limits": "limits:cli",
    "tenants": "tenants:cli",
    "declarations": "declarations:cli",
    "encryption": "encryption:cli",
    "publish": "subscriptions:publish",
    "subscriptions": "subscriptions:cli",
    "workers": "workers:workers",
    "workflows": "workflows:cli",
    "doctor": "doctor:doctor",
    "migrate": "migrate:migrate",
    "import": "importing:import_cli",
    "move": "importing:move",
    "compat": "importing:compat_cli",
    "demo": "demo:demo",
}


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("oarlock", version("oarlock"))
        raise typer.Exit


def _top_level(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def _build_cli(names: Iterable[str]) -> typer.Typer:
    cli = typer.Typer(
        help="A durable job queue on SQLite or PostgreSQL.",
        callback=_top_level,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,  # they would print local variables, the database URL among them
    )
    for name in names:
        subcommand = pkgutil.resolve_name(f"{__name__}.{SUBCOMMANDS[name]}")
        if isinstance(subcommand, typer.Typer):
            cli.add_typer(subcommand, name=name)
        else:
            cli.command(name)(subcommand)
    return cli


def __getattr__(name: str) -> typer.Typer:
    """`oarlock.cli.cli`, with every subcommand, is built only if it is imported."""
    if name != "cli":
        raise AttributeError(name)
    return _build_cli(SUBCOMMANDS)


def main() -> None:
    cli = _build_cli(SUBCOMMANDS.keys() & sys.argv[1:2] or SUBCOMMANDS)
    gc.freeze()  # so that collections, the one at exit among them, do not walk all that was imported
    try:
        cli(prog_name="oarlock")
    except OarlockError as error:
        sys.exit(f"oarlock: {printable(str(error))}")
