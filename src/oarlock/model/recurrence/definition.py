"""A schedule as its author gave it, and the jobs that its occurrences become."""

import hashlib
import random
from datetime import UTC, datetime
from itertools import islice
from typing import Any, Literal, NamedTuple

import msgspec

from oarlock.model import codec
from oarlock.model.records import Spec
from oarlock.model.recurrence.rule import Rule
from oarlock.model.secrets.encryption import Keyring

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
    # Each job is due up to this many seconds after its occurrence.
    jitter: float = 0.0
    until: float | None = None
    min_interval: float | None = None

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

    def encrypted(self, keyring: Keyring) -> "Definition":
        """As it is stored. The ciphertext is repeatable, or no two workers' fingerprints would match."""
        spec, args = keyring.encrypt_job(self.read_spec(), self.args, repeatably=True)
        return (
            self if args is self.args else msgspec.structs.replace(self, spec=codec.encode(spec), args=args)
        )

    def jobs(
        self, schedule_id: int, occurrences: list[Occurrence], *, jitter: bool = True
    ) -> list[tuple[Spec, str]]:
        spec, policy = self.read_spec(), self.read_policy()
        arguments = codec.load_fields(self.args)
        jobs = []
        for due_at, catch_up in occurrences:
            about = {"id": schedule_id, "name": self.name, "due_at": due_at, "catch_up": catch_up}
            late = random.uniform(0, policy.jitter) if jitter else 0.0
            changes: dict[str, Any] = (
                {"run_at": due_at + late} if spec.delay is None else {"delay": spec.delay + late}
            )
            if spec.expires:  # it counts from the enqueue, so jitter could use it up
                changes["expires"] = spec.expires + late
            if spec.idempotency_key:  # unchanged, it would make every later job a duplicate
                changes["idempotency_key"] = f"{spec.idempotency_key}:{due_at:.15g}"
            args = self.args
            if policy.cron_argument:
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
