"""Marking jobs as running."""

from collections import defaultdict

from oarlock.model.claims import INLINE_ARGUMENT_BYTES, Claim
from oarlock.model.errors import DatabaseUnavailable
from oarlock.store.database.operation import Op, now, query


def take(lease: int, ids: list[int]) -> Op[tuple[float, list[Claim]]]:
    return (yield from now()), (yield from take_at_once(lease, ids))


def take_at_once(lease: int, ids: list[int]) -> Op[list[Claim]]:
    """For a caller that has just read the clock."""
    if not ids:
        return []
    taken = yield query("take_jobs", lease=lease, ids=ids, inline_bytes=INLINE_ARGUMENT_BYTES)
    return (yield from _held(lease, [Claim(*row) for row in taken]))


def take_quotas(lease: int, quotas: list[tuple[str, int]], rank: int) -> Op[dict[str, list[Claim]]]:
    """Lock and take up to so many of the first jobs of each lane. Gives them by lane."""
    largest = max(count for _, count in quotas)
    by_lane = defaultdict(list)
    for row in (
        yield query(
            "take_quotas",
            lease=lease,
            quotas=quotas,
            largest=largest,
            rank=rank,
            inline_bytes=INLINE_ARGUMENT_BYTES,
        )
    ):
        by_lane[row[0]].append(Claim(*row[1:]))
    yield from _held(lease, [claim for claims in by_lane.values() for claim in claims])
    return by_lane


def _held(lease: int, claims: list[Claim]) -> Op[list[Claim]]:
    if not (yield query("hold_lease", lease=lease)):
        raise DatabaseUnavailable(f"lease {lease} has lapsed")
    for claim in claims:
        claim.linked = bool(claim.linked)  # SQLite gives a number
        claim.in_lane = True
    return claims
