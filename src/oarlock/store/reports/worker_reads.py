"""Reading workers from their leases."""

import msgspec

from oarlock.model import codec
from oarlock.model.records import WorkerInfo, moment
from oarlock.store.database.operation import Op, column, query
from oarlock.store.jobs.leases import About

# The newest leases that are searched for HTTP workers.
MAX_LEASES_READ = 2000
_SHOWN = ("host", "pid", "queues", "tasks", "concurrency")


def workers() -> Op[list[WorkerInfo]]:
    return [
        WorkerInfo(
            id=lease,
            **{field: value for field, value in codec.peek(about).items() if field in _SHOWN},
            running=running,
            alive=bool(alive),
            started_at=moment(started_at),
            seen_at=moment(renewed_at),
        )
        for lease, about, started_at, renewed_at, alive, running in (yield query("workers"))
    ]


def live() -> Op[list[About]]:
    return [msgspec.json.decode(about, type=About) for about in (yield from column("live_workers"))]


def is_remote(lease: int) -> Op[bool]:
    """Whether the lease is that of jobs leased over HTTP."""
    return (yield from column("lease_kind", id=lease)) == ["remote"]


def queues_leased_remotely() -> Op[set[str]]:
    yield query("pin_plans")
    return set((yield from column("queues_leased_remotely", count=MAX_LEASES_READ))) - {None}
