"""`oarlock jobs`."""

import getpass
import os
import sys
from contextlib import AbstractContextManager
from typing import Annotated, Any

import msgspec
import typer
from rich.text import Text

from oarlock.app import App
from oarlock.cli.common import (
    STATE_COLOURS,
    DatabaseOption,
    JsonOption,
    comma_list,
    command_group,
    duration_option,
    parse_time,
    print_fields,
    print_json,
    print_table,
)
from oarlock.cli.enqueue import parse_arguments
from oarlock.cli.job_options import with_shared_flags
from oarlock.client import bulk
from oarlock.model import codec
from oarlock.model.errors import InvalidJob, OarlockError
from oarlock.model.records import JobInfo
from oarlock.store.access.audit import Actor
from oarlock.store.reports import retry_obstacles, secret_arguments
from oarlock.store.workflows import streams
from oarlock.telemetry.logs import printable

cli = command_group("Find, inspect and change jobs.")

Filters = dict[str, Any]
Ids = Annotated[list[int] | None, typer.Argument(help="Job ids. Without any, the filters select the jobs.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only count the jobs that match.")]


def _filters(
    state: Annotated[list[str] | None, typer.Option(help="One or more states, separated by commas.")] = None,
    queue: str | None = None,
    task: str | None = None,
    tenant: str | None = None,
    key: str | None = None,
    label: str | None = None,
    reason: Annotated[str | None, typer.Option(help="Why it failed or was cancelled.")] = None,
    replayed: Annotated[bool | None, typer.Option("--replayed/--not-replayed")] = None,
    schedule: Annotated[int | None, typer.Option(metavar="ID", help="The schedule that filed it.")] = None,
    created_after: Annotated[str | None, typer.Option(metavar="TIME")] = None,
    created_before: Annotated[str | None, typer.Option(metavar="TIME")] = None,
) -> Filters:
    names = {"queue": queue, "task": task, "tenant": tenant, "key": key, "label": label, "reason": reason}
    return names | {
        "replayed": replayed,
        "schedule": schedule,
        "state": comma_list(state) if state else None,  # `--state ""` must be refused, not match every state
        "created_after": parse_time("--created-after", created_after),
        "created_before": parse_time("--created-before", created_before),
    }


filtered = with_shared_flags(_filters)


def _state(job: JobInfo) -> Text:
    detail = job.blocked_on or job.reason or ("cancelling" if job.cancelling else None)
    return Text(printable(f"{job.state} ({detail})" if detail else job.state), style=STATE_COLOURS[job.state])


@cli.command("list")
@filtered
def list_jobs(
    filters: Filters,
    limit: int = 50,
    before: Annotated[int | None, typer.Option(help="Only jobs with a lower id: the next page.")] = None,
    database: DatabaseOption = None,
    as_json: JsonOption = False,
) -> None:
    """List jobs, the newest first."""
    app = App(database)
    jobs = app._database.run(secret_arguments.hidden(app.jobs.list(limit=limit, before=before, **filters)))
    if as_json:
        return print_json(jobs)
    rows = [(j.id, j.task, j.queue, _state(j), j.attempts, j.run_at, (j.last_error or "")[:60]) for j in jobs]
    return print_table(
        ["id", "task", "queue", "state", "attempts", "due", "last error"], rows, "No jobs match."
    )


@cli.command()
def show(job_id: int, database: DatabaseOption = None, as_json: JsonOption = False) -> None:
    """Show one job, with its checkpoints and every attempt's error."""
    app = App(database)
    saved = app._database.run(secret_arguments.hidden_checkpoints(found := app.job(job_id)))
    [job] = app._database.run(secret_arguments.hidden([found]))
    if as_json:
        print_json(msgspec.structs.asdict(job) | {"checkpoints": saved})
        return

    def as_text(value: object) -> str | None:
        return None if value in (None, [], {}) else codec.encode(value)

    print_fields(
        [
            *[(name, getattr(job, name)) for name in ("id", "task", "queue", "tenant")],
            ("state", _state(job)),
            *[
                (name, as_text(getattr(job, name)))
                for name in ("args", "result", "progress", "limits", "labels")
            ],
            ("attempts", f"{job.attempts} of {job.retry.attempts}"),
            *[
                (name, getattr(job, name) or None)
                for name in ("priority", "crashes", "key", "group", "parent_id", "replay_id")
            ],
            *[
                (name, getattr(job, name) or None)
                for name in ("snoozes", "job_set", "undo_id", "undo_of", "encrypted", "blocked_until")
            ],
            *[(name, getattr(job, name)) for name in ("created_at", "run_at", "expires_at", "started_at")],
            ("finished_at", job.finished_at),
            ("last_error", job.last_error),
        ]
    )
    if saved:
        print()
        rows = [
            (each.name, each.kind, each.saved_at, each.undo, (as_text(each.value) or "")[:80])
            for each in saved
        ]
        print_table(["checkpoint", "kind", "saved", "undo", "value"], rows, "")
    for error in job.errors:
        print(f"\nAttempt {error.attempt}, {error.at.astimezone():%Y-%m-%d %H:%M:%S}")
        print(printable(error.traceback or f"{error.type}: {error.message}", keep="\n").rstrip())


def _as_this_user() -> AbstractContextManager[None]:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = f"user {os.getuid()}"
    return bulk.acting_as(Actor(f"{printable(user)} (command line)"))


def _apply(
    action: str, done: str, database: str | None, as_json: bool, filters: Filters, ids: Ids, **options: Any
) -> None:
    if not ids and all(value is None for value in filters.values()):
        raise InvalidJob("give job ids, or a filter such as --state failed")
    app, dry_run = App(database), options["dry_run"]
    with _as_this_user():
        count = getattr(app.jobs, action)(**filters, ids=ids or None, **options)
    obstacles = {}
    if action == "retry":
        # Replayed jobs have been dealt with, so they are mentioned only if they were asked for by id.
        obstacles = app.jobs.retry_obstacles(**filters | ({"ids": ids} if ids else {"replayed": False}))
    if ids and not count:
        job = app.job(ids[0])
        replay = f" with job {job.replay_id} as its replay" if job.replay_id else ""
        why = not replay and obstacles.get(job.id)
        raise OarlockError(
            f"job {job.id} is {job.state}{replay}, and was not {done}" + (f": {why}" if why else "")
        )
    if obstacles:
        print(f"Not retried: {retry_obstacles.summary(obstacles)}.", file=sys.stderr)
    if as_json:
        print_json({"matched" if dry_run else done: count})
    else:
        print(f"{count} job{'' if count == 1 else 's'} {'would be ' if dry_run else ''}{done}.")


@cli.command()
@filtered
def update(
    filters: Filters,
    ids: Ids = None,
    args: Annotated[str | None, typer.Option(help="New arguments: a JSON object.")] = None,
    priority: int | None = None,
    delay: Annotated[float | None, duration_option("Time from now.")] = None,
    run_at: Annotated[str | None, typer.Option(metavar="TIME")] = None,
    dry_run: DryRun = False,
    database: DatabaseOption = None,
    as_json: JsonOption = False,
) -> None:
    """Change the arguments, priority or time of jobs that have not started."""
    changes = {
        "args": None if args is None else parse_arguments(args),
        "priority": priority,
        "delay": delay,
        "run_at": parse_time("--run-at", run_at),
    }
    _apply("update", "updated", database, as_json, filters, ids, dry_run=dry_run, **changes)


def _requeue_command(action: str, done: str, summary: str) -> None:
    def change(
        filters: Filters,
        ids: Ids = None,
        to: Annotated[str | None, typer.Option(metavar="QUEUE", help="Instead of where it failed.")] = None,
        dry_run: DryRun = False,
        database: DatabaseOption = None,
        as_json: JsonOption = False,
    ) -> None:
        _apply(action, done, database, as_json, filters, ids, dry_run=dry_run, to=to)

    cli.command(action, help=summary)(filtered(change))


def _bulk_command(action: str, done: str, summary: str) -> None:
    def change(
        filters: Filters,
        ids: Ids = None,
        dry_run: DryRun = False,
        database: DatabaseOption = None,
        as_json: JsonOption = False,
    ) -> None:
        _apply(action, done, database, as_json, filters, ids, dry_run=dry_run)

    cli.command(action.replace("_", "-"), help=summary)(filtered(change))


@cli.command()
@filtered
def retry(
    filters: Filters,
    ids: Ids = None,
    dry_run: DryRun = False,
    database: DatabaseOption = None,
    as_json: JsonOption = False,
    from_step: Annotated[
        str | None, typer.Option(help="For one job: run this step and the later ones again.")
    ] = None,
) -> None:
    """Run failed jobs again; by id or --state, also cancelled and scheduled ones."""
    if from_step is None:
        return _apply("retry", "retried", database, as_json, filters, ids, dry_run=dry_run)
    if not ids or len(ids) > 1 or dry_run:
        raise InvalidJob("--from-step takes the id of one job, and no --dry-run")
    app = App(database)
    if any(value is not None for value in filters.values()) and not app.jobs.count(**filters, ids=ids):
        raise OarlockError(f"job {ids[0]} does not match the filters, and was not retried")
    with _as_this_user():
        if not app.jobs.handle(ids[0]).retry(from_step=from_step):
            why = app.jobs.retry_obstacles(ids=ids).get(ids[0]) or f"it is {app.job(ids[0]).state}"
            raise OarlockError(f"job {ids[0]} was not retried: {why}")
    return print_json({"retried": 1}) if as_json else print("1 job retried.")


@cli.command()
def stream(
    job_id: int,
    after: Annotated[int, typer.Option(help="Leave out this many values.")] = 0,
    timeout: Annotated[float | None, duration_option("Give up if no value comes for this long.")] = None,
    database: DatabaseOption = None,
) -> None:
    """Print each value that a job writes to its stream as a line of JSON, until the job ends."""
    app = App(database)
    known_up_to = 0
    try:
        for entry in app.jobs.handle(job_id).stream_entries(after, timeout=timeout):
            if entry.offset > known_up_to:  # a step may have returned a new secret since the last look
                known_up_to = app._database.run(streams.length(job_id))
                secrets = app._database.run(secret_arguments.secrets_of(app.job(job_id)))
            print(printable(codec.encode(secrets.shown(entry.value, "stream"))), flush=True)
    except TimeoutError as error:
        raise OarlockError(str(error)) from None


@cli.command()
def signal(
    job_id: int,
    name: str,
    value: Annotated[str, typer.Argument(help="A JSON value.")] = "null",
    database: DatabaseOption = None,
) -> None:
    """Send a signal, which the job keeps until its task waits for it."""
    try:
        decoded = msgspec.json.decode(value)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise InvalidJob(f"""the value must be JSON, such as true or '"yes"': {error}""") from None
    app = App(database)
    if not app.signal(job_id, name, decoded):
        raise OarlockError(f"job {job_id} is {app.job(job_id).state}, and was not signalled")
    print(f"Job {job_id} signalled.")


_bulk_command("cancel", "cancelled", "Cancel waiting and running jobs.")
_bulk_command("delete", "deleted", "Delete jobs that are not running, with their records.")
_bulk_command("fail_unknown", "failed", "Fail the waiting jobs of a --task that no longer exists.")
_requeue_command("replay", "replayed", "Enqueue a new job for each failed one, once.")
_requeue_command("redrive", "redriven", "Move the copies in a dead-letter --queue back.")
