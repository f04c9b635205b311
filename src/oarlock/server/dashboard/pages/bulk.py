"""Changing many jobs, once a page has counted them: those that were selected, or all that match a filter."""

from collections import defaultdict
from typing import Any, NamedTuple

import msgspec

from oarlock.client.bulk import BATCH
from oarlock.model.errors import InvalidJob
from oarlock.model.records import FINAL_STATES, WAITING_STATES, JobInfo
from oarlock.server.dashboard import job_lists, shown_jobs
from oarlock.server.dashboard.http import Response, safe_local_url
from oarlock.server.dashboard.request_context import Outcome, RequestContext, Routes
from oarlock.server.formatting import plural
from oarlock.store.reports import job_search, retry_obstacles
from oarlock.store.reports.job_search import Found

MAX_AT_ONCE = 20_000
SEARCH_SECONDS = 2.0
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
        "Each runs as soon as it can. One that had ended keeps its id, gets a fresh set of attempts, "
        "and repeats whatever it had done outside its saved steps.",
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
    name, query = context.query.choice("action", *ACTIONS), context.query
    selected = query.ids("ids", job_lists.PAGE)
    if name is None or not (
        selected or "selected" in query.given or query.text("state") in ACTIONS[name].states
    ):
        raise InvalidJob("choose an action, and a state that it applies to")
    by_phase: dict[str, list[int]] = defaultdict(list)
    if selected or "selected" in query.given:
        jobs = [job for job in job_lists.visible_jobs(context, selected) if applies(name, job)]
        found = Found([job.id for job in jobs], None, cut_short=False)
        for job in jobs:
            by_phase[shown_jobs.phase_of(job.state)].append(job.id)
    else:
        found = _find(context, name)
        by_phase[shown_jobs.phase_of(query.text("state"))] = found.ids
    obstacles = context.app.jobs.retry_obstacles(ids=found.ids) if name == "retry" and found.ids else {}
    return context.render(
        "confirm.html",
        name=name,
        action=ACTIONS[name],
        found=found,
        selected=selected,
        jobs={phase: " ".join(map(str, ids)) for phase, ids in by_phase.items()},
        obstacles=obstacles and _left_as_they_are(obstacles, "will be"),
        rows=job_lists.rows(context, found.ids if selected else found.ids[:EXAMPLES]),
        filters=job_lists.active_filters(query),
        back=safe_local_url(query.text("back")),
    )


@routes.post("/bulk")
def apply_action(context: RequestContext) -> Outcome:
    form = context.form
    name, by_phase = (
        form.choice("action", *ACTIONS),
        {each: form.ids(each, MAX_AT_ONCE) for each in shown_jobs.PHASES},
    )
    if name is None or form.seconds("shown_at") is None or not (count := sum(map(len, by_phase.values()))):
        raise InvalidJob("a change to many jobs must be confirmed first")
    if name in ("retry", "replay") and (revived := len(by_phase["failed"] + by_phase["cancelled"])):
        context.site.check_quota(context.viewer.tenant, revived)
    options: dict[str, Any] = {"to": form.name("to")} if ACTIONS[name].takes_queue else {}
    changed = 0
    obstacles: dict[int, str] = {}
    for phase, ids in by_phase.items():
        for start in range(0, len(ids), BATCH):
            filters = shown_jobs.as_shown(context, phase) | {"ids": ids[start : start + BATCH]}
            changed += getattr(context.app.jobs, name)(**filters, **options)
            if name == "retry" and phase in FINAL_STATES:
                obstacles |= context.app.jobs.retry_obstacles(**filters)
    warnings = [_left_as_they_are(obstacles, "was" if len(obstacles) == 1 else "were")] if obstacles else []
    if rest := count - changed - len(obstacles):
        warnings.insert(
            0, f"{plural(rest, 'other job')} had changed or been dealt with since the page was shown."
        )
    return Outcome(f"{ACTIONS[name].done} {plural(changed, 'job')}.", None, " ".join(warnings), changed > 0)


def applies(name: str, job: JobInfo) -> bool:
    if name == "redrive":
        return "dead_letter_of" in job.meta and job.state in WAITING_STATES
    return job.state in ACTIONS[name].states and (name != "replay" or job_lists.is_replayable(job))


def _find(context: RequestContext, name: str) -> Found:
    search = job_lists.parse_search(context, context.query)
    if name in ("retry", "replay", "redrive"):
        search = msgspec.structs.replace(
            search, unreplayed=True, replayable=True if name == "replay" else None
        )
    return context.run(job_search.find(search, MAX_AT_ONCE, SEARCH_SECONDS))


def _left_as_they_are(obstacles: dict[int, str], verb: str) -> str:
    return f"{plural(len(obstacles), 'job')} {verb} left alone: {retry_obstacles.summary(obstacles)}."
