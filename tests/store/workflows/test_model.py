"""Random graphs, finished in random orders, against a small model of the rules."""

from typing import NamedTuple

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from oarlock import Workflow
from oarlock.model.claims import Failure, Outcome
from tests.store.workflows.remote import Remote, statuses


class Plan(NamedTuple):
    after: list[str]
    policy: str
    wanted: bool
    # None for a single job.
    width: int | None
    fails: bool


@st.composite
def graphs(draw):
    plans = {}
    for name in "abcdefg"[: draw(st.integers(1, 7))]:
        width = draw(st.sampled_from([None, None, None, 0, 1, 3]))
        plans[name] = Plan(
            after=draw(st.lists(st.sampled_from(list(plans)), unique=True, max_size=3)) if plans else [],
            policy=draw(st.sampled_from(["halt", "skip", "continue"])),
            wanted=draw(st.integers(0, 4)) < 4,
            width=width,
            fails=width != 0 and draw(st.integers(0, 3)) == 3,
        )
    return {name: plans[name] for name in draw(st.permutations(list(plans)))}


def fate(plans, name):
    """What becomes of a step if nothing halts the workflow first."""
    plan = plans[name]
    if any(fate(plans, earlier) in ("fails", "cut off") for earlier in plan.after):
        return "cut off"
    return "unwanted" if not plan.wanted else "fails" if plan.fails else "completes"


def status_of(plan, fate):
    if fate == "fails":
        return "skipped" if plan.policy == "skip" else "failed"
    return "completed" if fate == "completes" else "skipped"


def jobs_of(name, plan):
    return [name] if plan.width is None else [f"{name}[{n}]" for n in range(plan.width)]


def ancestors(plans, name):
    return {each for earlier in plans[name].after for each in (earlier, *ancestors(plans, earlier))}


def play(remote, plans, data, completed):
    """Finish jobs a few at a time, as the plans say. Gives those that were launched."""
    launched, held = [], {}
    while True:
        for label, claim in remote.claim().items():
            for earlier in ancestors(plans, label[0]):
                assert not plans[earlier].wanted or set(jobs_of(earlier, plans[earlier])) <= completed
            launched.append(label)
            held[label] = claim
        if not held:
            return launched
        outcomes = []
        for label in data.draw(st.lists(st.sampled_from(sorted(held)), min_size=1, max_size=3, unique=True)):
            plan, claim = plans[label[0]], held.pop(label)
            if plan.fails and label == jobs_of(label[0], plan)[0]:
                outcomes.append(Outcome(claim, "failed", failure=Failure("Error", ""), reason="permanent"))
            else:
                outcomes.append(Outcome(claim, "completed", f'"{label}"'))
                completed.add(label)
        remote.report(*outcomes)


@settings(
    max_examples=60, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
@given(graphs(), st.data())
def test_a_workflow_ends_as_the_model_says_and_a_retry_finishes_it(app, plans, data):
    app.jobs.cancel(state=["ready", "blocked", "running"])
    flow = Workflow("random", context={"go": True})
    for name, plan in plans.items():
        options = {
            "after": plan.after,
            "on_failure": plan.policy,
            "when": {"path": "go", "value": plan.wanted},
        }
        if plan.width is None:
            flow.add(name, app.bind("work"), **options)
        else:
            flow.map(name, app.bind("work"), over=range(plan.width), **options)
    remote, job, completed = Remote(app), app.start(flow), set()
    launched = play(remote, plans, data, completed)

    fates = {name: fate(plans, name) for name in plans}
    expected = {name: status_of(plans[name], fates[name]) for name in plans}
    due = [
        job for name in plans if fates[name] in ("completes", "fails") for job in jobs_of(name, plans[name])
    ]
    status, found = app.workflows.get(job.id).status, statuses(app, job)
    if halting := [name for name in plans if fates[name] == "fails" and plans[name].policy == "halt"]:
        assert status == "failed"
        assert "failed" in [found[name] for name in halting]
        assert all(found[name] in (expected[name], "cancelled") for name in plans)
        assert len(launched) == len(set(launched).intersection(due))
    else:
        clean, hopeless = "fails" not in fates.values(), set(expected.values()) == {"failed"}
        assert status == ("completed" if clean else "failed" if hopeless else "partially_failed")
        assert (found, sorted(launched)) == (expected, sorted(due))

    assert app.workflows.retry(job.id) == (status != "completed")
    mended = {name: plan._replace(fails=False) for name, plan in plans.items()}
    left = [name for name in plans if plans[name].wanted and found[name] != "completed"]
    relaunched = play(remote, mended, data, completed)
    assert sorted(relaunched) == sorted(job for name in left for job in jobs_of(name, plans[name]))
    assert job.result(0) == {
        name: name if plan.width is None else {"results": jobs_of(name, plan)}
        for name, plan in plans.items()
        if plan.wanted
    }
