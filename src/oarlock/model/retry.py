"""How often a failed job is tried again, and how long it waits."""

import random
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Literal, get_args

import msgspec

from oarlock.model import checks, codec
from oarlock.model.errors import InvalidJob

Backoff = Literal["exponential", "linear", "fixed"]

MAX_DELAYS = 100


@dataclass(frozen=True, init=False)
class Retry:
    """A retry policy. `attempts` counts the first run too, so `attempts=1` never retries.

    `delay` is the first wait, which then grows, or a list of all the waits, whose last repeats.
    """

    attempts: int
    delay: float | tuple[float, ...]
    backoff: Backoff
    factor: float
    max_delay: float
    jitter: float

    def __init__(
        self,
        attempts: int = 25,
        delay: checks.Duration | Sequence[checks.Duration] = 3,
        backoff: Backoff = "exponential",
        factor: float = 2,
        max_delay: checks.Duration = 21600,
        jitter: float = 0.1,
    ) -> None:
        vars(self).update(
            attempts=checks.integer("Retry attempts", attempts),
            delay=_checked_delay(delay),
            backoff=checks.choice("Retry backoff", backoff, get_args(Backoff)),
            factor=checks.number("Retry factor", factor, 1, 1000),
            max_delay=checks.duration("Retry max_delay", max_delay),
            jitter=checks.number("Retry jitter", jitter, 0, 1),
        )
        grows = (self.backoff, self.factor, self.max_delay) != ("exponential", 2, 21600)
        if isinstance(self.delay, tuple) and grows:
            raise InvalidJob("a list of delays cannot be combined with backoff, factor or max_delay")

    @property
    def _first_delay(self) -> float:
        return self.delay[0] if isinstance(self.delay, tuple) else self.delay

    def _delay_after(self, attempt: int) -> float:
        """The seconds to wait once attempt number `attempt`, counted from 1, has failed."""
        # Jitter is applied after the cap, or jobs that failed together would retry together for ever.
        jitter = random.uniform(1 - self.jitter, 1 + self.jitter)
        if isinstance(self.delay, tuple):
            return self.delay[:attempt][-1] * jitter
        growth = 1.0
        if self.backoff == "linear":
            growth = attempt
        elif self.backoff == "exponential":
            try:
                growth = self.factor ** (attempt - 1)
            except OverflowError:
                growth = 1e300
        return min(self.delay * growth, self.max_delay) * jitter


def _checked_delay(delay: object) -> float | tuple[float, ...]:
    if not isinstance(delay, list | tuple):
        return checks.duration("Retry delay", delay)
    if not 1 <= len(delay) <= MAX_DELAYS:
        raise checks.refuse("Retry delay", f"a duration, or a list of 1 to {MAX_DELAYS} durations", delay)
    return tuple(checks.duration("each Retry delay", each) for each in delay)


def dump_retry(retry: Retry) -> str:
    return codec.encode(asdict(retry))


@lru_cache(maxsize=256)
def load_retry(stored: str | None) -> Retry:
    return Retry(**msgspec.json.decode(stored)) if stored else Retry()
