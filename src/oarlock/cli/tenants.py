"""`oarlock tenants`."""

from typing import Annotated

import msgspec
import typer

from oarlock.app import App
from oarlock.cli.common import (
    DatabaseOption,
    ForOption,
    JsonOption,
    UntilOption,
    command_group,
    pause_end,
    print_json,
    print_table,
)
from oarlock.telemetry.logs import printable

cli = command_group("Pause a tenant in every queue, or erase one.")


@cli.command()
def pause(
    name: str, duration: ForOption = None, until: UntilOption = None, database: DatabaseOption = None
) -> None:
    """Have workers claim no more of a tenant's jobs. Running jobs finish."""
    end, words = pause_end(duration, until)
    changed = App(database).tenants.pause(name, **end)
    print(f"{name} {'is' if changed else 'was already'} paused{words}.")


@cli.command()
def resume(name: str, database: DatabaseOption = None) -> None:
    """Lift a tenant's pause."""
    app = App(database)
    print(f"{name} {'is resumed' if app.tenants.resume(name) else 'was not paused'}.")
    for other in app.queues.pauses():
        if other.tenant == name:
            print(f"It is still paused in {printable(str(other.queue))}.")


@cli.command()
def erase(
    name: str,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be removed.")] = False,
    database: DatabaseOption = None,
    as_json: JsonOption = False,
) -> None:
    """Delete a tenant's jobs in every state, and its schedules, limits, streams and counts."""
    removed = App(database).tenants.erase(name, dry_run=dry_run)
    if as_json:
        return print_json(removed)
    others = msgspec.structs.asdict(removed)
    rows = [(f"{state} jobs", count) for state, count in others.pop("jobs").items()]
    rows += [(what.replace("_", " "), count) for what, count in others.items() if count]
    return print_table(
        ["would remove" if dry_run else "removed", ""], rows, f"Nothing is stored about {name}."
    )
