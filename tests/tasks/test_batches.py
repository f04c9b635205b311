"""Batch tasks: one call for many jobs, each settled alone."""

import asyncio
import threading
from dataclasses import dataclass
from datetime import date

import pytest

import oarlock
from oarlock import App, Fail, InvalidJob, JobCancelled, JobFailed, Limit, Retry, Snooze
from tests.support.helpers import aeventually, drain


@dataclass
class Visit:
    page: str
    day: date


def test_a_call_gets_up_to_size_items_decoded_and_each_job_its_result(app):
    calls = []

    @app.batch(size=4, wait=30)
    def count(visits: list[Visit]) -> list[date]:
        calls.append(([visit.page for visit in visits], [job.id for job in oarlock.current_batch()]))
        return [visit.day for visit in visits]

    jobs = app.enqueue_many(count.bind(Visit(str(n), date(2030, 1, n + 1))) for n in range(12))
    drain(app)
    assert [job.result(0).day for job in jobs] == list(range(1, 13))
    assert [len(pages) for pages, _ in calls] == [4, 4, 4]
    assert [i for _, ids in calls for i in ids] == [jobs[int(p)].id for pages, _ in calls for p in pages]
    with pytest.raises(InvalidJob):
        count.enqueue("no visit")


def test_each_job_is_settled_separately(app):
    @app.batch(size=4, wait=30, retry=Retry(delay=600))
    async def sort_out(numbers: list[int]) -> list[int | Exception]:
        return [[7, ValueError("again"), Fail("never"), Snooze(60)][n] for n in numbers]

    jobs = app.enqueue_many(sort_out.bind(n) for n in range(4))
    drain(app)
    assert [(info.state, info.attempts, info.last_error) for info in (job.info() for job in jobs)] == [
        ("completed", 1, None),
        ("scheduled", 1, "ValueError: again"),
        ("failed", 1, "Fail: never"),
        ("scheduled", 0, None),
    ]


@pytest.mark.parametrize(
    ("function", "complaint"),
    [(lambda items: next(iter([])), "StopIteration"), (lambda items: [1], "a list of 2 outcomes, not 1")],
)
def test_what_goes_wrong_with_the_call_fails_all_its_jobs(app, function, complaint):
    task = app.batch(size=2, wait=30, name="t", retry=Retry(attempts=1))(function)
    jobs = app.enqueue_many([task.bind(1), task.bind(2)])
    drain(app)
    for job in jobs:
        with pytest.raises(JobFailed, match=complaint):
            job.result(0)


def test_unfit_arguments_fail_one_job_and_limits_bound_the_batch(app):
    sizes = []

    @app.batch(size=10, wait=0.02, name="t", limits=[Limit("l", concurrency=3)])
    def note(numbers: list[int]) -> None:
        sizes.append(len(numbers))

    bad = App(app._database.url).enqueue("t", {"numbers": "x"})
    app.enqueue_many(note.bind(n) for n in range(9))
    drain(app)
    assert (bad.info().reason, sum(sizes), max(sizes)) == ("invalid_arguments", 9, 3)


async def test_cancelling_one_job_leaves_the_call_to_the_others(app):
    started, release = threading.Event(), threading.Event()

    @app.batch(size=2, wait=30)
    def hold(numbers: list[int]) -> list[int]:
        started.set()
        release.wait(30)
        return numbers

    first, second = app.enqueue_many([hold.bind(1), hold.bind(2)])
    async with app.worker():
        await aeventually(started.is_set)
        await first.acancel()
        release.set()
        assert await second.aresult(30) == 2
        with pytest.raises(JobCancelled):
            await first.aresult(30)


def test_a_call_that_times_out_is_stopped(app):
    @app.batch(size=2, wait=0, timeout=0.2, retry=Retry(attempts=1))
    async def hang(numbers: list[int]) -> None:
        await asyncio.Event().wait()

    jobs = app.enqueue_many([hang.bind(1), hang.bind(2)])
    drain(app)
    assert [job.info().errors[0].type for job in jobs] == ["TimeoutError"] * 2


async def test_a_stopping_worker_runs_what_it_has_gathered(app):
    task = app.batch(size=5, wait=3600, name="t")(lambda items: items)
    joined = []

    @app.middleware
    def note(job):
        joined.append(job.id)
        yield

    job = task.enqueue(1)
    async with app.worker():
        await aeventually(lambda: joined)
    assert job.result(0) == 1


@pytest.mark.slow
def test_a_job_that_kills_its_batch_is_found_and_the_rest_complete(project):
    project.write("""
        @app.batch(size=3, wait=0.3, name="t")
        def risky(numbers: list[int]) -> list[int]:
            if 1 in numbers:
                os._exit(9)
            return numbers
    """)
    jobs = project.app.enqueue_many(project.app.bind("t", {"numbers": n}) for n in range(3))
    project.worker()
    assert [jobs[0].result(90), jobs[2].result(90)] == [0, 2]
    with pytest.raises(JobFailed, match="crashed"):
        jobs[1].result(90)


def test_a_plain_call_is_a_batch_of_one_and_bad_declarations_are_refused():
    app = App()
    assert app.batch(size=2, name="t")(lambda items: [2 * item for item in items])(4) == 8
    for options in ({"size": 0}, {"executor": "process"}, {"wait": 5, "timeout": 5}):
        with pytest.raises(InvalidJob):
            app.batch(**{"size": 2, "name": "u"} | options)(lambda items: None)
    with pytest.raises(InvalidJob, match="one parameter"):
        app.batch(size=2)(lambda items, more: None)
