"""Creating and editing a schedule, with a preview of its rule."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from oarlock.model import checks, codec, job_meta
from oarlock.model.call import Call
from oarlock.model.errors import InvalidJob
from oarlock.model.graphs import WORKFLOW_TASK
from oarlock.model.records import moment
from oarlock.model.secrets.encryption import is_unreadable
from oarlock.model.secrets.redaction import HIDDEN
from oarlock.server.api.quotas import check_rule
from oarlock.server.dashboard import calls
from oarlock.server.dashboard.form_fields import Fields
from oarlock.server.dashboard.http import Response
from oarlock.server.dashboard.pages.schedules import shown_arguments
from oarlock.server.dashboard.request_context import Outcome, RequestContext, Routes
from oarlock.server.errors import HttpError
from oarlock.server.formatting import local_time
from oarlock.store.schedules.schedules import ScheduleInfo, find

routes = Routes()


class Preview(NamedTuple):
    description: str = ""
    times: tuple[datetime, ...] = ()
    error: str = ""


@routes.get("/schedules/preview")
def show_preview(context: RequestContext) -> Response:
    return context.render("schedule_preview.html", preview=_preview(context, context.query.given))


@routes.get("/schedules/new")
def show_new(context: RequestContext) -> Response:
    return _render(context, None, {})


@routes.post("/schedules/new")
def create_schedule(context: RequestContext) -> Outcome:
    form, tasks = context.form, calls.known_tasks(context)
    args, task = calls.args_in_form(context), calls.task_in_form(context, tasks)
    call = calls.bind(context, tasks, task, args, queue=form.name("queue"), tenant=context.tenant_in(form))
    options = _options(form)
    check_rule(context.site.schedule_intervals, context.viewer.tenant, form.text("rule"), options["tz"])
    created = context.app.schedules.create(form.required("name"), form.text("rule"), call, **options)
    return Outcome(f"Created the schedule “{created.name}”.", f"/schedules/{created.id}", tasks.warning(task))


@routes.get("/schedules/ID/edit")
def show_edit(context: RequestContext, schedule_id: int) -> Response:
    schedule = context.app.schedules.get(schedule_id, tenant=context.viewer.tenant)
    return _render(context, schedule, _as_fields(context, schedule))


@routes.post("/schedules/ID/edit")
def edit_schedule(context: RequestContext, schedule_id: int) -> Outcome:
    form, tenant = context.form, context.viewer.tenant
    schedule, tasks = context.app.schedules.get(schedule_id, tenant=tenant), calls.known_tasks(context)
    if form.text("version") != _version(shown := _as_fields(context, schedule)):
        raise HttpError(
            409, "the schedule has been changed since this form was shown: save again to replace that"
        )
    # A browser sends the lines of an RRULE with CRLF, which would count as a new rule.
    rule, options = form.text("rule").replace("\r\n", "\n"), _options(form)
    if (rule, options["tz"]) != (schedule.rule, schedule.tz):
        check_rule(context.site.schedule_intervals, tenant, rule, options["tz"])
    call = _edited_call(context, tasks, schedule) if "task" in shown else None
    context.app.schedules.update(schedule_id, rule, call, tenant=tenant, **options)
    warning = tasks.warning(call._spec.task) if call and call._spec.task != schedule.task else ""
    return Outcome(f"Saved the schedule “{schedule.name}”.", f"/schedules/{schedule_id}", warning)


def _render(context: RequestContext, schedule: ScheduleInfo | None, values: dict[str, str]) -> Response:
    return context.render(
        "schedule_form.html",
        schedule=schedule,
        values=values,
        version=_version(values),
        preview_of=lambda typed: _preview(context, typed),
        tasks=calls.known_tasks(context),
    )


def _preview(context: RequestContext, values: Mapping[str, str]) -> Preview:
    fields, schedules = Fields(values), context.app.schedules
    rule, tz = fields.text("rule"), fields.text("tz") or "UTC"
    if not rule:
        return Preview()
    try:
        check_rule(context.site.schedule_intervals, context.viewer.tenant, rule, tz)
        times, until = schedules.preview(rule, tz=tz, after=moment(context.now)), fields.moment("until")
    except InvalidJob as error:
        return Preview(error=str(error))
    return Preview(schedules.describe(rule, tz=tz), tuple(at for at in times if at <= (until or at)))


def _options(form: Fields) -> dict[str, Any]:
    catch_up = form.text("catch_up") or "latest"
    return {
        "tz": form.text("tz") or "UTC",
        "catch_up": catch_up if catch_up.isalpha() else form.seconds("catch_up"),
        "overlap": form.text("overlap") or "allow",
        "jitter": form.seconds("jitter") or 0,
        "until": form.moment("until"),
    }


def _as_fields(context: RequestContext, schedule: ScheduleInfo) -> dict[str, str]:
    """The form's values. They lack `task`, `queue` and `args` for a workflow or an unreadable call."""
    catch_up, until = schedule.catch_up, schedule.until.isoformat() if schedule.until else ""
    fields = {
        "rule": schedule.rule,
        "tz": schedule.tz,
        "catch_up": catch_up if isinstance(catch_up, str) else f"{catch_up:.15g}",
        "overlap": schedule.overlap,
        "jitter": f"{schedule.jitter:.15g}" if schedule.jitter else "",
        "until": local_time(until) or until,
    }
    if schedule.task in ("", WORKFLOW_TASK) or is_unreadable(schedule.args):
        return fields
    args = msgspec.json.format(codec.encode(shown_arguments(context, schedule)), indent=2)
    return fields | {"task": schedule.task, "queue": schedule.queue, "args": args}


def _version(fields: dict[str, str]) -> str:
    return hashlib.sha256(ascii(fields).encode()).hexdigest()[:16]


def _edited_call(context: RequestContext, tasks: calls.Tasks, schedule: ScheduleInfo) -> Call[Any] | None:
    """None if the form leaves the call as it is. The options that the form does not show are kept."""
    form, typed = context.form, calls.args_in_form(context)
    shown, spec = (
        shown_arguments(context, schedule),
        context.run(find(schedule.id, None)).definition.read_spec(),
    )
    encrypt = True if "encrypted" in job_meta.read(spec.meta) else None

    def bind(task: str, args: Any, queue: str | None = None) -> Call[Any]:
        return calls.bind(context, tasks, task, args, queue=queue, tenant=schedule.tenant, encrypt=encrypt)

    queue = form.name("queue")
    if form.required("task") != schedule.task:
        if HIDDEN in codec.encode(typed):
            raise InvalidJob(
                f"a secret is not passed on to another task: type its value in place of {HIDDEN}"
            )
        return bind(calls.task_in_form(context, tasks), typed, queue)
    if (codec.encode(typed), queue) == (codec.encode(shown), schedule.queue):
        return None
    new = bind(schedule.task, _with_secrets(typed, shown, schedule.args), queue)
    # A declared key or limit can be made from the arguments, and must follow them.
    changes = {
        field: value for field in ("key", "flow", "idempotency_key") if (value := getattr(new._spec, field))
    }
    with suppress(InvalidJob):  # the old arguments may be what is being repaired
        old = msgspec.structs.asdict(bind(schedule.task, schedule.args)._spec)
        changes = {
            name: value for name, value in msgspec.structs.asdict(new._spec).items() if value != old[name]
        }
    meta = job_meta.changed(spec.meta, encrypted=None, encrypt=True) if encrypt else spec.meta
    return Call(
        msgspec.structs.replace(spec, **changes | {"queue": new._spec.queue, "meta": meta}), new._args
    )


def _with_secrets(typed: Any, shown: Any, stored: Any) -> Any:
    """What was typed, with the stored secret wherever the form's mask for it was left in place."""
    if typed == shown == HIDDEN:
        return stored
    if isinstance(typed, dict) and isinstance(shown, dict):
        return {
            name: _with_secrets(value, shown.get(name), stored.get(name)) for name, value in typed.items()
        }
    if isinstance(typed, list) and isinstance(shown, list) and len(typed) == len(shown):
        return list(map(_with_secrets, typed, shown, stored))
    if HIDDEN in codec.encode(typed):
        raise checks.refuse("args", f"without {HIDDEN} where it was not shown", typed)
    return typed
