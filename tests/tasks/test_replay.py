"""A replay takes the branches that the first run took, whatever failed and whatever has been deployed."""

import asyncio
import errno
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pydantic
import pytest

import oarlock
from oarlock import App, Fail, InvalidJob, JobFailed, Retry
from oarlock.tasks import steps
from tests.support.helpers import advance_clock, drain, drain_through_waits, sql

AT_ONCE = Retry(attempts=3, delay=0)


def failing_once(error, result="primary"):
    errors = [error]

    def function():
        if errors:
            raise errors.pop()
        return result

    return function


def approve(app, job):
    drain(app)
    assert app.signal(job.id, "approve")
    drain(app)
    return job.result(0)


def test_the_text_that_was_approved_is_the_one_published(app):
    primary, shown = failing_once(ConnectionError("down")), []

    @app.task
    def write():
        job = oarlock.current()
        try:
            text = job.step("primary", primary)
        except ConnectionError:
            text = job.step("backup", lambda: "backup")
        shown.append(text)
        job.wait_for("approve")
        return text

    job = write.enqueue()
    assert (approve(app, job), shown) == ("backup", ["backup"] * 2)
    assert [(each.name, each.kind) for each in job.checkpoints()] == [
        ("primary", "failed"),
        ("backup", "step"),
        ("approve", "signalled"),
    ]


async def plainly(job, primary):
    return await job.astep("primary", primary)


async def in_a_task(job, primary):
    return await asyncio.create_task(plainly(job, primary))


async def in_a_group(job, primary):
    async with asyncio.TaskGroup() as group:
        branch = group.create_task(plainly(job, primary))
    return branch.result()


async def as_a_value(job, primary):
    [outcome, _] = await asyncio.gather(
        plainly(job, primary), job.astep("other", int), return_exceptions=True
    )
    return None if isinstance(outcome, ConnectionError) else outcome


@pytest.mark.parametrize("call", [plainly, in_a_task, in_a_group, as_a_value])
def test_an_async_task_replays_a_failure_from_any_branch(app, call):
    primary = failing_once(ConnectionError("down"))

    @app.task
    async def write():
        job, text = oarlock.current(), None
        try:
            text = await call(job, primary)
        except* ConnectionError:
            pass
        await job.await_for("approve")
        return text or "backup"

    assert approve(app, write.enqueue()) == "backup"


def test_a_failure_in_a_thread_of_the_task_is_replayed(app):
    primary = failing_once(ConnectionError("down"))

    @app.task
    def write():
        job = oarlock.current()
        with ThreadPoolExecutor() as pool:
            has_failed = bool(pool.submit(job.step, "primary", primary).exception())
        job.wait_for("approve")
        return has_failed

    assert approve(app, write.enqueue()) is True


async def under_a_timeout(job, primary, started):
    try:
        async with asyncio.timeout(None) as deadline:
            started.add_done_callback(lambda _: deadline.reschedule(0))
            return await job.astep("primary", primary)
    except TimeoutError:
        return await job.astep("backup", lambda: "backup")


async def in_a_race(job, primary, started):
    async def backup():
        await started
        return "backup"

    racers = [asyncio.create_task(job.astep(f.__name__, f)) for f in (primary, backup)]
    [winner], losers = await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
    for loser in losers:
        loser.cancel()
    await asyncio.wait(racers)
    return winner.result()


@pytest.mark.parametrize(("call", "patience"), [(under_a_timeout, 0), (in_a_race, 3600)])
def test_a_step_that_its_task_cancelled_does_not_run_in_a_replay(app, monkeypatch, call, patience):
    monkeypatch.setattr(steps, "WAIT_FOR_CANCELLATION", patience)
    calls = []

    @app.task
    async def write():
        job, started = oarlock.current(), asyncio.get_running_loop().create_future()

        async def primary():
            calls.append("primary")
            if len(calls) == 1:
                started.set_result(None)
                await asyncio.Event().wait()
            return "primary"

        text = await call(job, primary, started)
        await job.await_for("approve")
        return text

    assert (approve(app, write.enqueue()), calls) == ("backup", ["primary"])


class Declined(Exception):
    def __init__(self, *, code, retry_after):
        super().__init__(f"declined with {code}")
        self.code, self.retry_after = code, retry_after


def caught(function):
    try:
        function()
    except Exception as error:
        return error
    raise AssertionError("it raised nothing")


def test_a_replayed_error_has_the_class_message_and_plain_attributes_of_the_first(sqlite_url):
    response = httpx.Response(429, request=httpx.Request("GET", "http://127.0.0.1/"))
    looks = [
        (Declined(code="stolen", retry_after=3), lambda e: (str(e), e.code, e.retry_after)),
        (OSError(errno.ENOENT, "gone", "a.txt"), lambda e: (str(e), e.errno, e.filename)),
        (KeyError("k"), lambda e: (str(e), e.args)),
        (Fail("no"), str),
        (caught(lambda: json.loads("{")), lambda e: (str(e), e.pos)),
        (caught(b"\xff".decode), str),
        (subprocess.CalledProcessError(2, ["ls"]), lambda e: (str(e), e.returncode)),
        (caught(response.raise_for_status), lambda e: (str(e), e.response.status_code)),
        (caught(lambda: pydantic.TypeAdapter(int).validate_python("x")), lambda e: None),
        (ExceptionGroup("both", [KeyError(1), OSError("x")]), lambda e: (str(e), repr(e.exceptions))),
    ]
    app, runs = App(sqlite_url), []

    @app.task
    def catching():
        job = oarlock.current()
        runs.append([])
        for n, (error, look) in enumerate(looks):
            try:
                job.step(f"step {n}", failing_once(error) if len(runs) == 1 else int)
            except type(error) as raised:
                runs[-1].append(look(raised))
        job.wait_for("approve")

    approve(app, catching.enqueue())
    assert runs == [[look(error) for error, look in looks]] * 2


def test_an_errors_class_is_never_imported(app, tmp_path, monkeypatch):
    (tmp_path / "not_loaded.py").write_text("class Gone(ConnectionError): ...")
    monkeypatch.syspath_prepend(tmp_path)
    primary, seen = failing_once(ConnectionResetError("down")), []

    @app.task
    def write():
        job = oarlock.current()
        try:
            job.step("primary", primary)
        except ConnectionError as error:
            seen.append((isinstance(error, ConnectionResetError), str(error)))
        job.wait_for("approve")

    job = write.enqueue()
    drain(app)
    sql(
        app,
        "update {checkpoint} set value = replace(value, :a, :b)",
        a="builtins:ConnectionResetError",
        b="not_loaded:Gone",
    )
    approve(app, job)
    assert (seen[0], seen[-1], "not_loaded" in sys.modules) == ((True, "down"), (False, "down"), False)


def test_a_refunded_order_fails_until_it_is_rerun_from_an_earlier_step(app):
    effects, publish = [], failing_once(ConnectionError("blip"))

    @app.task(retry=AT_ONCE)
    def order():
        job = oarlock.current()
        job.step("quote", effects.append, "quote")
        job.step("reserve", effects.append, "reserve")
        try:
            return job.step("publish", publish)
        except Exception:
            job.step("refund", effects.append, "refund")
            raise

    job = order.enqueue()
    for _ in range(2):
        drain(app)
        assert (job.info().state, job.info().attempts, effects) == (
            "failed",
            1,
            ["quote", "reserve", "refund"],
        )
        with pytest.raises(InvalidJob, match="no step named 'typo'"):
            job.retry(from_step="typo")
        assert job.retry()
    drain(app)
    assert asyncio.run(job.aretry(from_step="reserve"))
    assert [each.name for each in asyncio.run(job.acheckpoints())] == ["quote"]
    drain(app)
    assert (job.result(0), effects[3:]) == ("primary", ["reserve"])
    assert not job.retry(from_step="reserve")


@pytest.mark.parametrize("kind", [ConnectionError, Fail])
def test_a_failure_that_ends_the_attempt_is_retried_though_another_branch_went_on(app, kind):
    flaky = failing_once(kind("blip"))

    @app.task(retry=AT_ONCE)
    async def both():
        job = oarlock.current()
        failing = asyncio.create_task(job.astep("flaky", flaky))

        async def other():
            await asyncio.wait([failing])
            return await job.astep("other", int)

        return [await asyncio.create_task(other()), await failing]

    job = both.enqueue()
    drain(app)
    assert job.retry() == (kind is Fail)
    drain(app)
    assert (job.result(0), len(job.info().errors)) == ([0, "primary"], 1)


def test_each_failure_of_a_retry_loop_is_replayed_in_its_turn(app):
    errors, seen = [KeyError(2), OSError(1)], []

    def flaky():
        if errors:
            raise errors.pop()

    @app.task
    def loop():
        job = oarlock.current()
        seen.clear()
        for n in range(5):
            try:
                job.step("flaky", flaky)
                break
            except Exception as error:
                seen.append(type(error))
                job.sleep(f"pause {n}", 60)
        job.sleep("last", 60)
        return n

    assert (drain_through_waits(app, loop.enqueue()).result, seen) == (2, [OSError, KeyError])


def test_a_childs_failure_that_was_handled_stays_one_after_the_child_is_retried(app):
    child = app.task(name="child")(failing_once(Fail("no")))

    @app.task
    def parent():
        job = oarlock.current()
        try:
            [text] = job.gather([job.spawn("child", child.bind())])
        except JobFailed as error:
            text = error.reason
        job.wait_for("approve")
        return text

    job = parent.enqueue()
    drain(app)
    assert app.jobs.retry(parent_id=job.id) == 1
    assert (approve(app, job), app.jobs.count(state="completed")) == ("permanent", 2)


@pytest.mark.slow
@pytest.mark.parametrize("saved_by_schema_1", [False, True])
def test_patched_is_false_only_for_runs_that_were_past_it(app, saved_by_schema_1):
    deployed = []

    @app.task
    async def review():
        job = oarlock.current()
        await job.await_for("early")
        is_new = bool(deployed) and await job.apatched("moderation")
        verdict = await job.astep("moderate", lambda: "moderated") if is_new else None
        await job.astep("show", int)
        await job.asleep("nap", 60)
        return [verdict, bool(deployed) and await job.apatched("later")]

    before, past = review.enqueue(), review.enqueue()
    app.signal(past.id, "early")
    drain(app)
    if saved_by_schema_1:
        sql(app, "update {checkpoint} set position = null, saved_at = null")
    deployed.append(True)
    new = review.enqueue()
    for job in (before, new):
        app.signal(job.id, "early")
    results = [drain_through_waits(app, job).result for job in (before, past, new)]
    assert results == [["moderated", True], [None, True], ["moderated", True]]


def test_a_patch_that_was_saved_does_not_make_the_next_one_false(app):
    flaky = failing_once(OSError())

    @app.task
    def child(): ...

    @app.task(retry=Retry(delay=60))
    def parent():
        job = oarlock.current()
        job.gather([job.spawn("child", child.bind())])
        job.gather([finished])
        first = job.patched("first")
        job.step("flaky", flaky)
        return [first, job.patched("second")]

    finished, job = child.enqueue(), parent.enqueue()
    drain(app)
    advance_clock(app, 100)
    drain(app)
    assert job.result(0) == [True, True]


def test_a_step_whose_result_was_refused_is_not_run_again_once_the_task_has_gone_on(app):
    results = [object(), "primary"]

    @app.task
    def ask():
        job = oarlock.current()
        try:
            text = job.step("primary", results.pop, 0)
        except ValueError:
            text = job.step("backup", str, "backup")
        job.sleep("nap", 60)
        return text

    assert (drain_through_waits(app, ask.enqueue()).result, results) == ("backup", ["primary"])
