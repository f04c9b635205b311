"""The checks of `oarlock doctor` that are the same on both databases: whether every job has a worker."""

from oarlock.model.findings import Finding, fine, problem
from oarlock.store.database.operation import Op
from oarlock.store.reports import queue_reads, worker_reads


def examine_workers() -> Op[list[Finding]]:
    found = []
    for queue in (yield from queue_reads.queues()):
        if queue.paused:
            continue
        # If `oldest_ready_age` is None, the only ready jobs are dead-letter copies, which need no worker.
        ready = 0 if queue.oldest_ready_age is None else queue.ready
        waiting = ready + queue.scheduled + queue.blocked + queue.running
        if waiting and not queue.workers:
            message = f"queue {queue.name!r} has {waiting:,} unfinished jobs and no live worker"
            found.append(
                problem("workers", message, "Start `oarlock worker`, with this queue in any --queues.")
            )
        elif queue.unserved_tasks:
            tasks = ", ".join(map(repr, queue.unserved_tasks))
            message = f"no live worker of queue {queue.name!r} knows {tasks}"
            remedy = "Deploy a worker that declares the task, or add its old name to a task's aliases."
            found.append(problem("workers", message, remedy))
    alive = sum(worker.alive for worker in (yield from worker_reads.workers()))
    return found or [fine("workers", f"{alive} alive, and no job lacks one")]
