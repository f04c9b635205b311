"""`oarlock queues`."""

import dataclasses
from typing import Annotated

import typer

from oarlock.app import App
from oarlock.cli.common import (
    DatabaseOption,
    ForOption,
    JsonOption,
    UntilOption,
    cell,
    comma_list,
    duration_option,
    pause_end,
    print_json,
    print_table,
)
from oarlock.model import checks, codec
from oarlock.model.records import QueueDefaults, QueueInfo
from oarlock.model.retry import Retry
from oarlock.model.unset import given
from oarlock.store.reports.depths import STATES

cli = typer.Typer(help="Show, pause and configure queues.", rich_markup_mode=None)

Tenant = Annotated[str | None, typer.Option(help="Only this tenant's jobs.")]


@cli.callback(invoke_without_command=True)
def queues(context: typer.Context, database: DatabaseOption = None, as_json: JsonOption = False) -> None:
    if context.invoked_subcommand is None:
        list_queues(database, as_json)
    elif database or as_json:
        flag = "--database" if database else "--json"
        context.fail(f"{flag} goes after the subcommand, {context.invoked_subcommand!r}.")


@cli.command("list")
def list_queues(database: DatabaseOption = None, as_json: JsonOption = False) -> None:
    """Show each queue's jobs and workers."""
    found = App(database).queues.list()
    if as_json:
        return print_json(found)
    headings = ["queue", "ready", "scheduled", "blocked", "running", "failed", "oldest ready", "workers", ""]
    rows = [(q.name, *_counts(q), _age(q), q.workers, _warning(q)) for q in found]
    return print_table(headings, rows, "No queue has unfinished or failed jobs.")


@cli.command()
def pause(
    name: str,
    tenant: Tenant = None,
    duration: ForOption = None,
    until: UntilOption = None,
    database: DatabaseOption = None,
) -> None:
    """Have workers claim no more of a queue's jobs. Running jobs finish."""
    end, words = pause_end(duration, until)
    changed = App(database).queues.pause(name, tenant, **end)
    print(f"{_whose(name, tenant)} {'is' if changed else 'was already'} paused{words}.")


@cli.command()
def resume(name: str, tenant: Tenant = None, database: DatabaseOption = None) -> None:
    """Lift a pause."""
    queues = App(database).queues
    changed = queues.resume(name, tenant)
    print(f"{_whose(name, tenant)} {'is resumed' if changed else 'was not paused'}.")
    for other in queues.pauses():
        if other.queue in (None, name) and (not tenant or other.tenant in (None, tenant)):
            print(f"{_whose(other.queue or 'Every queue', other.tenant)} is still paused.")


@cli.command()
def configure(
    name: str,
    priority: int | None = None,
    attempts: Annotated[int | None, typer.Option(help="At most this many, the first included.")] = None,
    timeout: Annotated[float | None, duration_option("Time for one attempt.")] = None,
    expires: Annotated[float | None, duration_option("Time from due to the latest start.")] = None,
    retention: Annotated[float | None, duration_option("How long to keep a completed job.")] = None,
    dead_letter: Annotated[str | None, typer.Option(help="A queue for copies of failed jobs.")] = None,
    clear: Annotated[
        list[str] | None, typer.Option(help="Defaults to remove, such as retry,timeout.")
    ] = None,
    database: DatabaseOption = None,
    as_json: JsonOption = False,
) -> None:
    """Store defaults for a queue's new jobs, and show all that it has."""
    queues = App(database).queues
    changes = given(
        priority=priority, timeout=timeout, expires=expires, retention=retention, dead_letter=dead_letter
    )
    if attempts is not None:
        policy = queues.configure(name).get("retry") or Retry()
        changes["retry"] = dataclasses.replace(policy, attempts=attempts)
    cleared = dict.fromkeys(
        checks.choice("--clear", option.replace("-", "_"), QueueDefaults.__annotations__)
        for option in comma_list(clear)
    )
    stored = queues.configure(name, **cleared | changes)
    if as_json:
        return print_json(stored)
    rows = [(option, codec.encode(value)) for option, value in stored.items()]
    return print_table(["option", "default"], rows, f"{name} has no defaults of its own.")


def _whose(name: str, tenant: str | None) -> str:
    return f"{name} (tenant {tenant})" if tenant else name


def _counts(queue: QueueInfo) -> list[int | str]:
    return [f"{getattr(queue, s)}+" if s in queue.capped else getattr(queue, s) for s in STATES]


def _age(queue: QueueInfo) -> str | None:
    return None if queue.oldest_ready_age is None else f"{queue.oldest_ready_age:,.0f} s"


def _warning(queue: QueueInfo) -> str | None:
    if queue.paused:
        return f"paused until {cell(queue.paused_until)}" if queue.paused_until else "paused"
    if queue.paused_tenants:
        return f"paused for {', '.join(queue.paused_tenants)}"
    return f"no live worker for {', '.join(queue.unserved_tasks)}" if queue.unserved_tasks else None
