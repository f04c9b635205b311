"""Queues: their figures, and the defaults they give to jobs."""

from typing import Any

from oarlock.model import checks
from oarlock.model.graphs import WORKFLOW_SPEC
from oarlock.model.records import QueueDefaults
from oarlock.model.retry import Retry, changed_retry
from oarlock.model.unset import given
from oarlock.server.dashboard import queue_health
from oarlock.server.dashboard.http import Response
from oarlock.server.dashboard.pages.overview import history
from oarlock.server.dashboard.request_context import Outcome, RequestContext, Routes
from oarlock.server.formatting import seconds_list
from oarlock.store.flow import queues

PAGE = 100

routes = Routes()


@routes.get("/queues")
def list_queues(context: RequestContext) -> Response:
    start = context.query.name("from") or ""
    found = [
        each
        for each in queue_health.queues(context, context.tenant_in(context.query))
        if each.info.name >= start
    ]
    return context.render(
        "queues.html", queues=found[:PAGE], following=found[PAGE].info.name if found[PAGE:] else None
    )


@routes.get("/queue")
def show_queue(context: RequestContext) -> Response:
    name, tenant = checks.name("name", context.query.required("name")), context.tenant_in(context.query)
    if name == WORKFLOW_SPEC.queue:
        return context.redirect("/workflows")
    [queue] = [each for each in queue_health.queues(context, tenant, name) if each.info.name == name]
    return context.render(
        "queue.html",
        queue=queue,
        concerns=list(queue_health.concerns(context, queue, tenant)),
        defaults=_as_fields(queue.info.defaults),
        **history(context, tenant, name),
    )


@routes.post("/queue")
def configure_queue(context: RequestContext) -> Outcome:
    context.check_operator()
    name, form = context.query.required("name"), context.form
    # The form has only `attempts` and `delay`. The other fields of the stored `Retry` are kept.
    stored = context.run(queues.defaults()).get(name, {}).get("retry") or Retry()
    attempts, delay = form.integer("attempts", 1), form.delays("delay")
    # A field that is left empty goes back to its default.
    retry = changed_retry(
        stored, {"attempts": Retry().attempts, "delay": Retry().delay} | given(attempts=attempts, delay=delay)
    )
    context.app.queues.configure(
        name,
        priority=form.priority(),
        retry=None if attempts is None and delay is None else retry,
        timeout=form.seconds("timeout"),
        expires=form.seconds("expires"),
        retention=form.seconds("retention"),
        dead_letter=form.name("dead_letter"),
    )
    return Outcome(f"Saved the defaults of the queue “{name}”.")


def _as_fields(defaults: QueueDefaults) -> dict[str, str]:
    values: dict[str, Any] = dict(defaults)
    if retry := values.pop("retry", None):
        values |= {"attempts": retry.attempts, "delay": seconds_list(retry._given_delay)}
    return {field: value if isinstance(value, str) else f"{value:.15g}" for field, value in values.items()}
