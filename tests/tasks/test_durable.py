"""Durable calls inside a task: steps, sleeps, signals and children."""

import asyncio
import contextlib
import sqlite3
import threading
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta

import psycopg
import pytest

import oarlock
from oarlock import ClaimLost, Fail, InvalidJob, JobFailed, JobNotFound, Limit, Retry, Workflow
from oarlock.store.fetching import maintenance
from tests.support.helpers import advance_clock, drain, sql

AT_ONCE = Retry(attempts=3, delay=0)


@dataclass
class Account:
    id: int
    opened: date


def connect(url):
    return (
        sqlite3.connect(url.removeprefix("sqlite:///")) if url.startswith("sqlite") else psycopg.connect(url)
    )


def test_a_saved_step_is_not_run_again_and_gives_the_same_value_each_time(app):
    calls, seen = [], []

    def create(n: int, *, day: int) -> Account:
        calls.append(n)
        return Account(n, date(2030, 1, day))

    @app.task(retry=AT_ONCE)
    def onboard():
        job = oarlock.current()
        seen.append(
            (job.step("create", create, 7, day=2), job.step("bare", lambda: (1, {2: date(2030, 1, 1)})))
        )
        if job.attempt < 3:
            raise ConnectionError

    job = onboard.enqueue()
    drain(app)
    assert (job.result(0), calls) == (None, [7])
    assert seen == [(Account(7, date(2030, 1, 2)), [1, {"2": "2030-01-01"}])] * 3


def test_an_async_task_uses_every_twin(app):
    calls = []

    async def fetch(n: int) -> int:
        calls.append(n)
        return n

    @app.task
    async def double(n: int) -> int:
        return 2 * n

    @app.task
    async def parent() -> list:
        job = oarlock.current()
        first = await job.astep("fetch", fetch, 1)
        second = await job.astep("plain", lambda: 2)
        await job.asleep("nap", 600)
        third = await job.await_for("go")
        return await job.agather([await job.aspawn(f"c{n}", double.bind(n)) for n in (first, second, third)])

    job = parent.enqueue()
    drain(app)
    advance_clock(app, 601)
    drain(app)
    assert asyncio.run(app.asignal(job.id, "go", 3))
    drain(app)
    assert (job.result(0), calls, job.info().attempts) == ([2, 4, 6], [1], 1)


def test_a_step_that_runs_beside_a_suspension_is_saved_first(app):
    calls = []

    async def slow():
        calls.append("slow")
        await asyncio.sleep(0.2)

    @app.task
    async def both():
        job = oarlock.current()
        await asyncio.gather(job.astep("slow", slow), job.await_for("go"))

    job = both.enqueue()
    drain(app)
    app.signal(job.id, "go")
    drain(app)
    assert (job.result(0), calls) == (None, ["slow"])


def test_a_sleeper_holds_no_slot_or_limit_and_wakes_no_earlier_than_its_time(app):
    @app.task(limits=[Limit("one", concurrency=1)], expires=60)
    def nap(until: datetime | None):
        oarlock.current().sleep("nap", until or timedelta(hours=1))

    jobs = [nap.enqueue(None), nap.enqueue(datetime.now(UTC) + timedelta(hours=1))]
    drain(app, concurrency=1)
    assert [(job.info().state, job.info().attempts) for job in jobs] == [("scheduled", 0)] * 2
    advance_clock(app, 1800)
    assert jobs[0].retry()
    drain(app)
    assert [job.info().state for job in jobs] == ["scheduled"] * 2
    advance_clock(app, 1860)
    drain(app)
    assert [job.info().state for job in jobs] == ["completed"] * 2


def test_signals_are_buffered_and_consumed_in_order(app):
    @app.task(group="g")
    def collect() -> list:
        return [oarlock.current().wait_for(f"vote-{n}", signal="vote") for n in range(3)]

    job = collect.enqueue()
    for vote in ("a", None):
        assert app.signal(job.id, "vote", vote)
    app.signal(job.id, "other", "x")
    drain(app)
    assert (job.info().state, job.info().blocked_on) == ("blocked", "signal:vote")
    app.signal(job.id, "vote", {"n": 3})
    drain(app)
    assert job.result(0) == ["a", None, {"n": 3}]
    assert not app.signal(job.id, "vote")
    with pytest.raises(JobNotFound):
        app.signal(job.id + 1, "vote")
    with pytest.raises(InvalidJob, match="signal 'vote'"):
        app.signal(job.id, "vote", object())


def test_a_signal_that_arrives_as_the_job_suspends_is_not_missed(app):
    @app.task
    def racer() -> int:
        job = oarlock.current()
        try:
            return job.wait_for("go")
        except BaseException:
            app.signal(job.id, "go", 1)
            app._database.run(maintenance.reconcile(0.0))  # while the job is still running
            raise

    job = racer.enqueue()
    drain(app)
    assert job.result(0) == 1


def test_a_signal_counts_only_if_its_transaction_commits(app, url):
    @app.task
    def waiter() -> str:
        return oarlock.current().wait_for("go")

    job = waiter.enqueue()
    with contextlib.closing(connect(url)) as connection:
        for value, end in (("undone", connection.rollback), ("kept", connection.commit)):
            app.signal(job.id, "go", value, tx=connection)
            end()
    drain(app)
    assert job.result(0) == "kept"


def test_a_wait_times_out_by_when_the_signal_was_sent_and_stays_timed_out(app):
    @app.task
    def approve() -> str:
        job = oarlock.current()
        try:
            verdict = job.wait_for("approved", timeout=600)
        except TimeoutError:
            verdict = "late"
        job.wait_for("done")
        return verdict

    in_time, late, never = jobs = [approve.enqueue() for _ in range(3)]
    drain(app)
    app.signal(in_time.id, "approved", "yes")
    advance_clock(app, 601)
    app.signal(late.id, "approved", "yes")
    drain(app)
    assert never.info().blocked_on == "signal:done"
    for job in jobs:
        app.signal(job.id, "approved", "again")
        app.signal(job.id, "done")
    drain(app)
    assert [job.result(0) for job in jobs] == ["yes", "late", "late"]


@pytest.mark.parametrize("handling", ["swallow", "wrap", "carry on"])
def test_code_that_catches_a_suspension_still_suspends(app, handling):
    effects = []

    @app.task
    def stubborn():
        job = oarlock.current()
        try:
            job.wait_for("go")
        except BaseException as error:
            if handling == "wrap":
                raise Fail("wrapped") from error
        if handling == "carry on":
            job.step("next", effects.append, 1)

    job = stubborn.enqueue()
    drain(app)
    assert (job.info().state, job.info().errors, effects) == ("blocked", [], [])


def test_children_are_spawned_once_and_gathered_in_order(app):
    runs = []

    @app.task(retention=0)
    def day(n: int) -> date:
        return date(2030, 1, n + 1)

    @app.task(retry=AT_ONCE)
    def parent() -> list[int]:
        job = oarlock.current()
        runs.append(job.attempt)
        children = [job.spawn(f"day-{n}", day.using(priority=n).bind(n)) for n in range(20)]
        if job.attempt == 1:
            raise ConnectionError
        return [each.day for each in job.gather(children)] + job.gather([])

    job = parent.using(tenant="acme").enqueue()
    drain(app, concurrency=1)
    assert job.result(0) == list(range(1, 21))
    assert len(runs) <= 3
    assert app.jobs.count(parent_id=job.id, tenant="acme") == app.jobs.count() - 1 == 20
    assert app.jobs.delete(ids=[job.id]) == 1
    app._database.run(maintenance.prune(0.0))
    for table in ("history", "checkpoint", "awaited"):
        assert sql(app, f"select 1 from {{{table}}}") == []


@pytest.mark.parametrize(
    ("ending", "error"), [("fail", "JobFailed"), ("cancel", "JobCancelled"), ("delete", "JobNotFound")]
)
def test_a_parent_is_woken_however_its_child_goes(app, ending, error):
    @app.task
    def child():
        oarlock.current().wait_for("go")
        raise Fail("no")

    @app.task
    def parent(lenient: bool) -> str:
        job = oarlock.current()
        [outcome] = job.gather([job.spawn("child", child.bind())], return_exceptions=lenient)
        return type(outcome).__name__

    strict, lenient = parent.enqueue(False), parent.enqueue(True)
    drain(app)
    assert strict.info().blocked_on == "children"
    for each in app.jobs.list(task=child.name):
        app.signal(each.id, "go") if ending == "fail" else getattr(app.jobs, ending)(ids=[each.id])
    drain(app)
    assert lenient.result(0) == error
    with pytest.raises(JobFailed, match=error):
        strict.result(0)


def test_a_parent_gathers_a_workflow_and_a_job_whose_key_was_taken(app):
    @app.task(key="only")
    def keyed() -> str:
        return oarlock.current().wait_for("go")

    @app.task
    def one() -> int:
        return 1

    flow = Workflow("inner")
    flow.add("one", one.bind())

    @app.task
    def parent() -> list:
        job = oarlock.current()
        return job.gather([job.spawn("flow", flow.bind()), job.spawn("keyed", keyed.bind())])

    holder, job = keyed.enqueue(), parent.enqueue()
    drain(app)
    app.signal(holder.id, "go", "held")
    drain(app)
    advance_clock(app, 5)
    drain(app)
    assert job.result(0) == [{"one": 1}, "held"]


def test_cancelling_a_parent_cancels_its_descendants(app):
    @app.task
    def node(depth: int):
        job = oarlock.current()
        job.gather([job.spawn(f"n{n}", node.bind(depth - 1)) for n in range(2 if depth else 0)])
        job.sleep("long", 3600)

    job = node.enqueue(2)
    drain(app)
    assert job.cancel()
    drain(app)
    assert (app.jobs.count(state="cancelled"), app.jobs.count(reason="parent_cancelled")) == (7, 6)


def test_a_step_in_a_transaction_has_its_effect_once(app, url):
    app.migrate()
    with contextlib.closing(connect(url)) as connection, connection:
        connection.execute("create table ledger (n integer)")

    @app.task(retry=AT_ONCE)
    def pay():
        job = oarlock.current()
        with contextlib.closing(connect(url)) as connection:

            def book():
                connection.execute("insert into ledger values (1)")

            job.step("book", book, tx=connection)
            connection.rollback()
            if job.attempt == 2:  # as after a serialization failure
                job.step("book", book, tx=connection)
                connection.commit()
        if job.attempt < 3:
            raise ConnectionError

    job = pay.enqueue()
    drain(app)
    assert (job.result(0), sql(app, "select n from ledger")) == (None, [(1,)])


def test_an_attempt_that_lost_its_job_saves_nothing(app):
    refusals = []

    @app.task
    def zombie(call: str):
        job = oarlock.current()
        if job._claim.number > 1:
            return
        sql(
            app, "update {job} set claim = claim + 1, lease = null, state = 'ready' where id = :id", id=job.id
        )
        arguments = {"step": [int], "sleep": [60], "wait_for": [], "spawn": [zombie.bind("step")]}[call]
        try:
            getattr(job, call)("name", *arguments)
        except ClaimLost:
            refusals.append(call)

    calls = ["sleep", "spawn", "step", "wait_for"]
    app.enqueue_many(map(zombie.bind, calls))
    drain(app)
    assert (sorted(refusals), app.jobs.count(), sql(app, "select 1 from {checkpoint}")) == (calls, 4, [])


def test_misuse_fails_the_job_at_once_and_says_why(app):
    async def coroutine():
        pass

    misuses = {
        "two durable calls are named 'a'": lambda job: [job.step("a", int) for _ in range(2)],
        "result of step 'a' cannot be stored": lambda job: job.step("a", object),
        "cannot make durable calls": lambda job: job.step("a", job.sleep, "b", 1),
        "function is async": lambda job: job.step("a", coroutine),
        "needs a function": lambda job: job.step("a", 5),
        "a step's name must be": lambda job: job.step("", int),
        "a sleep must be": lambda job: job.sleep("a", -1),
        "made by task.bind": lambda job: job.spawn("a", misuse),
        "list of other jobs": lambda job: job.gather([app.jobs.handle(job.id)]),
        "did not come in time": lambda job: job.wait_for("a", timeout=0),
    }

    @app.task
    def misuse(message: str):
        misuses[message](oarlock.current())

    @app.task
    async def blocking():
        oarlock.current().step("a", int)

    @app.batch(size=2, wait=0)
    def batched(items: list[int]):
        oarlock.current_batch()[0].sleep("a", 1)

    jobs = {message: misuse.enqueue(message) for message in misuses} | {"job.astep": blocking.enqueue()}
    jobs["batch task cannot wait"] = batched.enqueue(1)
    drain(app)
    for message, job in jobs.items():
        with pytest.raises(JobFailed, match=message):
            job.result(0)


def test_a_step_that_raised_may_be_tried_again_under_its_name(app):
    outcomes = iter([0, 1])

    @app.task
    def careful() -> float:
        while True:
            with contextlib.suppress(ZeroDivisionError):
                return oarlock.current().step("divide", lambda: 1 / next(outcomes))

    job = careful.enqueue()
    drain(app)
    assert job.result(0) == 1


def test_many_parents_and_children_across_two_workers_each_finish_once(app):
    finished = []

    @app.task
    async def leaf(n: int) -> int:
        return n

    @app.task
    async def parent(n: int):
        job = oarlock.current()
        children = [await job.aspawn(f"c{i}", leaf.bind(n + i)) for i in range(3)]
        finished.append(sum(await job.agather(children)))

    app.enqueue_many(map(parent.bind, range(60)))
    workers = [threading.Thread(target=drain, args=[app]) for _ in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert sorted(finished) == [3 * n + 3 for n in range(60)]
