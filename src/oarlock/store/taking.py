"""Marking jobs that are already locked as running."""

from oarlock.errors import DatabaseUnavailable
from oarlock.store.claim import INLINE_ARGUMENT_BYTES, Claim
from oarlock.store.operation import Op, now, query


def take(lease: int, ids: list[int]) -> Op[tuple[float, list[Claim]]]:
    return (yield from now()), (yield from take_at_once(lease, ids))


def take_at_once(lease: int, ids: list[int]) -> Op[list[Claim]]:
    """For a caller that has just read the clock."""
    if not ids:
        return []
    taken = yield query("take_jobs", lease=lease, ids=ids, inline_bytes=INLINE_ARGUMENT_BYTES)
    if not (yield query("hold_lease", lease=lease)):
        raise DatabaseUnavailable(f"lease {lease} has lapsed")
    claims = [Claim(*row) for row in taken]
    for claim in claims:
        claim.linked = bool(claim.linked)  # SQLite gives a number
    return claims
