"""A step's own retry policy, timeout and limits."""

import asyncio
import signal
import subprocess
import threading
from contextlib import closing, suppress

import pytest

import oarlock
from oarlock import Fail, JobFailed, Limit, Retry, RetryIn, Snooze
from oarlock.store.flow.limits import miscounts
from tests.support.helpers import advance_clock, aeventually, drain, drain_through_waits

both_kinds = pytest.mark.parametrize("is_async", [False, True], ids=["def", "async"])


def task_of_one_step(app, is_async, function, **options):
    def sync_task():
        return oarlock.current().using(**options).step("only", function)

    async def async_task():
        return await oarlock.current().using(**options).astep("only", function)

    return app.task(name="one", retry=Retry(attempts=5, delay=0))(async_task if is_async else sync_task)


def raising(*errors):
    def function():
        function.calls += 1
        if function.calls <= len(errors):
            raise errors[function.calls - 1]
        return "done"

    function.calls = 0
    return function


@both_kinds
def test_a_long_backoff_suspends_the_job_and_spends_none_of_its_attempts(app, is_async):
    flaky = raising(OSError("one"), RetryIn(7200))
    job = task_of_one_step(app, is_async, flaky, retry=Retry(attempts=3, delay=600)).enqueue()
    drain(app)
    [saved], info = job.checkpoints(), job.info()
    assert (info.state, info.attempts, info.last_error) == ("scheduled", 0, "OSError: one")
    assert (saved.kind, saved.value["attempts"]) == ("retrying", 1)
    for seconds, calls in [(500, 1), (200, 2), (7000, 2), (300, 3)]:
        advance_clock(app, seconds)
        drain(app)
        assert flaky.calls == calls
    assert (job.result(0), job.info().attempts, len(job.info().errors)) == ("done", 1, 2)


@both_kinds
@pytest.mark.parametrize("delay", [0, 600])
def test_a_step_out_of_tries_fails_its_job_and_a_retry_gives_it_new_ones(app, is_async, delay):
    flaky = raising(*[OSError("down")] * 3)
    job = task_of_one_step(app, is_async, flaky, retry=Retry(attempts=2, delay=delay)).enqueue()
    info = drain_through_waits(app, job)
    assert (info.state, info.last_error, flaky.calls) == ("failed", "OSError: down", 2)
    assert job.retry()
    assert (drain_through_waits(app, job).result, flaky.calls) == ("done", 4)


@pytest.mark.parametrize("final", [Fail("no"), KeyError("no")])
def test_fail_and_retry_on_stop_a_steps_retries(app, final):
    flaky = raising(OSError(), final)
    job = task_of_one_step(app, False, flaky, retry=Retry(delay=0), retry_on=(OSError, Fail)).enqueue()
    drain(app)
    assert (job.info().state, flaky.calls) == ("failed", 2)


@pytest.mark.parametrize(("is_async", "awaits"), [(False, False), (True, False), (True, True)])
def test_a_step_that_hangs_times_out_and_is_tried_again(app, is_async, awaits):
    released = threading.Event()

    async def hang():
        await asyncio.Event().wait()

    options = {"timeout": 0.02, "retry": Retry(attempts=2, delay=600)}
    job = task_of_one_step(app, is_async, hang if awaits else released.wait, **options).enqueue()
    info = drain_through_waits(app, job)
    released.set()
    assert [f"{e.type}: {e.message}" for e in info.errors] == ["TimeoutError: the step exceeded 0.02 s"] * 2


def test_a_full_limit_holds_no_slot_and_is_freed_when_the_step_ends(app):
    inside, after, leave, finish = [], [], asyncio.Event(), asyncio.Event()

    async def call(n):
        inside.append(n)
        await leave.wait()

    @app.task
    async def work(n: int):
        await oarlock.current().using(limits=[Limit("api", concurrency=1)]).astep("call", call, n)
        after.append(n)
        await finish.wait()

    @app.task
    def bystander(): ...

    async def main():
        jobs = [work.enqueue(n) for n in range(2)]
        async with app.worker(concurrency=2):
            await aeventually(lambda: inside and app.jobs.count(state="blocked") == 1)
            await bystander.enqueue().aresult(30)
            assert len(inside) == 1
            leave.set()
            await aeventually(lambda: len(after) == 2)  # both are running, so the first gave the limit up
            assert [job.info().limits for job in jobs] == [[], []]
            finish.set()
            for job in jobs:
                await job.aresult(30)
        assert [job.info().attempts for job in jobs] == [1, 1]

    asyncio.run(main())
    assert not any(limit.running for limit in app.limits.list())


@both_kinds
def test_each_try_of_a_step_takes_from_its_rate(app, is_async):
    flaky = raising(OSError(), OSError())
    limits = [Limit("api", rate=1, per=1000)]
    job = task_of_one_step(app, is_async, flaky, limits=limits, retry=Retry(delay=0)).enqueue()
    for calls in (1, 2, 3):
        drain(app)
        assert flaky.calls == calls
        advance_clock(app, 1100)
    assert job.result(0) == "done"


def test_steps_that_run_at_once_each_get_their_limit(app):
    @app.task(limits=[Limit("own", concurrency=1)])
    async def fan():
        job = oarlock.current()
        calls = [job.using(limits=[Limit(name, concurrency=1)]).astep(name, held) for name in "abc"]
        return await asyncio.gather(*calls)

    async def held():
        return sorted(limit.name for limit in (await app.ajob(oarlock.current().id)).limits)

    job = fan.enqueue()
    drain(app)
    assert job.result(0) == [["a", "own"], ["b", "own"], ["c", "own"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"retries": 3}, "an option of a step"),
        ({"retry": 3}, "a Retry"),
        ({"timeout": -1}, "timeout"),
        ({"undo": "refund"}, "a function"),
        ({"undo": lambda: None}, "takes the step's result"),
        ({"undo": asyncio.sleep}, "is async"),
        ({"retry_on": OSError}, "without retry"),
        ({"limits": [Limit("line", ordered=True)]}, "ordered"),
        ({"limits": [Limit("tpm", rate=9, cost="{tokens}")]}, "give a number"),
    ],
)
def test_a_wrong_option_fails_the_job_at_once(sqlite_url, options, message):
    with closing(oarlock.App(sqlite_url)) as app:
        job = task_of_one_step(app, False, int, **options).enqueue()
        drain(app)
        with pytest.raises(JobFailed, match=message):
            job.result(0)
        assert job.info().attempts == 1


@both_kinds
def test_middleware_sees_a_suspension_as_a_normal_exit(app, is_async):
    exits = []

    @app.middleware
    def watch(job):
        yield
        exits.append("normal")
        if len(exits) == 1:
            raise OSError("the commit failed")

    job = task_of_one_step(app, is_async, int, limits=[Limit("api", concurrency=1)]).enqueue()
    drain(app)
    assert (job.result(0), len(exits), job.info().errors[0].message) == (0, 3, "the commit failed")


def call_api(app, call, *, cost=1, own=None, **options):
    limits = [Limit("api", concurrency=100, rate=100, per=1000, cost=cost)]

    @app.task(name="caller", limits=own and [Limit("api", concurrency=100, rate=100, per=1000, cost=own)])
    def caller():
        oarlock.current().using(limits=limits, **options).step("call", call)

    return caller


@pytest.mark.parametrize(("own", "used", "started"), [(None, None, 1), (None, 10, 5), (1, None, 1)])
def test_a_step_is_counted_at_its_cost_or_what_it_reports(app, own, used, started):
    def call():
        if used:
            oarlock.current().report_cost("api", used)

    caller = call_api(app, call, cost=60, own=own)
    for _ in range(6):
        caller.enqueue()
        drain(app)
    assert app.jobs.count(state="completed") == started
    assert app._database.run(miscounts()) == {}


@pytest.mark.parametrize("retry", [None, Retry(attempts=3)])
@pytest.mark.parametrize("refusal", [Snooze, RetryIn])
def test_a_refusal_in_a_step_holds_back_the_same_step_of_other_jobs(app, retry, refusal):
    call = raising(refusal(600, limit="api"))
    jobs = app.enqueue_many([call_api(app, call, retry=retry).bind()])
    drain(app)
    jobs += app.enqueue_many([app.tasks["caller"].bind()] * 2)
    drain(app)
    assert call.calls == 1
    advance_clock(app, 601)
    drain(app)
    assert [job.info().state for job in jobs] == ["completed"] * 3


def test_a_steps_last_try_pauses_and_frees_its_limit_though_the_task_falls_back(app):
    call = raising(RetryIn(600, limit="api"))

    @app.task
    def ask():
        job = oarlock.current()
        try:
            job.using(retry=Retry(attempts=1), limits=[Limit("api", concurrency=1)]).step("primary", call)
        except RetryIn:
            return job.step("backup", lambda: len(app.job(job.id).limits))

    jobs = app.enqueue_many([ask.bind()] * 2)
    drain(app)
    assert (call.calls, sorted(job.info().state for job in jobs)) == (1, ["blocked", "completed"])
    assert [job.result for job in app.jobs.list(state="completed")] == [0]


@pytest.mark.parametrize("refusal", [Snooze, RetryIn])
def test_a_replayed_refusal_fails_the_job_and_pauses_nothing(app, refusal):
    @app.task
    def ask():
        try:
            oarlock.current().step("call", raising(refusal(9000, queue=True)))
        except refusal:
            oarlock.current().sleep("nap", 60)
            raise

    assert drain_through_waits(app, ask.enqueue()).last_error.startswith(refusal.__name__)
    assert not any(queue.paused for queue in app.queues.list())


@pytest.mark.parametrize(
    ("error", "state", "attempts"),
    [(Fail(), "failed", 1), (Snooze(600), "scheduled", 0), (RetryIn(600), "scheduled", 0)],
)
def test_an_exception_group_steers_a_step_as_its_contents_would(app, error, state, attempts):
    call = raising(ExceptionGroup("group", [error]))
    job = task_of_one_step(app, True, call, retry=Retry(delay=0), retry_on=OSError).enqueue()
    drain(app)
    assert (job.info().state, job.info().attempts, call.calls) == (state, attempts, 1)


def test_the_traceback_of_a_try_begins_in_the_steps_function(app):
    job = task_of_one_step(app, False, raising(OSError()), retry=Retry(delay=600)).enqueue()
    drain(app)
    assert job.info().errors[0].traceback.count("File ") == 1


@both_kinds
def test_a_step_that_timed_out_loses_its_programs_and_can_write_no_more(app, is_async):
    seen = []

    def hang():
        with subprocess.Popen(["sleep", "1000"]) as program:
            seen.append((program.wait(), oarlock.current().cancelled))
        try:
            oarlock.current().stream.write("late")
        except TimeoutError:
            seen.append("refused")

    @app.middleware
    async def outlast_the_step(job):
        with suppress(TimeoutError):
            yield
        await aeventually(lambda: "refused" in seen)

    job = task_of_one_step(app, is_async, hang, timeout=0.05).enqueue()
    drain(app)
    assert (seen, list(job.stream())) == ([(-signal.SIGKILL, True), "refused"], [])
