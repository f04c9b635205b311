"""One test for each row of docs/flow-recipes.md."""

import asyncio
from collections import Counter

import pytest

from oarlock import Limit, Retry
from tests.support.helpers import advance_clock, aeventually, drain


@pytest.fixture
def task(app):
    """Fails on "fail", and runs on "hold" until `task.holding` is cleared."""

    @app.task(name="t", retry=Retry(attempts=2, delay=1000))
    async def task(value):
        task.ran.append(value)
        assert value != "fail"
        while value == "hold" and task.holding:
            await asyncio.sleep(0.01)

    task.ran, task.holding = [], True
    return task


async def while_one_runs(app, task, **options):
    """Enqueues twice beside a running job. Gives which were created, and all that ran in the end."""
    keyed = task.using(**options)
    async with app.worker():
        jobs = [keyed.enqueue("hold")]
        await aeventually(lambda: task.ran)
        jobs += [keyed.enqueue("a"), keyed.enqueue("b")]
        await aeventually(lambda: app.jobs.count(state="ready") == 0)
        running = app.jobs.count(state="running")
        task.holding = False
        for job in jobs:
            await job.aresult(30)
    assert running == 1
    return [job.created for job in jobs[1:]], task.ran


async def test_replace(app, task):
    first = task.using(key="k", delay=1000).enqueue("old")
    assert task.using(key="k", on_conflict="replace").enqueue("new").id == first.id
    assert (first.info().state, first.info().args) == ("ready", {"value": "new"})
    first.cancel()
    assert await while_one_runs(app, task, key="k", on_conflict="replace") == ([True, False], ["hold", "b"])


def test_preserve_run_at(app, task):
    keyed = task.using(key="k", on_conflict="preserve_run_at")
    job = keyed.using(delay=1000).enqueue("old")
    due = job.info().run_at
    assert keyed.enqueue("fail").info().run_at == due
    advance_clock(app, 1001)
    drain(app)
    after_failure = keyed.enqueue("new").info()
    assert (after_failure.id, after_failure.state, after_failure.attempts) == (job.id, "ready", 0)


def test_unsafe_dedupe(app, task):
    once = task.using(retry=Retry(attempts=1))
    keyed, idempotent = once.using(key="k"), once.using(idempotency_key="k")
    assert [each.enqueue("fail").created for each in (keyed, idempotent) * 2] == [True, True, False, False]
    drain(app)
    assert [each.enqueue("again").created for each in (keyed, idempotent)] == [True, False]


def test_merged_arrays(app, task):
    for items in ([1], [2, 3]):
        task.using(key="k", on_conflict="replace", append="value").enqueue(items)
    drain(app)
    assert task.ran == [[1, 2, 3]]


def test_remove_job(app, task):
    job = task.using(key="k").enqueue("a")
    assert (app.jobs.cancel(key="k"), job.info().state) == (1, "cancelled")


def test_a_named_queue_lets_later_jobs_pass_a_retry(app, task):
    app.enqueue_many(task.using(limits=[Limit("q", concurrency=1)]).bind(value) for value in ("fail", "a"))
    drain(app)
    assert task.ran == ["fail", "a"]


def test_forbidden_flags(app, task):
    app.enqueue_many(task.using(labels=["mail", flag]).bind(flag) for flag in ("slow", "quick"))
    drain(app, exclude_labels=["slow"])
    assert task.ran == ["quick"]


async def test_short(app, task):
    assert await while_one_runs(app, task, key="k", key_while="waiting") == ([True, False], ["hold", "a"])


async def test_singleton(app, task):
    limits = [Limit("k", concurrency=1)]
    assert await while_one_runs(app, task, limits=limits) == ([True, True], ["hold", "a", "b"])


def test_stately(app):
    @app.task(key="k", key_while="waiting")
    def stately(first: bool):
        if first:
            followers.extend(stately.enqueue(False) for _ in range(2))
            raise ValueError

    followers = []
    job = stately.enqueue(True)
    drain(app)
    assert [(each.created, each.info().state) for each in followers] == [
        (True, "completed"),
        (False, "completed"),
    ]
    assert job.info().reason == "superseded"


async def test_exclusive(app, task):
    assert await while_one_runs(app, task, key="k") == ([False, False], ["hold"])


def test_key_strict_fifo(app, task):
    in_line = task.using(limits=[Limit("k", ordered=True)], retry=Retry(attempts=1))
    head, *_ = (in_line.using(priority=n).enqueue(value) for n, value in enumerate(["fail", "a", "b"]))
    drain(app)
    assert task.ran == ["fail"]
    app.jobs.delete(ids=[head.id])
    drain(app)
    assert task.ran == ["fail", "a", "b"]


def test_throttle(app, task):
    for value in "abc":
        task.using(key="k", throttle=1000).enqueue(value)
        drain(app)
        advance_clock(app, 600)
    assert task.ran == ["a", "c"]


def test_debounce(app, task):
    for value in "abcd":
        task.using(key="k", debounce=1000, max_wait=1000).enqueue(value)
        advance_clock(app, 600)
        drain(app)
    assert task.ran == ["b", "d"]


async def test_group_concurrency(app, task):
    for group, n in (("free", 1), ("paid", 3)):
        app.enqueue_many([task.using(group=group, limits=[Limit(group, concurrency=n)]).bind("hold")] * 5)
    async with app.worker():
        await aeventually(lambda: app.jobs.count(state="blocked") == 6)
        running = Counter(job.group for job in app.jobs.list(state="running"))
        task.holding = False
    assert running == {"free": 1, "paid": 3}
