"""How often a failed job is tried again, and how long it waits."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from typing import Any, Literal, get_args

import msgspec

from oarlock.model import checks, codec
from oarlock.model.errors import InvalidJob

Backoff = Literal["exponential", "linear", "fixed"]

MAX_DELAYS = 100


@dataclass(frozen=True, init=False)
class Retry:
    """A retry policy. `attempts` counts the first run too, so `attempts=1` never retries.

    `delay` is the first wait, which then grows, or a list of all the waits, whose last repeats. The
    attribute is always the first wait, and `later_delays` has the rest of a list.
    """

    attempts: int
    delay: float
    backoff: Backoff
    factor: float
    max_delay: float
    jitter: float
    later_delays: tuple[float, ...] | None = None

    def __init__(
        self,
        attempts: int = 25,
        delay: checks.Duration | Sequence[checks.Duration] = 3,
        backoff: Backoff = "exponential",
        factor: float = 2,
        max_delay: checks.Duration = 21600,
        jitter: float = 0.1,
        *,
        later_delays: Sequence[checks.Duration] | None = None,
    ) -> None:
        if later_delays and not isinstance(delay, Sequence):  # as `dataclasses.replace` gives them
            delay = [delay, *later_delays]
        first, *later = _checked_delays(delay)
        vars(self).update(
            attempts=checks.integer("Retry attempts", attempts),
            delay=first,
            backoff=checks.choice("Retry backoff", backoff, get_args(Backoff)),
            factor=checks.number("Retry factor", factor, 1, 1000),
            max_delay=checks.duration("Retry max_delay", max_delay),
            jitter=checks.number("Retry jitter", jitter, 0, 1),
            later_delays=tuple(later) or None,
        )
        grows = (self.backoff, self.factor, self.max_delay) != ("exponential", 2, 21600)
        if self.later_delays and grows:
            raise InvalidJob("a list of delays cannot be combined with backoff, factor or max_delay")

    @property
    def _listed_delays(self) -> tuple[float, ...] | None:
        return (self.delay, *self.later_delays) if self.later_delays else None

    @property
    def _given_delay(self) -> float | tuple[float, ...]:
        return self._listed_delays or self.delay

    def _delay_after(self, attempt: int) -> float:
        """The seconds to wait once attempt number `attempt`, counted from 1, has failed."""
        # Jitter is applied after the cap, or jobs that failed together would retry together for ever.
        jitter = random.uniform(1 - self.jitter, 1 + self.jitter)
        if listed := self._listed_delays:
            return listed[:attempt][-1] * jitter
        growth = 1.0
        if self.backoff == "linear":
            growth = attempt
        elif self.backoff == "exponential":
            try:
                growth = self.factor ** (attempt - 1)
            except OverflowError:
                growth = 1e300
        return min(self.delay * growth, self.max_delay) * jitter


def _checked_delays(delay: object) -> list[float]:
    if not isinstance(delay, list | tuple):
        return [checks.duration("Retry delay", delay)]
    if not 1 <= len(delay) <= MAX_DELAYS:
        raise checks.refuse("Retry delay", f"a duration, or a list of 1 to {MAX_DELAYS} durations", delay)
    delays = [checks.duration("each Retry delay", each) for each in delay]
    return delays if len(delays) > 1 else 2 * delays  # so that `later_delays` shows it to be a list


def changed_retry(base: Retry, changes: Mapping[str, Any]) -> Retry:
    """A list of delays and a growing delay each displace the other from `base`."""
    if isinstance(changes.get("delay"), Sequence):
        base = Retry(base.attempts, jitter=base.jitter)
    elif changes.keys() & {"delay", "backoff", "max_delay"}:
        base = replace(base, later_delays=None)
    return replace(base, **changes)


def dump_retry(retry: Retry) -> str:
    fields = asdict(retry) | {"delay": retry._given_delay}
    del fields["later_delays"]
    return codec.encode(fields)


@lru_cache(maxsize=256)
def load_retry(stored: str | None) -> Retry:
    return Retry(**msgspec.json.decode(stored)) if stored else Retry()
