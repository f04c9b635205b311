"""What a graph's steps take from each other, `always` steps, undos, and reruns from a step."""

from dataclasses import dataclass

import pytest

import oarlock
from oarlock import Fail, InvalidJob, JobFailed, Workflow
from oarlock.model import graph_runs
from oarlock.store.workflows import runs
from tests.store.workflows.remote import Remote, statuses
from tests.store.workflows.test_graphs import declare
from tests.support.helpers import advance_clock, drain


@dataclass
class Payment:
    cents: int


@pytest.fixture
def effects():
    return []


@pytest.fixture
def broken():
    return set()


@pytest.fixture
def do(app, effects, broken):
    @app.task(name="do")
    def do(what: str) -> str:
        if what in broken:
            raise Fail(what)
        effects.append(what)
        return what

    return do


@pytest.fixture
def undo(app, do):
    return app.task(name="undo")(lambda what: do(f"undo {what}"))


def test_a_step_takes_results_as_arguments_decoded_to_its_annotations(app):
    @app.task
    def charge(cents: int) -> Payment:
        return Payment(cents)

    @app.task
    def total(first: Payment, rest: list[Payment], skipped: Payment | None) -> int:
        return first.cents + sum(each.cents for each in rest) + bool(skipped)

    flow = Workflow("order")
    paid, tips = flow.add("paid", charge.bind(100)), flow.map("tips", charge, over=[10, 20])
    never = flow.add("never", charge.bind(1), when={"path": "missing"})
    flow.add("total", total.bind(paid.result, tips.result, skipped=never.result))
    job = app.start(flow)
    drain(app)
    assert job.result(0)["total"] == 130
    for misuse in (lambda: charge.enqueue(paid.result), lambda: total.bind(paid.result, [paid.result], None)):
        with pytest.raises(InvalidJob):
            misuse()


@pytest.mark.parametrize("policy", ["halt", "skip", "continue"])
def test_an_always_step_runs_whatever_became_of_its_dependencies(app, policy):
    flow = declare(app, {"a": "", "b": "a", "c": "b"}, a={"on_failure": policy}, c={"always": True})
    remote, job = Remote(app), app.start(flow)
    remote.fail(remote.claim()["a"])
    [(name, claim)] = remote.claim().items()
    assert (name, app.workflows.get(job.id).status) == ("c", "running")
    remote.complete(claim)
    assert (job.info().state, statuses(app, job)["c"]) == ("failed", "completed")


def test_a_partly_failed_fan_out_keeps_the_results_that_it_has(app, do, broken):
    broken.add("b")
    flow = Workflow("partly")
    each = flow.map("each", do, over=list("abc"), on_failure="continue")
    flow.add("count", app.task(name="count")(lambda results: results).bind(each.result), always=True)
    job = app.start(flow)
    drain(app)
    partial = ["a", None, "c"]
    assert app.workflows.get(job.id).context == {"each": {"results": partial}, "count": partial}


def booking(do, undo):
    inner = Workflow("inner")
    inner.add("car", do.bind("car"), undo=undo)
    flow = Workflow("trip")
    flow.add("quote", do.bind("quote"))
    flow.add("flight", do.bind("flight"), after=["quote"], undo=do.bind("call the airline"))
    flow.map("rooms", do, over=["room"] * 2, after=["flight"], undo=undo)
    flow.add("inner", inner, after=["rooms"])
    flow.add("pay", do.using(delay=60).bind("pay"), after=["inner"], undo=undo)
    return flow


BOOKED = ["flight", "room", "room", "car"]
UNDONE = ["undo car", "undo room", "undo room", "call the airline"]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["failure", "cancel"])
def test_completed_steps_are_undone_in_reverse_and_done_again_by_a_retry(
    app, do, undo, effects, broken, ending
):
    broken.add("pay")
    job = app.start(booking(do, undo), retention=0)
    drain(app)
    job.cancel() if ending == "cancel" else advance_clock(app, 61)
    drain(app)
    assert (effects, app.job(job.info().undo_id).state) == (["quote", *BOOKED, *UNDONE], "completed")
    effects.clear()
    broken.clear()
    assert job.retry()
    drain(app)
    advance_clock(app, 61)
    drain(app)
    assert (effects, job.info().state) == ([*BOOKED, "pay"], "completed")


def test_an_undo_that_fails_stops_no_other_and_holds_up_a_retry(app, do, undo, effects, broken):
    broken.add("undo car")
    job = app.start(booking(do, undo))
    drain(app)
    job.cancel()
    drain(app)
    undoing = app.jobs.handle(job.info().undo_id)
    with pytest.raises(JobFailed, match="inner/car"):
        undoing.result(0)
    assert (effects[5:], job.retry()) == (UNDONE[1:], False)
    broken.clear()
    assert undoing.retry()
    drain(app)
    assert (effects[5:], job.retry()) == ([*UNDONE[1:], "undo car"], True)


def test_a_workflow_is_rerun_from_a_step(app, do, effects, broken):
    flow, previous = Workflow("chain"), []
    for name in "abcd":
        previous = [flow.add(name, do.bind(name), after=previous)]
    broken.add("d")
    job = app.start(flow)
    drain(app)
    broken.clear()
    with pytest.raises(InvalidJob, match="no step named"):
        job.retry(from_step="e")
    assert job.retry(from_step="b")
    drain(app)
    assert ("".join(effects), job.info().state) == ("abcbcd", "completed")


def test_a_long_chain_reads_its_context_as_it_was_when_each_step_began(app, monkeypatch):
    monkeypatch.setattr(graph_runs, "MAX_COPIED_RESULTS", 1)
    monkeypatch.setattr(runs, "MIN_KEPT_STEPS", 2)
    count = app.task(name="count")(lambda: len(oarlock.current().context))
    flow, previous = Workflow("chain", context={"given": 0}), []
    for n in range(6):
        previous = [flow.add(f"s{n}", count.bind(), after=previous)]
    flow.add("early", count.using(delay=60).bind(), after=["s2"])
    job = app.start(flow)
    drain(app)
    advance_clock(app, 61)
    drain(app)
    assert job.result(0) == {f"s{n}": n + 1 for n in range(6)} | {"early": 4}


def test_cancelling_reaches_the_children_of_a_child_that_has_finished(app):
    @app.task
    def node(depth: int):
        job = oarlock.current()
        if depth:
            job.spawn("child", node.bind(depth - 1))
        if depth in (0, 3):
            job.wait_for("never")

    job = node.enqueue(3)
    drain(app)
    job.cancel()
    drain(app)
    assert [each.state for each in app.jobs.list()] == ["cancelled", "completed", "completed", "cancelled"]


def test_the_steps_of_a_scheduled_workflow_know_their_schedule(app):
    names = []
    inner, flow = Workflow("inner"), Workflow("nightly")
    inner.add("note", app.task(name="note")(lambda: names.append(oarlock.current().schedule.name)).bind())
    flow.add("inner", inner)
    app.schedules.create("nightly", "0 0 * * *", flow.bind())
    app.schedules.trigger("nightly")
    drain(app)
    assert names == ["nightly"]
