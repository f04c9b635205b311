"""The server's options and their validation."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypedDict

from oarlock.model import checks
from oarlock.model.errors import ConfigurationError, InvalidJob

MAX_BODY_BYTES = 2 * 1024 * 1024
MAX_BATCH = 1000
# In a quota, the key for every tenant that has no entry of its own.
EVERY_TENANT = "*"

_ROOT_PATH = re.compile(r"(?:/[\w.~-]+)*/?", re.ASCII)


class ServerOptions(TypedDict, total=False):
    api_keys: Sequence[str]
    jwt_secret: str | None
    jwt_audience: str | None
    worker_token: str | None
    admin_token: str | None
    read_only_token: str | None
    dev: bool
    dashboard: bool
    root_path: str
    cors_origins: Sequence[str]
    default_queue: str
    retention: checks.Duration | None
    max_batch: int
    max_body_bytes: int
    max_request_rate: int | Mapping[str, int] | None
    max_waiting_jobs: int | Mapping[str, int] | None
    min_schedule_interval: int | Mapping[str, int] | None


@dataclass(frozen=True)
class ServerSettings:
    api_keys: Sequence[str] = field(default=(), repr=False)
    jwt_secret: str | None = field(default=None, repr=False)
    worker_token: str | None = field(default=None, repr=False)
    admin_token: str | None = field(default=None, repr=False)
    read_only_token: str | None = field(default=None, repr=False)
    jwt_audience: str | None = None
    dev: bool = False
    dashboard: bool = True
    root_path: str = ""
    cors_origins: Sequence[str] = ()
    default_queue: str = "default"
    retention: checks.Duration | None = None
    max_batch: int = MAX_BATCH
    max_body_bytes: int = MAX_BODY_BYTES
    max_request_rate: int | Mapping[str, int] | None = None
    max_waiting_jobs: int | Mapping[str, int] | None = None
    min_schedule_interval: int | Mapping[str, int] | None = None

    def __post_init__(self) -> None:
        for name in ("api_keys", "cors_origins"):
            if isinstance(getattr(self, name), str):
                raise ConfigurationError(f"{name} must be a list of strings")
        if not _ROOT_PATH.fullmatch(self.root_path):
            raise ConfigurationError(f"root_path must be a path such as /queue, not {self.root_path!r:.80}")
        if self.jwt_audience is not None and not self.jwt_secret:
            raise ConfigurationError("jwt_audience has no meaning without jwt_secret")
        try:
            if self.jwt_audience is not None:
                checks.key("jwt_audience", self.jwt_audience)
            checks.name("default_queue", self.default_queue)
            checks.integer("max_batch", self.max_batch)
            checks.integer("max_body_bytes", self.max_body_bytes)
            if self.retention is not None:
                checks.duration("retention", self.retention)
            for name in ("max_request_rate", "max_waiting_jobs", "min_schedule_interval"):
                for most in by_tenant(getattr(self, name)).values():
                    checks.integer(name, most)
        except InvalidJob as error:
            raise ConfigurationError(str(error)) from None


def by_tenant(quota: int | Mapping[str, int] | None) -> Mapping[str, int]:
    return {} if quota is None else quota if isinstance(quota, Mapping) else {EVERY_TENANT: quota}
