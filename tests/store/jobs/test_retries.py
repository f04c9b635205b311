"""Lists of delays, lines that go on past a failure, and jobs that are left for another version of a task."""

import asyncio
import dataclasses
from contextlib import closing
from datetime import timedelta

import pytest

from oarlock import App, Fail, InvalidJob, Limit, Retry
from oarlock.store.database.operation import now
from tests.support.helpers import advance_clock, aeventually, drain


def test_a_list_of_delays_is_followed_and_its_last_repeats(app):
    @app.task(retry=Retry(5, [300, timedelta(minutes=30), 36000], jitter=0))
    def fail():
        raise ValueError

    job, waits = fail.enqueue(), []
    for _ in range(4):
        drain(app)
        info = job.info()
        waits.append(round((info.run_at - info.errors[-1].at).total_seconds(), -1))
        advance_clock(app, waits[-1])
    drain(app)
    assert (waits, job.info().reason) == ([300, 1800, 36000, 36000], "exhausted")


@pytest.mark.parametrize(
    "options", [{"delay": []}, {"delay": [1, -1]}, {"delay": [1] * 101}, {"delay": [1], "backoff": "linear"}]
)
def test_a_bad_list_of_delays_is_refused(options):
    with pytest.raises(InvalidJob):
        Retry(**options)


@pytest.mark.parametrize(("on_failure", "expected"), [("hold", [1, 2, 2]), ("continue", [1, 2, 2, 3])])
def test_an_ordered_line_may_go_on_past_a_job_that_failed_for_good(app, on_failure, expected):
    ran = []

    @app.task(limits=[Limit("line", ordered=True, on_failure=on_failure)], retry=Retry(5, 0))
    def deliver(n):
        ran.append(n)
        if n == 2 and ran.count(2) < 3:
            raise ValueError if ran.count(2) == 1 else Fail

    app.enqueue_many(map(deliver.bind, [1, 2, 3]))
    drain(app)
    assert ran == expected
    app.jobs.retry(state="failed")
    drain(app)
    assert app.jobs.count(state="completed") == 3
    with pytest.raises(InvalidJob, match="not ordered"):
        Limit("line", concurrency=1, on_failure="continue")


@pytest.fixture
def old(app):
    @app.task(name="send")
    def send(to: str):
        return "old"

    return app


@pytest.fixture
def new(url):
    with closing(App(url)) as new:

        @new.task(name="send", queue="default")
        def send(to: str | list[str] = "", locale: str = "en"):
            return "new"

        yield new


def test_an_old_worker_leaves_a_job_with_a_new_argument_for_a_new_one(old, new):
    job = new.enqueue("send", {"to": "a", "locale": "fr"})
    for _ in range(3):
        drain(old)
        advance_clock(old, 20)
    info = job.info()
    assert (info.state, info.attempts, info.snoozes, len(info.errors)) == ("scheduled", 0, 0, 1)
    assert "no parameter 'locale'" in info.last_error
    drain(new)
    assert (job.result(0), job.info().attempts) == ("new", 1)


def test_it_is_left_only_for_the_deploy_window(old, new):
    job = new.enqueue("send", {"to": "a", "locale": "fr"})
    drain(old, deploy_window=600)
    advance_clock(old, 590)
    drain(old, deploy_window=600)
    assert job.info().run_at.timestamp() < old._database.run(now()) + 10
    advance_clock(old, 11)
    drain(old, deploy_window=600)
    assert job.info().reason == "invalid_arguments"


@pytest.mark.parametrize("args", [{"to": ["a", "b"]}, {}])
async def test_other_misfits_are_left_only_if_a_worker_has_another_version(old, new, args):
    alone = new.enqueue("send", args)
    await old.worker(drain=True).run()
    assert alone.info().reason == "invalid_arguments"
    async with new.worker(queues=["elsewhere"]):
        job = new.enqueue("send", args)
        async with old.worker():
            await aeventually(lambda: job.info().last_error)
    await asyncio.to_thread(advance_clock, old, 20)
    await new.worker(drain=True).run()
    assert job.result(0) == "new"


@pytest.mark.parametrize("delays", [[5], [5, 300], [5, 300, 1800]])
def test_a_list_of_delays_survives_being_stored_and_copied(app, delays):
    retry = Retry(delay=delays)
    assert (retry.delay, retry.later_delays[-1]) == (5, delays[-1])
    assert dataclasses.replace(retry, attempts=3) == Retry(3, delays)
    assert app.enqueue("any", retry=retry).info().retry == retry
