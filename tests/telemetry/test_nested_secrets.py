"""Secrets in nested fields, results and checkpoints, and where their values go from there."""

import logging
from dataclasses import dataclass

import pytest

import oarlock
from oarlock import Fail, InvalidJob, Workflow
from oarlock.store.reports import secret_arguments
from tests.support.helpers import drain
from tests.telemetry.test_secrets import SECRET, leaks, shown


@dataclass
class Login:
    user: str
    token: str


def everything_shown(app):
    run, jobs = app._database.run, app.jobs.list()
    return [
        [shown(app, job.id) for job in jobs],
        [run(secret_arguments.hidden_checkpoints(job)) for job in jobs],
        run(secret_arguments.hidden_workflows([app.workflows.get(each.id) for each in app.workflows.list()])),
    ]


@pytest.mark.parametrize("name", ["logins.token", "*.token"])
def test_a_nested_field_is_hidden_and_its_neighbours_are_not(app, name, caplog):
    @app.task(secret=[name])
    def sync(logins: list[Login]):
        raise Fail(f"refused {logins}")

    job = sync.enqueue([Login("ann", SECRET)])
    drain(app)
    assert shown(app, job.id).args == {"logins": [{"user": "ann", "token": "[secret]"}]}
    assert ("refused" in caplog.text, leaks([caplog.text, everything_shown(app)])) == (True, False)


def test_a_result_is_hidden_from_people_and_intact_for_programs(app):
    @app.task(secret=["result.token"])
    def login() -> Login:
        return Login("ann", SECRET)

    job = login.enqueue()
    drain(app)
    assert (job.result(0).token, shown(app, job.id).result) == (SECRET, {"user": "ann", "token": "[secret]"})


@pytest.mark.parametrize("name", ["password", "steps.login.token", "*.token"])
def test_a_secret_is_followed_into_checkpoints_children_and_the_undo(app, name, caplog):
    received = []

    @app.task
    def leaf(header: str):
        received.append(header)
        raise Fail(f"refused {header}")

    @app.task
    def child(options: dict[str, str]):
        flow = Workflow("inner")
        flow.add("leaf", leaf.bind(options["auth"]))
        oarlock.current().spawn("flow", flow.bind())
        oarlock.current().spawn("leaf", leaf.bind(options["auth"]))
        return options

    def refuse(login):
        raise Fail(f"cannot use {login['token']}")

    @app.task(secret=[name])
    def parent(password: str):
        job = oarlock.current()
        token = job.using(undo=refuse).step("login", lambda: {"token": SECRET})["token"]
        try:
            job.step("use", refuse, {"token": token})
        except Fail:
            job.gather([job.spawn("child", child.bind({"auth": f"Bearer {token}"}))])
        raise Fail(token)

    parent.enqueue(SECRET if name == "password" else "unused")
    with caplog.at_level(logging.INFO):
        drain(app)
    assert (received, app.jobs.count(reason="undo_failed")) == ([f"Bearer {SECRET}"] * 2, 1)
    assert not leaks(everything_shown(app))
    assert not leaks(caplog.text)


@pytest.mark.parametrize("name", ["result", "result.token"])
def test_a_steps_secret_result_is_hidden_in_its_workflow_and_the_later_steps(app, name, caplog):
    @app.task(secret=[name])
    def login() -> Login:
        return Login("ann", SECRET)

    @app.task
    def use(given: Login):
        raise Fail(f"refused {given.token}")

    flow = Workflow("flow")
    flow.add("use", use.bind(flow.add("login", login.bind(), undo=use).result))
    app.start(flow)
    drain(app)
    assert app.jobs.count(task=use.name, state="failed") == 2
    assert not leaks(everything_shown(app))
    assert not leaks(caplog.text)


def test_a_callbacks_secret_is_hidden_in_its_job_set(app):
    report = app.task(name="report", secret=["password"])(lambda password: None)
    app.job_sets.create(on_end=report.bind(SECRET))
    assert not leaks(everything_shown(app))


def test_a_path_that_begins_at_no_parameter_is_refused(app):
    with pytest.raises(InvalidJob, match=r"write '\*\.token'"):
        app.task(name="sync", secret=["token"])(lambda login: None)


@pytest.mark.parametrize("source", ["signal", "child"])
def test_a_secret_from_a_signal_or_a_child_is_followed_into_logs_and_children(app, source, caplog):
    mint = app.task(name="mint", secret=["result"])(lambda: SECRET)

    @app.task
    def use(code: str):
        raise Fail(f"refused {code}")

    @app.task(secret=["steps.code"] if source == "signal" else [])
    def parent():
        job = oarlock.current()
        code = job.wait_for("code") if source == "signal" else job.gather([job.spawn("mint", mint.bind())])[0]
        job.logger.warning("got %s", code)
        job.gather([job.spawn("use", use.bind(code))])

    app.signal(parent.enqueue().id, "code", SECRET)
    drain(app)
    assert app.jobs.count(state="failed") == 2
    assert not leaks([caplog.text, everything_shown(app)])
