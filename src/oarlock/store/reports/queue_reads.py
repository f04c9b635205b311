"""Reading queues: their job counts, pauses, defaults and workers."""

from collections.abc import Collection
from typing import Any

from oarlock.model.records import QueueInfo
from oarlock.store.database.operation import Op
from oarlock.store.flow import pauses
from oarlock.store.flow.queues import defaults
from oarlock.store.reports import depths, worker_reads


def queues(tenant: str | None = None, budget: int = depths.THOROUGH) -> Op[list[QueueInfo]]:
    return (yield from describe_queues((yield from depths.count(tenant, budget)), tenant))


def describe_queues(
    counted: depths.Depths, tenant: str | None, also: Collection[str] = ()
) -> Op[list[QueueInfo]]:
    held = [
        each for each in (yield from pauses.describe()) if tenant is None or each.tenant in (None, tenant)
    ]
    configured = yield from defaults()
    alive = [worker for worker in (yield from worker_reads.workers()) if worker.alive]
    described = []
    for name in sorted({*counted.queues, *(each.queue for each in held if each.queue), *configured, *also}):
        serving = [worker for worker in alive if worker.queues is None or name in worker.queues]
        # A worker takes the copies in a dead-letter queue only if it names the queue.
        is_named = any(worker.queues is not None for worker in serving)
        since, ready_tasks = counted.awaiting_workers(name, with_copies=is_named)
        jobs: dict[str, Any] = {state: counted.jobs[name, state] for state in (*depths.STATES, "replayed")}
        jobs["failed"] += jobs["replayed"]
        here = [each for each in held if each.queue in (None, name)]
        ends = [each.until for each in here if each.tenant in (None, tenant)]
        described.append(
            QueueInfo(
                name=name,
                paused=bool(ends),
                paused_until=max(filter(None, ends)) if ends and all(ends) else None,
                paused_tenants=sorted({each.tenant for each in here if each.tenant}),
                defaults=configured.get(name, {}),
                **jobs,
                capped=counted.capped(name),
                oldest_ready_age=None if since is None else max(0.0, counted.at - since),
                workers=len(serving),
                unserved_tasks=sorted(ready_tasks.difference(*(worker.tasks for worker in serving))),
            )
        )
    return described
