"""Where to resume reading an index, so that a scan need not step over the same dead entries again.

An old snapshot keeps dead entries at the head of every queue-like index. A position past them is
only a hint: late commits land behind it. So it trails the clock a little, and the head is read
again as often as a small share of the time allows.
"""

import math
import time
from collections.abc import Iterable

from oarlock.model.claims import Claim, Stream

# How far a position stays behind the clock, to catch transactions that commit soon after they write.
TRAIL = 0.1
# A rescan is followed by this many times its own length of rest, up to the limit.
REST_FACTOR = 20
MAX_REST = 6.0
# An empty stream is still tried for this long, which spares its next job a survey.
REMEMBER_FOR = 600.0
MAX_REMEMBERED = 64


class Sweep:
    """A position in an index by time."""

    def __init__(self) -> None:
        self.since = 0.0
        self.cost = 0.0
        self._costs = [0.0, 0.0, 0.0]
        self._rescanned_at = -math.inf

    @property
    def rest(self) -> float:
        return min(self.cost * REST_FACTOR, MAX_REST)

    def rescan_due(self) -> bool:
        return time.monotonic() - self._rescanned_at >= self.rest

    def rescanned(self, now: float, oldest: Iterable[float | None], cost: float) -> None:
        self.since = min([now - TRAIL, *(at for at in oldest if at is not None)])
        # The least of three, so that one hiccup is not taken for a bloated index.
        self._costs = [*self._costs[1:], cost]
        self.cost = min(self._costs)
        self._rescanned_at = time.monotonic()

    def caught_up(self, now: float) -> None:
        self.since = now - TRAIL


class Positions:
    """A position in each stream of ready jobs."""

    def __init__(self) -> None:
        self._streams: dict[tuple[str, str, int], Stream] = {}
        self._seen_at: dict[tuple[str, str, int], float] = {}
        self._empty: set[tuple[str, str, int]] = set()

    def best_rank(self) -> int | None:
        return min((key[2] for key in self._streams.keys() - self._empty), default=None)

    def streams(self, worst_rank: float) -> list[Stream]:
        return [stream for stream in self._streams.values() if stream.rank <= worst_rank]

    def rewind(self, heads: list[Stream], *, remember: bool) -> None:
        """Take up the heads that a full survey found."""
        now = time.monotonic()
        found = {(head.queue, head.task, head.rank): head for head in heads}
        # An open-ended stream covers the lower priorities of its task, which must not be read twice.
        covering = {(head.queue, head.task): head.rank for head in heads if head.open_ended}
        kept = [
            key
            for key, stream in self._streams.items()
            if remember
            and key not in found
            and not stream.open_ended
            and key[2] < covering.get(key[:2], math.inf)
            and now - self._seen_at[key] < REMEMBER_FOR
        ]
        kept = sorted(kept, key=self._seen_at.__getitem__)[-MAX_REMEMBERED:]
        self._streams = {key: self._streams[key] for key in kept} | found
        self._seen_at = {key: self._seen_at[key] for key in kept} | dict.fromkeys(found, now)
        self._empty = set(kept)

    def advance(self, streams: list[Stream], claims: list[Claim], now: float, *, exhausted: bool) -> None:
        """Move past `claims`, which are in order."""
        last = {claim.stream: claim for claim in (claims[-1:] if len(streams) == 1 else claims)}
        for number, stream in enumerate(streams):
            key = (stream.queue, stream.task, stream.rank)
            if claim := last.get(number):
                self._seen_at[key] = time.monotonic()
                self._empty.discard(key)
                if not stream.open_ended:
                    reached = min((claim.run_at, claim.id), (now - TRAIL, 0))
                    stream.run_at, stream.id = reached
            elif exhausted:
                self._empty.add(key)
                if not stream.open_ended and len(streams) == 1:
                    stream.run_at, stream.id = now - TRAIL, 0


def assign_streams(claims: list[Claim], streams: list[Stream]) -> None:
    exact = {(stream.queue, stream.task, stream.rank): n for n, stream in enumerate(streams)}
    open_ended = {(stream.queue, stream.task): n for n, stream in enumerate(streams) if stream.open_ended}
    for claim in claims:
        number = exact.get((claim.queue, claim.task, claim.rank))
        claim.stream = open_ended[claim.queue, claim.task] if number is None else number
