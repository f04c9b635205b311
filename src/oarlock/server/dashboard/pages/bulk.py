"""Changing all the jobs that match a filter, once their number has been confirmed."""

import math
from typing import Any, NamedTuple

import msgspec

from oarlock.client.bulk import BATCH
from oarlock.model.errors import InvalidJob
from oarlock.model.records import WAITING_STATES
from oarlock.server.dashboard import job_lists
from oarlock.server.dashboard.form_fields import Fields
from oarlock.server.dashboard.http import Response
from oarlock.server.dashboard.request_context import RequestContext, Routes, safe_local_url
from oarlock.server.formatting import plural
from oarlock.store.reports import job_search
from oarlock.store.reports.job_search import Search

MAX_AT_ONCE = 20_000
EXAMPLES = 5

routes = Routes()


class Action(NamedTuple):
    states: tuple[str, ...]
    done: str
    effect: str
    destroys: bool = False
    takes_queue: bool = False


# Keyed by the name of the `app.jobs` method.
ACTIONS = {
    "retry": Action(
        ("failed", "cancelled", "scheduled", "retrying"),
        "Retried",
        "Each runs as soon as it can. One that had ended keeps its id, and gets a fresh set of attempts.",
    ),
    "replay": Action(
        ("failed",),
        "Replayed",
        "A new job is enqueued for each. The failed one stays on record, and cannot be replayed again.",
        takes_queue=True,
    ),
    "redrive": Action(
        ("dead_letter",),
        "Redrove",
        "Each leaves its dead-letter queue, and is enqueued again with the options it first had.",
        takes_queue=True,
    ),
    "cancel": Action(
        (*WAITING_STATES, "running", "retrying"),
        "Cancelled",
        "Waiting jobs end at once, and running ones are told to stop. They can be retried afterwards.",
        destroys=True,
    ),
    "delete": Action(
        (*WAITING_STATES, "completed", "failed", "cancelled", "retrying", "dead_letter"),
        "Deleted",
        "Their arguments, results and errors are deleted for good. This cannot be undone.",
        destroys=True,
    ),
}


@routes.get("/bulk")
def confirm(context: RequestContext) -> Response:
    name, search = _request(context, context.query)
    counted_at = context.now
    found = context.run(job_search.find(search, MAX_AT_ONCE))
    return context.render(
        "confirm.html",
        name=name,
        action=ACTIONS[name],
        found=found,
        counted_at=counted_at,
        rows=job_lists.rows(context, found.ids[:EXAMPLES]),
        filters=job_lists.active_filters(context.query),
        back=safe_local_url(context.query.text("back")),
    )


@routes.post("/bulk")
def apply_action(context: RequestContext) -> Response:
    name, search = _request(context, context.form)
    count, counted_at = context.form.integer("count", 1, MAX_AT_ONCE), context.form.seconds("counted_at")
    if count is None or counted_at is None:
        raise InvalidJob("a change to many jobs must be confirmed first")
    # Leave out jobs that were created or ended after the count that the user confirmed.
    search = msgspec.structs.replace(
        search, down_to=context.form.integer("down_to") or 0, ended_by=counted_at
    )
    ids = sorted(context.run(job_search.find(search, count, math.inf)).ids)
    if name in ("retry", "replay") and search.state in ("failed", "cancelled"):
        context.site.check_quota(context.viewer.tenant, len(ids))
    options: dict[str, Any] = {
        "state": WAITING_STATES if search.state in ("retrying", "dead_letter") else search.state
    }
    if ACTIONS[name].takes_queue:
        options["to"] = context.form.name("to")
    change = getattr(context.app.jobs, name)
    changed = sum(change(ids=ids[start : start + BATCH], **options) for start in range(0, len(ids), BATCH))
    rest = f" The other {count - changed:,} had changed, or had been dealt with." if changed < count else ""
    return context.redirect_with_notice(f"{ACTIONS[name].done} {plural(changed, 'job')}.{rest}")


def _request(context: RequestContext, fields: Fields) -> tuple[str, Search]:
    name, search = fields.choice("action", *ACTIONS), job_lists.parse_search(context, fields)
    if name is None or search.state not in ACTIONS[name].states:
        raise InvalidJob("choose an action, and a state that it applies to")
    return name, msgspec.structs.replace(search, unreplayed=True) if name in ("retry", "replay") else search
