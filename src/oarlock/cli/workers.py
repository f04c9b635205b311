"""`oarlock workers`."""

from oarlock.app import App
from oarlock.cli.common import DatabaseOption, JsonOption, print_json, print_table


def workers(database: DatabaseOption = None, as_json: JsonOption = False) -> None:
    """List worker processes."""
    found = App(database).workers.list()
    if as_json:
        return print_json(found)
    rows = [
        (
            worker.id,
            worker.host,
            worker.pid,
            "all" if worker.queues is None else ", ".join(worker.queues),
            len(worker.tasks),
            f"{worker.running} of {worker.concurrency}",
            worker.seen_at,
            None if worker.alive else "lease overdue",
        )
        for worker in found
    ]
    return print_table(["id", "host", "pid", "queues", "tasks", "running", "seen", ""], rows, "No workers.")
