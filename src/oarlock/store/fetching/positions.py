"""Where to resume reading an index, so that a claim need not step over the same dead entries again.

An old snapshot keeps dead entries at the head of every queue-like index. A position past them can be wrong,
because a late commit lands behind it. So it trails the clock by `TRAIL`, and `Scanner` reads from the head
again as often as a small share of the time allows.
"""

import heapq
import itertools
import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from oarlock.model.claims import LOWEST_RANK, Stream

# How far a position stays behind the clock, to catch transactions that commit soon after they write.
TRAIL = 0.1
# The wait after a rescan is REST_FACTOR times its duration, up to MAX_REST seconds.
REST_FACTOR = 20
MAX_REST = 6.0
# An empty stream is still tried for this long, which spares its next job a scan.
REMEMBER_FOR = 600.0
MAX_REMEMBERED = 64
MIN_DEPTH = 40
# Claims read no more streams than this, so their cost does not grow with the number of queues and tasks.
MAX_STREAMS = 200

# A rank, a time and an id.
Place = tuple[int, float, int]
# A queue, a task and the rank at which their stream was found.
_Key = tuple[str, str, int]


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


@dataclass
class _Known:
    stream: Stream
    has_jobs: bool
    seen_at: float


class Positions:
    """A position in each stream of ready jobs, or of open lanes."""

    def __init__(self) -> None:
        self._known: dict[_Key, _Known] = {}
        self._given: list[_Known] = []
        # A heap of the streams beyond `MAX_STREAMS`, by rank and then by when each is next to be read.
        self._deferred: list[tuple[int, int, _Key, _Known]] = []
        self._turns = itertools.count()

    @property
    def deferred(self) -> int:
        return len(self._deferred)

    def queues(self) -> set[str]:
        return self.best_ranks().keys() | {known.stream.queue for *_, known in self._deferred}

    def best_ranks(self, *, or_empty: bool = False) -> dict[str, int]:
        """For each queue, the best rank of its streams that have jobs."""
        ranks: dict[str, int] = {}
        for known in self._known.values():
            stream = known.stream
            if (known.has_jobs or or_empty) and stream.rank < ranks.get(stream.queue, LOWEST_RANK + 1):
                ranks[stream.queue] = stream.rank
        return ranks

    def streams(self, rank_limit: int, wanted: int, queue: str | None = None) -> list[Stream]:
        """The streams for one claim, best first, each to be read deep enough for a share of `wanted`."""
        if self._deferred:
            rank_limit = min(rank_limit, self._deferred[0][0])
        self._given = [
            known
            for known in self._known.values()
            if known.stream.rank <= rank_limit and queue in (None, known.stream.queue)
        ]
        self._given.sort(key=lambda known: known.stream.rank)
        # Only the best streams are likely to be needed in depth, and any that covers many ranks.
        ranks = [known.stream.rank for known in self._given if known.has_jobs]
        rivals = max(ranks.count(ranks[0]) if ranks else 1, 1)
        best_depth = min(wanted, max(MIN_DEPTH, 2 * wanted // rivals))
        other_depth = min(wanted, max(MIN_DEPTH, 4 * wanted // max(len(ranks), 1)))
        for known in self._given:
            stream = known.stream
            stream.depth = best_depth if stream.rank in ranks[:1] else other_depth
        return [
            replace(stream, last_rank=rank_limit) if stream.last_rank > rank_limit else stream
            for stream in (known.stream for known in self._given)
        ]

    def advance(
        self,
        streams: list[Stream],
        places: Mapping[int, Place],
        now: float,
        *,
        has_more: bool,
        complete: bool = False,
    ) -> None:
        """Move the streams of the last claim to `places`, which are by their index.

        A stream with no place is empty if the claim left nothing, or if `places` is `complete`.
        """
        seen_at = time.monotonic()
        for number, (known, read) in enumerate(zip(self._given, streams, strict=True)):
            stream, place = known.stream, places.get(number)
            if place:
                known.seen_at = seen_at
                stream.rank, stream.run_at, stream.id = min(place, (place[0], now - TRAIL, 0))
            if has_more and (place or not complete):
                known.has_jobs |= bool(place)
            elif read.last_rank < stream.last_rank:
                stream.rank, stream.run_at, stream.id = read.last_rank + 1, 0.0, 0
            else:
                known.has_jobs = False
                if not (place and complete):
                    stream.run_at, stream.id, stream.last_rank = now - TRAIL, 0, stream.rank
        if self._deferred:
            # If the claim read past the first deferred stream's head, those that gave it no job can wait.
            following = _place(self._deferred[0][-1])
            is_passed = not complete and any(place > following for place in places.values())
            self._refill({id(each) for n, each in enumerate(self._given) if is_passed and n not in places})

    def _refill(self, idle: set[int]) -> None:
        """Make room for deferred streams: forget the empty ones, and defer those that can wait."""
        best_rank = self._deferred[0][0]
        for key, known in list(self._known.items()):
            if not known.has_jobs or id(known) in idle or known.stream.rank > best_rank:
                del self._known[key]
                if known.has_jobs:
                    heapq.heappush(self._deferred, (known.stream.rank, next(self._turns), key, known))
        while self._deferred and len(self._known) < MAX_STREAMS:
            *_, key, known = heapq.heappop(self._deferred)
            self._known[key] = known

    def add(self, queue: str, task: str, rank: int, now: float) -> None:
        """A lane has just moved to this rank, which a lagging scan would not report for seconds."""
        siblings = [known for key, known in self._known.items() if key[:2] == (queue, task)]
        for known in siblings:
            if known.stream.rank <= rank <= known.stream.last_rank:
                known.has_jobs = True
                return
        following = min((known.stream.rank for known in siblings if known.stream.rank > rank), default=None)
        stream = Stream(
            queue, task, rank, now - TRAIL, 0, LOWEST_RANK if following is None else following - 1
        )
        self._known.setdefault((queue, task, rank), _Known(stream, True, time.monotonic()))

    def rewind(self, heads: list[Stream], *, remember: bool) -> None:
        """Start again from the heads that a full scan found."""
        now = time.monotonic()
        found = {(head.queue, head.task, head.rank): _Known(head, True, now) for head in heads}
        # A stream that covers the lower priorities of its task leaves no room for others.
        covered = {(head.queue, head.task): head.rank for head in heads if head.last_rank > head.rank}
        kept = [
            (key, known)
            for key, known in self._known.items()
            if remember
            and key not in found
            and known.stream.rank == key[2] < covered.get(key[:2], math.inf)
            and now - known.seen_at < REMEMBER_FOR
        ]
        kept = sorted(kept, key=lambda item: item[1].seen_at)[-MAX_REMEMBERED:]
        for _, known in kept:
            known.has_jobs, known.stream.last_rank = False, known.stream.rank
        self._deferred = []
        if len(found) > MAX_STREAMS:
            in_order = sorted(found.items(), key=lambda item: _place(item[1]))
            found, rest = dict(in_order[:MAX_STREAMS]), in_order[MAX_STREAMS:]
            self._deferred = [(key[2], next(self._turns), key, known) for key, known in rest]
        self._known = dict(kept) | found


def _place(known: _Known) -> Place:
    return known.stream.rank, known.stream.run_at, known.stream.id
