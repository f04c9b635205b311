"""Schedules: when they fire next, and pausing, running and deleting them."""

from datetime import datetime
from typing import Any

from oarlock.model import recurrence
from oarlock.server.dashboard import job_lists
from oarlock.server.dashboard.http import Response
from oarlock.server.dashboard.request_context import Outcome, RequestContext, Routes
from oarlock.store.reports import secret_arguments
from oarlock.store.schedules.schedules import ScheduleInfo

PAGE = 50
UPCOMING = 5

routes = Routes()


@routes.get("/schedules")
def list_schedules(context: RequestContext) -> Response:
    tenant, before = context.tenant_in(context.query), context.query.integer("before", 1)
    found = context.app.schedules.list(limit=PAGE + 1, tenant=tenant, before=before)
    return context.render("schedules.html", schedules=found[:PAGE], has_more=len(found) > PAGE)


@routes.get("/schedules/ID")
def show_schedule(context: RequestContext, schedule_id: int) -> Response:
    schedule = context.app.schedules.get(schedule_id, tenant=context.viewer.tenant)
    return context.render(
        "schedule.html",
        schedule=schedule,
        args=shown_arguments(context, schedule),
        upcoming=_upcoming(schedule),
        rows=job_lists.rows(context, [schedule.last_job_id] if schedule.last_job_id else []),
    )


@routes.post("/schedules/ID/pause")
def pause_schedule(context: RequestContext, schedule_id: int) -> Outcome:
    schedule = context.app.schedules.pause(schedule_id, tenant=context.viewer.tenant)
    return Outcome(f"Paused the schedule “{schedule.name}”.")


@routes.post("/schedules/ID/resume")
def resume_schedule(context: RequestContext, schedule_id: int) -> Outcome:
    schedule = context.app.schedules.resume(schedule_id, tenant=context.viewer.tenant)
    return Outcome(f"Resumed the schedule “{schedule.name}”.")


@routes.post("/schedules/ID/run")
def run_schedule(context: RequestContext, schedule_id: int) -> Outcome:
    context.site.check_quota(context.viewer.tenant, 1)
    job = context.app.schedules.trigger(schedule_id, tenant=context.viewer.tenant)
    message = f"Enqueued job {job.id}." if job.created else f"Job {job.id} already has the schedule's key."
    on_job = job.id, "enqueued from its schedule"
    return Outcome(message, f"/jobs/{job.id}", changed=job.created, on_job=on_job)


@routes.post("/schedules/ID/delete")
def delete_schedule(context: RequestContext, schedule_id: int) -> Outcome:
    schedule = context.app.schedules.get(schedule_id, tenant=context.viewer.tenant)
    context.app.schedules.delete(schedule_id, tenant=context.viewer.tenant)
    return Outcome(f"Deleted the schedule “{schedule.name}”.", "/schedules")


def shown_arguments(context: RequestContext, schedule: ScheduleInfo) -> Any:
    return next((each.args for each in context.run(secret_arguments.hidden_schedules([schedule]))), {})


def _upcoming(schedule: ScheduleInfo) -> list[datetime]:
    """The next few occurrences, in the schedule's time zone."""
    if schedule.error or schedule.next_at is None:
        return []
    rule = recurrence.parse(
        schedule.rule, schedule.tz, schedule.until.timestamp() if schedule.until else None
    )
    times = [schedule.next_at.timestamp()]
    while len(times) < UPCOMING and (following := rule.after(times[-1])) is not None:
        times.append(following)
    return [datetime.fromtimestamp(each, rule.zone) for each in times]
