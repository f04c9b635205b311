"""Encryption at rest, and changing keys."""

import asyncio
from contextlib import ExitStack, closing

import pytest

import oarlock
from oarlock import App, ConfigurationError, Fail, InvalidJob, Limit, Retry, Rotation, Workflow
from oarlock.store.reports.doctor import examine_workers
from tests.support.helpers import advance_clock, aeventually, drain, dump, sql

OLD, NEW = "an-old-key-of-thirty-two-letters", "a-new-key-of-thirty-two-letters!"


@pytest.fixture
def make_app(url):
    def make(*keys, **options):
        app = stack.enter_context(closing(App(url, encryption_keys=keys, **options)))

        @app.task(name="echo")
        def echo(value):
            return value

        @app.task(name="fail", retry=Retry(2, 0), dead_letter="dead")
        def fail(value):
            raise ValueError(value)

        @app.task(name="durable", limits=[Limit("one", concurrency=1)])
        def durable(value):
            job = oarlock.current()
            stepped = job.step("step", lambda: f"{value} stepped")
            job.progress(f"{value} progress")
            job.stream.write(f"{value} streamed")
            [child] = job.gather([job.spawn("child", echo.bind(f"{value} child"))])
            return [stepped, child, job.wait_for("first"), job.wait_for("second")]

        @app.task(name="undone")
        def undone(value):
            oarlock.current().using(undo=lambda result: None).step("step", lambda: value)
            raise Fail(value)

        return app

    with ExitStack() as stack:
        yield make


def use_everything(app, value):
    tasks = app.tasks
    flow = Workflow("flow", context={"given": value})
    first = flow.add("first", tasks["echo"].bind([value]))
    flow.add("second", tasks["echo"].bind(first.result))
    members = app.job_sets.create(on_end=tasks["echo"].bind(value))
    tasks["echo"].using(job_set=members.id).enqueue(value)
    members.close()
    app.schedules.create("hourly", "@every 1h", tasks["echo"].bind(value))
    app.schedule("declared", "@every 1h", tasks["echo"].bind(value))
    appending = tasks["echo"].using(key="k", append="value", debounce=600)
    jobs = {
        "durable": tasks["durable"].enqueue(value),
        "failed": tasks["fail"].enqueue(value),
        "undone": tasks["undone"].enqueue(value),
        "flow": app.start(flow),
        "appended": [appending.enqueue([value]), appending.enqueue([2])][0],
        "edited": tasks["echo"].using(delay=600).enqueue(0),
        "large": tasks["echo"].enqueue(value * 5000),
    }
    app.jobs.update(ids=[jobs["edited"].id], args={"value": value})
    app.signal(jobs["durable"].id, "second", f"{value} second")
    drain(app)
    return jobs


def check_everything(app, jobs, value):
    jobs = {name: app.jobs.handle(job.id) for name, job in jobs.items()}
    assert jobs["durable"].info().progress == f"{value} progress"
    app.signal(jobs["durable"].id, "first", f"{value} first")
    advance_clock(app, 3601)
    drain(app)
    assert jobs["durable"].result(0) == [
        f"{value} {each}" for each in ("stepped", "child", "first", "second")
    ]
    assert list(jobs["durable"].stream(timeout=5)) == [f"{value} streamed"]
    assert [error.message for error in jobs["failed"].info().errors] == [value, value]
    assert jobs["flow"].result(0) == {"first": [value], "second": [value]}
    assert [jobs[name].result(0) for name in ("appended", "edited", "large")] == [
        [value, 2],
        value,
        value * 5000,
    ]
    schedule = app.schedules.get("hourly")
    assert schedule.args == {"value": value} == app.schedules.list()[-1].args
    assert [job.result for job in app.jobs.list(schedule=schedule.id)] == [value]
    assert [job.args for job in app.jobs.list(queue="dead")] == [{"value": value}]


@pytest.mark.slow
def test_no_plain_text_is_stored_and_all_of_it_reads_back(make_app):
    app = make_app(OLD, encrypt=True)
    jobs = use_everything(app, "t0psecret")
    assert "t0psecret" not in dump(app)
    check_everything(app, jobs, "t0psecret")
    assert "t0psecret" not in dump(app)
    app.tasks["echo"].using(encrypt=False).enqueue("t0psecret")
    assert "t0psecret" in dump(app)


@pytest.mark.slow
def test_after_a_rotation_the_old_key_can_be_dropped(make_app):
    jobs = use_everything(make_app(OLD, encrypt=True), "t0psecret")
    old_id, both = make_app(OLD)._keyring.current(), make_app(NEW, OLD)
    total = both.jobs.count()
    assert make_app(NEW).encryption.rotate() == Rotation(0, 0, total + 2)
    assert both.job(jobs["edited"].id).args == {"value": "t0psecret"}
    assert both.encryption.rotate() == Rotation(total, 2, 0)
    assert both.encryption.rotate() == Rotation(0, 0, 0)
    assert old_id not in dump(both)
    check_everything(make_app(NEW), jobs, "t0psecret")


APPENDING = {"key": "k", "append": "value", "on_conflict": "replace"}


def test_a_rotation_reaches_items_that_were_appended_under_the_old_key(make_app):
    job = make_app(OLD, encrypt=True).enqueue("echo", {"value": [1]}, **APPENDING)
    both, new = make_app(NEW, OLD, encrypt=True), make_app(NEW)
    both.enqueue("echo", {"value": [2]}, **APPENDING)
    assert (new.encryption.rotate(), both.encryption.rotate()) == (Rotation(0, 0, 1), Rotation(1, 0, 0))
    drain(new)
    assert new.job(job.id).result == [1, 2]


@pytest.mark.parametrize(
    ("first", "second"), [({}, {"encrypt": False}), ({"append": None}, {})], ids=["plain", "hidden list"]
)
def test_an_append_that_cannot_carry_encrypted_items_over_is_refused(make_app, first, second):
    app = make_app(OLD, encrypt=True)
    job = app.enqueue("echo", {"value": [1]}, **APPENDING | first)
    with pytest.raises(InvalidJob, match="would drop the items"):
        app.enqueue("echo", {"value": [2]}, **APPENDING | second)
    drain(app)
    assert job.result(0) == [1]


def test_encrypted_items_are_not_passed_to_a_successor_that_is_not(make_app):
    app, seen = make_app(OLD), []

    @app.task(retry=Retry(2, 0), **APPENDING)
    def collect(value: list[int]):
        if value == [1] and oarlock.current().attempt == 1:
            collect.using(encrypt=False).enqueue([2])
            raise ValueError
        seen.extend(value)

    collect.using(encrypt=True).enqueue([1])
    drain(app)
    assert seen == [1, 2]


async def test_a_worker_without_the_key_leaves_the_job_and_doctor_says_so(make_app):
    keyed, keyless = make_app(OLD), make_app(NEW)
    secret = keyed.tasks["echo"].using(encrypt=True).enqueue("secret")
    plain = keyed.tasks["echo"].enqueue("plain")
    await keyless.worker(drain=True).run()
    assert (plain.result(0), secret.info().state, secret.info().attempts) == ("plain", "ready", 0)
    assert keyless.job(secret.id).args == {"$encrypted": "[encrypted]"}
    async with keyless.worker():
        [finding] = await keyless._database.arun(examine_workers())
        assert f"has the key {keyed._keyring.current()}" in finding.message
        async with keyed.worker():
            assert await secret.aresult(30) == "secret"
    with pytest.raises(ConfigurationError, match="not among this app's keys"):
        await keyless.jobs.handle(secret.id).aresult(0)


async def test_a_running_job_is_left_for_the_next_rotation(make_app):
    app, release = make_app(OLD, encrypt=True), asyncio.Event()
    job = app.task(name="hold")(release.wait).enqueue()
    async with app.worker():
        await aeventually(lambda: job.info().state == "running")
        assert await make_app(NEW, OLD).encryption.arotate() == Rotation(0, 0, 1)
        release.set()
        await job.aresult(30)
    assert make_app(NEW, OLD).encryption.rotate() == Rotation(1, 0, 0)


def test_altered_data_fails_only_its_own_job(make_app):
    app = make_app(OLD, encrypt=True)
    bad, good = app.enqueue_many([app.tasks["echo"].bind(1)] * 2)
    sql(
        app,
        "update {job} set args = substr(args, 1, 31) || 'AAAA' || substr(args, 32) where id = :id",
        id=bad.id,
    )
    drain(app)
    assert (good.result(0), bad.info().reason) == (1, "invalid_arguments")
    assert "has been altered" in bad.info().last_error


def test_encrypting_with_no_key_or_a_short_one_is_refused(make_app):
    for make in lambda: make_app(encrypt=True), lambda: make_app("short"):
        with pytest.raises(ConfigurationError):
            make()
    with pytest.raises(ConfigurationError, match="needs a key"):
        make_app().enqueue("echo", {"value": 1}, encrypt=True)


def test_the_children_of_an_encrypted_job_are_encrypted_unless_they_say_otherwise(make_app):
    app = make_app(OLD)
    echo = app.tasks["echo"]

    @app.task(encrypt=True)
    def parent(value):
        job, flow = oarlock.current(), Workflow("flow")
        flow.add("step", echo.bind(value))
        calls = [echo.bind(value), flow.bind(), echo.using(encrypt=False).bind("readable")]
        return job.gather([job.spawn(str(n), call) for n, call in enumerate(calls)])

    job = parent.enqueue("t0psecret")
    drain(app)
    assert job.result(0) == ["t0psecret", {"step": "t0psecret"}, "readable"]
    assert ("t0psecret" in dump(app), "readable" in dump(app)) == (False, True)
