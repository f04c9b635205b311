"""Steps that run a job for each item of a list."""

import contextlib
import json

import pytest

import oarlock
from oarlock import JobFailed, Workflow
from oarlock.model.claims import Outcome
from oarlock.store.fetching import maintenance
from oarlock.store.jobs import outcomes
from tests.store.workflows.remote import Remote, statuses
from tests.support.helpers import drain, sql


def test_a_fan_out_gathers_in_the_order_of_its_list(app):
    remote = Remote(app)
    flow = Workflow("flow", context={"order": {"lines": ["x", "y", "z"]}})
    flow.map("pick", app.bind("pick", {"fast": True}), over="order.lines", item="line")
    job = app.start(flow)
    claims = remote.claim()
    payload = {"fast": True, "line": "y", "_index": 1, "_context": {"order": {"lines": ["x", "y", "z"]}}}
    assert json.loads(claims["pick[1]"].args) == payload
    for n in (2, 0):
        remote.complete(claims[f"pick[{n}]"], n)
    counts = app.workflows.get(job.id).steps[0].fan_out
    assert (counts.total, counts.completed, counts.failed) == (3, 2, 0)
    remote.complete(claims["pick[1]"], 1)
    assert job.result(0) == {"pick": {"results": [0, 1, 2]}}


def test_a_wide_fan_out_shares_one_copy_of_the_context(app):
    @app.task
    def numbers() -> list[int]:
        return list(range(1500))

    @app.task
    async def scale(by: int, n: int) -> int:
        return n * by * ((await oarlock.current().acontext())["sign"] if n % 100 == 0 else -1)

    @app.task
    def negate(n: int) -> int:
        return n * (oarlock.current().context["sign"] if n % 100 == 0 else -1)

    flow = Workflow("flow", context={"sign": -1})
    scaled = flow.map("scale", scale, over=flow.add("numbers", numbers.bind()), args={"by": 2})
    flow.map("negate", negate, over=scaled)
    job = app.start(flow)
    drain(app)
    assert job.result(0)["negate"] == {"results": list(range(0, 3000, 2))}
    assert sql(app, "select max(length(args)) from {history} where parent_id is not null")[0][0] < 100


@pytest.mark.parametrize(
    ("items", "error"),
    [([], None), (None, "no list at 'items'"), ("ab", "no list at 'items'"), ([1, 2, 3], "limit of 2")],
)
def test_a_fan_out_with_nothing_to_run_ends_at_once(app, items, error):
    flow = Workflow("flow", context={"items": items})
    flow.map("each", app.bind("work"), over="items", max_items=2)
    job = app.start(flow)
    if error:
        with pytest.raises(JobFailed, match=error):
            job.result(0)
    else:
        assert job.result(0) == {"each": {"results": []}}


@pytest.mark.parametrize("policy", ["halt", "continue"])
def test_a_failed_item_halts_at_once_but_other_policies_wait_for_the_rest(app, policy):
    remote = Remote(app)
    flow = Workflow("flow")
    flow.map("each", app.bind("work"), over=range(2), on_failure=policy)
    job = app.start(flow)
    claims = remote.claim()
    remote.fail(claims["each[0]"])
    assert statuses(app, job) == {"each": "failed" if policy == "halt" else "running"}
    remote.complete(claims["each[1]"])
    assert app.job(claims["each[1]"].id).state == ("cancelled" if policy == "halt" else "completed")
    assert statuses(app, job) == {"each": "failed"}


def test_a_fan_out_that_lost_a_result_fails_rather_than_shifting_the_others(app):
    remote = Remote(app)
    flow = Workflow("flow")
    flow.map("each", app.bind("work"), over=range(3))
    job = app.start(flow)
    claims = remote.claim()
    remote.complete(claims["each[1]"])
    app.jobs.delete(ids=[claims["each[1]"].id])
    remote.report(*(Outcome(claims[f"each[{n}]"], "completed") for n in (0, 2)))
    with pytest.raises(JobFailed, match="1 of its jobs were deleted"):
        job.result(0)


def test_an_ending_in_a_fan_out_reads_as_little_however_wide_it_is(app):
    def bytes_read(width):
        remote, flow, read = Remote(app), Workflow("flow"), []
        flow.map("each", app.bind("work"), over=range(width))
        app.start(flow)
        claims = list(remote.claim().values())
        remote.report(*(Outcome(claim, "completed") for claim in claims[: width // 2]))
        app._database.run(outcomes.settle([Outcome(claims[width // 2], "completed")]))
        app._database.run(recording(maintenance.reconcile(0.0), read))
        return len(str(read))

    assert bytes_read(2000) < 2 * bytes_read(20)


def recording(op, answers):
    with contextlib.suppress(StopIteration):
        answers.append(None)
        while True:
            answers.append((yield op.send(answers[-1])))
