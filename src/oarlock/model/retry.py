"""How often a failed job is tried again, and how long it waits."""

import random
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Literal, get_args

import msgspec

from oarlock.model import checks, codec

Backoff = Literal["exponential", "linear", "fixed"]


@dataclass(frozen=True, init=False)
class Retry:
    """A retry policy. `attempts` counts the first run too, so `attempts=1` never retries."""

    attempts: int
    delay: float
    backoff: Backoff
    factor: float
    max_delay: float
    jitter: float

    def __init__(
        self,
        attempts: int = 25,
        delay: checks.Duration = 3,
        backoff: Backoff = "exponential",
        factor: float = 2,
        max_delay: checks.Duration = 21600,
        jitter: float = 0.1,
    ) -> None:
        vars(self).update(
            attempts=checks.integer("Retry attempts", attempts),
            delay=checks.duration("Retry delay", delay),
            backoff=checks.choice("Retry backoff", backoff, get_args(Backoff)),
            factor=checks.number("Retry factor", factor, 1, 1000),
            max_delay=checks.duration("Retry max_delay", max_delay),
            jitter=checks.number("Retry jitter", jitter, 0, 1),
        )

    def _delay_after(self, attempt: int) -> float:
        """The seconds to wait once attempt number `attempt`, counted from 1, has failed."""
        growth = 1.0
        if self.backoff == "linear":
            growth = attempt
        elif self.backoff == "exponential":
            try:
                growth = self.factor ** (attempt - 1)
            except OverflowError:
                growth = 1e300
        # Jitter is applied after the cap, or jobs that failed together would retry together for ever.
        return min(self.delay * growth, self.max_delay) * random.uniform(1 - self.jitter, 1 + self.jitter)


def dump_retry(retry: Retry) -> str:
    return codec.encode(asdict(retry))


@lru_cache(maxsize=256)
def load_retry(stored: str | None) -> Retry:
    return Retry(**msgspec.json.decode(stored)) if stored else Retry()
