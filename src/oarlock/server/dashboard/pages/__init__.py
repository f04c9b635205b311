"""One module for each part of the dashboard."""

from oarlock.server.dashboard.pages import (
    bulk,
    changes,
    enqueue,
    failures,
    job,
    job_actions,
    jobs,
    limits,
    overview,
    pauses,
    queues,
    schedule_forms,
    schedules,
    tenants,
    workers,
    workflows,
)
from oarlock.server.dashboard.request_context import Route

_PARTS = (
    *(overview, jobs, job, job_actions, bulk, failures, queues, pauses, limits),
    *(workers, schedules, schedule_forms, tenants, workflows, changes, enqueue),
)
ROUTES: list[Route] = [route for part in _PARTS for route in part.routes]
