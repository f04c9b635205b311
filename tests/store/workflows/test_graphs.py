"""Declared workflows: what runs, in what order, and how they end."""

import json
import sqlite3
import threading
from datetime import UTC, date, datetime, timedelta

import psycopg
import pytest

import oarlock
from oarlock import Fail, JobCancelled, JobFailed, JobNotFound, Limit, Retry, Workflow
from oarlock.model import graph_runs
from oarlock.store.fetching import maintenance
from tests.store.workflows.remote import Remote, statuses
from tests.support.helpers import advance_clock, drain, eventually, sql


def declare(app, edges, **options):
    """A workflow from {name: dependencies}, with options for the steps named as keywords."""
    flow = Workflow("flow", timeout=options.pop("timeout", None), context=options.pop("context", None))
    for name, after in edges.items():
        flow.add(name, app.bind("work"), after=list(after), **options.get(name, {}))
    return flow


DIAMOND = {"a": "", "b": "a", "c": "a", "d": "bc"}


def test_steps_run_across_queues_and_read_the_results_before_them(app):
    tries = []

    @app.task(queue="payments", retry=Retry(attempts=2, delay=0))
    def charge(amount: int) -> date:
        tries.append(oarlock.current().tenant)
        if len(tries) == 1:
            raise ConnectionError
        return date(2030, 1, amount)

    @app.task(queue="shipping", limits=[Limit("dock", ordered=True)])
    async def ship() -> dict:
        return oarlock.current().context

    flow = Workflow("order", context={"order": 7})
    paid = flow.add("charge", charge.bind(5))
    flow.add("ship", ship.bind(), after=[paid])
    job = app.start(flow, tenant="acme", labels=["rush"])
    assert statuses(app, job) == {"charge": "running", "ship": "pending"}
    drain(app)
    assert job.result(0) == {"charge": date(2030, 1, 5), "ship": {"order": 7, "charge": "2030-01-05"}}
    assert tries == ["acme", "acme"]
    info = app.workflows.get(job.id)
    assert (info.name, info.status, info.tenant, info.context["order"]) == ("order", "completed", "acme", 7)
    assert [app.job(step.job_id).parent_id for step in info.steps] == [job.id, job.id]
    assert sql(app, "select * from {line}") == []


def test_a_graph_advances_with_no_worker_and_hands_its_steps_their_context(app):
    remote = Remote(app)
    job = app.start(declare(app, DIAMOND, b={"metadata": {"owner": "ann"}}))
    first = remote.claim()
    assert {name: json.loads(claim.args) for name, claim in first.items()} == {"a": {}}
    remote.complete(first["a"], {"n": 1})
    assert statuses(app, job) == {"a": "completed", "b": "running", "c": "running", "d": "pending"}
    middle = remote.claim()
    assert json.loads(middle["b"].args) == {"_context": {"a": {"n": 1}}}
    assert app.job(middle["b"].id).meta == {"workflow_step": "b", "metadata": {"owner": "ann"}}
    remote.complete(middle["b"], 2)
    assert remote.claim() == {}
    remote.complete(middle["c"], 3)
    remote.complete(remote.claim()["d"])
    assert job.result(0) == {"a": {"n": 1}, "b": 2, "c": 3, "d": None}


@pytest.mark.slow
def test_two_parents_that_finish_together_launch_their_dependent_once(app):
    remote = Remote(app)
    together = threading.Barrier(2)

    def finish(claim):
        together.wait()
        remote.complete(claim)

    for _ in range(15):
        job = app.start(declare(app, {"a": "", "b": "", "c": "ab"}))
        threads = [threading.Thread(target=finish, args=[claim]) for claim in remote.claim().values()]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        remote.complete(eventually(remote.claim)["c"])
        eventually(lambda job=job: remote.reconcile() or job.info().state == "completed")
        assert app.jobs.count(parent_id=job.id) == 3


@pytest.mark.parametrize(
    ("policy", "status", "steps"),
    [
        ("halt", "failed", {"a": "failed", "b": "cancelled", "c": "cancelled", "x": "cancelled"}),
        ("skip", "partially_failed", {"a": "skipped", "b": "skipped", "c": "skipped", "x": "completed"}),
        ("continue", "partially_failed", {"a": "failed", "b": "skipped", "c": "skipped", "x": "completed"}),
    ],
)
def test_a_failure_follows_its_policy_and_a_retry_runs_only_what_is_left(app, policy, status, steps):
    remote = Remote(app)
    job = app.start(declare(app, {"c": "b", "b": "a", "a": "", "x": ""}, a={"on_failure": policy}))
    claims = remote.claim()
    remote.fail(claims["a"], "card declined")
    assert app.job(claims["x"].id).state == ("cancelled" if policy == "halt" else "running")
    remote.complete(claims["x"], "first")
    assert (app.workflows.get(job.id).status, statuses(app, job)) == (status, steps)
    with pytest.raises(JobFailed, match="step 'a' failed: Error: card declined"):
        job.result(0)

    assert app.workflows.retry(job.id)
    assert not app.workflows.retry(job.id)
    info = app.workflows.get(job.id)
    assert (info.status, info.retries, info.error) == ("running", 1, None)
    while claims := remote.claim():
        for claim in claims.values():
            remote.complete(claim, "second")
    assert job.result(0) == dict.fromkeys("abc", "second") | {"x": "second" if policy == "halt" else "first"}


def test_a_workflow_whose_every_step_failed_is_failed(app):
    remote = Remote(app)
    job = app.start(declare(app, {"a": ""}, a={"on_failure": "continue"}))
    remote.fail(remote.claim()["a"])
    assert app.workflows.get(job.id).status == "failed"


def test_a_step_whose_job_was_retried_by_itself_is_not_run_a_third_time(app):
    remote = Remote(app)
    job = app.start(declare(app, {"a": "", "b": "a"}))
    remote.fail(claim := remote.claim()["a"])
    assert app.jobs.handle(claim.id).retry()
    remote.complete(remote.claim()["a"], 1)
    assert job.retry()
    assert list(remote.claim()) == ["b"]


def test_a_false_condition_skips_its_step_but_not_the_dependents(app):
    remote = Remote(app)
    when = {"b": {"when": {"path": "a.risk", "op": "gt", "value": 5}}, "c": {"when": {"path": "a.risk"}}}
    job = app.start(declare(app, DIAMOND, **when))
    for name in "acd":
        [(found, claim)] = remote.claim().items()
        assert found == name
        remote.complete(claim, {"risk": 1})
    assert list(job.result(0)) == ["a", "c", "d"]
    skipped = app.workflows.get(job.id).steps[1]
    assert (skipped.status, skipped.error) == ("skipped", "condition not met")


@pytest.mark.parametrize("ending", ["cancel", "delete", "expire"])
def test_a_step_fails_however_its_job_goes_away(app, ending):
    flow = Workflow("flow")
    flow.add("a", app.bind("nobody.runs.this", expires=600))
    job = app.start(flow)
    step = app.workflows.get(job.id).steps[0].job_id
    if ending == "expire":
        advance_clock(app, 601)
        app._database.run(maintenance.expire(0.0))
    else:
        getattr(app.jobs, ending)(ids=[step])
    Remote(app).reconcile()
    with pytest.raises(JobFailed, match=f"step 'a' failed: .*{ending}"):
        job.result(0)


def test_results_outlive_a_step_that_keeps_no_record_and_go_with_the_workflow(app):
    @app.task(retention=0)
    def one() -> int:
        return 1

    flow = Workflow("flow")
    flow.add("b", one.bind(), after=[flow.add("a", one.bind())])
    job = app.start(flow, retention=60)
    drain(app)
    assert job.result(0) == {"a": 1, "b": 1}
    advance_clock(app, 61)
    for _ in range(2):
        app._database.run(maintenance.prune(0.0))
    assert sql(app, "select id from {history} union all select workflow_id from {workflow_step}") == []


def test_results_past_the_limit_of_the_context_fail_their_step(app, monkeypatch):
    monkeypatch.setattr(graph_runs, "MAX_CONTEXT_BYTES", 100)
    remote = Remote(app)
    job = app.start(declare(app, {"a": "", "b": ""}))
    for claim in remote.claim().values():
        remote.complete(claim, "x" * 60)
    with pytest.raises(JobFailed, match="past the limit"):
        job.result(0)


def nested(app):
    inner = declare(app, {"x": ""}, context={"own": 1, "given": 1})
    outer = declare(app, {"a": ""})
    outer.add("inner", inner, args={"given": 2}, after=["a"])
    outer.add("z", app.bind("work"), after=["inner"])
    remote, job = Remote(app), app.start(outer, tenant="acme")
    remote.complete(remote.claim()["a"], "A")
    return remote, job


def test_an_inner_workflow_sees_its_parent_and_gives_its_context(app):
    remote, job = nested(app)
    inner = app.workflows.get(app.workflows.get(job.id).steps[1].job_id)
    assert (inner.status, inner.tenant) == ("running", "acme")
    assert (inner.parent_id, inner.parent_step) == (job.id, "inner")
    claim = remote.claim()["x"]
    assert json.loads(claim.args)["_context"] == {"own": 1, "given": 2, "_parent": {"a": "A"}}
    remote.complete(claim, "X")
    assert statuses(app, job)["z"] == "running"
    remote.complete(remote.claim()["z"])
    assert job.result(0)["inner"] == {"own": 1, "given": 2, "x": "X"}


def test_an_inner_failure_fails_the_outer_step(app):
    remote, job = nested(app)
    remote.fail(remote.claim()["x"])
    with pytest.raises(JobFailed, match=r"step 'inner' failed: .*step 'x' failed"):
        job.result(0)


def test_cancelling_reaches_the_innermost_job_and_can_be_retried(app):
    remote, job = nested(app)
    claim = remote.claim()["x"]
    assert app.workflows.cancel(job.id)
    assert not app.workflows.cancel(job.id)
    assert app.job(claim.id).state == "cancelled"
    assert statuses(app, job) == {"a": "completed", "inner": "cancelled", "z": "cancelled"}
    with pytest.raises(JobCancelled):
        job.result(0)
    # The hints that the cancellation left must not touch the new jobs.
    assert app.workflows.retry(job.id)
    remote.reconcile()
    assert list(remote.claim()) == ["x"]


def test_a_retry_that_overtakes_the_cancellation_leaves_one_job_for_each_step(app):
    remote = Remote(app)
    job = app.start(declare(app, {"a": ""}))
    assert job.cancel()
    assert job.retry()
    assert list(remote.claim()) == ["a"]


def test_a_deadline_fails_the_workflow_and_starts_again_with_a_retry(app):
    remote = Remote(app)
    job = app.start(declare(app, {"a": "", "b": "a"}, timeout=600))
    info = app.workflows.get(job.id)
    assert info.deadline_at - info.started_at == timedelta(seconds=600)
    advance_clock(app, 400)
    remote.fail(remote.claim()["a"])
    assert app.workflows.retry(job.id)
    for status in ("running", "failed"):
        advance_clock(app, 400)
        remote.reconcile()
        assert app.workflows.get(job.id).status == status
    assert app.workflows.get(job.id).error == "workflow timed out after 600s"
    assert statuses(app, job) == {"a": "cancelled", "b": "cancelled"}
    assert remote.claim() == {}


def test_a_bound_workflow_starts_from_a_plain_enqueue_when_it_is_due(app):
    remote = Remote(app)
    flow = declare(app, {"a": ""})
    now, later = app.enqueue_many([flow.bind(), flow.bind(delay=600)])
    assert app.workflows.get(now.id).status == "created"
    assert app.jobs.update(ids=[later.id], args={"steps": "gone"}) == 0
    remote.complete(remote.claim()["a"], 1)
    assert (now.result(0), app.workflows.get(later.id).status) == ({"a": 1}, "created")
    advance_clock(app, 601)
    remote.complete(remote.claim()["a"], 2)
    assert later.result(0) == {"a": 2}
    assert sql(app, "select id from {lane}") == []


def test_a_schedule_starts_a_workflow_for_its_tenant(app):
    @app.task
    def whose() -> str:
        return oarlock.current().tenant

    flow = Workflow("hourly")
    flow.add("whose", whose.bind())
    app.schedules.create("hourly", "0 * * * *", flow.bind(), tenant="acme")
    advance_clock(app, 3600)
    drain(app)
    [run] = app.workflows.list()
    assert (run.status, run.context) == ("completed", {"whose": "acme"})


@pytest.mark.slow
def test_more_workflows_than_one_batch_all_start(app):
    @app.task
    async def one() -> int:
        return 1

    flow = Workflow("flow")
    flow.add("a", one.bind())
    app.enqueue_many([flow.bind()] * 450)
    drain(app)
    assert app.workflows.count(status="completed") == 450


def test_keys_apply_to_a_whole_workflow(app):
    remote = Remote(app)
    flow = declare(app, {"a": ""})
    first, again = (app.start(flow, key="k", idempotency_key="once") for _ in range(2))
    assert (first.created, again.created, again.id) == (True, False, first.id)
    behind = app.start(flow, key="k", on_conflict="replace")
    remote.complete(remote.claim()["a"], 1)
    remote.complete(remote.claim()["a"], 2)
    assert (first.result(0), behind.result(0)) == ({"a": 1}, {"a": 2})


def test_a_workflow_started_in_a_transaction_exists_only_if_it_commits(app, url):
    app.migrate()
    flow = declare(app, {"a": ""})
    is_sqlite = url.startswith("sqlite")
    connection = sqlite3.connect(url.removeprefix("sqlite:///")) if is_sqlite else psycopg.connect(url)
    app.start(flow, tx=connection)
    connection.rollback()
    assert app.jobs.count() == 0
    job = app.start(flow, tx=connection)
    connection.commit()
    connection.close()
    assert statuses(app, job) == {"a": "running"}


def test_a_job_that_only_borrows_the_name_is_no_workflow(app):
    call = declare(app, {"a": ""}).bind()
    job = app.enqueue("other", json.loads(call._args), queue=call._spec.queue, group="g")
    # Python refuses the name, but SQL can still give it.
    sql(app, "update {job} set task = :task", task=call._spec.task)
    Remote(app).reconcile()
    assert (app.jobs.count(), app.workflows.list()) == (1, [])
    for action in (app.workflows.get, app.workflows.cancel, app.workflows.retry):
        with pytest.raises(JobNotFound):
            action(job.id)


async def test_workflows_are_listed_by_tenant_status_and_time(app):
    flow = declare(app, {"a": ""})
    ids = [(await app.astart(flow, tenant=tenant)).id for tenant in ("x", "y", "x", "x")]
    assert await app.workflows.acancel(ids[2])

    async def listed(**filters):
        return [ids.index(info.id) for info in await app.workflows.alist(**filters)]

    assert await listed(tenant="x") == [3, 2, 0]
    assert await listed(tenant="x", status="running", oldest_first=True) == [0, 3]
    assert await listed(limit=2, after=ids[3]) == await listed(limit=2, offset=1) == [2, 1]
    assert await listed(after=ids[1], oldest_first=True) == [2, 3]
    assert await listed(created_after=datetime.now(UTC) + timedelta(hours=1)) == []
    assert await app.workflows.acount(status="cancelled") == 1


@pytest.mark.slow
def test_the_commands_show_cancel_retry_and_draw(project):
    app = project.app
    odd = 'say "hi" <b>'
    flow = declare(app, {"end": "", "a b": ["end"], "a-b": ["end"]})
    flow.map(odd, app.bind("work"), over=[1], after=["a b"])
    job = app.start(flow)
    assert project.cli("workflows", "diagram", job.id).stdout.splitlines()[:8] == [
        "graph TD",
        '    end_1["end"]',
        '    a_b["a b"]',
        '    a_b_3["a-b"]',
        '    say__hi___b_[/"say #34;hi#34; #60;b#62;"/]',
        "    end_1 --> a_b",
        "    end_1 --> a_b_3",
        "    a_b --> say__hi___b_",
    ]
    assert "class end_1 running" in app.workflows.diagram(job.id)
    assert "is running, and was not retried" in project.cli("workflows", "retry", job.id, check=False).stderr
    project.cli("workflows", "cancel", job.id)
    assert "0 of 4" in project.cli("workflows", "list", "--status", "cancelled").stdout
    project.cli("workflows", "retry", job.id)
    assert odd in project.cli("workflows", "show", job.id).stdout
    assert project.cli_json("workflows", "show", job.id)["retries"] == 1


def test_a_halt_stops_a_step_that_is_running_in_a_worker(app):
    started = threading.Event()

    @app.task
    def slow():
        started.set()
        eventually(lambda: oarlock.current().cancelled)

    @app.task
    def broken():
        started.wait(30)
        raise Fail("no")

    flow = Workflow("flow")
    flow.add("slow", slow.bind())
    flow.add("broken", broken.bind())
    job = app.start(flow)
    drain(app)
    assert app.job(app.workflows.get(job.id).steps[0].job_id).state == "cancelled"
