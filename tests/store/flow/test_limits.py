"""Limits, ordered lines and groups, with a worker in this process."""

import asyncio
import json
import threading
from collections import Counter

import pytest

import oarlock
from oarlock import Fail, InvalidJob, Limit, Retry
from oarlock.model.claims import Outcome, Scope
from oarlock.store.database.operation import now
from oarlock.store.fetching.claimer import Claimer
from oarlock.store.flow import limits
from oarlock.store.jobs import leases, outcomes
from tests.support.helpers import advance_clock, aeventually, drain, eventually, sql


@pytest.fixture
def hold(app):
    """A task that runs until `hold.release` is set."""

    @app.task
    async def hold():
        while not hold.release.is_set():
            await asyncio.sleep(0.01)

    hold.release = threading.Event()
    return hold


@pytest.fixture
def note(app):
    @app.task(name="note")
    async def note(value):
        if value in note.broken:
            raise (Fail if oarlock.current().attempt > 1 else ValueError)
        note.ran.append(value)

    note.ran, note.broken = [], set()
    return note


async def reaches(app, **counts):
    await aeventually(lambda: Counter(job.state for job in app.jobs.list()) == counts)


async def test_a_blocked_job_names_its_limit_and_an_override_frees_it(app, hold):
    jobs = app.enqueue_many([hold.using(limits=[Limit("db", concurrency=2)], tenant="acme").bind()] * 6)
    async with app.worker():
        await reaches(app, running=2, blocked=4)
        assert jobs[5].info().blocked_on == "limit:db"
        [db] = await app.limits.alist(prefix="d", tenant="acme")
        assert (db.name, db.tenant, db.concurrency, db.running, db.blocked) == ("db", "acme", 2, 2, 4)
        assert app.limits.list(prefix="a") == app.limits.list(tenant="zeta") == []
        await app.limits.aset("db", concurrency=5, tenant="acme")
        await reaches(app, running=5, blocked=1)
        assert [(each.concurrency, each.overridden) for each in app.limits.list()] == [(5, True)]
        assert [await app.limits.areset("db", tenant="acme") for _ in range(2)] == [True, False]
        hold.release.set()
        await reaches(app, completed=6)
        await aeventually(lambda: not app.limits.list())


async def test_a_limit_is_per_tenant_unless_it_is_shared(app, hold):
    for tenant in "ab":
        for limit in (Limit("own", concurrency=1), Limit("all", concurrency=1, shared=True)):
            app.enqueue_many([hold.using(limits=[limit], tenant=tenant).bind()] * 2)
    async with app.worker():
        await reaches(app, running=3, blocked=5)
        hold.release.set()
        await reaches(app, completed=8)


def test_a_rate_has_no_burst_at_a_boundary_and_can_be_raised(app, note):
    limited = note.using(limits=[Limit("api", rate=3, per=3600)])
    limited.enqueue(0)
    drain(app)
    advance_clock(app, 3000)
    app.enqueue_many(limited.bind(n) for n in range(1, 9))
    for seconds, started in ((0, 3), (700, 4), (2000, 4), (1000, 6)):
        advance_clock(app, seconds)
        drain(app)
        assert note.ran == list(range(started))
    app.limits.set("api", rate=5, per=3600)
    drain(app)
    assert len(note.ran) == 8


def test_a_job_that_has_ended_counts_in_a_rate_from_then_and_an_unstarted_one_from_its_deadline(app):
    app.enqueue_many([app.bind("t", limits=[Limit("api", rate=100, per=200)])] * 3)
    database = app._database
    claimer = Claimer(database, Scope())
    for _ in range(20):
        claimer.missed_a_start()  # so that the deadline is 20 s away
    *ended, _ = claimer.claim(database.run(leases.open_lease("remote", 600)), 3)
    [[deadline, _]] = json.loads(sql(app, "select starts from {limiter}")[0][0])
    list(outcomes.save(database, [Outcome(claim, "completed") for claim in ended]))
    [started_by, started], unstarted = json.loads(sql(app, "select starts from {limiter}")[0][0])
    assert (started, unstarted) == (2, [deadline, 1])
    assert ended[0].claimed_at <= started_by <= database.run(now()) + 1  # rounded up by 0.5% of the window


def test_a_delayed_retrying_or_failed_head_holds_its_line(app, note):
    in_line = note.using(limits=[Limit("line", ordered=True)], retry=Retry(delay=100))
    note.broken.add(0)
    head, second = in_line.using(delay=100).enqueue(0), in_line.using(priority=9, queue="other").enqueue(1)
    in_line.using(group="g").enqueue(2)
    for state in ("scheduled", "scheduled", "failed"):
        drain(app)
        assert (head.info().state, second.info().blocked_on, note.ran) == (state, "limit:line", [])
        advance_clock(app, 200)
    assert [(line.head, line.blocked) for line in app.limits.list()] == [(head.id, 2)]
    with pytest.raises(InvalidJob, match="ordered"):
        app.limits.set("line", concurrency=2)
    note.broken.clear()
    head.retry()
    drain(app)
    assert note.ran == [0, 1, 2]


@pytest.mark.parametrize("way", ["cancel", "delete"])
def test_a_line_moves_on_once_its_head_is_gone(app, note, way):
    in_line = note.using(limits=[Limit("line", ordered=True)])
    head = in_line.using(delay=100).enqueue(0)
    app.enqueue_many(in_line.using(labels=[str(n)], priority=n).bind(n) for n in range(1, 30))
    drain(app)
    getattr(app.jobs, way)(ids=[head.id])
    drain(app)
    assert note.ran == list(range(1, 30))


def test_a_line_whose_jobs_were_all_cancelled_is_forgotten(app, note):
    in_line = note.using(limits=[Limit("line", ordered=True)])
    in_line.using(delay=100).enqueue(0)
    app.enqueue_many(in_line.using(labels=[str(n)]).bind(n) for n in range(1, 30))
    drain(app)
    assert app.jobs.cancel(state="blocked") == 29
    assert app.jobs.cancel(state="scheduled") == 1
    drain(app)
    assert (app.limits.list(), sql(app, "select id from {lane}")) == ([], [])


def test_groups_take_turns_by_weight_after_priority(app, note):
    for group, weight, count in (("a", 1, 6), ("b", 2, 6), ("c", 1, 2)):
        app.enqueue_many([note.using(group=group, weight=weight).bind(group)] * count)
    note.using(group="z", priority=1).enqueue("Z")
    drain(app, concurrency=1)
    assert note.ran[0] == "Z"
    assert Counter(note.ran[1:9]) == {"a": 2, "b": 4, "c": 2}


@pytest.mark.slow
def test_groups_share_a_limit_fairly(app, note):
    shared = note.using(limits=[Limit("one", concurrency=1)])
    app.enqueue_many(shared.using(group=f"{n:02}").bind(n) for n in range(20) for _ in range(4))
    drain(app)
    assert len(note.ran) == 80
    assert max(Counter(note.ran[:20]).values()) <= 2


def test_limited_jobs_keep_their_order_of_arrival(app, note):
    app.enqueue_many(note.using(labels=[str(n % 3)], delay=n / 1000).bind(n) for n in range(20))
    advance_clock(app, 1)
    drain(app, concurrency=1)
    assert note.ran == list(range(20))


@pytest.mark.slow
def test_many_limits_drain_within_bounds_and_leave_nothing_behind(app):
    running, most = Counter(), Counter()

    @app.task(limits=[Limit("k{k}", concurrency=2), Limit("all", concurrency=50)], group="g{g}")
    async def work(k: int, g: int):
        for name in (k, "all"):
            running[name] += 1
            most[name] = max(most[name], running[name])
        await asyncio.sleep(0.001)
        running.subtract([k, "all"])

    app.enqueue_many(work.bind(n % 300, n % 7) for n in range(1500))
    drain(app, concurrency=200)
    assert app.jobs.count(state="completed") == 1500
    assert 2 < most.pop("all") <= 50
    assert max(most.values()) <= 2
    advance_clock(app, limits.LINGER + 1)
    app._database.run(limits.wake(0))
    app._database.run(limits.forget_idle())
    for table in ("lane", "limiter", "hint"):
        assert sql(app, f"select count(*) from {{{table}}}") == [(0,)]


def test_a_free_job_passes_thousands_of_blocked_lanes(app, note):
    spent = Limit("spent", rate=1, per=3600)
    app.enqueue_many(note.using(limits=[spent], labels=[str(n)]).bind("blocked") for n in range(2000))
    note.using(limits=[Limit("free", concurrency=1)]).enqueue("free")
    drain(app, concurrency=1)
    assert sorted(note.ran) == ["blocked", "free"]
    assert app.jobs.count(state="blocked") == 1999


def test_blocked_jobs_and_full_limits_add_nothing_to_the_claim_of_a_free_job(app, monkeypatch):
    [(lease,)] = sql(app, "open_lease", kind="remote", period=3600, about=None)
    claimer, dialect = Claimer(app._database, Scope()), app._database.dialect

    def statements_to_claim(name):
        job, sent, compile = app.enqueue("t", limits=[Limit(name, concurrency=1)]), [], dialect.statement
        with monkeypatch.context() as patch:
            patch.setattr(dialect, "statement", lambda name: sent.append(name) or compile(name))
            assert [claim.id for claim in Claimer(app._database, Scope()).claim(lease, 1)] == [job.id]
        return len(sent)

    when_idle = statements_to_claim("first")
    app.enqueue_many([app.bind("t", limits=[Limit("hot", concurrency=1)])] * 3000)
    app.enqueue_many(app.bind("t", limits=[Limit(str(n // 2), concurrency=1)]) for n in range(1000))
    eventually(lambda: not claimer.claim(lease, 500) and app.jobs.count(state="blocked") == 2999 + 500)
    assert statements_to_claim("second") <= when_idle


def test_large_claims_keep_priorities_weights_and_bounds(app):
    ran, running, most = [], Counter(), Counter()

    @app.task(group="{group}", limits=[Limit("{group}{k}", concurrency=30)])
    async def work(group: str, k: int):
        ran.append(group if k < 9 else "urgent")
        running[group, k] += 1
        most[group, k] = max(most[group, k], running[group, k])
        await asyncio.sleep(0.02)
        running[group, k] -= 1

    app.enqueue_many(work.using(weight=2).bind("heavy", n % 3) for n in range(400))
    app.enqueue_many(work.bind("light", n % 8) for n in range(400))
    work.using(priority=1).enqueue("light", 9)
    drain(app, concurrency=121)
    assert (ran[0], len(ran)) == ("urgent", 801)
    assert 75 <= Counter(ran[1:121])["heavy"] <= 85
    assert max(most.values()) <= 30
