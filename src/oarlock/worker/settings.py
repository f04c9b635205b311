"""A worker's options, their defaults and their checks."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

import msgspec

from oarlock.model import checks
from oarlock.model.claims import Scope
from oarlock.model.errors import ConfigurationError, InvalidJob
from oarlock.model.limits import DEAD_LETTER_LABEL

DEFAULT_CONCURRENCY = 32
DEFAULT_LEASE = 15.0
DEFAULT_GRACE = 25.0
DEFAULT_DEPLOY_WINDOW = 900.0
MAX_CONCURRENCY = 100_000


class WorkerOptions(TypedDict, total=False):
    # Names, or names with a concurrency of their own: {"emails": 5, "default": None}.
    queues: Sequence[str] | Mapping[str, int | None] | None
    labels: Sequence[str]
    exclude_labels: Sequence[str]
    concurrency: int
    lease: checks.Duration
    grace: checks.Duration
    # How long a job whose arguments do not fit is left for a worker with another version of its task.
    deploy_window: checks.Duration
    drain: bool
    crontab: str | os.PathLike[str] | None
    max_jobs_per_process: int | None
    # Resident bytes.
    max_memory: int | None


class WorkerSettings(msgspec.Struct, frozen=True, kw_only=True):
    queues: dict[str, int | None] | None = None
    labels: frozenset[str] = frozenset()
    exclude_labels: frozenset[str] = frozenset()
    concurrency: int = DEFAULT_CONCURRENCY
    lease: float = DEFAULT_LEASE
    grace: float = DEFAULT_GRACE
    deploy_window: float = DEFAULT_DEPLOY_WINDOW
    drain: bool = False
    # The text of the file, so that every process of a worker reads the same.
    crontab: str | None = None
    max_jobs_per_process: int | None = None
    max_memory: int | None = None

    @classmethod
    def checked(cls, options: Mapping[str, Any]) -> "WorkerSettings":
        try:
            settings = cls(**{option: _check(option, value) for option, value in options.items()})
        except InvalidJob as error:
            raise ConfigurationError(str(error)) from None
        if both := settings.labels & settings.exclude_labels:
            raise ConfigurationError(f"the label {min(both)!r} is both required and excluded")
        return settings

    def scope(self, tasks: Iterable[str]) -> Scope:
        queues = None if self.queues is None else frozenset(self.queues)
        excluded = self.exclude_labels
        if queues is None and DEAD_LETTER_LABEL not in self.labels:
            excluded |= {DEAD_LETTER_LABEL}
        return Scope(queues, frozenset(tasks), labels=self.labels, except_labels=excluded)


def _check(option: str, value: Any) -> Any:
    match checks.choice("a worker option", option, WorkerOptions.__annotations__):
        case "queues" if value is not None:
            if isinstance(value, str) or not value:
                raise checks.refuse(option, "a list of names", value)
            limits = value if isinstance(value, Mapping) else dict.fromkeys(value)
            return {
                checks.name("a queue", queue): None if n is None else _check("concurrency", n)
                for queue, n in limits.items()
            }
        case "labels" | "exclude_labels":
            if isinstance(value, str):
                raise checks.refuse(option, "a list of labels", value)
            return frozenset(checks.name("a label", label) for label in value)
        case "concurrency":
            return checks.integer(option, value, 1, MAX_CONCURRENCY)
        case "lease":
            return checks.number(option, checks.duration(option, value), 0.5, 86400)
        case "crontab" if value is not None:
            from oarlock.tasks.crontab import read_crontab

            return read_crontab(value)
        case "max_jobs_per_process" if value is not None:
            return checks.integer(option, value)
        case "max_memory" if value is not None:
            return checks.integer(f"{option}, in bytes,", value, 2**20, 2**50)
        case "grace" | "deploy_window":
            return checks.duration(option, value)
    return value
