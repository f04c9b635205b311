"""`oarlock doctor`."""

from typing import Annotated

import typer
from rich.table import Table
from rich.text import Text

from oarlock.app import App
from oarlock.cli.common import DatabaseOption, JsonOption, cell, console, duration_option, print_json
from oarlock.store.reports.doctor import examine


def doctor(
    database: DatabaseOption = None,
    old_after: Annotated[float, duration_option("The time after which an open transaction is old.")] = 60,
    reindex: Annotated[
        bool, typer.Option("--reindex", help="First rebuild bloated or invalid indexes, while jobs go on.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Check the database and the workers. Exits with 1 if anything needs attention."""
    store = App(database, migrate=False)._database
    findings = (store.reindex(old_after) if reindex else []) + examine(store, old_after)
    if as_json:
        print_json(findings)
    else:
        table = Table.grid(padding=(0, 2))
        for finding in findings:
            mark = Text("ok", style="green") if finding.ok else Text("PROBLEM", style="bold red")
            table.add_row(mark, finding.check, cell(finding.message))
            if finding.remedy:
                table.add_row("", "", cell(finding.remedy), style="italic")
        console().print(table)
    if not all(finding.ok for finding in findings):
        raise typer.Exit(1)
