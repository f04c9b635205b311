"""The jobs that people really run: each workload gives the options of its nth job."""

from collections.abc import Callable
from typing import Any, NamedTuple

from oarlock import App, Limit

MANY = 1000
TASKS = 100
NEVER_BINDS = Limit("all", rate=10_000_000, shared=True)


class Workload(NamedTuple):
    label: str
    options: Callable[[int], dict[str, Any]]
    share: float = 1.0
    """The least share of the plain drain rate that it is held to."""

    task: Callable[[int], str] = lambda n: "job0"
    in_job_set: bool = False


def combined(n: int) -> dict[str, Any]:
    group = f"customer {n % MANY}"
    return {"key": f"order {n}", "group": group, "limits": [Limit(group, concurrency=5), NEVER_BINDS]}


PLAIN = Workload("plain", lambda n: {})
COMBINED = Workload("key, group, group's limit and shared rate", combined, 0.25)
JOB_SET = Workload("membership of one job set", lambda n: {}, 0.5, in_job_set=True)
WORKLOADS = [
    PLAIN,
    Workload("a key of its own", lambda n: {"key": f"order {n}"}, 0.5),
    Workload("one of 1,000 priorities", lambda n: {"priority": n % MANY}, 0.7),
    Workload(
        "one of 100 tasks in 10 queues",
        lambda n: {"queue": f"queue{n % 10}"},
        0.7,
        lambda n: f"job{n % TASKS}",
    ),
    Workload("a label of its own", lambda n: {"labels": [f"user {n}"]}, 0.7),
    Workload("one of 1,000 groups", lambda n: {"group": f"customer {n % MANY}"}, 0.4),
    Workload(
        "one of 1,000 limits of concurrency 5",
        lambda n: {"limits": [Limit(str(n % MANY), concurrency=5)]},
        0.4,
    ),
    Workload("a concurrency limit of its own", lambda n: {"limits": [Limit(str(n), concurrency=1)]}, 0.15),
    Workload("one of 1,000 ordered limits", lambda n: {"limits": [Limit(str(n % MANY), ordered=True)]}, 0.15),
    Workload("a shared rate that never binds", lambda n: {"limits": [NEVER_BINDS]}, 0.4),
    JOB_SET,
    COMBINED,
]


def enqueue(app: App, workload: Workload, jobs: int, batch: int = 5000) -> None:
    job_set = app.job_sets.create() if workload.in_job_set else None
    shared = {"job_set": job_set.id} if job_set else {}
    for first in range(0, jobs, batch):
        numbers = range(first, min(first + batch, jobs))
        app.enqueue_many(
            app.bind(workload.task(n), {"n": n}, **workload.options(n), **shared) for n in numbers
        )
    if job_set:
        job_set.close()
