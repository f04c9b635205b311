"""What decides when a job may start besides its time and priority: limits, a group and labels."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, get_args

import msgspec

from oarlock.model import checks
from oarlock.model.errors import InvalidJob

# Joins the parts of a stored identifier. No name can contain it.
SEPARATOR = "\x1f"
# Marks the copies in a dead-letter queue, which a worker takes only if it names the queue.
DEAD_LETTER_LABEL = "oarlock.dead_letter"

OnFailure = Literal["hold", "continue"]


@dataclass(frozen=True, init=False)
class Limit:
    """A bound on all the jobs that name it, across every task and worker.

    A limit belongs to the job's tenant, unless it is `shared` by all tenants. A job counts as `cost` jobs,
    which on `@app.task` may be a template such as "{tokens}". A job that fails for good holds up an ordered
    limit, unless `on_failure` is "continue".
    """

    name: str
    concurrency: int | None
    rate: int | None
    per: float | None
    ordered: bool
    shared: bool
    cost: int | str
    on_failure: OnFailure

    def __init__(
        self,
        name: str,
        *,
        concurrency: int | None = None,
        rate: int | None = None,
        per: checks.Duration | None = None,
        ordered: bool = False,
        shared: bool = False,
        cost: float | str = 1,
        on_failure: OnFailure = "hold",
    ) -> None:
        checks.name("a limit's name", name)
        label = f"Limit({name!r})"
        if concurrency is None and rate is None and not ordered:
            raise InvalidJob(f"{label} limits nothing: give it concurrency, rate or ordered=True")
        if per is not None and rate is None:
            raise InvalidJob(f"{label} has per but no rate")
        if ordered and concurrency not in (None, 1):
            raise InvalidJob(f"{label} is ordered, so it runs one job at a time: drop concurrency")
        if concurrency is not None:
            concurrency = checks.integer(f"{label} concurrency", concurrency)
        if rate is not None:
            rate = checks.integer(f"{label} rate", rate)
            per = checks.positive_duration(f"{label} per", 1 if per is None else per)
        if checks.choice(f"{label} on_failure", on_failure, get_args(OnFailure)) != "hold" and not ordered:
            raise InvalidJob(f"{label} has on_failure but is not ordered")
        if not (isinstance(cost, str) and "{" in cost):
            cost = checked_cost(name, cost, concurrency, rate)
        if ordered and cost != 1:
            raise InvalidJob(f"{label} is ordered, so it has no cost: give the cost to a second limit")
        vars(self).update(name=name, concurrency=concurrency, rate=rate, per=per, cost=cost)
        vars(self).update(ordered=bool(ordered), shared=bool(shared), on_failure=on_failure)


def checked_cost(limit: str, cost: object, *bounds: int | None) -> int:
    """A fraction is rounded up."""
    whole = math.ceil(checks.number(f"Limit({limit!r}) cost", cost, 0, checks.MAX_INTEGER))
    if whole > (most := min(filter(None, bounds), default=whole)):
        raise InvalidJob(f"a cost of {whole:,} can never fit in Limit({limit!r}), which allows {most:,}")
    return whole


class Bound(msgspec.Struct, frozen=True, omit_defaults=True):
    """A limit as it is stored with a job."""

    name: str
    concurrency: int | None = None
    rate: int | None = None
    per: float | None = None
    ordered: bool = False
    shared: bool = False
    cost: int = 1
    on_failure: OnFailure = "hold"

    def identity(self, tenant: str) -> str:
        return limit_identity(self.name, "" if self.shared else tenant)

    def overridden(self, override: str | None) -> "Bound":
        """`override` is a stored `Override`."""
        return msgspec.structs.replace(self, **msgspec.json.decode(override)) if override else self


class Override(msgspec.Struct, frozen=True, omit_defaults=True):
    """Bounds that an operator set, which replace those that jobs declare."""

    concurrency: int | None = None
    rate: int | None = None
    per: float | None = None


class Pause(msgspec.Struct, frozen=True):
    """What an attempt asks to have paused as it ends. True stands for its job's own queue or tenant."""

    seconds: float
    limit: str | None = None
    queue: str | bool = False
    tenant: str | bool = False


class Flow(msgspec.Struct, frozen=True, omit_defaults=True):
    """The stored form of a job's limits, group and labels."""

    limits: tuple[Bound, ...] = ()
    group: str = ""
    weight: int = 1
    # Only a worker that has this key takes the job. It is before `labels`, so that it divides lanes.
    encryption_key: str = ""
    labels: tuple[str, ...] = ()


def limit_identity(name: str, tenant: str) -> str:
    return f"{tenant}{SEPARATOR}{name}" if tenant else name


def dump_flow(flow: Flow) -> str | None:
    return None if flow == Flow() else msgspec.json.encode(flow).decode()


@lru_cache(maxsize=4096)
def with_encryption_key(stored: str | None, key_id: str) -> str | None:
    if stored and stored.startswith('{"workflow"'):  # a workflow's own job, which no worker claims
        return stored
    return dump_flow(msgspec.structs.replace(load_flow(stored), encryption_key=key_id))


def with_limits(stored: str | None, added: Iterable[Bound]) -> str | None:
    """The flow with more limits. One that it has already keeps its bounds, and takes the greater cost."""
    flow = load_flow(stored)
    bounds = {bound.name: bound for bound in flow.limits}
    for bound in added:
        own = bounds.setdefault(bound.name, bound)
        if bound.cost > own.cost and not own.ordered:
            bounds[bound.name] = msgspec.structs.replace(own, cost=bound.cost)
    return dump_flow(msgspec.structs.replace(flow, limits=tuple(bounds[name] for name in sorted(bounds))))


@lru_cache(maxsize=4096)
def dump_bound(bound: Bound) -> str:
    """The JSON for `limiter.bound`. It leaves out `cost`, which differs from job to job."""
    return msgspec.json.encode(msgspec.structs.replace(bound, cost=1)).decode()


@lru_cache(maxsize=4096)
def load_bound(stored: str) -> Bound:
    return msgspec.json.decode(stored, type=Bound)


@lru_cache(maxsize=4096)
def load_flow(stored: str | None) -> Flow:
    return msgspec.json.decode(stored, type=Flow) if stored else Flow()


@lru_cache(maxsize=4096)
def bounds_by_identity(stored: str | None, tenant: str) -> Mapping[str, Bound]:
    return {bound.identity(tenant): bound for bound in load_flow(stored).limits}


def line_of(stored: str | None, tenant: str) -> str | None:
    """The identity of the flow's ordered limit, if it has one."""
    return next((bound.identity(tenant) for bound in load_flow(stored).limits if bound.ordered), None)
