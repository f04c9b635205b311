"""Pausing a limit, a queue or a tenant: by an operator, and by a task as it snoozes."""

import asyncio
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

import oarlock
from oarlock import InvalidJob, Limit, Retry, RetryIn, Snooze
from oarlock.store.flow import pauses
from tests.support.helpers import advance_clock, aeventually, drain, sql

ENDPOINT = [Limit("endpoint", concurrency=1)]


@pytest.fixture
def note(app):
    @app.task(name="note")
    async def note(value):
        note.ran.append(value)

    note.ran = []
    return note


def seconds_until(moment):
    return (moment - datetime.now(UTC)).total_seconds()


PAUSES = {
    "limit": lambda app, **end: app.limits.pause("endpoint", tenant="acme", **end),
    "queue": lambda app, **end: app.queues.pause("hooks", **end),
    "tenant in queue": lambda app, **end: app.queues.pause("hooks", "acme", **end),
    "tenant": lambda app, **end: app.tenants.pause("acme", **end),
}


@pytest.mark.parametrize("pause", PAUSES.values(), ids=PAUSES)
def test_a_timed_pause_holds_its_jobs_says_until_when_and_ends_by_itself(app, note, pause):
    held = note.using(queue="hooks", tenant="acme", limits=ENDPOINT).enqueue("held")
    free = note.using(tenant="other", limits=ENDPOINT).enqueue("free")
    assert pause(app, duration=600)
    assert free.info().blocked_until is None
    drain(app)
    assert note.ran == ["free"]
    assert 500 < seconds_until(held.info().blocked_until) <= 600
    advance_clock(app, 601)
    assert held.info().blocked_until is None
    drain(app)
    assert note.ran == ["free", "held"]
    assert sql(app, "select * from {pause}") == app.queues.pauses() == []


def test_a_tenant_is_paused_in_every_queue_with_plain_jobs_too(app, note):
    for queue in "ab":
        for tenant in "acme", "other", None:
            note.using(queue=queue, tenant=tenant).enqueue(tenant)
    assert [app.tenants.pause("acme") for _ in range(2)] == [True, False]
    drain(app)
    assert Counter(note.ran) == {"other": 2, None: 2}
    assert [(each.name, each.paused_tenants) for each in app.queues.list()] == [
        ("a", ["acme"]),
        ("b", ["acme"]),
    ]
    assert app.jobs.list(tenant="acme")[0].blocked_until is None
    assert [app.tenants.resume("acme") for _ in range(2)] == [True, False]
    drain(app)
    assert note.ran.count("acme") == 2


def test_a_limit_is_paused_for_good_until_it_is_resumed_and_keeps_its_override(app, note):
    job = note.using(limits=ENDPOINT).enqueue(1)
    app.limits.set("endpoint", concurrency=3)
    app.limits.pause("endpoint")
    drain(app)
    advance_clock(app, 86400)
    drain(app)
    assert (job.info().blocked_on, job.info().blocked_until) == ("limit:endpoint", None)
    [limit] = app.limits.list()
    assert (limit.paused, limit.paused_until, limit.blocked, limit.concurrency) == (True, None, 1, 3)
    assert [app.limits.resume("endpoint") for _ in range(2)] == [True, False]
    drain(app)
    assert note.ran == [1]
    assert [(each.paused, each.concurrency) for each in app.limits.list()] == [(False, 3)]


@pytest.mark.parametrize(
    "bound", [{"concurrency": 1}, {"rate": 1000}, {"ordered": True}, {"concurrency": 9, "cost": 2}]
)
@pytest.mark.parametrize("error", [Snooze, RetryIn])
def test_one_refusal_backs_off_the_whole_endpoint_and_no_other(app, bound, error):
    calls = []

    @app.task(limits=[Limit("endpoint:{endpoint}", **bound)], tenant="acme")
    async def deliver(endpoint):
        calls.append(endpoint)
        if endpoint == "busy" and calls.count("busy") == 1:
            raise error(60, limit="endpoint:busy")

    app.enqueue_many([deliver.bind("idle")] * 50)  # so that the worker claims ahead
    jobs = app.enqueue_many(deliver.bind(endpoint) for _ in range(20) for endpoint in ("busy", "idle"))
    drain(app, concurrency=1)
    assert Counter(calls) == {"busy": 1, "idle": 70}
    first, last = jobs[0].info(), jobs[-2].info()
    assert (first.snoozes, first.attempts, len(first.errors)) == ((1, 0, 0) if error is Snooze else (0, 1, 1))
    assert (last.state, last.blocked_on) == ("blocked", "limit:endpoint:busy")
    assert 30 < seconds_until(last.blocked_until) <= 60
    advance_clock(app, 61)
    drain(app)
    assert app.jobs.count(state="completed") == 90


@pytest.mark.parametrize(
    ("asked", "paused"),
    [
        ({"queue": True}, ("mail", None)),
        ({"tenant": True}, (None, "acme")),
        ({"queue": "sms", "tenant": True}, ("sms", "acme")),
    ],
)
def test_a_task_pauses_a_queue_or_a_tenant(app, asked, paused):
    @app.task(queue="mail", tenant="acme")
    def send():
        raise Snooze(60, **asked)

    send.enqueue()
    drain(app)
    [pause] = app.queues.pauses()
    assert (pause.queue, pause.tenant) == paused
    assert 30 < seconds_until(pause.until) <= 60


async def test_a_task_never_shortens_a_pause(app):
    release = asyncio.Event()

    @app.task(limits=[Limit("api", concurrency=5, shared=True)], tenant="acme")
    async def call(seconds, limit, queue):
        await release.wait()
        raise Snooze(seconds, limit=limit, queue=queue)

    app.enqueue_many([call.bind(600, "api", False), call.bind(60, "api", False), call.bind(60, None, True)])
    async with app.worker():
        await aeventually(lambda: app.jobs.count(state="running") == 3)
        await app.queues.apause("default")
        release.set()
        await aeventually(lambda: app.jobs.count(state="scheduled") == 3)
    [limit], [pause] = app.limits.list(), app.queues.pauses()
    assert (limit.tenant, pause.until) == (None, None)
    assert seconds_until(limit.paused_until) > 500


@pytest.mark.parametrize("error", [Snooze, RetryIn])
def test_a_step_pauses_its_own_limit(app, error):
    calls = []

    def call_api():
        calls.append(1)
        if len(calls) == 1:
            raise error(60, limit="api")

    @app.task(tenant="acme")
    def durable():
        options = {"limits": [Limit("api", concurrency=1, shared=True)], "retry": Retry(attempts=2)}
        oarlock.current().using(**options).step("call", call_api)

    app.enqueue_many([durable.bind()] * 3)
    drain(app)
    assert (calls, [(each.tenant, each.paused) for each in app.limits.list()]) == ([1], [(None, True)])
    advance_clock(app, 61)
    drain(app)
    assert (len(calls), app.jobs.count(state="completed")) == (4, 3)


def test_a_tenant_can_neither_lift_nor_shorten_an_operators_pause(app):
    run = app._database.run
    app.queues.pause("mail", "acme")
    assert not run(pauses.pause("mail", "acme", 1.0, by_tenant=True))
    assert not run(pauses.resume("mail", "acme", by_tenant=True))
    assert app.queues.resume("mail", "acme")
    assert run(pauses.pause("mail", "acme", by_tenant=True))
    assert run(pauses.resume("mail", "acme", by_tenant=True))


def test_changing_a_limit_that_no_job_uses_says_so(app, note, caplog):
    note.using(tenant="acme", limits=[Limit("50%_off!", concurrency=1)]).enqueue(1)
    app.limits.set("50%_off!", concurrency=2, tenant="acme")
    assert not caplog.messages
    app.limits.set("50%_off!", concurrency=2)
    assert not app.limits.pause("50%", tenant="acme")
    assert ["If its jobs have a tenant" in each for each in caplog.messages] == [True, False]


def test_bad_pauses_are_refused(app):
    past, naive = datetime.now(UTC) - timedelta(hours=1), datetime(2099, 1, 1)  # noqa: DTZ001
    for pause in PAUSES.values():
        for end in {"duration": 0}, {"until": past}, {"until": naive}, {"duration": 1, "until": past}:
            with pytest.raises(InvalidJob):
                pause(app, **end)
    for asked in {"limit": ""}, {"limit": True}, {"limit": "a", "queue": True}, {"tenant": 7}:
        with pytest.raises(InvalidJob):
            Snooze(1, **asked)
    assert app.queues.pauses() == app.limits.list() == []
