"""`oarlock import`, `oarlock move` and `oarlock compat`."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import rich.progress
import typer
from rich.console import Console

from oarlock.app import App
from oarlock.cli.common import DatabaseOption, JsonOption, command_group, print_fields, print_json
from oarlock.importers.report import Progress, Report
from oarlock.telemetry.logs import printable

# How often progress is written where there is no terminal to draw on.
LINE_INTERVAL = 5.0

import_cli = command_group("Bring over another queue's jobs.")
compat_cli = command_group("Install another queue's SQL interface over Oarlock.")

FromOption = Annotated[str, typer.Option("--from", metavar="URL", help="The database to read.")]
SchemaOption = Annotated[str, typer.Option("--from-schema", metavar="NAME", help="The schema to read.")]
DryRunOption = Annotated[
    bool, typer.Option("--dry-run", help="Report what would be done, and write nothing.")
]
ForceOption = Annotated[
    bool, typer.Option("--force", help="Go on although there are signs of workers. Jobs they hold run again.")
]


@import_cli.command("graphile")
def import_graphile(
    source: FromOption,
    schema: SchemaOption = "graphile_worker",
    crontab: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Create its schedules, from where each left off.")
    ] = None,
    force: ForceOption = False,
    dry_run: DryRunOption = False,
    database: DatabaseOption = None,
    json: JsonOption = False,
) -> None:
    """Import graphile-worker's waiting and failed jobs."""
    from oarlock.importers import graphile
    from oarlock.tasks.crontab import parse_crontab, read_crontab

    app = App(database)
    schedules = parse_crontab(app, read_crontab(crontab)) if crontab else []
    with _progress("jobs") as progress:
        report = graphile.import_graphile(
            app._database, source, schema, progress, crontab=schedules, dry_run=dry_run, force=force
        )
    _print(report, json)


@import_cli.command("pg-boss")
def import_pg_boss(
    source: FromOption,
    schema: SchemaOption = "pgboss",
    force: ForceOption = False,
    dry_run: DryRunOption = False,
    database: DatabaseOption = None,
    json: JsonOption = False,
) -> None:
    """Import pg-boss's queues, waiting and failed jobs, flows, schedules and subscriptions."""
    from oarlock.importers import pg_boss

    target = App(database)._database
    with _progress("jobs") as progress:
        report = pg_boss.import_pg_boss(target, source, schema, progress, dry_run=dry_run, force=force)
    _print(report, json)


def move(
    source: FromOption,
    schema: Annotated[
        str | None, typer.Option("--from-schema", metavar="NAME", help="Its tables' prefix, if that differs.")
    ] = None,
    dry_run: DryRunOption = False,
    database: DatabaseOption = None,
    json: JsonOption = False,
) -> None:
    """Copy everything from a SQLite file to PostgreSQL."""
    from oarlock.importers.sqlite_move import move

    with _progress("rows") as progress:
        report = move(
            App(source, schema=schema)._database, App(database)._database, progress, dry_run=dry_run
        )
    _print(report, json)


@compat_cli.command("graphile")
def compat_graphile(
    schema: Annotated[
        str, typer.Option("--graphile-schema", metavar="NAME", help="The schema to install it in.")
    ] = "graphile_worker",
    replace: Annotated[
        bool, typer.Option("--replace", help="Take the place of a real installation that has been imported.")
    ] = False,
    force: ForceOption = False,
    dry_run: DryRunOption = False,
    database: DatabaseOption = None,
    json: JsonOption = False,
) -> None:
    """Install graphile-worker's SQL functions and jobs view, so that its producers enqueue here."""
    from oarlock.importers.graphile_compat import install

    target = App(database)._database
    with _progress("jobs") as progress:
        report = install(target, schema, progress, replace=replace, dry_run=dry_run, force=force)
    _print(report, json)


@contextmanager
def _progress(unit: str) -> Iterator[Progress]:
    if sys.stderr.isatty():
        columns = [*rich.progress.Progress.get_default_columns(), rich.progress.MofNCompleteColumn()]
        with rich.progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(unit.capitalize(), total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)
        return
    next_line, last = 0.0, None

    def write_line(done: int, total: int) -> None:
        nonlocal next_line, last
        if (done == total or time.monotonic() >= next_line) and done != last:
            next_line, last = time.monotonic() + LINE_INTERVAL, done
            print(f"{done:,} of {total:,} {unit}", file=sys.stderr, flush=True)

    yield write_line


def _print(report: Report, json: bool) -> None:
    if json:
        print_json(report)
    else:
        print_fields([("from", report.source), ("to", report.target), *report.counts.items()])
        for line in [*report.notes, *(f"Left behind: {each}" for each in report.left_behind)]:
            print(printable(line))
        if report.dry_run:
            print("This was a dry run: nothing was written.")
    if report.left_behind:
        raise typer.Exit(1)
