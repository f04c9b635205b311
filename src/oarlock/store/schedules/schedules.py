"""Stored schedules: creating, changing and reading them."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from oarlock.model import checks, codec, recurrence
from oarlock.model.checks import MAX_ID
from oarlock.model.errors import InvalidJob, OarlockError
from oarlock.model.records import Spec, moment
from oarlock.model.recurrence.definition import CatchUp, Definition, Occurrence, Overlap, Policy
from oarlock.model.secrets.encryption import Keyring
from oarlock.store.database.operation import Op, column, dialect, now, query

# A declared schedule goes dormant once no worker has declared it for this long.
LAPSE = 30.0
# The errors raised by a stored schedule whose rule, zone or JSON cannot be read.
UNREADABLE = (ValueError, msgspec.DecodeError, RecursionError)

ScheduleState = Literal["active", "paused", "finished", "dormant", "broken"]


class ScheduleExists(OarlockError):
    """The tenant already has a schedule of that name."""


class ScheduleNotFound(OarlockError, LookupError):
    """No such schedule, or not for that tenant."""


class ScheduleInfo(msgspec.Struct, frozen=True, kw_only=True):
    """A schedule as it was when it was read. A paused one has the `next_at` that resuming would give it."""

    id: int
    name: str
    tenant: str | None
    state: ScheduleState
    rule: str
    tz: str
    task: str
    queue: str
    args: Any
    catch_up: CatchUp | float
    overlap: Overlap
    paused: bool
    declared: bool
    error: str | None
    skipped: int
    created_at: datetime
    next_at: datetime | None
    last_due_at: datetime | None
    last_filed_at: datetime | None
    last_job_id: int | None
    # The rule in words.
    description: str | None = None
    jitter: float = 0.0
    until: datetime | None = None
    min_interval: float | None = None


class Stored(msgspec.Struct):
    """A row of the `schedule` table. `60_schedules.sql` in migration 001 explains the columns."""

    definition: Definition
    id: int
    created_at: float
    due_at: float | None = None
    wake_at: float | None = None
    missed_until: float = 0.0
    last_due_at: float | None = None
    last_filed_at: float | None = None
    last_job_id: int | None = None
    skipped: int = 0
    declared_at: float | None = None
    paused: bool = False
    fingerprint: str | None = None
    replaced: str = ""
    error: str | None = None

    @classmethod
    def of(cls, row: Any) -> "Stored":
        return cls(Definition(*row[:7]), *row[7:])

    @property
    def values(self) -> dict[str, Any]:
        own = msgspec.structs.asdict(self) | {"paused": bool(self.paused)}
        return own | msgspec.structs.asdict(self.definition)

    @property
    def rule(self) -> recurrence.Rule:
        definition = self.definition
        until = definition.read_policy().until if '"until"' in definition.policy else None
        return recurrence.parse(definition.rule, definition.tz, until)

    def decrypted(self, keyring: Keyring) -> "Stored":
        """For display, and never to be saved."""
        with suppress(*UNREADABLE):
            cipher = keyring.cipher(self.definition.read_spec().meta, for_display=True)
            return replace(
                self, definition=replace(self.definition, args=cipher.decrypt_args(self.definition.args))
            )
        return self

    def is_dormant(self, at: float) -> bool:
        return self.declared_at is not None and self.declared_at + LAPSE < at

    def start_from(self, at: float) -> None:
        """Set `due_at` to the first occurrence after `at`, dropping any that were missed.

        It also stays after `last_due_at`, so that a clock that was set back cannot repeat an occurrence.
        """
        self.due_at = self.rule.after(max(at, self.last_due_at or 0))
        self.wake_at = None if self.paused else self.due_at

    def redefine(self, definition: Definition, at: float) -> None:
        old, self.definition = self.definition, definition
        if (old.rule, old.tz) != (definition.rule, definition.tz) or self.error:
            self.start_from(at)
        elif old.policy != definition.policy and (
            self.due_at is None or self.rule.after(self.due_at - 1) is None
        ):
            self.start_from(at)  # `until` has moved
        self.error = None

    def info(self, at: float) -> ScheduleInfo:
        definition, error, next_at = self.definition, self.error, self.due_at
        spec, policy, description = Spec(task="", queue=""), Policy(), None
        try:
            spec, policy = definition.read_spec(), definition.read_policy()
            rule = self.rule
            description = rule.explain()
            if self.paused:
                next_at = rule.after(at)
        except UNREADABLE as unreadable:
            error = str(unreadable)
        states: dict[ScheduleState, object] = {
            "broken": error,
            "paused": self.paused,
            "finished": next_at is None,
            "dormant": self.is_dormant(at),
            "active": True,
        }
        return ScheduleInfo(
            id=self.id,
            name=definition.name,
            tenant=definition.tenant or None,
            state=next(state for state, holds in states.items() if holds),
            rule=definition.rule,
            tz=definition.tz,
            task=spec.task,
            queue=spec.queue,
            args=codec.peek(definition.args),
            catch_up=policy.catch_up,
            overlap=policy.overlap,
            paused=bool(self.paused),
            declared=self.declared_at is not None,
            error=error,
            skipped=self.skipped,
            created_at=moment(self.created_at),
            next_at=moment(next_at),
            last_due_at=moment(self.last_due_at),
            last_filed_at=moment(self.last_filed_at),
            last_job_id=self.last_job_id,
            description=description,
            jitter=policy.jitter,
            until=moment(policy.until),
            min_interval=policy.min_interval,
        )


def find(schedule: str | int, tenant: str | None, *, lock: bool = False) -> Op[Stored]:
    """By name within a tenant, or by id. With an id, a tenant is checked only if one is given.

    Without `lock` it is only to be shown, and so is decrypted.
    """
    if isinstance(schedule, str):
        condition, tenant = "name = :schedule", tenant or ""
        checks.name("a schedule's name", schedule)
    else:
        condition = "id = :schedule"
        checks.integer("a schedule's id", schedule, -MAX_ID, MAX_ID)
    if tenant is not None:
        condition += " and tenant = :tenant"
    sql = f"select {{@schedule_columns}} from {{schedule}} where {condition} {'{lock}' if lock else ''}"
    for row in (yield query(sql, schedule=schedule, tenant=tenant and checks.name("tenant", tenant))):
        return Stored.of(row) if lock else Stored.of(row).decrypted((yield from dialect()).keyring)
    raise ScheduleNotFound(f"there is no schedule {_label(schedule, tenant)}")


def get(schedule: str | int, tenant: str | None) -> Op[ScheduleInfo]:
    return (yield from find(schedule, tenant)).info((yield from now()))


def create(definition: Definition) -> Op[ScheduleInfo]:
    stored = Stored(definition.encrypted((yield from dialect()).keyring), 0, (yield from now()))
    stored.start_from(stored.created_at)
    _require_future(stored)
    if inserted := (yield from column("insert_schedule", **stored.values)):
        stored.id = inserted[0]
        return (yield from _shown(stored, stored.created_at))
    raise ScheduleExists(f"there is already a schedule {_label(definition.name, definition.tenant)}")


def update(
    schedule: str | int, tenant: str | None, change: Callable[[Definition], Definition]
) -> Op[ScheduleInfo]:
    stored = yield from find(schedule, tenant, lock=True)
    at = yield from now()
    if stored.declared_at is not None and not stored.is_dormant(at):
        raise InvalidJob(
            f"running workers declare schedule {stored.definition.name!r}: change it in their code"
        )
    old = stored.definition
    new = change(old)
    stored.redefine(new if new.args is old.args else new.encrypted((yield from dialect()).keyring), at)
    if stored.declared_at is not None:
        stored.declared_at = stored.fingerprint = None
        stored.start_from(at)
    if (old.rule, old.tz) != (stored.definition.rule, stored.definition.tz):
        _require_future(stored)
    yield query("redefine_schedule", **stored.values)
    return (yield from _shown(stored, at))


def set_paused(schedule: str | int, tenant: str | None, paused: bool) -> Op[ScheduleInfo]:
    stored = yield from find(schedule, tenant, lock=True)
    at = yield from now()
    if stored.paused != paused:
        stored.paused, stored.wake_at = paused, None
        if not paused:
            stored.wake_at = stored.due_at  # kept if the rule is unreadable, so that it is tried again
            with suppress(*UNREADABLE):
                stored.start_from(at)
                stored.error = None
        yield query("redefine_schedule", **stored.values)
    return (yield from _shown(stored, at))


def trigger(schedule: str | int, tenant: str | None) -> Op[tuple[int, bool]]:
    stored = yield from find(schedule, tenant, lock=True)
    at = yield from now()
    try:
        jobs = stored.definition.jobs(stored.id, [Occurrence(at, False)], jitter=False)
    except UNREADABLE as error:
        raise InvalidJob(f"schedule {stored.definition.name!r} is broken: {error}") from None
    [placed] = yield from (yield from dialect()).put(jobs)
    stored.last_job_id, stored.last_filed_at = placed[0], at
    yield query("advance_schedule", **stored.values)
    return placed


def delete(schedule: str | int, tenant: str | None) -> Op[None]:
    yield query("delete_schedule", id=(yield from find(schedule, tenant, lock=True)).id)


def _shown(stored: Stored, at: float) -> Op[ScheduleInfo]:
    return stored.decrypted((yield from dialect()).keyring).info(at)


def _require_future(stored: Stored) -> None:
    if stored.due_at is None and stored.definition.read_policy().until is not None:
        raise InvalidJob("the schedule would not fire again before its end, which is `until`")
    if stored.due_at is None:
        raise InvalidJob(f"bad rule {stored.definition.rule!r:.120}: it never fires again")


def _label(schedule: str | int, tenant: str | None) -> str:
    return repr(schedule) + (f" of tenant {tenant!r}" if tenant else "")
