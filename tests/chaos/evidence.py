"""What the checker works from: the outside log, and what the database shows once the run is over."""

import sys
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from oarlock import App
from tests.chaos import log
from tests.chaos.application import connect, oarlock_table
from tests.chaos.log import REFUSAL, AnyRecord, Began, Cancelled, Ended, Guard, Offered, Wrote

# A job's id and the number of a claim on it.
Attempt = tuple[int, int]
# In the warning of `limits.wake_stalled`.
RESCUE = "hold jobs back for no reason"


class Stored(msgspec.Struct, gc=False):
    """A job as it was left. `tag` is None for those of schedules, and `result` is a claim's number."""

    id: int
    tag: int | None
    part: str = ""
    state: str = "completed"
    reason: str | None = None
    result: int | None = None
    # Whether its stored arguments were unreadable without the key.
    encrypted: bool = False

    def __str__(self) -> str:
        return f"job {self.id} ({self.state}{f': {self.reason}' if self.reason else ''})"


@dataclass
class Evidence:
    records: list[AnyRecord]
    jobs: dict[int, Stored]
    # When each error that a task raised on purpose was stored.
    errors: dict[Attempt, float] = field(default_factory=dict)
    # The tags in the application's tables.
    orders: Counter[int] = field(default_factory=Counter)
    effects: Counter[int] = field(default_factory=Counter)
    # The seconds at which each schedule came due.
    occurrences: dict[str, range] = field(default_factory=dict)
    deaths: list[str] = field(default_factory=list)
    # The offset and value of each entry, by job.
    streams: dict[int, list[tuple[int, tuple[int, int]]]] = field(default_factory=dict)
    # What workers logged on making up for a lost wake-up.
    rescues: list[str] = field(default_factory=list)

    def of_type(self, kind: type) -> list[Any]:
        return self._by_type[kind]

    def offer_of(self, tag: int) -> Offered:
        return self.offers[bisect_right(self._first_tags, tag) - 1]

    @cached_property
    def offers(self) -> list[Offered]:
        """Each with its answer, if it had one."""
        answered_last = sorted(
            self.of_type(Offered), key=lambda each: (each.first_tag, each.fate != "unknown")
        )
        return list({offer.first_tag: offer for offer in answered_last}.values())

    @cached_property
    def runs(self) -> dict[int, list[Began]]:
        """By job."""
        return _grouped((run.job, run) for run in self.of_type(Began))

    @cached_property
    def tagged(self) -> dict[int, list[Stored]]:
        return _grouped((job.tag, job) for job in self.jobs.values() if job.tag is not None)

    @cached_property
    def guarded(self) -> dict[Guard, list[Began]]:
        tags = {tag: offer.guards for offer in self.offers if offer.guards for tag in offer.tags}
        return _grouped(
            (guard.of(run.tag), run) for run in self.of_type(Began) for guard in tags.get(run.tag, ())
        )

    @cached_property
    def cancellations(self) -> dict[int, bool | None]:
        return {each.tag: each.answer for each in self.of_type(Cancelled)}

    @cached_property
    def ended_at(self) -> dict[Attempt, float]:
        return {(each.job, each.claim): each.at for each in self.of_type(Ended)}

    @cached_property
    def live_until(self) -> dict[Attempt, float]:
        """A claim that is lost never comes back, so it was live up to its last write that was accepted."""
        until = {}
        for write in sorted(self.of_type(Wrote), key=lambda write: write.asked_at):
            until[write.job, write.claim] = write.asked_at
        for (job_id, claim), at in self.ended_at.items():
            if (job_id, claim) in self.errors or (job_id in self.jobs and self.jobs[job_id].result == claim):
                until[job_id, claim] = at
        return until

    def finished_at(self, job: Stored) -> float | None:
        """When the attempt that completed the job, or failed it for good, came to its end."""
        if job.state == "failed":
            last = max((run.claim for run in self.runs.get(job.id, ())), default=0)
            return self.ended_at.get((job.id, last))
        return self.ended_at.get((job.id, job.result or 0))

    @cached_property
    def _by_type(self) -> dict[type, list[Any]]:
        return defaultdict(list, _grouped((type(record), record) for record in self.records))

    @cached_property
    def _first_tags(self) -> list[int]:
        return [offer.first_tag for offer in self.offers]


def _grouped(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, list[Any]]:
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return dict(groups)


class _Arguments(msgspec.Struct, gc=False):
    tag: int | None = None
    part: str = ""
    # A declared workflow has its tag in here.
    metadata: dict[str, int] = {}
    # A job set is named after its tag.
    name: str = ""


def collect(app: App, url: str, folder: Path, occurrences: dict[str, range], deaths: list[str]) -> Evidence:
    decode = msgspec.json.Decoder(_Arguments).decode
    with closing(connect(url)) as connection:
        undoing = " union ".join(
            f"select id from {oarlock_table(url, table)} where task = 'booking' and meta like '%undo_of%'"
            for table in ("job", "history")
        )
        undo_jobs = {job_id for (job_id,) in connection.execute(undoing)}
        jobs = {}
        for job_id, task, queue, state, reason, stored, result in connection.execute(
            "select id, task, queue, state, coalesce(reason, blocked_on), cast(args as text), "
            f"cast(result as text) from {oarlock_table(url, 'jobs')}"
        ):
            args = decode(stored)
            if encrypted := task == "work" and args.tag is None:
                info = app.job(job_id)
                args, result = msgspec.convert(info.args, _Arguments), str(info.result)
            tag = int(args.name) if args.name.isdigit() else args.metadata.get("tag", args.tag)
            part = "copy" if queue == "dead" else "undo" if job_id in undo_jobs else args.part
            claim = int(result) if result and result.isdigit() else None
            jobs[job_id] = Stored(job_id, tag, part, sys.intern(state), reason, claim, encrypted)
        streams = _grouped(
            (job_id, (offset, tuple(msgspec.json.decode(value))))
            for job_id, offset, value in connection.execute(
                f"select job_id, position, value from {oarlock_table(url, 'stream_value')} order by 1, 2"
            )
        )
        errors = {
            (job_id, int(message.removeprefix(REFUSAL))): at
            for job_id, message, at in connection.execute(
                f"select job_id, message, at from {oarlock_table(url, 'job_error')}"
            )
            if message.startswith(REFUSAL)
        }
        orders = Counter(tag for (tag,) in connection.execute("select tag from orders"))
        effects = Counter(tag for (tag,) in connection.execute("select tag from effects"))
    output = (line for path in folder.glob("*.log") for line in path.read_text(errors="replace").splitlines())
    rescues = [line for line in output if RESCUE in line]
    records = list(log.read(folder))
    return Evidence(records, jobs, errors, orders, effects, occurrences, deaths, streams, rescues)
