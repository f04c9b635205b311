"""A job that is claimed and then not run, or not finished, loses nothing and keeps nothing."""

import json
from contextlib import closing

import psycopg
import pytest

from oarlock import App, InvalidJob, Limit, Retry
from oarlock.model.claims import Failure, Outcome, Scope, unstarted
from oarlock.store.fetching.claimer import Claimer
from oarlock.store.jobs import leases, outcomes
from tests.support.helpers import advance_clock, drain, sql

APPENDING = {"key": "k", "on_conflict": "replace", "append": "items"}
ERROR = Failure("Error", "on purpose")


def claim(app, count=10):
    lease = app._database.run(leases.open_lease("remote", 600))
    return Claimer(app._database, Scope()).claim(lease, count)


def save(app, *ended):
    list(outcomes.save(app._database, ended))


def collecting(app, name="collect"):
    seen = []
    app.task(name=name)(lambda items: seen.extend(items))
    return seen


@pytest.mark.parametrize("options", [{}, {"group": "g"}, {"limits": [Limit("line", ordered=True)]}])
@pytest.mark.parametrize(
    "outcome",
    [
        unstarted,
        lambda claim: Outcome(claim, "released"),
        lambda claim: Outcome(claim, "error", failure=ERROR),
        lambda claim: Outcome(claim, "crashed", failure=ERROR),
        lambda claim: Outcome(claim, "snoozed", delay=5),
    ],
    ids=["handed back", "interrupted", "error", "crash", "snooze"],
)
def test_no_appended_item_vanishes(app, outcome, options):
    seen = collecting(app)
    app.enqueue("collect", {"items": [1]}, **APPENDING, **options)
    [first] = claim(app)
    app.enqueue("collect", {"items": [2]}, **APPENDING, **options)
    save(app, outcome(first))
    app.enqueue("collect", {"items": [3]}, **APPENDING, **options)
    advance_clock(app, 3600)
    drain(app)
    assert seen == [1, 2, 3]


def test_items_that_their_successor_cannot_take_are_retried(app):
    seen, other = collecting(app), collecting(app, "other")
    app.enqueue("collect", {"items": [1]}, **APPENDING, retry=Retry(delay=0))
    [first] = claim(app)
    app.enqueue("other", {"items": [2]}, **APPENDING)
    save(app, Outcome(first, "error", failure=ERROR))
    drain(app)
    assert (seen, other) == ([1], [2])


def test_a_job_that_never_started_is_not_superseded(app):
    seen = collecting(app)
    first = app.enqueue("collect", {"items": [1]}, key="k")
    [claimed] = claim(app)
    app.enqueue("collect", {"items": [2]}, key="k", key_while="waiting")
    save(app, unstarted(claimed))
    drain(app)
    assert (seen, first.info().state, first.info().attempts) == ([1, 2], "completed", 1)


def test_a_job_that_is_handed_back_gives_its_start_back_but_one_that_ran_does_not(app):
    app.enqueue_many([app.bind("task", limits=[Limit("api", rate=3, per=3600)])] * 6)
    ran, interrupted, unused = claim(app)
    save(app, Outcome(ran, "completed"), Outcome(interrupted, "released"), unstarted(unused))
    assert (len(claim(app)), claim(app)) == (1, [])


def test_priority_holds_when_thousands_of_lanes_arrive_at_once(app):
    urgent = app.enqueue("task", group="first to arrive", priority=1)
    app.enqueue_many(app.bind("task", group=str(n)) for n in range(3000))
    assert [each.id for each in claim(app, 1)] == [urgent.id]


@pytest.mark.parametrize("kind", ["completed", "failed"])
def test_ending_a_keyed_job_leaves_other_tenants_keys_alone(postgres_url, kind):
    with closing(App(postgres_url)) as app, psycopg.connect(postgres_url) as rival:
        app.enqueue("task", key="k", tenant="acme")
        [claimed] = claim(app)
        app.enqueue("task", key="k", tenant="zeta", delay=3600)
        save(app, Outcome(claimed, kind, failure=ERROR if kind == "failed" else None))
        Claimer(app._database, Scope()).scanner.scan()
        # A row that was ever locked has the locker's id in `xmax`.
        assert rival.execute("select tenant, xmax::text from oarlock.job_key").fetchall() == [("zeta", "0")]
        assert sql(app, "select kind from {hint}") == []


@pytest.mark.parametrize("args", [{}, {"items": 2}, {"items": None}, {"item": [2]}])
def test_an_append_with_no_list_is_refused_if_it_would_drop_items(app, args):
    app.enqueue("collect", args, **APPENDING)
    job = app.enqueue("collect", {"items": [1]}, **APPENDING)
    with pytest.raises(InvalidJob, match="would drop the items"):
        app.enqueue_many([app.bind("other"), app.bind("collect", args, **APPENDING)])
    in_sql = (
        "select {enqueue}('collect', cast(:args as json), key => 'k', "
        "on_conflict => 'replace', append => 'items')"
        if app._database.remote
        else "insert into {enqueue} (task, args, key, on_conflict, append) "
        "values ('collect', :args, 'k', 'replace', 'items')"
    )
    with pytest.raises(Exception, match="would drop the items"):
        sql(app, in_sql, args=json.dumps(args))
    assert [(each.id, each.args) for each in app.jobs.list()] == [(job.id, {"items": [1]})]
