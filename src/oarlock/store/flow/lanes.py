"""Lanes: the ready jobs that share a queue, task, tenant, group and limits, and so can be passed over whole.

A row of the table `lane` is a *marker*: it says that the lane may have ready jobs, and whether a full limit
has closed it. Whoever makes a job ready writes a marker in the same transaction, and a claim drops the marker
of a lane that it finds empty.

Labels do not divide a lane until a worker turns a job down for its labels. See `set_aside`.
"""

import hashlib
from collections import defaultdict
from collections.abc import Collection
from functools import lru_cache

from oarlock.model.claims import LabelFilter, Scope
from oarlock.model.limits import DEAD_LETTER_LABEL, SEPARATOR, load_flow
from oarlock.store.database.operation import Op, query

# Begins the id of a lane whose jobs may have different labels.
MIXED = "*"
MAX_SET_ASIDE = 2000


@lru_cache(maxsize=4096)
def lane_of(queue: str, task: str, tenant: str, flow: str) -> str:
    unlabelled, labels, _ = flow.partition('"labels":[')
    # Nearly every worker excludes dead-letter copies, and none should have to look at them one by one.
    if not labels or f'"{DEAD_LETTER_LABEL}"' in flow:
        return _digest(queue, task, tenant, flow)
    return MIXED + _digest(queue, task, tenant, unlabelled)


def label_filter(scope: Scope, key_ids: list[str]) -> LabelFilter:
    required, excluded = sorted(scope.labels), sorted(scope.except_labels)
    is_selective = required or scope.except_labels - {DEAD_LETTER_LABEL}
    mark = MIXED + _digest(*required, "", *excluded) if is_selective else ""
    return LabelFilter(required, excluded, mark, key_ids)


def may_serve(lane: str, flow: str | None, labels: LabelFilter) -> bool:
    """Whether the lane can have jobs that pass the filter. `flow` is that of any of its jobs."""
    if load_flow(flow).encryption_key not in ("", *labels.keys):
        return False
    if lane.startswith(MIXED):
        return not (labels.mark and lane.endswith(labels.mark))
    return labels.accepts(load_flow(flow).labels)


def announce(job_ids: Collection[int]) -> Op[None]:
    """Whatever makes a job in a lane ready must call this, or no claim finds the job."""
    if job_ids:
        yield query("announce", ids=list(job_ids))


def set_aside(refused: list[tuple[str, int, float, int]], labels: LabelFilter) -> Op[None]:
    """Move jobs that fail the filter out of the lanes where a claim met them, from the given positions.

    They go to a lane whose id ends in the filter's mark, which such workers then pass over whole. A job that
    a second filter turns down goes to the lane of its exact labels, so no job moves more than twice.
    """
    moves: defaultdict[str, list[int]] = defaultdict(list)
    count = max(MAX_SET_ASIDE // len(refused), 10)
    for lane, rank, run_at, job_id in refused:
        found = yield query("lock_jobs_of_lane", lane=lane, rank=rank, run_at=run_at, id=job_id, count=count)
        for job_id, queue, task, tenant, flow in found:
            if not labels.accepts(load_flow(flow).labels):
                is_first_move = lane.count(MIXED) == 1
                moves[lane + labels.mark if is_first_move else _digest(queue, task, tenant, flow)].append(
                    job_id
                )
    for lane, ids in moves.items():
        yield query("move_to_lane", lane=lane, ids=ids)
    yield from announce([job_id for ids in moves.values() for job_id in ids])


def _digest(*parts: str) -> str:
    return hashlib.sha256(SEPARATOR.join(parts).encode()).hexdigest()[:32]
