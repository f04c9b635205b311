"""Limits whose jobs have a cost."""

import asyncio
import random

import pytest

import oarlock
from oarlock import InvalidJob, Limit
from oarlock.store.flow import limits
from tests.support.helpers import advance_clock, aeventually, drain


@pytest.fixture
def ask(app):
    @app.task(limits=[Limit("tpm", rate=100, per=600, cost="{tokens}")])
    async def ask(tokens: float, used: int | None = None):
        ask.ran.append(tokens)
        if used is not None:
            await oarlock.current().areport_cost("tpm", 1)
            await oarlock.current().areport_cost("tpm", used)

    ask.ran = []
    return ask


def next_window(app):
    advance_clock(app, 620)
    drain(app)


@pytest.mark.slow
def test_a_rate_counts_costs_and_keeps_the_order_of_arrival(app, ask):
    for tokens in 40, 39.5, 70, 10, 0, 30:
        ask.enqueue(tokens)
        drain(app)
    assert ask.ran == [40, 39.5]  # 10 would fit, but 70 came first
    assert {job.blocked_on for job in app.jobs.list(state="blocked")} == {"limit:tpm"}
    next_window(app)
    assert sorted(ask.ran[2:]) == [0, 10, 70]
    next_window(app)
    assert ask.ran[5:] == [30]


@pytest.mark.parametrize("groups", [False, True])
async def test_cheap_jobs_do_not_starve_a_costly_one(app, groups):
    started = []

    @app.task(limits=[Limit("gpu", concurrency=4, cost="{cost}")], group="{cost}" if groups else None)
    async def work(cost):
        started.append(cost)
        await asyncio.sleep(random.uniform(0, 0.004))

    app.enqueue_many(map(work.bind, [1] * 10 + [4] + [1] * 100))
    await app.worker(drain=True).run()
    assert len(started) == 111
    assert started.index(4) <= 10 + 4  # cheap ones may pass it only in the claim that first meets it


@pytest.mark.slow
async def test_concurrency_is_exact_across_workers_with_mixed_costs_and_endings(app):
    in_use, peaks, chance = [0], [], random.Random(1)

    @app.task(
        limits=[Limit("memory", concurrency=20, cost="{size}")], group="{group}", retry=oarlock.Retry(2, 0)
    )
    async def work(size, group, fails):
        in_use[0] += size
        peaks.append(in_use[0])
        await asyncio.sleep(0.002)
        in_use[0] -= size
        assert not fails

    app.enqueue_many(work.bind(chance.choice([0, 1, 1, 2, 3, 7, 20]), n % 5, n % 9 == 0) for n in range(180))
    await asyncio.gather(*(app.worker(drain=True, concurrency=8).run() for _ in range(3)))
    assert (max(peaks), app.jobs.count(state="completed"), app.jobs.count(state="failed")) == (20, 160, 20)
    assert app._database.run(limits.miscounts()) == {}


@pytest.mark.parametrize(("used", "then_ran"), [(20, [80, 50, 30]), (60, [80]), (250, [80])])
def test_a_task_reports_what_it_really_used(app, ask, used, then_ran):
    ask.enqueue(80, used)
    drain(app)
    for tokens in 50, 30, 1:
        ask.enqueue(tokens)
        drain(app)
    assert ask.ran == then_ran
    next_window(app)
    assert len(ask.ran) == 4


def test_using_more_than_the_cost_takes_room_from_later_jobs(app, ask):
    ask.enqueue(10, 95)
    drain(app)
    ask.enqueue(10)
    drain(app)
    assert ask.ran == [10]


def test_reporting_to_a_limit_that_the_job_lacks_is_an_error(app):
    @app.task(retry=oarlock.Retry(1))
    def plain():
        oarlock.current().report_cost("tpm", 1)

    job = plain.enqueue()
    drain(app)
    assert "not running under a limit named 'tpm'" in job.info().last_error


async def test_a_job_that_costs_more_than_an_override_allows_runs_alone(app):
    release = asyncio.Event()

    @app.task(limits=[Limit("gpu", concurrency=8, cost="{cost}")])
    async def work(cost):
        await release.wait()

    app.enqueue_many([work.bind(6), work.bind(1)])
    app.limits.set("gpu", concurrency=2)
    async with app.worker():
        await aeventually(lambda: [(each.running, each.blocked) for each in app.limits.list()] == [(6, 1)])
        release.set()
        await aeventually(lambda: app.jobs.count(state="completed") == 2)


def test_a_cost_that_can_never_fit_or_makes_no_sense_is_refused(app, ask):
    with pytest.raises(InvalidJob, match=r"a cost of 101 can never fit in Limit\('tpm'\), which allows 100"):
        ask.enqueue(101)
    for tokens in -1, 1e30:
        with pytest.raises(InvalidJob, match="cost must be a number"):
            ask.enqueue(tokens)
    for bound in (
        {"concurrency": 2, "rate": 9, "cost": 3},
        {"ordered": True, "cost": 2},
        {"rate": 1, "cost": "x"},
    ):
        with pytest.raises(InvalidJob):
            Limit("a", **bound)
    template = [Limit("a", rate=9, cost="{tokens}")]
    with pytest.raises(InvalidJob, match="has a template for its cost"):
        ask.using(limits=template)
    with pytest.raises(InvalidJob, match="names no parameter"):
        app.task(name="other", limits=template)(lambda n: None)
    assert app.jobs.count() == 0
    assert ask.enqueue(7).info().limits == [Limit("tpm", rate=100, per=600, cost=7)]
