"""`oarlock job-sets`."""

from typing import Annotated

import msgspec
import typer

from oarlock.app import App
from oarlock.cli.common import DatabaseOption, JsonOption, command_group, print_fields, print_json
from oarlock.model.errors import OarlockError

cli = command_group("Create, count, close and cancel job sets. `oarlock enqueue --job-set ID` adds a job.")


@cli.command()
def create(
    name: Annotated[str | None, typer.Argument()] = None,
    on_end: Annotated[str | None, typer.Option(metavar="TASK", help="Enqueued once all have ended.")] = None,
    on_success: Annotated[
        str | None, typer.Option(metavar="TASK", help="Enqueued once all have completed.")
    ] = None,
    tenant: str | None = None,
    database: DatabaseOption = None,
) -> None:
    """Create a job set, and print its id."""
    app = App(database)
    ended, succeeded = (None if task is None else app.bind(task) for task in (on_end, on_success))
    print(app.job_sets.create(name, on_end=ended, on_success=succeeded, tenant=tenant).id)


@cli.command()
def show(set_id: int, database: DatabaseOption = None, as_json: JsonOption = False) -> None:
    """Count a set's members by state."""
    counts = App(database).job_sets.handle(set_id).counts()
    return print_json(counts) if as_json else print_fields(msgspec.structs.asdict(counts).items())


@cli.command()
def close(set_id: int, database: DatabaseOption = None) -> None:
    """Let a set end once its last member has."""
    was_open = App(database).job_sets.handle(set_id).close()
    print(f"Job set {set_id} {'is' if was_open else 'was already'} closed.")


@cli.command()
def cancel(set_id: int, database: DatabaseOption = None) -> None:
    """Cancel a set and its unfinished members."""
    if not App(database).job_sets.handle(set_id).cancel():
        raise OarlockError(f"job set {set_id} has already ended")
    print(f"Job set {set_id} cancelled.")
