"""Every cycle of waits is broken, and is named for as long as it lasts."""

import asyncio
import random
from graphlib import CycleError, TopologicalSorter

import psycopg
import pytest

import oarlock
from oarlock import App, InvalidJob, Job, JobFailed, Limit, Retry, Workflow
from oarlock.store.fetching import maintenance
from oarlock.store.reports import stuck_jobs
from oarlock.store.workflows import deadlocks, wait_graph
from oarlock.store.workflows.wait_graph import Wait
from tests.support.helpers import advance_clock, drain, sql

LINE = [Limit("line", ordered=True)]
GOES_ON = [Limit("line", ordered=True, on_failure="continue")]


@pytest.fixture
def tasks(app):
    @app.task(name="noop")
    def noop():
        pass

    @app.task(name="approval")
    def approval():
        oarlock.current().wait_for("go")

    @app.task(name="parent")
    def parent(task: str = "noop", args: dict | None = None, ordered: bool = False, options: dict = {}):  # noqa: B006
        job, limits = oarlock.current(), {"limits": GOES_ON} if ordered else {}
        job.gather([job.spawn("child", app.bind(task, args, **limits, **options))])

    @app.task(name="watcher")
    def watcher():
        job = oarlock.current()
        job.gather([Job(app, job.wait_for("which"), False)])


def problems(app):
    return [finding.message for finding in app._database.run(stuck_jobs.examine()) if not finding.ok]


def states(app):
    return [job.reason or job.state for job in sorted(app.jobs.list(), key=lambda job: job.id)]


@pytest.mark.parametrize("first_ends", ["cancelled", "failed"])
def test_a_retried_job_lets_the_one_with_its_key_finish_first(app, tasks, first_ends):
    first = app.enqueue("absent", key="k", limits=GOES_ON)
    assert first.cancel() if first_ends == "cancelled" else app.jobs.fail_unknown(task="absent")
    app.task(name="absent")(lambda: None)
    second = app.enqueue("approval", key="k", limits=GOES_ON)
    app.enqueue("noop", limits=GOES_ON)
    drain(app)
    assert first.retry()
    assert problems(app) == [
        f"these jobs wait for each other: job {first.id} waits for its key, which job {second.id} has; "
        f"job {second.id} is behind job {first.id} in the ordered limit 'line'"
    ]
    drain(app)
    assert (states(app), problems(app)) == (["blocked"] * 3, [])
    app.signal(second.id, "go")
    drain(app)
    assert states(app) == ["completed"] * 3
    assert second.info().finished_at <= first.info().started_at


def test_a_job_that_is_retried_while_its_keys_holder_runs_lets_that_one_wake(app):
    @app.task(key="k", limits=LINE)
    def nap(retries: int = 0):
        job = oarlock.current()
        job.step("retry", lambda: retries and app.jobs.retry(ids=[retries]))
        job.sleep("nap", 60 if retries else 0)

    first = nap.enqueue()
    first.cancel()
    nap.enqueue(first.id)
    drain(app)
    advance_clock(app, 61)
    drain(app)
    assert states(app) == ["completed"] * 2


def test_a_parent_that_gathers_a_child_behind_it_fails_and_doctor_names_the_held_line(app, tasks):
    parent = app.enqueue("parent", {"ordered": True}, limits=LINE, tenant="acme")
    drain(app)
    [child] = app.jobs.list(parent_id=parent.id)
    with pytest.raises(JobFailed) as raised:
        parent.result(0)
    assert raised.value.reason == "deadlock"
    assert parent.info().last_error == (
        f"Deadlock: this wait could never end: job {parent.id} gathers job {child.id}; "
        f"job {child.id} is behind job {parent.id} in the ordered limit 'line'"
    )
    assert problems(app) == [
        f"job {parent.id} has failed, and holds up 1 more in the ordered limit 'line' of tenant 'acme'"
    ]
    app.jobs.delete(ids=[parent.id])
    drain(app)
    assert (states(app), problems(app)) == (["completed"], [])


def test_the_innermost_gatherer_is_the_one_to_fail(app, tasks):
    app.enqueue("parent", {"task": "parent", "args": {"ordered": True}}, limits=GOES_ON)
    drain(app)
    outer, inner, last = states(app)
    assert (inner, last) == ("deadlock", "completed")
    assert outer not in ("deadlock", "blocked")


def test_a_parent_cannot_gather_its_own_successor(app, tasks):
    app.enqueue("parent", {"options": {"key": "k", "on_conflict": "replace"}}, key="k")
    drain(app)
    assert states(app) == ["deadlock", "completed"]


def test_a_later_step_of_a_gathered_workflow_cannot_be_behind_the_gatherer(app, tasks):
    flow = Workflow("flow")
    flow.add("second", app.bind("noop", limits=GOES_ON), after=[flow.add("first", app.bind("noop"))])

    @app.task(limits=GOES_ON)
    def starter():
        job = oarlock.current()
        job.gather([job.spawn("flow", flow.bind())])

    starter.enqueue()
    drain(app)
    assert states(app) == ["deadlock", "completed", "completed", "completed"]


def test_two_jobs_cannot_gather_each_other(app, tasks):
    first, second = app.enqueue("watcher"), app.enqueue("watcher")
    app.signal(first.id, "which", second.id)
    app.signal(second.id, "which", first.id)
    drain(app)
    advance_clock(app, 5)  # to the next poll of the one that is left
    drain(app)
    assert states(app) == ["permanent", "deadlock"]


def test_a_member_cannot_gather_its_own_set(app, tasks):
    job_set = app.job_sets.create()
    app.signal(app.enqueue("watcher", job_set=job_set.id).id, "which", job_set.id)
    job_set.close()
    drain(app)
    assert states(app) == ["member_failed", "deadlock"]


def test_a_cycle_that_no_hint_announces_is_found_by_maintenance(app, tasks):
    app.enqueue("parent", {"options": {"key": "k", "delay": 3600}}, limits=GOES_ON)
    drain(app)
    app.enqueue("noop", key="k", on_conflict="replace", limits=GOES_ON)
    drain(app)
    drain(app)  # which begins with the maintenance, now that the line has stalled
    app._database.run(deadlocks.break_stalled_lines())
    drain(app)
    assert states(app) == ["deadlock", "completed"]


def test_waits_that_can_end_are_left_alone(app, tasks):
    head = app.enqueue("approval", limits=GOES_ON)
    app.enqueue("parent", {"ordered": True}, key="k")
    app.enqueue("parent", {"task": "approval"}, limits=[Limit("other", ordered=True)])
    drain(app)
    app.enqueue("noop", key="k", on_conflict="replace", limits=GOES_ON)
    drain(app)
    app._database.run(deadlocks.break_stalled_lines())
    assert (set(states(app)), problems(app)) == ({"blocked"}, [])
    assert app._database.run(stuck_jobs.cycle_behind(head.id)) is None
    for job in app.jobs.list(task="approval"):
        app.signal(job.id, "go")
    drain(app)
    assert set(states(app)) == {"completed"}


def test_a_cycle_with_a_locked_job_is_broken_once_the_lock_is_gone(postgres_url):
    app = App(postgres_url)
    approval = app.task(name="approval", key="k", limits=LINE)(lambda: oarlock.current().wait_for("go"))
    first = approval.enqueue()
    first.cancel()
    second = approval.enqueue()
    drain(app)
    first.retry()
    behind = app.enqueue("approval", key=None, limits=LINE)
    with psycopg.connect(postgres_url) as other:
        other.execute("select from oarlock.job where id = %s for update", [second.id])
        app._database.run(maintenance.reconcile(0))
        cycle = app._database.run(stuck_jobs.cycle_behind(behind.id))
        assert [wait.job_id for wait in cycle] == [first.id, second.id]
    advance_clock(app, 1)
    app._database.run(maintenance.reconcile(0))
    assert sql(app, "select job_id from {line} order by job_id") == [(second.id,), (behind.id,)]
    app.close()


async def read_stream(job):
    return [value async for value in job.astream()]


WAYS_TO_BLOCK = {
    "result": lambda job: job.result(),
    "aresult": lambda job: asyncio.run(job.aresult()),
    "stream": lambda job: list(job.stream()),
    "astream": lambda job: asyncio.run(read_stream(job)),
}


@pytest.mark.parametrize("way", WAYS_TO_BLOCK)
def test_a_task_cannot_block_on_a_job_that_needs_what_it_holds(app, tasks, way):
    cases = {
        "is behind job": {"limits": GOES_ON},
        "waits for its key": {"key": "k", "on_conflict": "replace"},
        "needs the limit 'one'": {"limits": [Limit("one", concurrency=1)]},
        "needs the limit 'ten'": {"limits": [Limit("ten", concurrency=10, cost=6)]},
        "fits": {"limits": [Limit("two", concurrency=2), Limit("rate", rate=100)]},
    }

    @app.task(retry=Retry(attempts=1))
    def blocking(case: str):
        return WAYS_TO_BLOCK[way](app.enqueue("noop", **cases[case]))

    jobs = {case: blocking.using(**options).enqueue(case) for case, options in cases.items()}
    drain(app)
    assert jobs.pop("fits").info().state == "completed"
    for case, job in jobs.items():
        assert job.info().last_error.startswith(f"{InvalidJob.__name__}: this wait could never end")
        assert case in job.info().last_error


def test_a_cycle_is_found_in_exactly_the_graphs_that_have_one():
    def has_cycle(edges):
        try:
            TopologicalSorter(edges).prepare()
        except CycleError:
            return True
        return False

    chance = random.Random(0)
    for _ in range(500):
        edges = {n: chance.sample(range(10), chance.choice([0, 0, 1, 1, 2])) for n in range(9)}
        graph = {n: [Wait(n, on, "gather") for on in targets] for n, targets in edges.items()}
        cycles = list(wait_graph._cycles(graph))
        members = [wait.job_id for cycle in cycles for wait in cycle]
        assert len(members) == len(set(members))
        for cycle in cycles:
            assert [wait.on for wait in cycle] == [wait.job_id for wait in cycle[1:] + cycle[:1]]
        assert not has_cycle({n: targets for n, targets in edges.items() if n not in members})
