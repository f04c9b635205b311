"""`oarlock migrate`."""

from typing import Annotated

import typer

from oarlock.app import App
from oarlock.cli.common import DatabaseOption
from oarlock.model.errors import ConfigurationError
from oarlock.store.database import migrations


def migrate(
    database: DatabaseOption = None,
    sql: Annotated[bool, typer.Option("--sql", help="Print the migrations, without connecting.")] = False,
    from_version: Annotated[
        int, typer.Option("--from", min=0, help="With --sql: the version that the database has.")
    ] = 0,
    to_version: Annotated[
        int | None, typer.Option("--to", min=1, help="With --sql: the last version to print.")
    ] = None,
    transaction: Annotated[
        bool, typer.Option(help="With --sql: whether to wrap each migration in BEGIN and COMMIT.")
    ] = True,
) -> None:
    """Create or upgrade Oarlock's tables."""
    app = App(database)
    if sql:
        print(migrations.script(app._database.dialect, from_version, to_version, transaction=transaction))
    elif from_version or to_version or not transaction:
        raise ConfigurationError("--from, --to and --no-transaction have no meaning without --sql")
    elif applied := app.migrate():
        print(f"Migrated {app._database.label} to version {applied[-1]}.")
    else:
        print(f"{app._database.label} is up to date.")
