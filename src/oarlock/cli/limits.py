"""`oarlock limits`."""

from typing import Annotated

import typer

from oarlock.app import App
from oarlock.cli.common import (
    DatabaseOption,
    ForOption,
    JsonOption,
    UntilOption,
    cell,
    command_group,
    duration_option,
    pause_end,
    print_json,
    print_table,
)
from oarlock.model.errors import OarlockError
from oarlock.model.records import LimitInfo

cli = command_group("See limits at work, change their bounds, and pause them.")

Tenant = Annotated[str | None, typer.Option(help="The tenant whose limit it is, unless it is shared.")]


@cli.command("list")
def list_limits(
    prefix: Annotated[str, typer.Option(help="Only names that start with this.")] = "",
    tenant: Tenant = None,
    limit: int = 100,
    database: DatabaseOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the limits that are in use, paused or overridden."""
    found = App(database).limits.list(prefix=prefix, tenant=tenant, limit=limit)
    if as_json:
        return print_json(found)
    rows = [(each.name, each.tenant, _bounds(each), each.running, each.blocked, each.head) for each in found]
    return print_table(
        ["limit", "tenant", "bounds", "running", "blocked", "head"], rows, "No limit is in use."
    )


@cli.command("set")
def set_bounds(
    name: str,
    concurrency: Annotated[int | None, typer.Option(help="Jobs at once.")] = None,
    rate: Annotated[int | None, typer.Option(help="Starts in any window of --per seconds.")] = None,
    per: Annotated[float | None, duration_option("Defaults to 1.")] = None,
    tenant: Tenant = None,
    database: DatabaseOption = None,
) -> None:
    """Put bounds in place of those that jobs declare."""
    App(database).limits.set(name, concurrency=concurrency, rate=rate, per=per, tenant=tenant)
    print(f"{name} is overridden until it is reset.")


@cli.command()
def reset(name: str, tenant: Tenant = None, database: DatabaseOption = None) -> None:
    """Go back to the bounds that jobs declare."""
    if not App(database).limits.reset(name, tenant=tenant):
        raise OarlockError(f"{name} is not overridden")
    print(f"{name} has the bounds that its jobs declare.")


@cli.command()
def pause(
    name: str,
    tenant: Tenant = None,
    duration: ForOption = None,
    until: UntilOption = None,
    database: DatabaseOption = None,
) -> None:
    """Have workers start no more jobs under a limit. Running jobs finish."""
    end, words = pause_end(duration, until)
    App(database).limits.pause(name, tenant=tenant, **end)
    print(f"{name} is paused{words}.")


@cli.command()
def resume(name: str, tenant: Tenant = None, database: DatabaseOption = None) -> None:
    """Lift a limit's pause."""
    print(f"{name} {'is resumed' if App(database).limits.resume(name, tenant=tenant) else 'was not paused'}.")


def _bounds(limit: LimitInfo) -> str:
    parts = [
        limit.ordered and "ordered",
        limit.concurrency and f"{limit.concurrency} at once",
        limit.rate and f"{limit.rate} per {limit.per:g} s",
        limit.overridden and "overridden",
        limit.paused and (f"paused until {cell(limit.paused_until)}" if limit.paused_until else "paused"),
    ]
    return ", ".join(part for part in parts if isinstance(part, str))
