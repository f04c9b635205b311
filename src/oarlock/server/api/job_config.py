"""A job's `config` in the HTTP protocol, and its translation to and from a `Spec`."""

import re
from datetime import datetime
from functools import lru_cache
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from oarlock.model import checks
from oarlock.model.call import Call
from oarlock.model.declarations.versions import Versions
from oarlock.model.errors import InvalidJob
from oarlock.model.limits import Limit, OnFailure
from oarlock.model.options import MAX_LABELS, MAX_LIMITS, MAX_WEIGHT, KeyWhile, OnConflict, Settings
from oarlock.model.records import Spec
from oarlock.model.retry import MAX_DELAYS, Backoff, Retry, changed_retry, load_retry
from oarlock.model.signature import dump_arguments
from oarlock.model.unset import given
from oarlock.server.api.ids import parse_id
from oarlock.server.api.requests import ApiRequest
from oarlock.server.errors import HttpError
from oarlock.store.jobs.remote_leases import QueuePolicy

THIRTY_DAYS = 30 * 86400
DEFAULT_RETRY = Retry(attempts=4, delay=60, max_delay=3600, jitter=0.1)
DEFAULT_TIMEOUT = 300
MAX_QUEUE_BYTES = 128

Name = Annotated[str, Meta(min_length=1, max_length=checks.MAX_NAME_BYTES)]
Key = Annotated[str, Meta(min_length=1, max_length=checks.MAX_KEY_BYTES)]
Count = Annotated[int, Meta(ge=1, le=checks.MAX_INTEGER)]
Seconds = Annotated[float, Meta(ge=0, le=checks.MAX_SECONDS)]
_Timeout = Annotated[int, Meta(ge=1, le=86400)]
_RetryDelay = Annotated[int, Meta(ge=0, le=THIRTY_DAYS)]


class LimitRequest(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: Name
    concurrency: Count | None = None
    rate: Count | None = None
    per_secs: Seconds | None = None
    ordered: bool | None = None
    shared: bool | None = None
    cost: Annotated[float, Meta(ge=0, le=checks.MAX_INTEGER)] | None = None
    on_failure: OnFailure | None = None


class ConfigRequest(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    queue: Name | None = None
    priority: Annotated[int, Meta(ge=-checks.MAX_INTEGER - 1, le=checks.MAX_INTEGER)] | None = None
    max_retries: Annotated[int, Meta(ge=0, le=1000)] | None = None
    # QueueFlow's protocol says `timeout` on a job, and `timeout_secs` on a step or a schedule.
    timeout: _Timeout | None = None
    timeout_secs: _Timeout | None = None
    retry_backoff: Backoff | None = None
    retry_delay_secs: _RetryDelay | None = None
    retry_max_delay_secs: _RetryDelay | None = None
    jitter_factor: Annotated[float, Meta(ge=0, le=1)] | None = None
    # The fields below are Oarlock's additions to QueueFlow's protocol.
    retry_delays_secs: Annotated[tuple[Seconds, ...], Meta(min_length=1, max_length=MAX_DELAYS)] | None = None
    delay_secs: Seconds | None = None
    expires_secs: Seconds | None = None
    retention_secs: Seconds | None = None
    dead_letter: Name | None = None
    key: Key | None = None
    on_conflict: OnConflict | None = None
    key_while: KeyWhile | None = None
    append: Name | None = None
    debounce_secs: Seconds | None = None
    max_wait_secs: Seconds | None = None
    throttle_secs: Seconds | None = None
    limits: Annotated[tuple[LimitRequest, ...], Meta(max_length=MAX_LIMITS)] | None = None
    group: Name | None = None
    weight: Annotated[int, Meta(ge=1, le=MAX_WEIGHT)] | None = None
    labels: Annotated[tuple[Name, ...], Meta(max_length=MAX_LABELS)] | None = None
    job_set: Name | None = None
    encrypt: bool | None = None


class Config(msgspec.Struct, frozen=True, omit_defaults=True):
    priority: int
    max_retries: int
    retry_backoff: Backoff
    retry_delay_secs: int
    retry_max_delay_secs: int
    jitter_factor: float
    timeout_secs: int | None = None
    retry_delays_secs: tuple[float, ...] | None = None


_NO_CONFIG = ConfigRequest()
_NO_POLICY = QueuePolicy()
_SAME_NAME = (
    "queue",
    "priority",
    "dead_letter",
    "key",
    "on_conflict",
    "key_while",
    "append",
    "group",
    "weight",
    "labels",
    "encrypt",
)
_IN_SECONDS = ("delay", "expires", "debounce", "max_wait", "throttle", "retention")


@lru_cache(maxsize=1024)
def describe_config(priority: int, stored_retry: str | None, timeout: float | None) -> Config:
    retry = load_retry(stored_retry)
    return Config(
        priority=priority,
        max_retries=retry.attempts - 1,
        retry_backoff=retry.backoff,
        retry_delay_secs=round(retry.delay),
        retry_delays_secs=retry._listed_delays,
        retry_max_delay_secs=round(retry.max_delay),
        jitter_factor=retry.jitter,
        timeout_secs=None if timeout is None else max(1, round(timeout)),
    )


def describe_spec(spec: Spec) -> Config:
    return describe_config(spec.priority or 0, spec.retry, spec.timeout)


def strict_queue_name(name: str) -> str:
    """The protocol's stricter rule for queue names, which applies only to steps and pauses."""
    if re.search(r"\s", checks.name("the queue", name, MAX_QUEUE_BYTES)):
        raise checks.refuse("the queue", "free of whitespace", name)
    return name


class Binder(NamedTuple):
    """Builds one request's `Call`s. Options come from the request, else the queue, else the protocol.

    A published declaration comes after the request, and the protocol's defaults then do not apply.
    """

    request: ApiRequest
    policies: dict[str, QueuePolicy]

    def bind(
        self,
        task: str,
        payload: dict[str, Any] | None,
        config: ConfigRequest | None,
        *,
        run_at: datetime | None = None,
        idempotency_key: str | None = None,
    ) -> Call[Any]:
        service, principal, config = self.request.service, self.request.user, config or _NO_CONFIG
        if not principal.admin and any(limit.shared for limit in config.limits or ()):
            raise HttpError(403, "only the admin token may use a limit that is shared between tenants")
        if config.encrypt and not service.app._keyring.ids:
            raise InvalidJob("this server has no encryption key")
        args = dump_arguments(task, payload or {}, service.app._max_payload_bytes)
        if versions := service.app._declared.tasks.get(task):
            spec = self._declared_spec(task, versions, args, config, run_at)
        else:
            queue = config.queue or service.settings.default_queue
            policy = self.policies.get(queue, _NO_POLICY)
            spec = _spec(task, principal.tenant, queue, config, policy, service.settings.retention, run_at)
        if spec.append and not isinstance((payload or {}).get(spec.append), list):
            raise InvalidJob(f"append needs the payload's {spec.append!r} to be a list")
        if idempotency_key:
            key = checks.key("Idempotency-Key", idempotency_key)
            # Workflows store their keys as "workflow:KEY". A job's key that looks like one is escaped, so
            # they never collide.
            stored = f"job:{key}" if key.startswith(("workflow:", "job:")) else key
            spec = msgspec.structs.replace(spec, idempotency_key=stored).with_meta(idempotency_key=key)
        return Call(spec, args)

    def _declared_spec(
        self, task: str, versions: Versions, args: str, config: ConfigRequest, run_at: datetime | None
    ) -> Spec:
        service = self.request.service
        settings = versions.settings(args, _requested(self.request.user.tenant, config, run_at))
        if settings.values.get("encrypt") and not service.app._keyring.ids:
            raise InvalidJob(f"{task} is declared with encrypt, and this server has no encryption key")
        policy = self.policies.get(settings.values.get("queue", "default"), _NO_POLICY)
        if changes := _retry_changes(config):
            base = load_retry(settings.values.get("retry", policy.retry))
            settings = settings.overridden({"retry": changed_retry(base, changes)})
        if "retention" not in settings.values and policy.retention is None:
            settings = settings.overridden({"retention": service.settings.retention})
        return settings.spec(task)

    def bind_for_later(
        self, task: str, payload: dict[str, Any] | None, config: ConfigRequest | None, queue: str | None
    ) -> Call[Any]:
        """Bind a schedule's or a step's job. There, a config without `jitter_factor` means no jitter."""
        changes: dict[str, Any] = {"queue": queue} if queue else {}
        if config and config.jitter_factor is None and task not in self.request.service.app._declared.tasks:
            changes["jitter_factor"] = 0.0
        return self.bind(task, payload, msgspec.structs.replace(config or _NO_CONFIG, **changes))


async def binder(request: ApiRequest) -> Binder:
    if (declared := request.service.app._declared).is_stale:
        await request.service.run(declared.refresh())
    return Binder(request, await request.service.policies())


@lru_cache(maxsize=1024)
def _spec(
    task: str,
    tenant: str,
    queue: str,
    config: ConfigRequest,
    policy: QueuePolicy,
    retention: checks.Duration | None,
    run_at: datetime | None,
) -> Spec:
    defaults = {
        "queue": queue,
        "retry": changed_retry(
            load_retry(policy.retry) if policy.retry else DEFAULT_RETRY, _retry_changes(config)
        ),
        "timeout": policy.timeout or DEFAULT_TIMEOUT,
        "retention": retention if policy.retention is None else policy.retention,
    }
    options = given(**defaults) | _requested(tenant, config, run_at)
    return Settings().overridden(options).spec(checks.name("task_name", task))


def _requested(tenant: str, config: ConfigRequest, run_at: datetime | None) -> dict[str, Any]:
    """The options that the request gives, except the retry policy, which `_retry_changes` reads."""
    return given(
        **{name: getattr(config, name) for name in _SAME_NAME},
        **{name: getattr(config, f"{name}_secs") for name in _IN_SECONDS},
        tenant=tenant or None,
        run_at=run_at,
        job_set=config.job_set and (parse_id(config.job_set) or config.job_set),
        timeout=config.timeout or config.timeout_secs,
        limits=None if config.limits is None else [_limit(limit) for limit in config.limits],
    )


def _retry_changes(config: ConfigRequest) -> dict[str, Any]:
    if config.retry_delays_secs and config.retry_delay_secs is not None:
        raise InvalidJob("give only one of retry_delay_secs and retry_delays_secs")
    return given(
        attempts=None if config.max_retries is None else config.max_retries + 1,
        backoff=config.retry_backoff,
        delay=config.retry_delays_secs or config.retry_delay_secs,
        max_delay=config.retry_max_delay_secs,
        jitter=config.jitter_factor,
    )


def _limit(limit: LimitRequest) -> Limit:
    return Limit(
        limit.name,
        concurrency=limit.concurrency,
        rate=limit.rate,
        per=limit.per_secs,
        ordered=bool(limit.ordered),
        shared=bool(limit.shared),
        cost=1 if limit.cost is None else limit.cost,
        on_failure=limit.on_failure or "hold",
    )
