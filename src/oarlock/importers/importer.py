"""What imports share: batches, the dry run and the report."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import msgspec

from oarlock.importers.report import Progress, Report
from oarlock.model import checks
from oarlock.model.errors import ConfigurationError, InvalidJob
from oarlock.store.database.database import Database
from oarlock.store.database.operation import Op
from oarlock.store.transfer import imports, moving
from oarlock.store.transfer.imports import Arrival, Taken

BATCH_JOBS = 500
BATCH_BYTES = 8 * 1024 * 1024
# The argument that holds a payload which is not a JSON object.
PAYLOAD = "payload"


class Importer:
    """Each batch commits with the record of what was in it, so an import can stop anywhere."""

    def __init__(self, database: Database, origin: str, report: Report, progress: Progress) -> None:
        self.report = report
        self._database = database
        self._origin = origin
        self._progress = progress
        self._batch: list[Arrival] = []
        self._bytes = self._done = self._total = 0
        self._has_schema = moving.has_schema(database)

    def expect(self, jobs: int) -> None:
        self._total = jobs
        self._progress(0, jobs)

    @contextmanager
    def reading(self, what: str, how_many: int = 1) -> Iterator[None]:
        """What Oarlock cannot hold is reported, and holds up nothing else."""
        try:
            yield
        except (InvalidJob, msgspec.DecodeError) as error:
            self.report.leave_behind(what, error, how_many)

    def add_job(self, arrival: Arrival) -> None:
        self._batch.append(arrival)
        self._bytes += len(arrival.args)
        if len(self._batch) == BATCH_JOBS or self._bytes >= BATCH_BYTES:
            self.flush()

    def add_flow(self, arrivals: Sequence[Arrival]) -> None:
        self.flush()  # ids keep the order of arrival
        self.report.count("workflows", bool(self._take(imports.take_flow, arrivals).brought))

    def add_setting(self, kind: str, name: str, op: Op[bool]) -> None:
        """A queue, schedule or subscription. `op` gives False if Oarlock has one of that name already."""
        entry = f"{kind} {name}"
        added: bool | None
        if self.report.dry_run:
            added = bool(self._foresee({entry: ""}).brought) or None
        else:
            added = self._database.run(imports.once(self._origin, entry, op))
        if added is False:
            self.report.note(f"Oarlock already has the {kind} {name!r}, and keeps its own.")
        else:
            self.report.count(f"{kind}s" if added else "already imported")

    def flush(self) -> None:
        if self._batch:
            self._take(imports.take_jobs, self._batch)
            self._batch, self._bytes = [], 0

    def _take(
        self, take: Callable[[str, Sequence[Arrival]], Op[Taken]], arrivals: Sequence[Arrival]
    ) -> Taken:
        if self.report.dry_run:
            taken = self._foresee({each.name: each.version for each in arrivals})
        else:
            taken = self._database.run(take(self._origin, arrivals))
        for each in arrivals:
            brought = each.name in taken.brought
            self.report.count(f"{each.ended or 'waiting'} jobs" if brought else "already imported")
        self.report.count("changed since the last import", len(taken.changed))
        self.report.count("brought without their key", len(taken.lost_key))
        self._done += len(arrivals)
        self._progress(min(self._done, self._total), self._total)
        return taken

    def _foresee(self, versions: dict[str, str]) -> Taken:
        if not self._has_schema:
            return Taken(set(versions), set(), set())
        return self._database.run_unchecked(imports.foresee(self._origin, versions))


def require_quiet(report: Report, signs: Sequence[str], *, force: bool) -> None:
    """A job that both queues' workers can see would run twice. A dry run only warns."""
    if not signs:
        return
    found = f"{report.source} seems to have live workers ({'; '.join(signs)})"
    if not (force or report.dry_run):
        raise ConfigurationError(f"{found}: stop them first, or give --force if they are dead")
    report.note(f"{found}." if force else f"{found}. Stop them before the real run.")


def is_object(payload: str) -> bool:
    return payload.lstrip().startswith("{")


def as_arguments(payload: str) -> str:
    """The text is never parsed, so every number keeps its digits."""
    return payload if is_object(payload) else f'{{"{PAYLOAD}":{payload}}}'


def fitted(name: str, max_bytes: int = checks.MAX_KEY_BYTES) -> str:
    """A key or a limit's name, or its digest if Oarlock cannot hold it as it is."""
    try:
        return checks.name("a key", name, max_bytes)
    except InvalidJob:
        return "sha256:" + hashlib.sha256(name.encode()).hexdigest()


def within_time(timestamp: float) -> float:
    """PostgreSQL's `infinity` is one way to park a job."""
    return min(max(timestamp, 0), checks.LATEST_TIMESTAMP - 1)


def to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()
