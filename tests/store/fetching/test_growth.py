"""Ten times the queues, steps or rounds is no more work for each. These count; none is timed."""

import pytest

import oarlock
from oarlock import Workflow
from oarlock.model.claims import Outcome, Scope
from oarlock.store.fetching import maintenance, positions
from oarlock.store.fetching.claimer import Claimer
from oarlock.store.jobs import leases, outcomes
from oarlock.tasks.durable_calls import DurableRunner
from tests.store.fetching.test_plans import effort
from tests.store.workflows.remote import Remote
from tests.support.helpers import drain, eventually

FEW_STREAMS = 5


@pytest.fixture
def claim(app, monkeypatch):
    """Claims after one scan, as between the scans that thousands of queues make rare."""
    monkeypatch.setattr(positions, "MAX_STREAMS", FEW_STREAMS)
    lease, claimer = app._database.run(leases.open_lease("remote", 10**6)), Claimer(app._database, Scope())

    def until_empty(count):
        claimer.scanner.scan()
        while claims := claimer._claim_best(lease, count, count):
            yield from claims

    return until_empty


@pytest.mark.parametrize("count", [1, FEW_STREAMS, 100])
@pytest.mark.parametrize("group", [None, "group"])
def test_a_claim_reads_a_few_of_many_queues_and_keeps_to_priorities(app, claim, monkeypatch, count, group):
    jobs = app.enqueue_many(app.bind("task", queue=f"q{n}", priority=n % 3, group=group) for n in range(60))
    read, streams = [], positions.Positions.streams
    monkeypatch.setattr(positions.Positions, "streams", lambda *a: read.append(streams(*a)) or read[-1])
    claims = list(claim(count))
    assert sorted(each.id for each in claims) == [job.id for job in jobs]
    assert [each.rank for each in claims] == sorted(each.rank for each in claims)
    assert max(map(len, read)) <= FEW_STREAMS
    assert len(read) <= 2 * len(jobs)


def test_a_deep_queue_does_not_keep_older_jobs_of_other_queues_waiting(app, claim):
    app.enqueue("task", queue="deep")
    older = {app.enqueue("task", queue=f"q{n}").id for n in range(30)}
    app.enqueue_many([app.bind("task", queue="deep")] * 200)
    order = [each.id for each in claim(4)]
    assert len(order) == 231
    assert older <= set(order[:70])


def test_every_queue_with_work_is_known_to_the_server(app, monkeypatch):
    monkeypatch.setattr(positions, "MAX_STREAMS", FEW_STREAMS)
    app.enqueue_many(app.bind("task", queue=f"q{n}", group=["g", None][n % 2]) for n in range(30))
    assert len(Claimer(app._database, Scope()).scanner.queues_with_work()) == 30


@pytest.mark.slow
def test_a_step_late_in_a_chain_costs_what_an_early_one_does(app):
    flow, last, remote, costs = Workflow("chain"), [], Remote(app), []
    for n in range(150):
        last = [flow.add(f"step{n}", app.bind("work"), after=last)]
    app.start(flow)
    for _ in range(149):
        [step] = remote.claim().values()
        app._database.run(outcomes.complete([Outcome(step, "completed")]))
        costs.append(effort(app, maintenance.reconcile(0.0))[1])
    assert 2 * min(costs[-10:]) < 3 * min(costs[5:15])


@pytest.mark.slow
def test_a_replay_reads_the_database_once(app, monkeypatch):
    operations, replays, run_op = [], [], DurableRunner._run_op
    monkeypatch.setattr(DurableRunner, "_run_op", lambda *a: operations.append(1) or run_op(*a))

    @app.task
    def loop():
        job = oarlock.current()
        operations.clear()
        for n in range(6):
            job.step(f"step{n}", int)
            job.sleep(f"sleep{n}", 0)
            job.step(f"signal{n}", app.signal, job.id, "go")
            job.wait_for(f"wait{n}", signal="go")
            spawned = job.spawn(f"child{n}", app.bind("held"))
            job.gather([spawned])
        replays.append(len(operations))

    job, claimer = loop.enqueue(), Claimer(app._database, Scope(tasks=frozenset(["held"])))
    lease = app._database.run(leases.open_lease("remote", 10**6))
    for _ in range(6):
        drain(app)
        [child] = eventually(lambda: claimer.claim(lease, 1))
        app._database.run(outcomes.complete([Outcome(child, "completed")]))
    drain(app)
    assert (job.info().state, replays) == ("completed", [1])
