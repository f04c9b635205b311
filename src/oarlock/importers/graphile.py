"""Importing graphile-worker's jobs. `graphile_compat.sql` maps newly added jobs in the same way."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from oarlock.importers.importer import (
    Importer,
    as_arguments,
    clamp_timestamp,
    is_object,
    name_or_digest,
    require_no_workers,
)
from oarlock.importers.report import Progress, Report
from oarlock.model import checks, codec
from oarlock.model.errors import ConfigurationError
from oarlock.model.options import Settings
from oarlock.model.recurrence.definition import Definition
from oarlock.model.retry import Retry
from oarlock.store.database.database import Database
from oarlock.store.transfer import imports
from oarlock.store.transfer.imports import ImportedJob
from oarlock.store.transfer.other_queues.source import Source, open_source
from oarlock.tasks.crontab import serial_queue

ORIGIN = "graphile-worker"


class _Job(NamedTuple):
    id: int
    task: str | None
    queue: str | None
    payload: str
    priority: int
    attempts: int
    max_attempts: int
    error: str | None
    key: str | None
    revision: int
    flags: list[str]
    locked: bool
    run_at: float
    created_at: float
    updated_at: float


def import_graphile(
    database: Database,
    url: str,
    schema: str,
    progress: Progress,
    *,
    crontab: Sequence[Definition] = (),
    dry_run: bool,
    force: bool,
) -> Report:
    with open_source(url, schema) as source:
        if not source.has_table("_private_jobs"):
            raise ConfigurationError(
                f"there are no tables of graphile-worker 0.16 or later in {source.label}: see --from-schema"
            )
        report = Report(source=source.label, target=database.label, dry_run=dry_run)
        require_no_workers(report, signs_of_workers(source), force=force)
        importer = Importer(database, ORIGIN, report, progress)
        import_jobs(source, importer)
        _import_crontab(source, importer, crontab)
        if not dry_run:
            database.run(imports.once(ORIGIN, installation(source)))
    return report


def installation(source: Source) -> str:
    """The name in the `imported` table that records a finished import from this installation."""
    return f"installation {source.rows('graphile_installation')[0][0]}"


def signs_of_workers(source: Source) -> list[str]:
    [(listening, locked)] = source.rows("graphile_activity")
    return [f"{what}: {n}" for what, n in [("listening pools", listening), ("locked jobs", locked)] if n]


def import_jobs(source: Source, importer: Importer) -> None:
    importer.expect(source.rows("graphile_count")[0][0])
    for job in map(_Job._make, source.stream("graphile_jobs")):
        with importer.leaving_behind_errors(f"job {job.id}"):
            importer.add_job(_convert(job))
    importer.flush()


def _import_crontab(source: Source, importer: Importer, crontab: Sequence[Definition]) -> None:
    last_fired = dict(source.rows("graphile_crontabs"))
    for definition in crontab:
        add = imports.add_schedule(definition, last_fired.pop(definition.name, None))
        importer.add_setting("schedule", definition.name, add)
    if last_fired:
        names = ", ".join(sorted(last_fired))
        importer.report.note(f"These crontab items need a line in the file given to --crontab: {names}.")


def _convert(job: _Job) -> ImportedJob:
    # An attempt that its worker never finished is not counted.
    attempts = max(0, job.attempts - job.locked)
    failed = attempts >= job.max_attempts
    options = {
        "priority": -job.priority,
        "retry": Retry(job.max_attempts, delay=math.e, factor=math.e, max_delay=math.exp(10), jitter=0),
        "key": job.key and name_or_digest(job.key),
        "labels": job.flags,
        **(serial_queue(job.queue) if job.queue is not None else {}),
    }
    spec = Settings().overridden(options).spec(checks.name("its task", job.task))
    notes = {"revision": job.revision, "updated_at": job.updated_at, "wrapped": not is_object(job.payload)}
    meta = {"imported": {"from": ORIGIN, "id": job.id}, "graphile": notes}
    return ImportedJob(
        # Two installations have the same ids, so `created_at` is part of the name.
        name=f"{job.id}@{job.created_at:.6f}",
        version="failed" if failed else str(job.revision),
        spec=replace(spec, run_at=clamp_timestamp(job.run_at), meta=codec.encode(meta)),
        args=as_arguments(job.payload),
        created_at=job.created_at,
        attempts=attempts,
        error=job.error,
        failed_at=job.updated_at,
        ended="failed" if failed else None,
    )
