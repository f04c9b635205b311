"""`app.schedules`, and the declarations that `app.schedule` collects."""

import builtins
import time
from collections.abc import Mapping
from datetime import datetime
from functools import partial
from itertools import islice
from typing import Any, Protocol, TypedDict, Unpack, get_args

import msgspec

from oarlock.client.client import Manager
from oarlock.client.job import Job
from oarlock.client.jobs import MAX_LISTED
from oarlock.model import checks, codec, recurrence
from oarlock.model.call import Call
from oarlock.model.errors import InvalidJob
from oarlock.model.graphs import in_tenant
from oarlock.model.recurrence.definition import CatchUp, Definition, Overlap, Policy
from oarlock.store.database.operation import Op, now
from oarlock.store.reports import schedule_reads
from oarlock.store.reports.pagination import Window
from oarlock.store.reports.schedule_reads import ScheduleFilter
from oarlock.store.schedules import schedules
from oarlock.store.schedules.schedules import UNREADABLE, ScheduleInfo


class _Bindable(Protocol):
    def bind(self) -> Call[Any]: ...


MAX_PREVIEW = 1000

# A bound call, or what binds to one with no arguments: a task or a workflow.
Target = Call[Any] | _Bindable
# Cron, an RRULE, `@every 5m`, or an interval.
RuleLike = str | checks.Duration


class ScheduleOptions(TypedDict, total=False):
    tz: str
    catch_up: CatchUp | checks.Duration
    overlap: Overlap
    # Each job is due a random time after its occurrence, up to this.
    jitter: checks.Duration
    # Nothing fires after this.
    until: datetime | None
    # A rule that fires more often is refused, also in a later `update`.
    min_interval: checks.Duration | None
    tenant: str | None


class Schedules(Manager):
    """A schedule is given by its name, which is unique within its tenant, or by its id."""

    def create(
        self,
        name: str,
        rule: RuleLike,
        call: Target,
        *,
        tx: object = None,
        **options: Unpack[ScheduleOptions],
    ) -> ScheduleInfo:
        """Store a schedule, whose first occurrence is the first after now. Raises ScheduleExists."""
        return self._database.run(self._create(name, rule, call, options), tx=tx)

    async def acreate(
        self,
        name: str,
        rule: RuleLike,
        call: Target,
        *,
        tx: object = None,
        **options: Unpack[ScheduleOptions],
    ) -> ScheduleInfo:
        return await self._database.arun(self._create(name, rule, call, options), tx=tx)

    def update(
        self,
        schedule: str | int,
        rule: RuleLike | None = None,
        call: Target | None = None,
        *,
        tx: object = None,
        **options: Unpack[ScheduleOptions],
    ) -> ScheduleInfo:
        """Change what is given and keep the rest. A new rule or zone counts from now."""
        return self._database.run(self._update(schedule, rule, call, options), tx=tx)

    async def aupdate(
        self,
        schedule: str | int,
        rule: RuleLike | None = None,
        call: Target | None = None,
        *,
        tx: object = None,
        **options: Unpack[ScheduleOptions],
    ) -> ScheduleInfo:
        return await self._database.arun(self._update(schedule, rule, call, options), tx=tx)

    def preview(
        self, rule: RuleLike, *, tz: str = "UTC", count: int = 5, after: datetime | None = None
    ) -> builtins.list[datetime]:
        """A rule's next times, in its zone. Needs no database, and raises InvalidJob as `create` would."""
        parsed = parse_rule(rule, tz)
        start = time.time() if after is None else checks.timestamp("after", after)
        times = islice(parsed.between(start), checks.integer("count", count, 1, MAX_PREVIEW))
        return [datetime.fromtimestamp(at, parsed.zone) for at in times]

    def describe(self, rule: RuleLike, *, tz: str = "UTC") -> str:
        """A rule in English words. Needs no database."""
        return parse_rule(rule, tz).explain()

    def get(self, schedule: str | int, *, tenant: str | None = None) -> ScheduleInfo:
        return self._database.run(schedules.get(schedule, tenant))

    async def aget(self, schedule: str | int, *, tenant: str | None = None) -> ScheduleInfo:
        return await self._database.arun(schedules.get(schedule, tenant))

    def pause(self, schedule: str | int, *, tenant: str | None = None, tx: object = None) -> ScheduleInfo:
        return self._database.run(schedules.set_paused(schedule, tenant, True), tx=tx)

    async def apause(
        self, schedule: str | int, *, tenant: str | None = None, tx: object = None
    ) -> ScheduleInfo:
        return await self._database.arun(schedules.set_paused(schedule, tenant, True), tx=tx)

    def resume(self, schedule: str | int, *, tenant: str | None = None, tx: object = None) -> ScheduleInfo:
        """Carry on from now. What came due during the pause is not caught up."""
        return self._database.run(schedules.set_paused(schedule, tenant, False), tx=tx)

    async def aresume(
        self, schedule: str | int, *, tenant: str | None = None, tx: object = None
    ) -> ScheduleInfo:
        return await self._database.arun(schedules.set_paused(schedule, tenant, False), tx=tx)

    def trigger(self, schedule: str | int, *, tenant: str | None = None, tx: object = None) -> Job[Any]:
        """File one extra job now, even if the schedule is paused or its last job is unfinished."""
        return Job(self._client, *self._database.run(schedules.trigger(schedule, tenant), tx=tx))

    async def atrigger(
        self, schedule: str | int, *, tenant: str | None = None, tx: object = None
    ) -> Job[Any]:
        return Job(self._client, *await self._database.arun(schedules.trigger(schedule, tenant), tx=tx))

    def delete(self, schedule: str | int, *, tenant: str | None = None, tx: object = None) -> None:
        """The jobs that it has filed stay."""
        self._database.run(schedules.delete(schedule, tenant), tx=tx)

    async def adelete(self, schedule: str | int, *, tenant: str | None = None, tx: object = None) -> None:
        await self._database.arun(schedules.delete(schedule, tenant), tx=tx)

    def list(
        self,
        *,
        limit: int = 100,
        offset: int = 0,
        oldest_first: bool = False,
        **filters: Unpack[ScheduleFilter],
    ) -> list[ScheduleInfo]:
        """The newest schedules. For the next page, pass the last id as `before` (oldest first: `after`)."""
        return self._database.run(_page(filters, limit, offset, oldest_first))

    async def alist(
        self,
        *,
        limit: int = 100,
        offset: int = 0,
        oldest_first: bool = False,
        **filters: Unpack[ScheduleFilter],
    ) -> builtins.list[ScheduleInfo]:
        return await self._database.arun(_page(filters, limit, offset, oldest_first))

    def count(self, **filters: Unpack[ScheduleFilter]) -> int:
        return self._database.run(schedule_reads.count(filters))

    async def acount(self, **filters: Unpack[ScheduleFilter]) -> int:
        return await self._database.arun(schedule_reads.count(filters))

    def _create(
        self, name: str, rule: RuleLike, call: Target, options: Mapping[str, Any]
    ) -> Op[ScheduleInfo]:
        given = bound(call)
        # Outside the generator, so that bad input is refused before any SQL runs.
        definition = define(name, rule, given, options)

        def create() -> Op[ScheduleInfo]:
            declared = yield from self._client._declared.applied(given)
            return (
                yield from schedules.create(
                    definition if declared is given else define(name, rule, declared, options)
                )
            )

        return create()

    def _update(
        self, schedule: str | int, rule: RuleLike | None, call: Target | None, options: Mapping[str, Any]
    ) -> Op[ScheduleInfo]:
        declared = None if call is None else (yield from self._client._declared.applied(bound(call)))
        change = partial(_changed, rule=rule, call=declared, options=options)
        return (yield from schedules.update(schedule, options.get("tenant"), change))


def parse_rule(rule: RuleLike, tz: object) -> recurrence.Rule:
    return recurrence.parse(recurrence.rule_text(rule), checks.name("tz", getattr(tz, "key", tz)))


def define(
    name: str, rule: RuleLike, call: Target, options: Mapping[str, Any], *, cron_argument: bool = False
) -> Definition:
    call = bound(call)
    tenant = call._spec.tenant if options.get("tenant") is None else checks.name("tenant", options["tenant"])
    policy = codec.encode(Policy(cron_argument=cron_argument))
    blank = Definition(tenant, checks.name("a schedule's name", name), "", "UTC", policy, "", "")
    return _changed(blank, recurrence.rule_text(rule), call, options)


def _changed(
    old: Definition, rule: RuleLike | None, call: Target | None, options: Mapping[str, Any]
) -> Definition:
    for option in options:
        if option not in ScheduleOptions.__annotations__:
            raise InvalidJob(
                f"unknown schedule option {option!r}: they are {', '.join(ScheduleOptions.__annotations__)}. "
                "A job's options go in task.using(...).bind(...)"
            )
    text = old.rule if rule is None else recurrence.rule_text(rule)
    parsed, policy = parse_rule(text, options.get("tz", old.tz)), _changed_policy(old, options)
    check_interval(parsed, policy.min_interval)
    spec, args = (old.spec, old.args) if call is None else _stored_call(bound(call), old.tenant)
    return Definition(old.tenant, old.name, text, parsed.zone.key, codec.encode(policy), spec, args)


def check_interval(rule: recurrence.Rule, least: float | None) -> None:
    if least and (gap := rule.shortest_gap(time.time())) < least:
        raise InvalidJob(
            f"the rule fires twice within {gap:,.0f} s, and the shortest interval allowed is {least:,.0f} s"
        )


def _changed_policy(old: Definition, options: Mapping[str, Any]) -> Policy:
    try:
        policy = old.read_policy()
    except UNREADABLE:  # `update` must be able to repair a schedule with an unreadable policy
        policy = Policy()
    catch_up = options.get("catch_up", policy.catch_up)
    if isinstance(catch_up, str) and catch_up not in get_args(CatchUp):
        raise checks.refuse("catch_up", "'none', 'latest', seconds or a timedelta", catch_up)
    for option, check in ("until", checks.timestamp), ("min_interval", checks.positive_duration):
        if option in options:
            value: Any = None if options[option] is None else check(option, options[option])
            policy = msgspec.structs.replace(policy, **{option: value})
    return msgspec.structs.replace(
        policy,
        jitter=checks.duration("jitter", options.get("jitter", policy.jitter)),
        catch_up=catch_up if isinstance(catch_up, str) else checks.positive_duration("catch_up", catch_up),
        overlap=checks.choice("overlap", options.get("overlap", policy.overlap), get_args(Overlap)),
    )


def bound(call: Target, what: str = "what a schedule runs") -> Call[Any]:
    if not isinstance(call, Call) and callable(getattr(call, "bind", None)):
        call = call.bind()
    if type(call) is not Call:
        raise checks.refuse(what, "a task, a workflow, or made by task.bind(...)", call)
    return call


def _stored_call(call: Call[Any], tenant: str) -> tuple[str, str]:
    spec = call._spec
    if spec.run_at is not None or spec.expires_at is not None:
        raise InvalidJob("a fixed time has no meaning in a schedule: give delay or expires as a duration")
    if spec.parent_id:
        raise InvalidJob("job_set has no meaning in a schedule")
    if spec.tenant not in ("", tenant):
        raise InvalidJob(f"the call is for tenant {spec.tenant!r}, but the schedule is not")
    return codec.encode(in_tenant(spec, tenant)), call._args


def _page(filters: Mapping[str, Any], limit: int, offset: int, oldest_first: bool) -> Op[list[ScheduleInfo]]:
    limit, offset = checks.integer("limit", limit, 1, MAX_LISTED), checks.integer("offset", offset, 0)
    at, window = (yield from now()), Window(limit, offset, oldest_first=oldest_first)
    return [stored.info(at) for stored in (yield from schedule_reads.read(filters, window))]
