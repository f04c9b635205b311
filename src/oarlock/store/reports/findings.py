"""What `oarlock doctor` looks for on either database."""

import msgspec

from oarlock.store.database.operation import Op
from oarlock.store.reports import reads


class Finding(msgspec.Struct, frozen=True):
    """One check's result. Only a problem has a remedy."""

    check: str
    ok: bool
    message: str
    remedy: str | None = None


def fine(check: str, message: str) -> Finding:
    return Finding(check, True, message)


def problem(check: str, message: str, remedy: str) -> Finding:
    return Finding(check, False, message, remedy)


def megabytes(size: float) -> str:
    return f"{size / 2**20:,.0f} MiB"


def examine_workers() -> Op[list[Finding]]:
    found = []
    for queue in (yield from reads.queues()):
        if queue.paused:
            continue
        # Ready jobs that have no age are the copies that rest in a dead-letter queue.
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
    alive = sum(worker.alive for worker in (yield from reads.workers()))
    return found or [fine("workers", f"{alive} alive, and no job lacks one")]
