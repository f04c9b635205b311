"""Pauses, stored defaults, and which jobs a worker takes."""

import threading
from datetime import UTC, datetime, timedelta

import pytest

from oarlock import InvalidJob, Limit, Retry
from tests.support.helpers import aeventually, drain

FLOWS = [{}, {"group": "g"}, {"limits": [Limit("l", concurrency=1)]}]


def states(jobs):
    return [job.info().state for job in jobs]


def test_a_paused_queue_takes_jobs_and_runs_none(app):
    task = app.task(name="t")(lambda: None)
    assert (app.queues.pause("mail"), app.queues.pause("mail")) == (True, False)
    held = [task.using(queue="mail", **flow).enqueue() for flow in FLOWS]
    other = task.enqueue()
    drain(app)
    assert states([*held, other]) == ["ready"] * 3 + ["completed"]
    assert [(queue.name, queue.paused) for queue in app.queues.list()] == [("mail", True)]
    assert (app.queues.resume("mail"), app.queues.resume("mail")) == (True, False)
    drain(app)
    assert states(held) == ["completed"] * 3


async def test_a_tenants_pause_holds_only_its_jobs_and_spends_no_attempt(app):
    task = app.task(name="t")(lambda: None)
    await app.queues.apause("default", "acme")
    held = [task.using(tenant="acme", **flow).enqueue() for flow in FLOWS]
    others = [task.using(tenant=tenant, **flow).enqueue() for flow in FLOWS for tenant in ("zeta", None)]
    async with app.worker():
        for job in others:
            await job.aresult(30)
        await aeventually(
            lambda: [(job.info().state, job.info().attempts) for job in held] == [("ready", 0)] * 3
        )
        [everyone], [acme], [zeta] = (app.queues.list(tenant=who) or [None] for who in (None, "acme", "zeta"))
        assert (everyone.paused, everyone.paused_tenants, acme.paused, zeta) == (False, ["acme"], True, None)
        await app.queues.aresume("default", "acme")
        for job in held:
            await job.aresult(30)


def test_stored_defaults_yield_to_the_declaration_and_the_call(app):
    app.queues.configure("mail", priority=3, timeout=timedelta(minutes=1), retry=Retry(attempts=2))
    stored = app.queues.configure("mail", expires=60, timeout=None)
    assert stored == {"priority": 3, "expires": 60, "retry": Retry(attempts=2)}
    assert app.queues.list()[0].defaults == stored
    task = app.task(name="t", queue="mail", priority=4)(lambda: None)
    jobs = [app.enqueue("u", queue="mail", delay=100), task.enqueue(), task.using(priority=0).enqueue()]
    infos = [job.info() for job in jobs]
    assert [(info.priority, info.retry.attempts) for info in infos] == [(3, 2), (4, 2), (0, 2)]
    assert (infos[0].expires_at - infos[0].run_at).total_seconds() == pytest.approx(60)
    assert app.queues.configure("mail", priority=None, expires=None, retry=None) == {}
    assert app.enqueue("u", queue="mail").info().priority == 0


@pytest.mark.parametrize(
    "defaults", [{"key": "k"}, {"timeout": 0}, {"dead_letter": "mail"}, {"expires": datetime.now(UTC)}]
)
def test_a_default_with_no_meaning_is_refused(app, defaults):
    with pytest.raises(InvalidJob):
        app.queues.configure("mail", **defaults)
    assert app.queues.list() == []


def test_a_worker_filters_by_label(app):
    task = app.task(name="t")(lambda: None)
    jobs = [task.using(labels=labels).enqueue() for labels in ([], ["gpu"], ["gpu", "eu"], ["gpus"])]
    drain(app, labels=["gpu"], exclude_labels=["eu"])
    assert states(jobs) == ["ready", "completed", "ready", "ready"]
    drain(app, exclude_labels=["gpu"])
    assert states(jobs) == ["completed", "completed", "ready", "completed"]


async def test_a_queue_with_slots_of_its_own_neither_exceeds_nor_borrows(app):
    release, started = threading.Event(), []

    @app.task
    def hold():
        started.append(1)
        release.wait(30)

    slow = [hold.using(queue="slow").enqueue() for _ in range(5)]
    quick = app.task(name="quick")(lambda: None)
    async with app.worker(queues={"slow": 2, "default": None}, concurrency=1):
        await aeventually(lambda: len(started) == 2)
        await quick.enqueue().aresult(30)
        assert sorted(states(slow)) == ["ready"] * 3 + ["running"] * 2
        release.set()
