"""The move from SQLite to PostgreSQL, and what a repeat of it does."""

from oarlock.importers.importer import Importer
from oarlock.importers.report import Progress, Report
from oarlock.model.errors import ConfigurationError
from oarlock.model.records import Spec
from oarlock.store.database.database import Database
from oarlock.store.jobs.finalize import places_in_lines
from oarlock.store.transfer import moving
from oarlock.store.transfer.imports import Arrival
from oarlock.store.transfer.moving import Moved, Snapshot

# The columns of the statement `late_jobs`, after the first three.
_SPEC_FIELDS = (
    *("task", "queue", "tenant", "priority", "run_at", "expires_at", "timeout", "retention", "retry"),
    *("dead_letter", "key", "flow", "meta"),
)


def move(source: Database, target: Database, progress: Progress, *, dry_run: bool) -> Report:
    with moving.open_snapshot(source, target) as snapshot:
        report = Report(source=source.label, target=target.label, dry_run=dry_run)
        if live := snapshot.read("live_leases")[0][0]:
            found = f"{source.label} has live workers (leases: {live})"
            if not dry_run:
                raise ConfigurationError(f"{found}: stop them, or wait for a dead one's lease to lapse")
            report.note(f"{found}. Stop them before the real run.")
        if earlier := moving.earlier_move(snapshot, target):
            importer = Importer(target, moving.ORIGIN, report, lambda done, total: None)
            _repeat(snapshot, earlier, importer, progress)
            return report
        if dry_run:
            moving.check_target(snapshot, target)
        else:
            moving.copy(snapshot, target, progress)
        for table, size in snapshot.sizes.items():
            report.count(table, size - (table == "imported"))  # less the file's own name
    return report


def _repeat(snapshot: Snapshot, earlier: Moved, importer: Importer, progress: Progress) -> None:
    """A producer that was overlooked may have gone on enqueueing in the file."""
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
        importer.add_job(Arrival(name=name, version="", spec=spec, args=args, created_at=created_at))
    importer.flush()
