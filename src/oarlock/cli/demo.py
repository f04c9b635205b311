"""`oarlock demo`."""

from typing import Annotated

import typer

from oarlock.cli.common import console, not_blank
from oarlock.model.errors import ConfigurationError


def demo(
    database: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            callback=not_blank,
            help="Run in a schema of its own there, which is dropped afterwards. "
            "Defaults to a temporary SQLite file.",
        ),
    ] = None,
    files: Annotated[int | None, typer.Option(min=1, help="Measure only this many files.")] = None,
    serve: Annotated[
        bool, typer.Option("--serve", help="Show the dashboard instead, with a live workload, until Ctrl-C.")
    ] = False,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="For --serve. Defaults to 8000; 0 picks a free one.")
    ] = None,
) -> None:
    """Watch real jobs survive an error and a killed worker."""
    from oarlock.demo.temporary_worker import demo_environment

    if files is not None if serve else port is not None:
        raise ConfigurationError("--files does not go with --serve" if serve else "--port goes with --serve")
    if serve:
        from oarlock.demo import shop, shop_traffic

        with demo_environment(shop, database) as environment:
            shop_traffic.serve(environment, 8000 if port is None else port)
        return

    from oarlock.demo import tasks
    from oarlock.demo.crash_demo import CrashDemo, library_files

    with demo_environment(tasks, database) as environment:
        if not CrashDemo(environment, library_files()[:files], console()).run():
            raise typer.Exit(1)
