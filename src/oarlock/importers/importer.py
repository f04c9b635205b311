"""What all imports share: batching, the dry run and the report."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import msgspec

from oarlock.importers.report import Progress, Report
from oarlock.model import checks
from oarlock.model.errors import ConfigurationError, InvalidJob
from oarlock.store.database.database import Database
from oarlock.store.database.operation import Op
from oarlock.store.transfer import imports, sqlite_copy
from oarlock.store.transfer.imports import BatchResult, ImportedJob

BATCH_JOBS = 500
BATCH_BYTES = 8 * 1024 * 1024
# The argument that holds a payload which is not a JSON object.
PAYLOAD = "payload"


class Importer:
    """A batch commits with its jobs' names in the `imported` table, so a repeated import skips them."""

    def __init__(self, database: Database, origin: str, report: Report, progress: Progress) -> None:
        self.report = report
        self._database = database
        self._origin = origin
        self._progress = progress
        self._batch: list[ImportedJob] = []
        self._bytes = self._done = self._total = 0
        self._has_schema = sqlite_copy.has_schema(database)

    def expect(self, jobs: int) -> None:
        self._total = jobs
        self._progress(0, jobs)

    @contextmanager
    def leaving_behind_errors(self, what: str, how_many: int = 1) -> Iterator[None]:
        """Report an invalid job or setting as left behind, and carry on with the import."""
        try:
            yield
        except (InvalidJob, msgspec.DecodeError) as error:
            self.report.leave_behind(what, error, how_many)

    def add_job(self, job: ImportedJob) -> None:
        self._batch.append(job)
        self._bytes += len(job.args)
        if len(self._batch) == BATCH_JOBS or self._bytes >= BATCH_BYTES:
            self.flush()

    def add_workflow(self, jobs: Sequence[ImportedJob]) -> None:
        self.flush()  # so that ids keep the source's order
        self.report.count("workflows", bool(self._import(imports.import_workflow, jobs).imported))

    def add_setting(self, kind: str, name: str, op: Op[bool]) -> None:
        """A queue, schedule or subscription. `op` gives False if Oarlock has one of that name already."""
        entry = f"{kind} {name}"
        added: bool | None
        if self.report.dry_run:
            added = bool(self._preview({entry: ""}).imported) or None
        else:
            added = self._database.run(imports.once(self._origin, entry, op))
        if added is False:
            self.report.note(f"Oarlock already has the {kind} {name!r}, and keeps its own.")
        else:
            self.report.count(f"{kind}s" if added else "already imported")

    def flush(self) -> None:
        if self._batch:
            self._import(imports.import_jobs, self._batch)
            self._batch, self._bytes = [], 0

    def _import(
        self, operation: Callable[[str, Sequence[ImportedJob]], Op[BatchResult]], jobs: Sequence[ImportedJob]
    ) -> BatchResult:
        if self.report.dry_run:
            result = self._preview({each.name: each.version for each in jobs})
        else:
            result = self._database.run(operation(self._origin, jobs))
        for each in jobs:
            imported = each.name in result.imported
            self.report.count(f"{each.ended or 'waiting'} jobs" if imported else "already imported")
        self.report.count("changed since the last import", len(result.changed))
        self.report.count("brought without their key", len(result.lost_key))
        self._done += len(jobs)
        self._progress(min(self._done, self._total), self._total)
        return result

    def _preview(self, versions: dict[str, str]) -> BatchResult:
        if not self._has_schema:
            return BatchResult(set(versions), set(), set())
        return self._database.run_unchecked(imports.preview(self._origin, versions))


def require_no_workers(report: Report, signs: Sequence[str], *, force: bool) -> None:
    """Refuse while the source has workers, as jobs would run in both queues. A dry run only warns."""
    if not signs:
        return
    found = f"{report.source} seems to have live workers ({'; '.join(signs)})"
    if not (force or report.dry_run):
        raise ConfigurationError(f"{found}: stop them first, or give --force if they are dead")
    report.note(f"{found}." if force else f"{found}. Stop them before the real run.")


def is_object(payload: str) -> bool:
    return payload.lstrip().startswith("{")


def as_arguments(payload: str) -> str:
    """Wrap a payload that is not an object. The JSON is not parsed, so that numbers keep every digit."""
    return payload if is_object(payload) else f'{{"{PAYLOAD}":{payload}}}'


def name_or_digest(name: str, max_bytes: int = checks.MAX_KEY_BYTES) -> str:
    """A key or a limit's name as it is, or its digest if it is too long or otherwise invalid in Oarlock."""
    try:
        return checks.name("a key", name, max_bytes)
    except InvalidJob:
        return "sha256:" + hashlib.sha256(name.encode()).hexdigest()


def clamp_timestamp(timestamp: float) -> float:
    """Clamp to the times that Oarlock stores. Users park jobs with a `run_at` of `infinity`."""
    return min(max(timestamp, 0), checks.LATEST_TIMESTAMP - 1)
