"""Changing all the jobs that match a filter, once their number has been confirmed."""

import math
from typing import Any, NamedTuple

import msgspec

from oarlock.client.bulk import BATCH
from oarlock.model.errors import InvalidJob
from oarlock.model.records import WAITING_STATES
from oarlock.server.dashboard import listing
from oarlock.server.dashboard.fields import Fields
from oarlock.server.dashboard.request_context import Routes, Visit, within
from oarlock.server.dashboard.web import Response
from oarlock.server.dashboard.wording import plural
from oarlock.store.reports import job_search
from oarlock.store.reports.job_search import Search

MOST_AT_ONCE = 20_000
EXAMPLES = 5

routes = Routes()


class Action(NamedTuple):
    states: tuple[str, ...]
    done: str
    effect: str
    destroys: bool = False
    takes_queue: bool = False


# By the method of `app.jobs` that does it.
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
def confirm(visit: Visit) -> Response:
    name, chosen = _request(visit, visit.query)
    counted_at = visit.now
    found = visit.run(job_search.find(chosen, MOST_AT_ONCE))
    return visit.show(
        "confirm.html",
        name=name,
        action=ACTIONS[name],
        found=found,
        counted_at=counted_at,
        rows=listing.rows(visit, found.ids[:EXAMPLES]),
        filters=listing.filters_in(visit.query),
        back=within(visit.query.text("back")),
    )


@routes.post("/bulk")
def carry_out(visit: Visit) -> Response:
    name, chosen = _request(visit, visit.form)
    count, counted_at = visit.form.integer("count", 1, MOST_AT_ONCE), visit.form.seconds("counted_at")
    if count is None or counted_at is None:
        raise InvalidJob("a change to many jobs must be confirmed first")
    # Jobs that have arrived or ended since they were counted are not meant.
    chosen = msgspec.structs.replace(chosen, down_to=visit.form.integer("down_to") or 0, ended_by=counted_at)
    ids = sorted(visit.run(job_search.find(chosen, count, math.inf)).ids)
    if name in ("retry", "replay") and chosen.state in ("failed", "cancelled"):
        visit.site.check_room(visit.viewer.tenant, len(ids))
    options: dict[str, Any] = {
        "state": WAITING_STATES if chosen.state in ("retrying", "dead_letter") else chosen.state
    }
    if ACTIONS[name].takes_queue:
        options["to"] = visit.form.name("to")
    change = getattr(visit.app.jobs, name)
    changed = sum(change(ids=ids[start : start + BATCH], **options) for start in range(0, len(ids), BATCH))
    rest = f" The other {count - changed:,} had changed, or had been dealt with." if changed < count else ""
    return visit.done(f"{ACTIONS[name].done} {plural(changed, 'job')}.{rest}")


def _request(visit: Visit, fields: Fields) -> tuple[str, Search]:
    name, chosen = fields.choice("action", *ACTIONS), listing.search_in(visit, fields)
    if name is None or chosen.state not in ACTIONS[name].states:
        raise InvalidJob("choose an action, and a state that it applies to")
    return name, msgspec.structs.replace(chosen, unreplayed=True) if name in ("retry", "replay") else chosen
