"""`oarlock schedules`."""

import time
from datetime import datetime
from typing import Annotated, Any

import typer

from oarlock.app import App
from oarlock.cli.common import (
    DatabaseOption,
    JsonOption,
    command_group,
    duration_option,
    parse_time,
    print_fields,
    print_json,
    print_table,
)
from oarlock.cli.enqueue import AppOption, Arguments, open_producer, parse_arguments
from oarlock.cli.job_options import job_options, with_shared_flags
from oarlock.client.schedules import MAX_PREVIEW
from oarlock.model import checks, codec, recurrence
from oarlock.model.errors import InvalidJob
from oarlock.model.recurrence.definition import Overlap
from oarlock.model.recurrence.interval import parse_period
from oarlock.model.unset import given
from oarlock.store.reports import secret_arguments
from oarlock.store.schedules.schedules import ScheduleInfo, ScheduleNotFound
from oarlock.telemetry.logs import printable

cli = command_group("Create, change and inspect recurring jobs.")

_RULE_HELP = "Cron, an RRULE, or an interval such as '@every 5m'."
Name = Annotated[str, typer.Argument(help="The schedule's name.")]
Tenant = Annotated[str | None, typer.Option(help="The tenant that the schedule belongs to.")]
Zone = Annotated[
    str | None, typer.Option("--tz", metavar="ZONE", help="An IANA time zone. UTC unless one is set.")
]
CatchUpOption = Annotated[
    str | None, typer.Option(metavar="POLICY", help="For missed times: none, latest, or a period such as 2d.")
]
OverlapOption = Annotated[Overlap | None, typer.Option(help="While the last job is unfinished.")]
Jitter = Annotated[float | None, duration_option("Make each job due a random time later, up to this.")]
Until = Annotated[str | None, typer.Option(metavar="TIME", help="When it ends, in ISO 8601, or never.")]
MinInterval = Annotated[float | None, duration_option("Refuse a rule that fires more often. 0 allows any.")]


@cli.command()
def preview(
    rule: Annotated[str, typer.Argument(help=_RULE_HELP)],
    tz: Annotated[str, typer.Option("--tz", metavar="ZONE", help="An IANA time zone.")] = "UTC",
    after: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="ISO 8601; in the zone if it has no offset. Default: now."),
    ] = None,
    count: Annotated[int, typer.Option(min=1, max=MAX_PREVIEW)] = 5,
    database: Annotated[str | None, typer.Option("--database", hidden=True)] = None,
    as_json: JsonOption = False,
) -> None:
    """Explain a rule and show its next times. Needs no database."""
    parsed = recurrence.parse(_rule(rule), tz)
    start = time.time()
    if moment := parse_time("--after", after, needs_zone=False):
        start = checks.timestamp("--after", moment.replace(tzinfo=moment.tzinfo or parsed.zone))
    times = App().schedules.preview(
        _rule(rule), tz=tz, count=count, after=datetime.fromtimestamp(start, parsed.zone)
    )
    if not times:
        raise InvalidJob(f"the rule never fires after {datetime.fromtimestamp(int(start), parsed.zone)}")
    if as_json:
        return print_json([each.isoformat() for each in times])
    print(f"{parsed.explain()} ({parsed.zone.key})")
    for each in times:
        print(f"  {each:%a}  {each.isoformat()}  {each:%Z}")
    if len(times) < count:
        print("  and never again")
    return None


@cli.command("list")
def list_schedules(
    database: DatabaseOption = None,
    tenant: Annotated[str | None, typer.Option(help="Only this tenant's.")] = None,
    limit: int = 100,
    before: Annotated[
        int | None, typer.Option(metavar="ID", help="The last id of the previous page.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List schedules, newest first."""
    app = App(database)
    found = _without_secrets(app, app.schedules.list(tenant=tenant, limit=limit, before=before))
    if as_json:
        return print_json(found)
    headings = ["id", "name", "tenant", "state", "rule", "zone", "task", "next", "last", ""]
    rows = [
        (s.id, s.name, s.tenant, s.state, _brief(s.rule), s.tz, s.task, s.next_at, s.last_filed_at, s.error)
        for s in found
    ]
    return print_table(headings, rows, "There are no schedules.")


def _showing_command(command: str, method: str, summary: str) -> None:
    """Add a command that calls a method of `app.schedules` and prints the schedule."""

    @cli.command(command, help=summary)
    def run(
        name: Name, database: DatabaseOption = None, tenant: Tenant = None, as_json: JsonOption = False
    ) -> None:
        app = App(database)
        _show(app, getattr(app.schedules, method)(name, tenant=tenant), as_json)


_showing_command("show", "get", "Show one schedule.")


@cli.command()
@with_shared_flags(job_options)
def create(
    job: dict[str, Any],
    name: Name,
    rule: Annotated[str, typer.Argument(help=_RULE_HELP)],
    task: Annotated[str, typer.Argument(help="The task's name.")],
    args: Arguments = "{}",
    database: DatabaseOption = None,
    tz: Zone = None,
    catch_up: CatchUpOption = None,
    overlap: OverlapOption = None,
    jitter: Jitter = None,
    until: Until = None,
    min_interval: MinInterval = None,
    app: AppOption = None,
    as_json: JsonOption = False,
) -> None:
    """Create a schedule. It takes the job options of `oarlock enqueue`."""
    producer = open_producer(app, database)
    call = producer.bind(task, parse_arguments(args, producer), **job)
    _show(
        producer,
        producer.schedules.create(
            name, _rule(rule), call, **_options(tz, catch_up, overlap, jitter, until, min_interval)
        ),
        as_json,
    )


@cli.command()
@with_shared_flags(job_options)
def update(
    job: dict[str, Any],
    name: Name,
    database: DatabaseOption = None,
    rule: Annotated[str | None, typer.Option(help=_RULE_HELP)] = None,
    tz: Zone = None,
    catch_up: CatchUpOption = None,
    overlap: OverlapOption = None,
    jitter: Jitter = None,
    until: Until = None,
    min_interval: MinInterval = None,
    task: Annotated[str | None, typer.Option(help="Replace the job, with its arguments and options.")] = None,
    args: Annotated[str | None, typer.Option(help="A JSON object.")] = None,
    app: AppOption = None,
    as_json: JsonOption = False,
) -> None:
    """Change a schedule. A new rule or zone counts from now."""
    if task is None and (job.keys() - {"tenant"} or args is not None):
        raise InvalidJob("a schedule's job is replaced whole: give --task with its --args and options")
    producer = open_producer(app, database)
    call = None if task is None else producer.bind(task, parse_arguments(args or "{}", producer), **job)
    options = _options(tz, catch_up, overlap, jitter, until, min_interval) | given(tenant=job.get("tenant"))
    _show(producer, producer.schedules.update(name, rule and _rule(rule), call, **options), as_json)


_showing_command("pause", "pause", "Stop a schedule from firing.")
_showing_command("resume", "resume", "Let a paused schedule fire again, counting from now.")


@cli.command()
def trigger(
    name: Name, database: DatabaseOption = None, tenant: Tenant = None, as_json: JsonOption = False
) -> None:
    """Enqueue one extra job now, and print its id."""
    job = App(database).schedules.trigger(name, tenant=tenant)
    print_json({"id": job.id, "created": job.created} if as_json else job.id)


@cli.command()
def delete(
    name: Name, database: DatabaseOption = None, tenant: Tenant = None, as_json: JsonOption = False
) -> None:
    """Delete a schedule. The jobs that it has enqueued stay."""
    app = App(database)
    found = app.schedules.get(name, tenant=tenant)
    shown = _without_secrets(app, [found])
    app.schedules.delete(found.id)
    if as_json:
        return print_json(*shown)
    returns = " A starting worker that declares it will create it again." if found.declared else ""
    return print(f"Deleted {printable(name)}.{returns}")


def _rule(text: str) -> str:
    """A line break is hard to type in a shell, so an RRULE's lines may be joined by a literal \\n."""
    return recurrence.rule_text(text.replace("\\n", "\n"))


def _brief(rule: str) -> str:
    line = " ".join(rule.split())
    return line if len(line) <= 60 else line[:57] + "..."


def _options(
    tz: str | None,
    catch_up: str | None,
    overlap: str | None,
    jitter: float | None,
    until: str | None,
    min_interval: float | None,
) -> dict[str, Any]:
    policy: str | int | None = catch_up
    if catch_up not in (None, "none", "latest"):
        try:
            policy = parse_period(f"{catch_up}s" if str(catch_up).isdecimal() else str(catch_up))
        except ValueError:
            raise checks.refuse(
                "--catch-up", "none, latest, or a period such as 90m or 2d", catch_up
            ) from None
    options = given(tz=tz, catch_up=policy, overlap=overlap, jitter=jitter)
    if until is not None:
        options["until"] = None if until == "never" else parse_time("--until", until)
    return options if min_interval is None else options | {"min_interval": min_interval or None}


def _without_secrets(app: App, schedules: list[ScheduleInfo]) -> list[ScheduleInfo]:
    return app._database.run(secret_arguments.hidden_schedules(schedules))


def _show(app: App, stored: ScheduleInfo, as_json: bool) -> None:
    if not (shown := _without_secrets(app, [stored])):
        raise ScheduleNotFound(f"the schedule {printable(stored.name)} has just been deleted")
    [schedule] = shown
    if as_json:
        return print_json(schedule)
    catch_up = (
        schedule.catch_up if isinstance(schedule.catch_up, str) else f"within {schedule.catch_up:,.0f} s"
    )
    return print_fields(
        [
            ("schedule", f"{schedule.name} (id {schedule.id})"),
            ("tenant", schedule.tenant),
            ("state", schedule.state + (", declared by workers" if schedule.declared else "")),
            ("error", schedule.error),
            ("rule", " ".join(schedule.rule.split())),
            ("meaning", schedule.description and f"{schedule.description} ({schedule.tz})"),
            ("task", schedule.task),
            ("queue", schedule.queue),
            ("args", codec.encode(schedule.args)),
            ("catch up", catch_up),
            ("overlap", schedule.overlap + (f" ({schedule.skipped} skipped)" if schedule.skipped else "")),
            ("jitter", f"up to {schedule.jitter:,g} s" if schedule.jitter else None),
            ("min interval", schedule.min_interval and f"{schedule.min_interval:,g} s"),
            ("until", schedule.until),
            ("next", schedule.next_at),
            ("last", schedule.last_filed_at),
            ("last job", schedule.last_job_id),
        ]
    )
