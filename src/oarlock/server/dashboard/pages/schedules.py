"""Schedules: when they fire next, and creating, pausing and running them."""

from datetime import datetime
from typing import Any

from oarlock.model import codec, recurrence
from oarlock.model.secrets import redaction
from oarlock.server.dashboard import job_lists
from oarlock.server.dashboard.http import Response
from oarlock.server.dashboard.pages.enqueue import call_in_form, known_tasks
from oarlock.server.dashboard.request_context import Outcome, RequestContext, Routes
from oarlock.store.reports import secret_arguments
from oarlock.store.schedules.schedules import ScheduleInfo, find

PAGE = 50
UPCOMING = 5

routes = Routes()


@routes.get("/schedules")
def list_schedules(context: RequestContext) -> Response:
    tenant, before = context.tenant_in(context.query), context.query.integer("before", 1)
    found = context.app.schedules.list(limit=PAGE + 1, tenant=tenant, before=before)
    return context.render("schedules.html", schedules=found[:PAGE], has_more=len(found) > PAGE)


@routes.get("/schedules/new")
def show_form(context: RequestContext) -> Response:
    return context.render("new_schedule.html", tasks=known_tasks(context))


@routes.post("/schedules/new")
def create_schedule(context: RequestContext) -> Outcome:
    form = context.form
    options: dict[str, Any] = {
        name: form.text(name) for name in ("tz", "catch_up", "overlap") if form.text(name)
    }
    created = context.app.schedules.create(
        form.required("name"), form.text("rule"), call_in_form(context), **options
    )
    return Outcome(f"Created the schedule “{created.name}”.", f"/schedules/{created.id}")


@routes.get("/schedules/ID")
def show_schedule(context: RequestContext, schedule_id: int) -> Response:
    schedule = context.app.schedules.get(schedule_id, tenant=context.viewer.tenant)
    meta = (
        codec.peek(context.run(find(schedule_id, None)).definition.read_spec().meta)
        if schedule.task
        else None
    )
    return context.render(
        "schedule.html",
        schedule=schedule,
        args=redaction.hide_arguments(
            schedule.task, schedule.args, context.run(secret_arguments.stored()), meta
        ),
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
    return Outcome(message, f"/jobs/{job.id}")


@routes.post("/schedules/ID/delete")
def delete_schedule(context: RequestContext, schedule_id: int) -> Outcome:
    schedule = context.app.schedules.get(schedule_id, tenant=context.viewer.tenant)
    context.app.schedules.delete(schedule_id, tenant=context.viewer.tenant)
    return Outcome(f"Deleted the schedule “{schedule.name}”.", "/schedules")


def _upcoming(schedule: ScheduleInfo) -> list[datetime]:
    """The next few occurrences, in the schedule's time zone."""
    if schedule.error or schedule.next_at is None:
        return []
    rule = recurrence.parse(schedule.rule, schedule.tz)
    times = [schedule.next_at.timestamp()]
    while len(times) < UPCOMING and (following := rule.after(times[-1])) is not None:
        times.append(following)
    return [datetime.fromtimestamp(each, rule.zone) for each in times]
