"""`oarlock publish` and `oarlock subscriptions`."""

from typing import Any

from oarlock.app import App
from oarlock.cli.common import DatabaseOption, JsonOption, command_group, print_json, print_table
from oarlock.cli.enqueue import AppOption, Arguments, open_producer, parse_arguments, print_jobs
from oarlock.cli.job_options import job_options, with_shared_flags
from oarlock.model import codec
from oarlock.model.errors import OarlockError

cli = command_group("Say which tasks an event enqueues.")


def publish(
    event: str,
    args: Arguments = "{}",
    tenant: str | None = None,
    database: DatabaseOption = None,
    app: AppOption = None,
    as_json: JsonOption = False,
) -> None:
    """Enqueue a job for each subscription to an event, and print the ids."""
    producer = open_producer(app, database)
    jobs = producer.publish(event, parse_arguments(args, producer), tenant=tenant)
    print_jobs(jobs, wait=False, as_json=as_json)


@cli.command("list")
def list_subscriptions(database: DatabaseOption = None, as_json: JsonOption = False) -> None:
    """List the subscriptions."""
    found = App(database).subscriptions.list()
    if as_json:
        return print_json(found)
    rows = [(each.event, each.task, codec.encode(each.options)) for each in found]
    return print_table(["event", "task", "options"], rows, "There are no subscriptions.")


@cli.command()
@with_shared_flags(job_options)
def add(options: dict[str, Any], event: str, task: str, database: DatabaseOption = None) -> None:
    """Subscribe a task to an event, or replace the subscription's options."""
    App(database).subscriptions.add(event, task, **options)
    print(f"{event} enqueues {task}.")


@cli.command()
def remove(event: str, task: str, database: DatabaseOption = None) -> None:
    """End a subscription."""
    if not App(database).subscriptions.remove(event, task):
        raise OarlockError(f"{task} is not subscribed to {event}")
    print(f"{event} no longer enqueues {task}.")
