"""pg-boss's settings and policies as Oarlock's options."""

from typing import Any

import msgspec

from oarlock.importers.importer import name_or_digest
from oarlock.model import checks
from oarlock.model.limits import Limit
from oarlock.model.retry import Retry

# pg-boss stops doubling a delay after this many failures.
_DOUBLINGS = 15
# The column that each of a schedule's stored options stands for.
SEND_OPTIONS = {
    "retryLimit": "retry_limit",
    "retryDelay": "retry_delay",
    "retryBackoff": "retry_backoff",
    "retryDelayMax": "retry_delay_max",
    "expireInSeconds": "expire_seconds",
    "retentionSeconds": "retention_seconds",
    "deleteAfterSeconds": "deletion_seconds",
    "deadLetter": "dead_letter",
    "singletonKey": "singleton_key",
    "priority": "priority",
}


class BossSettings(msgspec.Struct, kw_only=True):
    """The columns that a queue and its jobs have in common, and the few that only one of them has."""

    name: str
    policy: str | None = None
    retry_limit: int
    retry_delay: int
    retry_backoff: bool
    retry_delay_max: int | None = None
    expire_seconds: int
    deletion_seconds: int
    retention_seconds: int | None = None
    dead_letter: str | None = None
    priority: int | None = None
    singleton_key: str | None = None
    group_id: str | None = None
    paused_on: str | None = None

    @property
    def key(self) -> str:
        """Prefixed with the queue, as Oarlock's keys and limits span queues. No queue's name has a colon."""
        return f"{self.name}:{self.singleton_key}" if self.singleton_key else self.name

    def defaults(self) -> dict[str, Any]:
        """The options that a queue can supply."""
        return {
            "priority": self.priority,
            "retry": self._retry(),
            "timeout": self.expire_seconds,
            "expires": self.retention_seconds,
            "retention": self.deletion_seconds or checks.MAX_SECONDS,
            "dead_letter": self.dead_letter,
        }

    def policy_options(self) -> dict[str, Any]:
        key, limit = name_or_digest(self.key), name_or_digest(self.key, checks.MAX_NAME_BYTES)
        options: dict[str, Any] = {"queue": self.name}
        if self.policy in ("short", "stately"):
            options |= {"key": key, "key_while": "waiting"}
        elif self.policy == "exclusive":
            options["key"] = key
        if self.policy in ("singleton", "stately"):
            options["limits"] = [Limit(limit, concurrency=1)]
        elif self.policy == "key_strict_fifo":
            options["limits"] = [Limit(limit, ordered=True)]
        if self.group_id:
            options["group"] = name_or_digest(self.group_id, checks.MAX_NAME_BYTES)
        return options

    def _retry(self) -> Retry:
        attempts = min(self.retry_limit + 1, checks.MAX_INTEGER)
        if not self.retry_backoff:
            return Retry(attempts, self.retry_delay, "fixed", max_delay=self.retry_delay, jitter=0)
        # pg-boss waits between one and two times the delay: 1.5 times it, with a jitter of a third.
        delay = 1.5 * max(self.retry_delay, 1)
        longest = min(delay * 2**_DOUBLINGS, checks.MAX_SECONDS)
        if self.retry_delay_max is not None:
            longest = min(longest, 0.75 * self.retry_delay_max)  # jitter comes after Oarlock's cap
        return Retry(attempts, delay, max_delay=longest, jitter=1 / 3)
