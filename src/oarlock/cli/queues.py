"""`oarlock queues`."""

import typer

from oarlock.cli.common import DatabaseOption, JsonOption, open_app, print_json, print_table
from oarlock.records import QueueInfo

cli = typer.Typer(help="Show each queue's jobs and workers.", rich_markup_mode=None)


@cli.callback(invoke_without_command=True)
def queues(context: typer.Context, database: DatabaseOption = None, as_json: JsonOption = False) -> None:
    if context.invoked_subcommand is None:
        list_queues(database, as_json)


@cli.command("list")
def list_queues(database: DatabaseOption = None, as_json: JsonOption = False) -> None:
    """Show each queue's jobs and workers."""
    found = open_app(database).queues.list()
    if as_json:
        return print_json(found)
    headings = ["queue", "ready", "scheduled", "blocked", "running", "failed", "oldest ready", "workers", ""]
    rows = [
        (q.name, q.ready, q.scheduled, q.blocked, q.running, q.failed, _age(q), q.workers, _trouble(q))
        for q in found
    ]
    return print_table(headings, rows, "No queue has unfinished or failed jobs.")


def _age(queue: QueueInfo) -> str | None:
    return None if queue.oldest_ready_age is None else f"{queue.oldest_ready_age:,.0f} s"


def _trouble(queue: QueueInfo) -> str | None:
    if queue.paused:
        return "paused"
    return f"no live worker for {', '.join(queue.unserved_tasks)}" if queue.unserved_tasks else None
