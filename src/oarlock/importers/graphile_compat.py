"""Installing graphile-worker's SQL interface over Oarlock, in an empty schema or in place of the real one."""

from oarlock.importers import graphile
from oarlock.importers.importer import Importer, require_no_workers
from oarlock.importers.report import Progress, Report
from oarlock.model.errors import ConfigurationError
from oarlock.store.database.database import Database
from oarlock.store.transfer import imports, sqlite_copy
from oarlock.store.transfer.other_queues import compat
from oarlock.store.transfer.other_queues.source import Source, open_source

INSTALLED = (
    "add_job, add_jobs, remove_job, complete_jobs, permanently_fail_jobs, reschedule_jobs and the view jobs"
)


def install(
    database: Database, schema: str, progress: Progress, *, replace: bool, dry_run: bool, force: bool
) -> Report:
    if not database.remote:
        raise ConfigurationError("graphile-worker's interface is PostgreSQL functions: give --database a URL")
    if schema == database.dialect.schema:
        raise ConfigurationError("--graphile-schema cannot be Oarlock's own schema")
    report = Report(target=f"{database.label}, schema {schema}", dry_run=dry_run)
    retired = f"{schema[:32]}_retired"
    with open_source(database.url, retired) as source:
        has_retired = source.has_table("_private_jobs")
        # The jobs in `retired` may have been imported into another Oarlock schema. Importing them here
        # too would run them twice.
        retired_is_ours = has_retired and _was_imported(database, source)
    with open_source(database.url, schema) as source:
        objects = {name for (name,) in source.rows("graphile_objects")}
        is_real = source.has_table("_private_jobs")
        if is_real:
            report.source = source.label
            _check_replaceable(database, source, report, replace=replace, force=force)
            if has_retired:
                raise ConfigurationError(f"the schema {retired} holds an earlier installation: drop it first")
            report.note(f"The real installation is kept as the schema {retired}, for you to drop.")
            if dry_run:
                graphile.import_jobs(source, Importer(database, graphile.ORIGIN, report, progress))
        elif objects and "_oarlock" not in objects:
            raise ConfigurationError(
                f"{source.label} holds tables that are not those of graphile-worker 0.16 or later"
            )
    report.note(f"The schema {schema} gets {INSTALLED}.")
    if not dry_run:
        compat.install(database, schema, retire_to=retired if is_real else None)
    # Import the jobs added since `oarlock import`. If this is interrupted, a repeat finds them in `retired`.
    if retired_is_ours or (is_real and not dry_run):
        with open_source(database.url, retired) as source:
            graphile.import_jobs(source, Importer(database, graphile.ORIGIN, report, progress))
    return report


def _was_imported(database: Database, real: Source) -> bool:
    finished = imports.preview(graphile.ORIGIN, {graphile.installation(real): ""})
    return sqlite_copy.has_schema(database) and not database.run_unchecked(finished).imported


def _check_replaceable(
    database: Database, real: Source, report: Report, *, replace: bool, force: bool
) -> None:
    if not _was_imported(database, real):
        raise ConfigurationError(
            f"{real.label} is a real graphile-worker installation: bring its jobs over with "
            "`oarlock import graphile`, and then give --replace"
        )
    if not replace:
        raise ConfigurationError(f"{real.label} is a real graphile-worker installation: give --replace")
    require_no_workers(report, graphile.signs_of_workers(real), force=force)
    if dependents := ", ".join(name for (name,) in real.rows("graphile_dependents")):
        report.note(f"These stay bound to the real installation, so create them again: {dependents}.")
