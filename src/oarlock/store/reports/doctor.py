"""`oarlock doctor`: running all its checks, and the one of whether every job has a worker."""

from oarlock.model import job_meta
from oarlock.model.errors import ConfigurationError
from oarlock.model.findings import Finding, fine, problem
from oarlock.store.database.database import Database
from oarlock.store.database.operation import Op, query
from oarlock.store.reports import queue_reads, stuck_jobs, worker_reads


def examine(database: Database, old_after: float) -> list[Finding]:
    findings = database.run(database.examine_schema())
    is_damaged = not all(finding.ok for finding in findings)
    checks = {
        "database": database.examine(old_after),
        "workers": examine_workers(),
        "waits": stuck_jobs.examine(),
    }
    for name, check in checks.items():
        try:
            findings += database.run(check)
        except Exception as error:
            if not (is_damaged or isinstance(error, ConfigurationError)):  # a privilege is missing
                raise
            cause = str(error).strip().partition("\n")[0]
            remedy = "Put the schema right first." if is_damaged else "Run it as the workers' role."
            findings.append(problem(name, f"not checked: {cause}", remedy))
    return findings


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
    found += yield from _jobs_without_their_key()
    alive = sum(worker.alive for worker in (yield from worker_reads.workers()))
    return found or [fine("workers", f"{alive} alive, and no job lacks one")]


def _jobs_without_their_key() -> Op[list[Finding]]:
    workers = yield from worker_reads.live()
    waiting = {
        (queue, task, key_id)
        for queue, task, meta in (yield query("encrypted_jobs"))
        if (key_id := job_meta.read(meta).get("encrypted"))
    }
    return [
        problem(
            "encryption",
            f"no live worker for {task!r} in queue {queue!r} has the key {key_id}, which its jobs need",
            "Add that key to the workers' OARLOCK_ENCRYPTION_KEYS.",
        )
        for queue, task, key_id in sorted(waiting)
        if workers
        and not any(
            key_id in each.key_ids
            and (task.startswith("oarlock.") or (task in each.tasks and queue in (each.queues or [queue])))
            for each in workers
        )
    ]
