"""Random graphs and durable tasks, with random failures, against a small model of the rules."""

import itertools
import json
from collections import Counter
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import oarlock
from oarlock import Retry, Workflow
from oarlock.model.claims import Failure, Outcome
from oarlock.testing import Sandbox
from tests.store.workflows.remote import Remote, statuses


class Plan(NamedTuple):
    after: list[str]
    policy: str
    wanted: bool
    # None for a single job.
    width: int | None
    fails: bool
    has_undo: bool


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
            has_undo=draw(st.booleans()),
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
    """Finish jobs a few at a time, as the plans say. Gives those that were launched, and those undone."""
    launched, undone, held = [], [], {}
    while True:
        for label, claim in remote.claim().items():
            if claim.task == "undo":
                held[f"undo {label}"] = claim
                continue
            for earlier in ancestors(plans, label[0]):
                assert not plans[earlier].wanted or set(jobs_of(earlier, plans[earlier])) <= completed
            launched.append(label)
            held[label] = claim
        if not held:
            return launched, undone
        outcomes = []
        for label in data.draw(st.lists(st.sampled_from(sorted(held)), min_size=1, max_size=3, unique=True)):
            claim = held.pop(label)
            if claim.task == "undo":
                undone.append(json.loads(claim.args)["label"])
                outcomes.append(Outcome(claim, "completed"))
            elif plans[label[0]].fails and label == jobs_of(label[0], plans[label[0]])[0]:
                outcomes.append(Outcome(claim, "failed", failure=Failure("Error", ""), reason="permanent"))
            else:
                outcomes.append(Outcome(claim, "completed", f'"{label}"'))
                completed.add(label)
        remote.report(*outcomes)


@pytest.mark.slow
@settings(
    max_examples=60, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
@given(graphs(), st.data())
def test_a_workflow_ends_as_the_model_says_and_a_retry_finishes_it(app, plans, data):
    while app.jobs.cancel(
        state=["ready", "blocked", "running"]
    ):  # what an earlier example left, and its undos
        Remote(app).reconcile()
    undo = app.tasks.get("undo") or app.task(name="undo")(lambda label: None)
    flow = Workflow("random", context={"go": True})
    for name, plan in plans.items():
        options = {
            "after": plan.after,
            "on_failure": plan.policy,
            "when": {"path": "go", "value": plan.wanted},
            "undo": undo if plan.has_undo else None,
        }
        if plan.width is None:
            flow.add(name, app.bind("work"), **options)
        else:
            flow.map(name, app.bind("work"), over=range(plan.width), **options)
    remote, job, completed = Remote(app), app.start(flow), set()
    launched, undone = play(remote, plans, data, completed)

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

    # A job that a halt cancelled as it ran has no result, and so is not undone.
    results = {each.result for each in app.jobs.list(parent_id=job.id, state="completed")}
    to_undo = [label for label in results if plans[label[0]].has_undo and status != "completed"]
    assert sorted(undone) == sorted(to_undo)
    for first, second in itertools.combinations(undone, 2):
        assert first[0] not in ancestors(plans, second[0])

    assert app.workflows.retry(job.id) == (status != "completed")
    mended = {name: plan._replace(fails=False) for name, plan in plans.items()}
    stale = {name for name in plans if found[name] != "completed" and fates[name] != "unwanted"}
    stale |= {label[0] for label in undone}
    left = [name for name in plans if plans[name].wanted and stale & {name, *ancestors(plans, name)}]
    relaunched, undone = play(remote, mended, data, completed)
    assert not undone
    assert sorted(relaunched) == sorted(job for name in left for job in jobs_of(name, plans[name]))
    assert job.result(0) == {
        name: name if plan.width is None else {"results": jobs_of(name, plan)}
        for name, plan in plans.items()
        if plan.wanted
    }


class Step(NamedTuple):
    # How often its function raises before it returns.
    failures: int
    # The attempts of its own retry policy, if it has one.
    tries: int | None
    # Whether the task catches its error, and runs another step in its place.
    caught: bool
    # How often its undo raises before it returns. None if it has no undo.
    undo_failures: int | None
    then: str


ATTEMPTS = 3
programs = st.lists(
    st.builds(
        Step,
        failures=st.sampled_from([0, 0, 1, 2, 4]),
        tries=st.sampled_from([None, None, 2]),
        caught=st.booleans(),
        undo_failures=st.sampled_from([None, 0, 0, 1, 2]),
        then=st.sampled_from(["go on", "go on", "sleep", "raise once"]),
    ),
    min_size=1,
    max_size=5,
)


def run_once_through(program, cancelled):
    """The effects of the program if nothing were ever replayed, and whether it and its undos succeed."""
    effects, saved, errors = [], [], 0
    for n, step in enumerate(program):
        if step.tries or step.caught:
            succeeds = step.failures < (step.tries or 1)
        else:
            errors += step.failures
            succeeds = errors < ATTEMPTS
        if not (succeeds or step.caught):
            break
        effects.append(f"step {n}" if succeeds else f"backup {n}")
        saved.append((effects[-1], step))
        errors += step.then == "raise once"
        if errors >= ATTEMPTS:
            break
    else:
        if not cancelled:
            return effects, True, True
    undos = [(name, s.undo_failures < (s.tries or 25)) for name, s in saved if s.undo_failures is not None]
    effects += [f"undo {name}" for name, works in reversed(undos) if works]
    return effects, False, all(works for _, works in undos)


class Interpreter:
    def start(self, program):
        self.program, self.effects, self.calls = program, [], Counter()

    def effect(self, name, failures=0):
        self.calls[name] += 1
        if self.calls[name] <= failures:
            raise ConnectionError(name)
        self.effects.append(name)
        return name

    def run(self):
        job, taken = oarlock.current(), []
        for n, step in enumerate(self.program):

            def undo(name, step=step):
                self.effect(f"undo {name}", step.undo_failures)

            calls = job.using(
                retry=step.tries and Retry(attempts=step.tries, delay=n % 2 * 60),
                undo=None if step.undo_failures is None else undo,
            )
            try:
                taken.append(calls.step(f"step {n}", self.effect, f"step {n}", step.failures))
            except ConnectionError:
                if not step.caught:
                    raise
                taken.append(calls.step(f"backup {n}", self.effect, f"backup {n}"))
            if step.then == "sleep":
                job.sleep(f"sleep {n}", 60)
            elif step.then == "raise once" and not self.calls[n]:
                self.calls[n] += 1
                raise KeyError(n)
        job.wait_for("end")
        return taken


@pytest.fixture
def durable(app, url):
    interpreter = Interpreter()
    app.task(name="program", retry=Retry(attempts=ATTEMPTS))(interpreter.run)
    with Sandbox(app, url) as sandbox:
        yield interpreter, sandbox


@pytest.mark.slow
@settings(
    max_examples=30, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
@given(programs, st.booleans())
def test_a_durable_task_has_the_effects_of_one_run_with_no_replay(app, durable, program, cancelled):
    interpreter, sandbox = durable
    interpreter.start(program)
    job = app.enqueue("program", retry=Retry(attempts=ATTEMPTS))
    sandbox.advance(3600, allow_errors=True)
    job.cancel() if cancelled else app.signal(job.id, "end")
    sandbox.advance(3600, allow_errors=True)
    effects, completes, is_undone = run_once_through(program, cancelled)
    info = job.info()
    assert (interpreter.effects, info.result) == (effects, effects if completes else None)
    assert (app.job(info.undo_id).reason if info.undo_id else None) == (None if is_undone else "undo_failed")
