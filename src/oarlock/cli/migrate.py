"""`oarlock migrate`."""

from typing import Annotated

import typer

from oarlock.app import App
from oarlock.cli.common import DatabaseOption
from oarlock.store.database import migrations


def migrate(
    database: DatabaseOption = None,
    sql: Annotated[bool, typer.Option("--sql", help="Print the migrations, without connecting.")] = False,
) -> None:
    """Create or upgrade Oarlock's tables."""
    app = App(database)
    if sql:
        print(migrations.script(app._database.dialect))
    elif applied := app.migrate():
        print(f"Migrated {app._database.label} to version {applied[-1]}.")
    else:
        print(f"{app._database.label} is up to date.")
