"""A job's life, from enqueue to each of its endings."""

import asyncio
import threading
import time
from datetime import UTC, datetime, timedelta

import pytest

import oarlock
from oarlock import Fail, JobCancelled, JobFailed, JobNotFound, Limit, Retry, Snooze
from oarlock.store.flow import limits
from tests.support.helpers import advance_clock, aeventually, drain, eventually, sql


def test_sync_and_async_tasks_give_their_results(app):
    @app.task
    def add(a: int, b: int = 1) -> int:
        return a + b

    @app.task
    async def shout(text: str) -> str:
        return text.upper()

    first, second = add.enqueue(2), shout.enqueue(text="hi")
    assert (first.info().state, first.info().args) == ("ready", {"a": 2})
    drain(app)
    assert (first.result(), second.result()) == (3, "HI")
    info = app.job(first.id)
    assert (info.state, info.attempts, info.result, info.errors) == ("completed", 1, 3, [])
    assert info.created_at <= info.started_at <= info.finished_at
    assert add(2, 3) == 5


@pytest.mark.slow
def test_a_bulk_enqueue_keeps_its_order_and_runs_each_job_once(app):
    ran = []

    @app.task
    async def keep(n: int) -> int:
        ran.append(n)
        return n

    jobs = app.enqueue_many(keep.using(priority=n % 2).bind(n) for n in range(12_000))
    assert [job.id for job in jobs] == sorted({job.id for job in jobs})
    drain(app)
    assert sorted(ran) == list(range(12_000))
    assert [jobs[n].result() for n in (0, 7, 11_999)] == [0, 7, 11_999]
    assert app.enqueue_many([]) == []


def test_priority_then_due_time_decide_the_order_across_tasks_and_queues(app):
    ran = []

    @app.task
    def one(n: int):
        ran.append(n)

    @app.task(queue="other")
    async def two(n: int):
        ran.append(n)

    priorities = [0, 5, -3, 5, 0, 2**31 - 1, -(2**31), *range(10, 30)]
    for n, priority in enumerate(priorities):
        (two if n % 3 == 0 else one).using(priority=priority).enqueue(n)
    drain(app, concurrency=1)
    assert ran == sorted(range(len(priorities)), key=lambda n: -priorities[n])


def test_a_delayed_job_waits_for_the_database_clock(app):
    task = app.task(name="t")(lambda: None)
    delayed = task.using(delay=timedelta(hours=1)).enqueue()
    timed = task.using(run_at=datetime.now(UTC) + timedelta(hours=2)).enqueue()
    drain(app)
    assert [delayed.info().state, timed.info().state] == ["scheduled", "scheduled"]
    advance_clock(app, 3601)
    drain(app)
    assert [delayed.info().state, timed.info().state] == ["completed", "scheduled"]


def test_retries_follow_the_policy_and_keep_every_error(app):
    @app.task(retry=Retry(attempts=3, delay=100, jitter=0))
    def flaky():
        raise ValueError(f"try {oarlock.current().attempt}")

    job = flaky.enqueue()
    for delay in (100, 200):
        drain(app)
        info = job.info()
        assert info.state == "scheduled"
        assert (info.run_at - info.errors[-1].at).total_seconds() == pytest.approx(delay, abs=2)
        advance_clock(app, delay + 1)
    drain(app)
    with pytest.raises(JobFailed, match=r"exhausted.*ValueError: try 3"):
        job.result()
    errors = job.info().errors
    assert [(error.attempt, error.message) for error in errors] == [(1, "try 1"), (2, "try 2"), (3, "try 3")]
    assert "in flaky" in errors[0].traceback


@pytest.mark.parametrize("rule", [ConnectionError, (KeyError, ConnectionError), lambda e: "again" in str(e)])
def test_retry_on_decides_which_exceptions_retry(app, rule):
    @app.task(retry_on=rule)
    def call(passing: bool):
        raise ConnectionError("again") if passing else ValueError("no")

    passing, lasting = call.enqueue(True), call.enqueue(False)
    drain(app)
    assert passing.info().state == "scheduled"
    assert (lasting.info().state, lasting.info().reason) == ("failed", "permanent")


def test_a_failed_job_can_be_retried_in_place(app):
    outcomes = [Fail("card declined"), "paid"]

    @app.task
    def charge() -> str:
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    job = charge.enqueue()
    drain(app)
    with pytest.raises(JobFailed, match="card declined"):
        job.result()
    assert job.retry()
    assert not job.retry()
    drain(app)
    assert job.result() == "paid"
    assert (job.info().attempts, len(job.info().errors)) == (1, 1)


def test_a_snooze_spends_no_attempt(app):
    attempts = []

    @app.task(retry=Retry(attempts=1))
    def poll():
        attempts.append(oarlock.current().attempt)
        if len(attempts) < 3:
            raise Snooze(60)

    job = poll.enqueue()
    for _ in range(3):
        drain(app)
        advance_clock(app, 61)
    assert (attempts, job.info().state, job.info().errors) == ([1, 1, 1], "completed", [])


async def test_an_expired_job_fails_without_running(app):
    ran = []
    task = app.task(name="t", expires=10)(lambda: ran.append(1))
    known, unknown = await task.aenqueue(), await app.aenqueue("nobody.knows", expires=10)
    advance_clock(app, 11)
    async with app.worker():
        for job in (known, unknown):
            with pytest.raises(JobFailed, match="expired"):
                await job.aresult(20)
    assert ran == []
    assert (await known.ainfo()).attempts == 0


def test_a_timeout_fails_the_attempt_of_a_coroutine_or_a_thread(app):
    @app.task(timeout=0.2, retry=Retry(attempts=1))
    async def on_loop():
        await asyncio.sleep(60)

    @app.task(timeout=0.2, retry=Retry(attempts=1))
    def on_thread():
        eventually(lambda: oarlock.current().cancelled)

    jobs = [on_loop.enqueue(), on_thread.enqueue()]
    drain(app)
    assert [job.info().last_error for job in jobs] == ["TimeoutError: the attempt exceeded 0.2 s"] * 2
    assert "in on_loop" in jobs[0].info().errors[0].traceback


def test_a_waiting_job_is_cancelled_at_once(app):
    job = app.enqueue("t", delay=60)
    assert job.cancel()
    assert not job.cancel()
    with pytest.raises(JobCancelled):
        job.result()
    with pytest.raises(JobNotFound):
        app.jobs.handle(job.id + 1).cancel()


async def test_cancelling_stops_a_coroutine(app):
    started = asyncio.Event()

    @app.task
    async def forever():
        started.set()
        await asyncio.Event().wait()

    async with app.worker():
        job = await forever.aenqueue()
        await started.wait()
        assert await job.acancel()
        with pytest.raises(JobCancelled):
            await job.aresult(20)


async def test_a_cancelled_thread_keeps_its_claim_until_it_returns(app):
    told, leave = threading.Event(), threading.Event()

    @app.task
    def stubborn():
        eventually(lambda: oarlock.current().cancelled)
        told.set()
        leave.wait(30)

    async with app.worker():
        job = await stubborn.aenqueue()
        await aeventually(lambda: job.info().state == "running")
        await job.acancel()
        await aeventually(told.is_set)
        assert (job.info().state, job.info().cancelling) == ("running", True)
        leave.set()
        with pytest.raises(JobCancelled):
            await job.aresult(20)


def test_progress_is_visible_while_the_job_runs(app):
    seen = []

    @app.task
    async def work():
        job = oarlock.current()
        await job.aprogress(0.5)
        seen.append((await app.ajob(job.id)).progress)
        await asyncio.to_thread(job.progress, done=3, total=4)

    job = work.enqueue()
    drain(app)
    assert (seen, job.info().progress) == ([0.5], {"done": 3, "total": 4})


async def test_waiting_for_a_result_times_out_or_is_woken(app):
    task = app.task(name="t")(lambda: 7)
    job = await task.aenqueue()
    with pytest.raises(TimeoutError, match=f"job {job.id}"):
        await job.aresult(0.05)
    with pytest.raises(TimeoutError):
        job.result(timeout=0)
    waiters = asyncio.gather(asyncio.to_thread(job.result, 20), *(job.aresult(20) for _ in range(50)))
    async with app.worker():
        assert await waiters == [7] * 51


async def test_retention_prunes_finished_jobs_but_keeps_failed_ones(app):
    @app.task(retry=Retry(attempts=2, delay=0))
    def work(failures: int):
        oarlock.current().progress(1)
        if oarlock.current().attempt <= failures:
            raise ValueError

    unkept, brief = work.using(retention=0).enqueue(0), work.using(retention=60).enqueue(1)
    usual, failed = work.enqueue(0), work.using(retention=0).enqueue(2)
    await app.worker(drain=True).run()
    with pytest.raises(JobNotFound):
        unkept.info()
    for seconds, gone, left in [(61, brief, 2), (7 * 86400, usual, 1)]:
        advance_clock(app, seconds)
        async with app.worker():
            await aeventually(lambda gone=gone: not app.jobs.count(ids=[gone.id]))
        assert app.jobs.count() == left
    assert sql(app, "select job_id from {job_error} union select job_id from {job_progress}") == [
        (failed.id,)
    ]


def test_ids_are_never_used_again(app):
    first = app.enqueue("t")
    assert app.jobs.delete(ids=[first.id]) == 1
    assert app.enqueue("t").id > first.id


def test_an_alias_runs_jobs_stored_under_the_old_name(app):
    old = app.enqueue("old.name", {"n": 2})
    app.task(name="new.name", aliases=["old.name"])(lambda n: n * 2)
    drain(app)
    assert old.result() == 4


def test_a_worker_leaves_other_queues_and_unknown_tasks_alone(app):
    task = app.task(name="t")(lambda: None)
    mine, other = task.using(queue="a").enqueue(), task.using(queue="b").enqueue()
    unknown = app.enqueue("unknown", queue="a")
    drain(app, queues=["a"])
    assert [job.info().state for job in (mine, other, unknown)] == ["completed", "ready", "ready"]
    assert [(queue.name, queue.unserved_tasks) for queue in app.queues.list()] == [
        ("a", ["unknown"]),
        ("b", ["t"]),
    ]


def test_limits_keys_and_groups_work_together(app):
    running, peak = [], []

    @app.task(limits=[Limit("user:{user}", concurrency=1), Limit("all", rate=20, per=0.1)], group="g{user}")
    def work(user: int, n: int):
        running.append(user)
        peak.append(running.count(user))
        time.sleep(0.002)
        running.remove(user)

    jobs = app.enqueue_many(work.using(key=f"{n % 50}").bind(n % 5, n) for n in range(60))
    assert [job.created for job in jobs] == [True] * 50 + [False] * 10
    drain(app)
    assert (app.jobs.count(state="completed"), max(peak)) == (50, 1)
    advance_clock(app, 60)  # a rate is remembered until its window has passed
    app._database.run(limits.forget_idle())
    assert sql(app, "select key from {job_key} union all select id from {limiter}") == []
