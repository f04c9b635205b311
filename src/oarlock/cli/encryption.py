"""`oarlock encryption`."""

import typer

from oarlock.cli.common import DatabaseOption, JsonOption, command_group, print_json
from oarlock.cli.enqueue import AppOption, open_producer

cli = command_group("Manage the encryption of stored data.")


@cli.command()
def rotate(database: DatabaseOption = None, app: AppOption = None, as_json: JsonOption = False) -> None:
    """Encrypt with the first of $OARLOCK_ENCRYPTION_KEYS all that has another. Exits 1 if any is left."""
    done = open_producer(app, database).encryption.rotate()
    if as_json:
        print_json(done)
    else:
        print(f"Encrypted anew: {done.jobs:,} jobs and {done.schedules:,} schedules.")
        print(
            f"{done.left:,} still have an old key, as they are running or it was not given. Run this again."
            if done.left
            else "Nothing has an old key any more."
        )
    if done.left:
        raise typer.Exit(1)
