from collections import Counter

import pytest

from oarlock import Limit
from oarlock.model.claims import Outcome, Scope
from oarlock.store.fetching.claimer import Claimer
from oarlock.store.jobs import leases, outcomes
from oarlock.store.reports import depths, queue_reads, queue_stats
from tests.store.fetching.test_plans import effort
from tests.support.helpers import advance_clock, sql


def put(app, count, task="task", **options):
    return app.enqueue_many([app.bind(task, **options)] * count)


def claim(app, count, queue):
    lease = app._database.run(leases.open_lease("remote", 10**6))
    return Claimer(app._database, Scope(frozenset([queue]))).claim(lease, count)


def fail(app, count, **options):
    ids = [(job.id, 0, "") for job in put(app, count, **options)]
    app._database.run(app._database.dialect.archive(ids, "failed", "permanent", completing=False))


def counted(app, tenant=None, budget=depths.QUICK):
    return {queue.name: queue for queue in app._database.run(queue_reads.queues(tenant, budget))}


@pytest.mark.parametrize("tenant", [None, "", "acme"])
def test_counts_agree_with_the_jobs_themselves(app, tenant):
    for n, owner in enumerate([None, "acme", "other"], 1):
        put(app, 2 * n, tenant=owner)
        put(app, n, "second", tenant=owner, priority=3)
        put(app, n, tenant=owner, queue="later", delay=100)
        put(app, n, tenant=owner, queue="grouped", group="g")
        put(app, 2 + n, tenant=owner, queue="limited", limits=[Limit("one", concurrency=1)])
        fail(app, n, tenant=owner, queue="broken")
    assert len(claim(app, 20, "limited")) == 3
    [done, *_] = claim(app, 4, "default")
    app._database.run(outcomes.settle([Outcome(done, "completed")]))

    jobs = app.jobs.list(tenant=tenant, limit=1000)
    expected = Counter((job.queue, job.state) for job in jobs if job.state != "completed")
    queues = counted(app, tenant).values()
    assert {state for _, state in expected} >= {"ready", "scheduled", "blocked", "running", "failed"}
    assert +Counter({(q.name, s): getattr(q, s) for q in queues for s in depths.STATES}) == expected
    assert not any(queue.capped for queue in queues)


def test_a_deep_queue_is_capped_and_hides_no_other(app):
    put(app, 3000, queue="deep")
    put(app, 700, queue="middling")
    put(app, 3, queue="shallow")
    queues = counted(app, budget=2000)
    assert [(q.ready, q.capped) for q in queues.values()] == [(998, ["ready"]), (700, []), (3, [])]
    assert counted(app, budget=10_000)["deep"].ready == 3000


def test_a_queue_of_lanes_is_found_past_the_cap(app):
    for queue in "ab":
        put(app, 300, queue=queue, group="g")
    claim(app, 1, "neither")
    queues = counted(app, budget=200)
    assert sorted(queue.ready for queue in queues.values()) == [100, 200]
    assert all("ready" in queue.capped for queue in queues.values())


def test_a_tenant_is_not_capped_by_the_jobs_of_others(app):
    fail(app, 2, tenant="small")
    put(app, 2, tenant="small")
    fail(app, 300, tenant="large")
    put(app, 300, tenant="large")
    put(app, 1, tenant="large", queue="new")
    small, large = counted(app, "small", 200)["default"], counted(app, "large", 200)
    assert (small.ready, small.failed, small.capped) == (2, 2, [])
    assert (large["default"].ready, large["default"].failed, large["new"].ready) == (200, 200, 1)
    assert {"ready", "failed"} <= set(large["default"].capped)


@pytest.mark.parametrize("priorities", [3, 2 * depths.PRIORITIES])
def test_the_oldest_job_is_found_behind_newer_ones_of_higher_priority(app, priorities):
    put(app, 1, priority=-1)
    advance_clock(app, 1000)
    app.enqueue_many([app.bind("task", priority=n % priorities) for n in range(500)])
    assert 1000 <= counted(app, budget=100)["default"].oldest_ready_age < 1100


@pytest.mark.parametrize("tenant", [None, "", "acme"])
def test_the_cost_follows_the_budget_and_not_the_jobs(app, tenant):
    def add(count):
        fail(app, count, tenant="acme")
        for options in ({}, {"delay": 1000}, {"group": "g"}):
            put(app, count, tenant="acme", **options)

    def cost():
        return int(effort(app, depths.count(tenant, 100))[1])

    add(200)
    few = cost()
    add(2000)
    assert cost() < 1.5 * few
    sql(app, "analyze {job}")
    assert cost() < 1.5 * few


def test_a_dear_count_is_reused_but_a_pause_shows_at_once(app, monkeypatch):
    counter = queue_stats.QueueStats(app._database)
    put(app, 1)
    monkeypatch.setattr(queue_stats, "CHEAP_SECONDS", float("inf"))
    assert counter.queues()[0].ready == 1
    put(app, 1)
    monkeypatch.setattr(queue_stats, "CHEAP_SECONDS", 0.0)
    monkeypatch.setattr(queue_stats, "REST_FACTOR", 10**6)
    assert counter.queues()[0].ready == 2
    put(app, 1)
    app.queues.pause("default")
    assert [(queue.ready, queue.paused) for queue in counter.queues()] == [(2, True)]
