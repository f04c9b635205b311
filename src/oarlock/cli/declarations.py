"""`oarlock declarations`."""

from typing import Annotated

import typer

from oarlock.app import App
from oarlock.cli.common import DatabaseOption, JsonOption, command_group, print_json, print_table
from oarlock.cli.enqueue import open_producer
from oarlock.model import codec
from oarlock.model.errors import InvalidJob

cli = command_group("Publish tasks' options and argument schemas, for producers that lack their code.")


@cli.command("list")
def list_declarations(database: DatabaseOption = None, as_json: JsonOption = False) -> None:
    """List each task's versions, newest first."""
    found = App(database).declarations.list()
    if as_json:
        return print_json(found)
    rows = [
        (
            each.task,
            each.version,
            each.published_at,
            ", ".join(each.schema["properties"]),
            codec.encode(each.options),
        )
        for each in found
    ]
    return print_table(
        ["task", "version", "published", "parameters", "options"], rows, "Nothing is published."
    )


@cli.command()
def publish(
    target: Annotated[str, typer.Argument(metavar="MODULE:APP", help="Where the App is.")],
    database: DatabaseOption = None,
) -> None:
    """Publish an application's tasks without starting a worker."""
    app = open_producer(target, database)
    app.declarations.publish()
    print(f"Published {len(app.tasks)} tasks.")


@cli.command()
def withdraw(
    task: Annotated[str | None, typer.Argument(help="The task's name.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Those of every task.")] = False,
    database: DatabaseOption = None,
) -> None:
    """Remove declarations. A running worker that shares its own publishes them again."""
    if (task is None) != everything:
        raise InvalidJob("give either a task's name or --all")
    print(f"Withdrew the declarations of {App(database).declarations.withdraw(task)} tasks.")
