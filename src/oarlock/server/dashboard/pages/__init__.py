"""One module for each part of the dashboard."""

from oarlock.server.dashboard.pages import (
    bulk,
    enqueue,
    failures,
    job,
    jobs,
    limits,
    overview,
    queues,
    schedules,
    workers,
    workflows,
)
from oarlock.server.dashboard.request_context import Route

ROUTES: list[Route] = [
    route
    for part in (overview, jobs, job, bulk, failures, queues, limits, workers, schedules, workflows, enqueue)
    for route in part.routes
]
