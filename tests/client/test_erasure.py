"""Erasing a tenant."""

import asyncio
import threading

import pytest

import oarlock
from oarlock import Fail, Limit, Workflow
from oarlock.client import tenants
from oarlock.store.flow import limits
from tests.support.helpers import aeventually, drain, dump, eventually


@pytest.fixture
def work(app):
    @app.task(name="work", dead_letter="dead")
    def work(email, ending="completed"):
        job = oarlock.current()
        job.using(undo=work.undone.append).step("step", lambda: email)
        job.stream.write(email)
        job.progress(email)
        if ending == "waiting":
            job.wait_for("never")
        return email

    @app.task(name="fail", dead_letter="dead")
    def fail(email):
        raise Fail(email)

    work.undone = []
    return work


def fill(app, tenant):
    work, email = app.tasks["work"].using(tenant=tenant), f"ada@{tenant}.example"
    line = [Limit("line", ordered=True), Limit("all", rate=1000, shared=True)]
    work.using(idempotency_key="once", key="key", throttle=600).enqueue(email)
    app.signal(work.using(key="waits").enqueue(email, "waiting").id, "other", email)
    app.enqueue("fail", {"email": email}, tenant=tenant, limits=line)
    work.using(limits=line, group=tenant).enqueue(email)
    work.using(delay=600).enqueue(email)
    work.using(delay=600).enqueue(email).cancel()
    flow = Workflow("flow")
    flow.add(
        "later",
        app.tasks["work"].bind(email),
        after=[flow.add("first", app.tasks["work"].bind(email, "waiting"))],
    )
    app.start(flow, tenant=tenant)
    app.schedules.create("daily", "@daily", work.bind(email))
    app.subscriptions.add(f"event{len(tenant)}", "work", tenant=tenant)
    app.queues.pause("mail", tenant)
    drain(app)
    app.limits.set("line", rate=5, tenant=tenant)


@pytest.mark.slow
def test_nothing_of_an_erased_tenant_is_left_and_others_lose_nothing(app, work):
    for tenant in "acme", "globex":
        fill(app, tenant)
    before, others = dump(app), app.jobs.list(tenant="globex")
    planned = app.tenants.erase("acme", dry_run=True)
    assert dump(app) == before
    assert planned.jobs == {
        "completed": 1,
        "failed": 1,
        "cancelled": 1,
        "scheduled": 1,
        "blocked": 3,
        "ready": 2,
    }
    assert (planned.schedules, planned.limits, planned.pauses, planned.subscriptions) == (1, 1, 1, 1)
    assert (planned.stream_values, planned.counts > 0) == (3, True)
    assert app.tenants.erase("acme") == planned
    assert [line for line in dump(app).splitlines() if "acme" in line] == []
    drain(app)
    assert (app.jobs.list(), work.undone) == (others, [])
    assert app.tenants.erase("acme") == oarlock.Erasure({}, 0, 0, 0, 0, 0, 0)


@pytest.mark.slow
async def test_running_jobs_are_stopped_or_else_deleted_under_their_workers(app, monkeypatch):
    monkeypatch.setattr(tenants, "STOP_SECONDS", 1.0)
    release, stopped = threading.Event(), asyncio.Event()
    shared = [Limit("all", concurrency=2, shared=True)]

    @app.task(tenant="acme", limits=shared)
    async def polite(email):
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    @app.task(tenant="acme", limits=shared)
    def stubborn(email):
        release.wait(60)
        return email

    app.enqueue_many([polite.bind("ada@example.com"), stubborn.bind("ada@example.com")])
    behind = app.task(name="next", limits=shared)(lambda: None)
    async with app.worker():
        await aeventually(lambda: app.jobs.count(state="running") == 2)
        waiting = [behind.enqueue(), behind.enqueue()]
        assert (await app.tenants.aerase("acme")).jobs == {"running": 2}
        await asyncio.wait_for(stopped.wait(), 30)
        await waiting[1].aresult(30)
        release.set()
    assert "ada@" not in dump(app)
    assert app._database.run(limits.miscounts()) == {}


@pytest.mark.slow
async def test_a_step_that_completes_during_an_erasure_is_not_undone(app):
    undone, began = [], threading.Event()

    def charge():
        began.set()
        eventually(lambda: oarlock.current().cancelled)

    @app.task(tenant="acme")
    def order():
        oarlock.current().using(undo=undone.append).step("charge", charge)

    order.enqueue()
    async with app.worker():
        await aeventually(began.is_set)
        await app.tenants.aerase("acme")
    assert (undone, app.jobs.count()) == ([], 0)


def test_a_tenants_job_set_goes_with_its_members_and_fires_nothing(app, work):
    email = "ada@example.com"
    members = app.job_sets.create(on_end=work.bind(email), tenant="acme")
    app.enqueue_many(work.using(job_set=members.id).bind(email, end) for end in ("completed", "waiting"))
    members.close()
    drain(app)
    assert app.tenants.erase("acme").jobs == {"completed": 1, "blocked": 2}
    drain(app)
    assert (email in dump(app), app.jobs.count(), work.undone) == (False, 0, [])
