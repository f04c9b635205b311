"""`oarlock move`: copying a SQLite database to PostgreSQL, and catching up if it is run again."""

from oarlock.importers.importer import Importer
from oarlock.importers.report import Progress, Report
from oarlock.model.errors import ConfigurationError
from oarlock.model.records import Spec
from oarlock.store.database.database import Database
from oarlock.store.jobs.finalize import places_in_lines
from oarlock.store.transfer import sqlite_copy
from oarlock.store.transfer.imports import ImportedJob
from oarlock.store.transfer.sqlite_copy import Moved, Snapshot

# The columns of the statement `late_jobs`, after the first three.
_SPEC_FIELDS = (
    *("task", "queue", "tenant", "priority", "run_at", "expires_at", "timeout", "retention", "retry"),
    *("dead_letter", "key", "flow", "meta"),
)


def move(source: Database, target: Database, progress: Progress, *, dry_run: bool) -> Report:
    with sqlite_copy.open_snapshot(source, target) as snapshot:
        report = Report(source=source.label, target=target.label, dry_run=dry_run)
        if live := snapshot.read("live_leases")[0][0]:
            found = f"{source.label} has live workers (leases: {live})"
            if not dry_run:
                raise ConfigurationError(f"{found}: stop them, or wait for a dead one's lease to lapse")
            report.note(f"{found}. Stop them before the real run.")
        if earlier := sqlite_copy.earlier_move(snapshot, target):
            importer = Importer(target, sqlite_copy.ORIGIN, report, lambda done, total: None)
            _import_new_jobs(snapshot, earlier, importer, progress)
            return report
        if dry_run:
            sqlite_copy.check_target(snapshot, target)
        else:
            sqlite_copy.copy(snapshot, target, progress)
        for table, size in snapshot.sizes.items():
            # one row of `imported` is the file's own identity
            report.count(table, size - (table == "imported"))
    return report


def _import_new_jobs(snapshot: Snapshot, earlier: Moved, importer: Importer, progress: Progress) -> None:
    """After a finished move, import the jobs that a forgotten producer has since enqueued in the file."""
    if snapshot.scan(lambda table, piece: None, progress) == earlier:
        importer.report.note("It was moved before, and has not changed since.")
        return
    importer.report.note(
        "It was moved before, and has been written to since. Jobs enqueued since then are brought over, "
        "with new ids. No other change is."
    )
    for job_id, created_at, args, *values in snapshot.stream("late_jobs", last_job=earlier.last_job):
        fields = dict(zip(_SPEC_FIELDS, values, strict=True))
        lines = places_in_lines([(job_id, fields["tenant"], fields["flow"])])
        spec = Spec(**fields, line=lines[0][0] if lines else None)
        name = f"{job_id}@{created_at:.6f}"
        importer.add_job(ImportedJob(name=name, version="", spec=spec, args=args, created_at=created_at))
    importer.flush()
