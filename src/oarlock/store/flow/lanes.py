"""Lanes: the ready jobs that share a queue, task, tenant, group, limits and labels.

A lane's row exists while it has ready jobs. Producers never write it: they leave a hint.
"""

import hashlib
from collections.abc import Collection

import msgspec

from oarlock.model.limits import SEPARATOR, load_flow
from oarlock.store.database import hints
from oarlock.store.database.operation import Op, column, query

# The gate of a lane that is set aside for a moment, until a hint opens it.
RESTING = ""
# How soon to come back for a lane or a limit that another worker has locked.
CONTENDED_REST = 0.005


class Lane(msgspec.Struct, array_like=True, gc=False):
    id: str
    # Its first job's.
    rank: int
    # When its first job was due or, if later and it is in a group, when it was last served.
    turn_at: float
    queue: str
    task: str
    tenant: str
    group: str
    labels: str
    gate: str | None
    flow: str | None


def lane_identity(queue: str, task: str, tenant: str, flow: str) -> str:
    return hashlib.sha256(SEPARATOR.join([queue, task, tenant, flow]).encode()).hexdigest()[:32]


def delimited(*labels: str) -> str:
    return SEPARATOR + "".join(label + SEPARATOR for label in labels)


def as_they_stand(ids: Collection[str]) -> Op[dict[str, Lane]]:
    """Open lanes, described by their first jobs. A lane with no ready job is left out."""
    lanes = {}
    for lane_id, rank, run_at, queue, task, tenant, stored in (
        yield query("lane_heads", lanes=[(each,) for each in ids])
    ):
        flow = load_flow(stored)
        labels = delimited(*flow.labels)
        lanes[lane_id] = Lane(lane_id, rank, run_at, queue, task, tenant, flow.group, labels, None, stored)
    return lanes


def announce(ids: set[str]) -> Op[set[str]]:
    """Create or open these lanes, which may have new jobs."""
    fresh = yield from as_they_stand(ids)
    known = {row[0]: Lane(*row) for row in (yield query("lock_lanes", ids=list(ids)))}
    # In one order, and before any update, so that two workers cannot wait for each other.
    missing = [fresh[lane_id] for lane_id in sorted(fresh.keys() - known.keys())]
    added = (yield from column("add_lanes", lanes=missing)) if missing else []
    changed = []
    for lane in known.values():
        # A lane that ranks too high, or has emptied, is put right when it is next served.
        rank = min(lane.rank, fresh.get(lane.id, lane).rank)
        if lane.gate is not None or rank != lane.rank:
            lane.gate, lane.rank = None, rank
            changed.append(lane)
    yield from save(changed)
    if unseen := ids - known.keys() - set(added):
        # Another worker has them, and may be about to close them without having seen the new jobs.
        busy = (unseen & fresh.keys()).union((yield from column("existing_lanes", ids=list(unseen))))
        yield from hints.leave(*hints.about_lanes(busy), delay=CONTENDED_REST)
    return set()


def save(lanes: Collection[Lane]) -> Op[None]:
    if lanes:
        yield query("save_lanes", lanes=[(lane.id, lane.rank, lane.turn_at, lane.gate) for lane in lanes])
