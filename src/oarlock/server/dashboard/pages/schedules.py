"""Schedules: when they fire next, and creating, pausing and running them."""

from datetime import datetime
from typing import Any

from oarlock.model import codec, recurrence, redaction
from oarlock.model.errors import InvalidJob
from oarlock.server.dashboard import listing
from oarlock.server.dashboard.pages.enqueue import call_in_form, known_tasks
from oarlock.server.dashboard.request_context import Routes, Visit
from oarlock.server.dashboard.web import Response
from oarlock.store.reports import secret_arguments
from oarlock.store.schedules.schedules import ScheduleExists, ScheduleInfo, find

PAGE = 50
UPCOMING = 5

routes = Routes()


@routes.get("/schedules")
def list_schedules(visit: Visit) -> Response:
    tenant, before = visit.tenant_in(visit.query), visit.query.integer("before", 1)
    found = visit.app.schedules.list(limit=PAGE + 1, tenant=tenant, before=before)
    return visit.show("schedules.html", schedules=found[:PAGE], has_more=len(found) > PAGE)


@routes.get("/schedules/new")
def show_form(visit: Visit, error: str | None = None) -> Response:
    return visit.show(
        "new_schedule.html", status=400 if error else 200, error=error, tasks=known_tasks(visit)
    )


@routes.post("/schedules/new")
def create_schedule(visit: Visit) -> Response:
    form = visit.form
    options: dict[str, Any] = {
        name: form.text(name) for name in ("tz", "catch_up", "overlap") if form.text(name)
    }
    try:
        created = visit.app.schedules.create(
            form.required("name"), form.text("rule"), call_in_form(visit), **options
        )
    except (InvalidJob, ScheduleExists) as error:
        return show_form(visit, str(error))
    return visit.done(f"Created the schedule “{created.name}”.", f"/schedules/{created.id}")


@routes.get("/schedules/ID")
def show_schedule(visit: Visit, schedule_id: int) -> Response:
    schedule = visit.app.schedules.get(schedule_id, tenant=visit.viewer.tenant)
    meta = (
        codec.peek(visit.run(find(schedule_id, None)).definition.read_spec().meta) if schedule.task else None
    )
    return visit.show(
        "schedule.html",
        schedule=schedule,
        args=redaction.hide_arguments(
            schedule.task, schedule.args, visit.run(secret_arguments.stored()), meta
        ),
        upcoming=_upcoming(schedule),
        rows=listing.rows(visit, [schedule.last_job_id] if schedule.last_job_id else []),
    )


@routes.post("/schedules/ID/pause")
def pause_schedule(visit: Visit, schedule_id: int) -> Response:
    schedule = visit.app.schedules.pause(schedule_id, tenant=visit.viewer.tenant)
    return visit.done(f"Paused the schedule “{schedule.name}”.")


@routes.post("/schedules/ID/resume")
def resume_schedule(visit: Visit, schedule_id: int) -> Response:
    schedule = visit.app.schedules.resume(schedule_id, tenant=visit.viewer.tenant)
    return visit.done(f"Resumed the schedule “{schedule.name}”.")


@routes.post("/schedules/ID/run")
def run_schedule(visit: Visit, schedule_id: int) -> Response:
    visit.site.check_room(visit.viewer.tenant, 1)
    job = visit.app.schedules.trigger(schedule_id, tenant=visit.viewer.tenant)
    message = f"Enqueued job {job.id}." if job.created else f"Job {job.id} already has the schedule's key."
    return visit.done(message, f"/jobs/{job.id}")


@routes.post("/schedules/ID/delete")
def delete_schedule(visit: Visit, schedule_id: int) -> Response:
    schedule = visit.app.schedules.get(schedule_id, tenant=visit.viewer.tenant)
    visit.app.schedules.delete(schedule_id, tenant=visit.viewer.tenant)
    return visit.done(f"Deleted the schedule “{schedule.name}”.", "/schedules")


def _upcoming(schedule: ScheduleInfo) -> list[datetime]:
    """In the schedule's own time zone."""
    if schedule.error or schedule.next_at is None:
        return []
    rule = recurrence.parse(schedule.rule, schedule.tz)
    times = [schedule.next_at.timestamp()]
    while len(times) < UPCOMING and (following := rule.after(times[-1])) is not None:
        times.append(following)
    return [datetime.fromtimestamp(each, rule.zone) for each in times]
