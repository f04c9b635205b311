"""Reading workers from their leases."""

import msgspec

from oarlock.model.records import WorkerInfo, moment
from oarlock.store.database.operation import Op, column, query
from oarlock.store.jobs.leases import About

# The newest leases that are searched for HTTP workers.
MAX_LEASES_READ = 2000


def workers() -> Op[list[WorkerInfo]]:
    return [
        WorkerInfo(
            id=lease,
            **msgspec.structs.asdict(msgspec.json.decode(about, type=About)),
            running=running,
            alive=bool(alive),
            started_at=moment(started_at),
            seen_at=moment(renewed_at),
        )
        for lease, about, started_at, renewed_at, alive, running in (yield query("workers"))
    ]


def is_remote(lease: int) -> Op[bool]:
    """Whether the lease is that of jobs leased over HTTP."""
    return (yield from column("lease_kind", id=lease)) == ["remote"]


def queues_leased_remotely() -> Op[set[str]]:
    yield query("pin_plans")
    return set((yield from column("queues_leased_remotely", count=MAX_LEASES_READ))) - {None}
