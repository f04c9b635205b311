"""pg-boss's queues, jobs, flows, schedules and subscriptions as Oarlock's."""

import hashlib
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from oarlock.client.schedules import define
from oarlock.importers.importer import (
    Importer,
    as_arguments,
    clamp_timestamp,
    name_or_digest,
    require_no_workers,
)
from oarlock.importers.pg_boss_options import SEND_OPTIONS, BossSettings
from oarlock.importers.report import Progress, Report
from oarlock.model import checks, codec
from oarlock.model.call import Call
from oarlock.model.errors import ConfigurationError
from oarlock.model.json_options import to_plain
from oarlock.model.options import Settings
from oarlock.store.database.database import Database
from oarlock.store.transfer import imports
from oarlock.store.transfer.imports import ImportedJob
from oarlock.store.transfer.other_queues.source import Source, open_source

ORIGIN = "pg-boss"

_ORPHANED = "a job that it depends on was deleted"


class _Job(BossSettings, kw_only=True):
    id: str
    state: str
    retry_count: int
    singleton_on: str | None = None
    created_on: datetime
    start_after: str
    keep_until: str
    started_on: datetime | None = None
    completed_on: datetime | None = None
    blocked: bool = False
    blocking: bool = False
    pending_dependencies: int = 0
    source_name: str | None = None
    source_id: str | None = None

    @property
    def identity(self) -> str:
        """Includes `created_on`, as a sender may choose the id and use it again once the job is deleted."""
        return f"{self.name}/{self.id}@{self.created_on.timestamp():.6f}"


class _Schedule(msgspec.Struct):
    name: str
    cron: str
    key: str = ""
    kind: str = "cron"
    timezone: str | None = None
    options: dict[str, Any] | None = None


_read_job = msgspec.json.Decoder(_Job).decode


def import_pg_boss(
    database: Database, url: str, schema: str, progress: Progress, *, dry_run: bool, force: bool
) -> Report:
    with open_source(url, schema) as source:
        if not all(map(source.has_table, ["version", "queue", "job"])):
            raise ConfigurationError(
                f"there are no tables of pg-boss 12 in {source.label}: see --from-schema"
            )
        try:
            queues = [msgspec.json.decode(row, type=BossSettings) for (row,) in source.rows("boss_queues")]
        except msgspec.ValidationError as error:
            raise ConfigurationError(f"{source.label} is not as pg-boss 12 leaves it: {error}") from None
        report = Report(source=source.label, target=database.label, dry_run=dry_run)
        require_no_workers(report, _signs_of_workers(source), force=force)
        importer = Importer(database, ORIGIN, report, progress)
        by_name = {queue.name: queue for queue in queues}
        _import_queues(importer, queues)  # first, so that a paused queue's jobs are never claimed
        _import_jobs(source, importer)
        _import_schedules(source, importer, by_name)
        for event, name in source.rows("boss_subscriptions"):
            with importer.leaving_behind_errors(f"the subscription of {name} to {event}"):
                options = codec.encode(to_plain(by_name[name].policy_options()))
                add = imports.add_subscription(checks.name("its event", event), name, options)
                importer.add_setting("subscription", f"{event}: {name}", add)
    return report


def _signs_of_workers(source: Source) -> list[str]:
    [(connections, active)] = source.rows("boss_activity")
    signs = [f"{what}: {n}" for what, n in [("connections", connections), ("active jobs", active)] if n]
    instances = source.rows("boss_instances") if source.has_table("instance") else []
    return signs + [f"process {pid} on {host}" for host, pid in instances[:5]]


def _import_queues(importer: Importer, queues: Sequence[BossSettings]) -> None:
    for queue in queues:
        with importer.leaving_behind_errors(f"queue {queue.name}"):
            name, defaults = checks.name("its name", queue.name), Settings().overridden(queue.defaults())
            paused = queue.paused_on is not None
            importer.add_setting("queue", name, imports.add_queue(name, defaults.values, paused=paused))
    if names := ", ".join(f"{q.name} ({q.policy})" for q in queues if q.policy not in (None, "standard")):
        importer.report.note(
            f"A policy comes with each job. Declare it on these tasks for new jobs: {names}."
        )


def _import_jobs(source: Source, importer: Importer) -> None:
    importer.expect(source.rows("boss_count")[0][0])
    # Jobs already imported with their flow that the stream has yet to reach. A flow's jobs are created
    # together, so the set stays small.
    ahead: set[str] = set()
    for columns, data, output in source.stream("boss_jobs"):
        job = _read_job(columns)
        if job.identity in ahead:
            ahead.remove(job.identity)
            continue
        if job.group_id:
            importer.report.note("Groups take turns, but groupConcurrency is not stored: declare a Limit.")
        what = f"job {job.id} of {job.name}"
        if not (job.blocked or job.blocking):
            with importer.leaving_behind_errors(what):
                importer.add_job(_convert(job, data, output))
            continue
        found = source.rows("boss_flow", name=job.name, id=job.id)
        members = [(_read_job(columns), *rest) for columns, *rest in found]
        ahead |= {each.identity for each, *_ in members if each.state != "cancelled"} - {job.identity}
        with importer.leaving_behind_errors(f"the flow of {what}", len(members)):
            if len(steps := _steps(members)) > 1:
                importer.add_workflow(steps)
            else:
                importer.add_job(steps[0])
    importer.flush()


def _steps(members: Sequence[tuple[Any, ...]]) -> list[ImportedJob]:
    identities = {(job.name, job.id): job.identity for job, *_ in members}
    steps = []
    for job, data, output, stored_parents in members:
        step, parents = _convert(job, data, output), msgspec.json.decode(stored_parents)
        # `pending_dependencies` includes a completed parent until pg-boss's next sweep.
        counted = sum(
            state is not None and (state != "completed" or blocking) for *_, state, blocking in parents
        )
        if job.blocked and counted < job.pending_dependencies and not step.ended:
            step = replace(step, ended="failed", error=_ORPHANED)
        elif not step.ended:
            after = [identities[name, job_id] for name, job_id, *_ in parents if (name, job_id) in identities]
            step = replace(step, after=tuple(after))
        steps.append(step)
    return steps


def _convert(job: _Job, data: str | None, output: str | None) -> ImportedJob:
    options = job.defaults() | job.policy_options()
    if job.state == "retry" and "key_while" in options:  # under these policies a retry lets a new job in
        options |= {"key": None, "key_while": None}
    if job.singleton_on:
        options.setdefault("key", name_or_digest(job.key))
    if job.source_id:  # a dead-letter copy takes no key or limit from a policy
        options = job.defaults() | {"queue": job.name}
    spec = Settings().overridden(options).spec(job.name)
    about = {"from": ORIGIN, "id": job.id, "singleton_key": job.singleton_key, "source": job.source_name}
    ended: Any = job.state if job.state in ("failed", "cancelled") else None
    # An attempt that its worker never finished is not counted.
    attempts = job.retry_count + (job.started_on is not None and job.state != "active")
    error, traceback = _error(output) if job.state in ("retry", "failed") else (None, None)
    last_seen = job.completed_on or job.started_on
    return ImportedJob(
        name=job.identity,
        version=ended or hashlib.sha256((data or "").encode()).hexdigest()[:16],
        spec=replace(
            spec,
            run_at=_timestamp(job.start_after),
            expires_at=_timestamp(job.keep_until),
            dead_letter=spec.dead_letter or "",
            meta=codec.encode({"imported": {name: value for name, value in about.items() if value}}),
        ),
        args=_arguments(data),
        created_at=job.created_on.timestamp(),
        attempts=attempts,
        started_at=job.started_on.timestamp() if job.started_on else None,
        error=error,
        traceback=traceback,
        failed_at=last_seen.timestamp() if last_seen else None,
        ended=ended,
    )


def _arguments(data: str | None) -> str:
    return "{}" if data in (None, "null") else as_arguments(str(data))


def _timestamp(text: str) -> float:
    try:
        return clamp_timestamp(datetime.fromisoformat(text).timestamp())
    except ValueError:  # infinite, or outside the years that Python has
        return clamp_timestamp(float("-inf" if text.startswith("-") or text.endswith("BC") else "inf"))


def _error(output: str | None) -> tuple[str | None, str | None]:
    """The message and the stack of a thrown Error, or else whatever the job was failed with."""
    match msgspec.json.decode(output or "null"):
        case {"message": str(message), "stack": str(stack)}:
            return message, stack
        case {"message": str(message)} | {"value": {"message": str(message)}} | {"value": str(message)}:
            return message, None
        case None:
            return None, None
    return output, None


def _import_schedules(source: Source, importer: Importer, queues: Mapping[str, BossSettings]) -> None:
    for columns, data, last_pass in source.rows("boss_schedules"):
        schedule = msgspec.json.decode(columns, type=_Schedule)
        name = f"{schedule.name}:{schedule.key}" if schedule.key else schedule.name
        with importer.leaving_behind_errors(f"schedule {name}"):
            given = schedule.options or {}
            options = _send_options(queues[schedule.name], given)
            call: Call[Any] = Call(Settings().overridden(options).spec(schedule.name), _arguments(data))
            catch_up = "latest" if given.get("missed") == "once" else "none"
            timing = {"tz": schedule.timezone or "UTC", "catch_up": catch_up}
            definition = define(name, _rule(schedule, given.get("precision")), call, timing)
            importer.add_setting("schedule", name, imports.add_schedule(definition, last_pass))


def _send_options(queue: BossSettings, given: Mapping[str, Any]) -> dict[str, Any]:
    own = {column: given[option] for option, column in SEND_OPTIONS.items() if given.get(option) is not None}
    own["group_id"] = (given.get("group") or {}).get("id")
    settings = msgspec.convert(asdict(queue) | own, BossSettings)
    # Options that equal the queue's defaults are left out, so that later changes to the queue apply.
    inherited = queue.defaults()
    options = {option: value for option, value in settings.defaults().items() if value != inherited[option]}
    options |= settings.policy_options()
    if period := given.get("singletonSeconds"):
        options |= {"key": name_or_digest(settings.key), "throttle": period}
    if delay := given.get("startAfter"):
        options["delay"] = int(delay) if str(delay).isdecimal() else delay
    return options


def _rule(schedule: _Schedule, precision: object) -> str:
    fields = schedule.cron.split()
    if schedule.kind != "cron" or len(fields) not in (5, 6):
        return schedule.cron
    *time, day, month, weekday = fields
    # pg-boss treats `*/n` in a day field as restricted, and standard cron does not. The explicit range
    # matches the same days, and is restricted in both.
    days = [day.replace("*/", "1-31/"), month, weekday.replace("*/", "0-7/")]
    return " ".join([*(time if precision == "second" else time[-2:]), *days])
