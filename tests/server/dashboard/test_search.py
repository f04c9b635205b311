"""Bounded searches find what a full scan would, however often they are cut short."""

import itertools
import random
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from oarlock.store.reports import job_search
from oarlock.store.reports.job_search import Search
from tests.server.dashboard.support import declare_tasks, drain
from tests.support.helpers import advance_clock, sql


def find_all(app, chosen):
    ids, cuts = [], 0
    while True:
        found = app._database.run(job_search.find(chosen, 7, seconds=0))
        ids, cuts = ids + found.ids, cuts + found.cut_short
        if found.before is None:
            return ids, cuts
        chosen = replace(chosen, before=found.before)


@pytest.fixture
def short_strides(monkeypatch):
    monkeypatch.setattr(job_search, "FIRST_STRIDE", 9)
    monkeypatch.setattr(job_search, "MAX_SORTED", 25)


@pytest.mark.slow
@pytest.mark.usefixtures("short_strides")
def test_every_mix_of_filters_agrees_with_the_library(app):
    declare_tasks(app)
    pick, times = random.Random(1).choice, []
    for _ in range(3):
        options = {
            "queue": "aab",
            "tenant": ["x", "y", None],
            "labels": [["red"], None],
            "delay": [0, 0, 10**6],
        }
        app.enqueue_many(
            app.bind(
                pick(["echo", "explode", "unknown"]), **{name: pick(among) for name, among in options.items()}
            )
            for _ in range(40)
        )
        app.enqueue("echo", key="k")
        drain(app)
        advance_clock(app, 1000)
        times.append(sql(app, "now")[0][0] - 500)
    app.jobs.cancel(queue="b", state="scheduled")
    states = [None, "ready", "scheduled", "completed", "failed", "cancelled"]
    others = [
        {},
        {"queue": "b"},
        {"queue": "a", "task": "unknown"},
        {"tenant": "x"},
        {"label": "red"},
        {"key": "k"},
    ]
    cuts = 0
    for state, filters in itertools.product(states, others):
        ids, cut = find_all(app, Search(state=state, **filters))
        assert ids == [job.id for job in app.jobs.list(limit=1000, state=state, **filters)], (state, filters)
        cuts += cut
    assert cuts > 20

    after, before = (datetime.fromtimestamp(each, UTC) for each in times[:2])
    between = [job.id for job in app.jobs.list(created_after=after, created_before=before)]
    assert len(between) == 41
    assert find_all(app, Search(since=times[0], until=times[1]))[0] == between
    # The jobs outside the period are not walked through.
    assert app._database.run(job_search.find(Search(until=times[0]), 7, seconds=0)).ids


@pytest.mark.usefixtures("short_strides")
def test_a_search_by_time_stays_bounded_when_nothing_has_finished(app):
    app.enqueue_many([app.bind("echo")] * 20)
    assert app._database.run(job_search.find(Search(task="none", until=4 * 10**9), 7, seconds=0)).cut_short


def test_imported_jobs_are_found_by_the_time_they_were_first_created(app):
    jobs = app.enqueue_many([app.bind("echo")] * 20)
    sql(app, "update {job} set created_at = 1000 where id > :id", id=jobs[4].id)
    sql(app, "insert into {imported} (origin, name, version) values ('elsewhere', 'a', '')")
    assert len(find_all(app, Search(since=10**9))[0]) == 5
    assert len(find_all(app, Search(until=10**9))[0]) == 15


@pytest.mark.usefixtures("short_strides")
def test_groups_add_up_across_strides_and_say_where_they_stopped(app):
    declare_tasks(app)
    app.enqueue_many([app.bind("explode", {"message": "a: b"}), app.bind("explode", {"message": ""})] * 10)
    app.enqueue_many([app.bind("explode", {"kind": "KeyError"})] * 5)
    drain(app)
    groups, before = app._database.run(job_search.group(Search(state="failed"), "error", seconds=60))
    assert ([(group.shared, group.jobs) for group in groups], before) == (
        [("ValueError", 20), ("KeyError", 5)],
        None,
    )
    groups, before = app._database.run(job_search.group(Search(state="failed"), "error", seconds=0))
    assert sum(group.jobs for group in groups) == 9 == sum(job.id >= before for job in app.jobs.list())
