"""Queues: pausing them, and the defaults they give to jobs."""

from dataclasses import asdict
from typing import Any

from oarlock.model import checks
from oarlock.model.errors import InvalidJob
from oarlock.model.graphs import WORKFLOW_SPEC
from oarlock.model.records import QueueDefaults
from oarlock.model.retry import Retry
from oarlock.server.dashboard import queue_health
from oarlock.server.dashboard.pages.overview import history
from oarlock.server.dashboard.request_context import Routes, Visit
from oarlock.server.dashboard.web import Response
from oarlock.store.flow import queues

PAGE = 100

routes = Routes()


@routes.get("/queues")
def list_queues(visit: Visit) -> Response:
    start = visit.query.name("from") or ""
    found = [
        each for each in queue_health.queues(visit, visit.tenant_in(visit.query)) if each.info.name >= start
    ]
    return visit.show(
        "queues.html", queues=found[:PAGE], following=found[PAGE].info.name if found[PAGE:] else None
    )


@routes.get("/queue")
def show_queue(visit: Visit, error: str | None = None) -> Response:
    name, tenant = checks.name("name", visit.query.required("name")), visit.tenant_in(visit.query)
    if name == WORKFLOW_SPEC.queue:
        return visit.go("/workflows")
    [queue] = [each for each in queue_health.queues(visit, tenant, name) if each.info.name == name]
    return visit.show(
        "queue.html",
        status=400 if error else 200,
        error=error,
        queue=queue,
        concerns=list(queue_health.concerns(visit, queue, tenant)),
        defaults=visit.form.given if error else _as_fields(queue.info.defaults),
        **history(visit, tenant, name),
    )


@routes.post("/queue")
def configure_queue(visit: Visit) -> Response:
    visit.check_operator()
    name, form = visit.query.required("name"), visit.form
    try:
        # The form has only some of a retry policy, and the rest stays as it is.
        stored = visit.run(queues.defaults()).get(name, {}).get("retry")
        given: dict[str, Any] = {"attempts": form.integer("attempts", 1), "delay": form.seconds("delay")}
        given = {field: value for field, value in given.items() if value is not None}
        kept = {
            field: value
            for field, value in asdict(stored or Retry()).items()
            if field not in ("attempts", "delay")
        }
        visit.app.queues.configure(
            name,
            priority=form.priority(),
            retry=Retry(**kept, **given) if given else None,
            timeout=form.seconds("timeout"),
            expires=form.seconds("expires"),
            retention=form.seconds("retention"),
            dead_letter=form.name("dead_letter"),
        )
    except InvalidJob as error:
        return show_queue(visit, str(error))
    return visit.done(f"Saved the defaults of the queue “{name}”.")


@routes.post("/queue/pause")
def pause_queue(visit: Visit) -> Response:
    name, tenant = visit.form.required("name"), visit.tenant_in(visit.form)
    visit.app.queues.pause(name, tenant)
    return visit.done(f"Paused {_label(name, tenant)}. Jobs that are running will finish.")


@routes.post("/queue/resume")
def resume_queue(visit: Visit) -> Response:
    name, tenant = visit.form.required("name"), visit.tenant_in(visit.form)
    if visit.app.queues.resume(name, tenant):
        return visit.done(f"Resumed {_label(name, tenant)}.")
    rest = " Only an operator can lift a pause for all tenants." if tenant else ""
    return visit.done(f"There was no pause of {_label(name, tenant)}.{rest}")


def _label(name: str, tenant: str | None) -> str:
    return f"the queue “{name}”" + (f" for the tenant “{tenant}”" if tenant else "")


def _as_fields(defaults: QueueDefaults) -> dict[str, str]:
    values: dict[str, Any] = dict(defaults)
    if retry := values.pop("retry", None):
        values |= {"attempts": retry.attempts, "delay": retry.delay}
    return {field: value if isinstance(value, str) else f"{value:.15g}" for field, value in values.items()}
