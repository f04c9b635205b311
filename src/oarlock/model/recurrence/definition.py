"""A schedule as its author gave it, and the jobs that its occurrences become."""

import hashlib
from datetime import UTC, datetime
from itertools import islice
from typing import Any, Literal, NamedTuple

import msgspec

from oarlock.model import codec
from oarlock.model.records import Spec
from oarlock.model.recurrence.rule import Rule

CatchUp = Literal["none", "latest"]
Overlap = Literal["allow", "skip"]

# The most missed occurrences that are filed after one outage. The newest are kept.
MAX_CATCH_UP = 1000


class Occurrence(NamedTuple):
    due_at: float
    catch_up: bool


class Policy(msgspec.Struct, frozen=True, omit_defaults=True):
    catch_up: CatchUp | float = "latest"
    overlap: Overlap = "allow"
    # Whether the arguments gain graphile-worker's `_cron`.
    cron_argument: bool = False

    def owed(self, rule: Rule, due: float, missed_until: float, now: float, most: int) -> list[Occurrence]:
        """The first `most` occurrences to file, from `due` to `now`. Those to `missed_until` were missed."""
        missed: list[int] = []
        if due <= missed_until and self.catch_up != "none":
            if self.catch_up == "latest":
                missed = rule.latest(1, due - 1, missed_until)
            else:
                missed = rule.latest(MAX_CATCH_UP, max(due - 1, missed_until - self.catch_up), missed_until)
        owed = [Occurrence(at, True) for at in missed[:most]]
        if due > missed_until:
            owed.append(Occurrence(due, False))
        timely = islice(rule.between(max(due, missed_until), now), most - len(owed))
        return owed + [Occurrence(at, False) for at in timely]


class Definition(msgspec.Struct, frozen=True):
    """`spec` and `policy` are JSON, so that one that cannot be read spoils only its own schedule."""

    tenant: str
    name: str
    rule: str
    tz: str
    policy: str
    spec: str
    args: str

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()[:16]

    def read_policy(self) -> Policy:
        return msgspec.json.decode(self.policy, type=Policy)

    def read_spec(self) -> Spec:
        return msgspec.json.decode(self.spec, type=Spec)

    def jobs(self, schedule_id: int, occurrences: list[Occurrence]) -> list[tuple[Spec, str]]:
        spec, cron_argument = self.read_spec(), self.read_policy().cron_argument
        arguments = codec.load_fields(self.args)
        jobs = []
        for due_at, catch_up in occurrences:
            about = {"id": schedule_id, "name": self.name, "due_at": due_at, "catch_up": catch_up}
            changes: dict[str, Any] = {}
            if spec.delay is None:
                changes["run_at"] = due_at
            if spec.idempotency_key:  # or every occurrence would be a repeat of the first
                changes["idempotency_key"] = f"{spec.idempotency_key}:{due_at:.15g}"
            args = self.args
            if cron_argument:
                stamp = datetime.fromtimestamp(due_at, UTC).isoformat(timespec="milliseconds")
                cron = {"ts": stamp.replace("+00:00", "Z"), "backfilled": catch_up}
                args = codec.encode({**arguments, "_cron": cron})
            jobs.append((msgspec.structs.replace(spec.with_meta(schedule=about), **changes), args))
        return jobs


class ScheduleRun(msgspec.Struct, frozen=True):
    """Which occurrence of which schedule a job is."""

    id: int
    name: str
    due_at: datetime
    catch_up: bool


def schedule_run(meta: str | None) -> ScheduleRun | None:
    if (about := msgspec.json.decode(meta or "{}").get("schedule")) is None:
        return None
    return ScheduleRun(
        about["id"], about["name"], datetime.fromtimestamp(about["due_at"], UTC), about["catch_up"]
    )
