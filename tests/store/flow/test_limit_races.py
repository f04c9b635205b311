"""Lanes that a limit has closed are opened again, whatever was locked or lost in between."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import psycopg
import pytest

from oarlock import App, Limit
from oarlock.model.claims import Outcome, Scope
from oarlock.store.fetching.claimer import Claimer
from oarlock.store.flow import limits
from oarlock.store.jobs import leases, outcomes
from tests.chaos.evidence import RESCUE
from tests.support.helpers import advance_clock, drain, eventually, sql

BOUNDS = {
    "concurrency": {"concurrency": 2},
    "rate": {"rate": 5, "per": 1},
    "cost": {"concurrency": 4, "cost": 2},
    "ordered": {"ordered": True},
}
each_bound = pytest.mark.parametrize("bound", BOUNDS.values(), ids=BOUNDS)


@pytest.fixture
def postgres_app(postgres_url):
    with closing(App(postgres_url)) as app:
        yield app


def claim(app, count=1, claimer=None):
    lease = app._database.run(leases.open_lease("remote", 600))
    return (claimer or Claimer(app._database, Scope())).claim(lease, count)


@contextmanager
def waiting_for_the_limit(url, call):
    """Gives the transaction that keeps `call` waiting, which commits at the end of the block."""
    waits = "select from pg_locks where not granted and pg_backend_pid() = any(pg_blocking_pids(pid))"
    with ThreadPoolExecutor(1) as thread, psycopg.connect(url) as holder:
        holder.execute("select from oarlock.limiter for update")
        waiter = thread.submit(call)
        eventually(lambda: holder.execute(waits).fetchall())
        yield holder
    waiter.result()


@each_bound
def test_a_claim_that_began_in_a_pause_closes_no_lane_once_the_pause_has_ended(
    postgres_app, postgres_url, bound
):
    app = postgres_app
    app.enqueue_many([app.bind("t", limits=[Limit("api", **bound)])])
    app.limits.pause("api", duration=600)
    with waiting_for_the_limit(postgres_url, lambda: claim(app)) as holder:
        # The pause ends, and its hint finds no lane to open.
        holder.execute("update oarlock.limiter set paused_until = oarlock.now()")
        holder.execute("delete from oarlock.hint")
    assert sql(app, "select gate from {lane} where gate is not null") == []


def test_a_finish_that_began_in_a_pause_opens_lanes_once_the_pause_has_ended(postgres_app, postgres_url):
    app = postgres_app
    app.enqueue_many([app.bind("t", limits=[Limit("api", concurrency=1)])] * 2)
    ended = [Outcome(each, "completed") for each in claim(app, 2)]
    app.limits.pause("api", duration=600)
    with waiting_for_the_limit(postgres_url, lambda: list(outcomes.save(app._database, ended))) as holder:
        # The pause ends, and its hint finds the limit full.
        holder.execute("update oarlock.limiter set paused_until = oarlock.now()")
        holder.execute("delete from oarlock.hint")
    assert sql(app, "select gate from {lane}") == [(None,)]


def test_a_finish_that_waited_for_its_limit_counts_no_start_as_earlier_than_the_lock(
    postgres_app, postgres_url
):
    """Other jobs may have been claimed, run and finished while it waited."""
    app = postgres_app
    app.enqueue_many([app.bind("t", limits=[Limit("api", rate=100, per=0.002)])])
    claimer = Claimer(app._database, Scope())
    for _ in range(20):
        claimer.missed_a_start()  # so that the start is first counted 20 s ahead
    ended = [Outcome(each, "completed") for each in claim(app, claimer=claimer)]
    with waiting_for_the_limit(postgres_url, lambda: list(outcomes.save(app._database, ended))) as holder:
        [(still_locked_at,)] = holder.execute("select oarlock.now()")
    [[started_by, _]] = json.loads(sql(app, "select starts from {limiter}")[0][0])
    assert started_by >= still_locked_at


def test_a_closed_lane_that_is_locked_as_its_limit_frees_up_is_still_opened(postgres_app, postgres_url):
    """A rival claim keeps its lock on a lane that it finds closed under its hands."""
    app = postgres_app
    app.task(name="t")(lambda: None)
    _, second = app.enqueue_many([app.bind("t", limits=[Limit("one", concurrency=1)])] * 2)
    [first] = claim(app, 2)
    with psycopg.connect(postgres_url) as rival:
        assert rival.execute("select gate from oarlock.lane for update").fetchall() == [("one",)]
        app._database.run(outcomes.settle([Outcome(first, "completed")]))
        app._database.run(limits.wake(0))
    drain(app)
    assert second.info().state == "completed"


@each_bound
def test_maintenance_opens_the_lanes_of_a_limit_whose_hint_was_lost(app, bound, caplog):
    [job] = app.enqueue_many([app.bind("t", limits=[Limit("api", **bound)])])
    app.limits.pause("api", duration=600)
    assert claim(app) == []
    sql(app, "delete from {hint}")
    advance_clock(app, 300)
    app._database.run(limits.wake_stalled())
    assert sql(app, "select * from {hint}") == []

    advance_clock(app, 400)
    assert claim(app) == []
    app._database.run(limits.wake_stalled())
    app._database.run(limits.wake_stalled())  # which finds the hint of the first
    assert [each.id for each in claim(app)] == [job.id]
    assert caplog.text.count(f"{RESCUE}, such as 'api'") == 1


@pytest.mark.parametrize(
    ("bound", "delay"), [({"concurrency": 1}, 0), ({"rate": 1, "per": 600}, 0), ({"ordered": True}, 600)]
)
def test_maintenance_leaves_alone_a_limit_that_has_reason_to_hold_its_jobs(app, bound, delay):
    held = [Limit("api", **bound)]
    app.enqueue_many([app.bind("t", limits=held, delay=delay), app.bind("t", limits=held)])
    claims = claim(app, 2)
    if "rate" in bound:
        list(outcomes.save(app._database, [Outcome(each, "completed") for each in claims]))
    assert sql(app, "select gate from {lane}") == [("api",)]
    sql(app, "delete from {hint} where kind = 'limit'")
    advance_clock(app, 300)
    app._database.run(limits.wake_stalled())
    assert sql(app, "select * from {hint} where kind = 'limit'") == []
