"""A short way to complete many jobs whose ending concerns nothing but their limits."""

from collections.abc import Sequence

from oarlock.flow import bounds_by_identity
from oarlock.store import hints
from oarlock.store.claim import Outcome
from oarlock.store.limiters import BETWEEN_LIMITS
from oarlock.store.operation import Op, dialect, query, ring

# For fewer, the extra statement would cost more than it saves.
WORTHWHILE = 16


def complete_in_lanes(outcomes: Sequence[Outcome]) -> Op[set[tuple[int, int]]]:
    """Gives the (id, claim number) of each job that it completed. The rest must take the full way."""
    results = {(o.claim.id, o.claim.number): o.result for o in outcomes if o.kind == "completed"}
    if len(results) < WORTHWHILE:
        return set()
    jobs, kinds = [], set()
    for job_id, number, tenant, flow in (yield query("lock_only_limited", ids=[i for i, _ in results])):
        if (result := results.get((job_id, number))) is not None:
            jobs.append((job_id, number, result))
            kinds.add((flow, tenant))
    if jobs:
        yield from (yield from dialect()).archive(jobs, "completed", None, plain_only=False)
    if freed := {limit_id for kind in kinds for limit_id in bounds_by_identity(*kind)}:
        yield from hints.leave(("limit", BETWEEN_LIMITS.join(freed)))
        yield from ring("work")
    return {job[:2] for job in jobs}
