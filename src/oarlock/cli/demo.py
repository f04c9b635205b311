"""`oarlock demo`."""

from typing import Annotated

import typer

from oarlock.cli.common import console


def demo(
    database: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="Run in a schema of its own there, which is dropped afterwards. "
            "Defaults to a temporary SQLite file.",
        ),
    ] = None,
    files: Annotated[int | None, typer.Option(min=1, help="Measure only this many files.")] = None,
) -> None:
    """Watch real jobs survive an error and a killed worker."""
    from oarlock.demo.stage import staged
    from oarlock.demo.story import Story, library_files

    with staged(database) as stage:
        if not Story(stage, library_files()[:files], console()).tell():
            raise typer.Exit(1)
