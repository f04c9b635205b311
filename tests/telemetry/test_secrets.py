import json
import logging
from dataclasses import dataclass
from datetime import date
from typing import Literal

import msgspec
import pytest

import oarlock
from oarlock import App, InvalidJob, Retry, Workflow
from oarlock.model.claims import MAX_MESSAGE
from oarlock.model.secrets.redaction import Scrubber, hide_arguments
from oarlock.store.reports import secret_arguments
from tests.support.helpers import drain, sql

SECRET = "hunter2'\"\\é\nxyzzy"
ONCE = Retry(attempts=1)


def leaks(value):
    text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    return "hunter2" in text or "xyzzy" in text


def shown(app, job_id):
    """As a process without the task's code would show it."""
    reader = App(app._database.url)
    [job] = reader._database.run(secret_arguments.hidden([reader.job(job_id)]))
    reader.close()
    return job


@pytest.mark.parametrize("spell", [str, repr, ascii, json.dumps, lambda text: repr(text.encode())])
def test_a_secret_is_found_however_it_is_quoted(spell):
    assert not leaks(Scrubber([{"nested": [SECRET]}])(f"refused {spell(SECRET)}!"))


def test_only_secrets_are_replaced_and_only_once():
    scrub = Scrubber([123456, "secret", "a", True, None])
    assert scrub(scrub("a True pin 123456")) == "a True pin [secret]"
    assert scrub.within({"pin": 123456, "n": [7]}) == {"pin": "[secret]", "n": [7]}


def test_errors_logs_and_events_do_not_repeat_a_secret(app, caplog):
    received, events = [], []
    app.on("failed")(events.append)

    @app.task(name="login", secret=["password"], retry=ONCE)
    def login(user: str, password: str):
        received.append(password)
        try:
            {}[password]
        except KeyError:
            oarlock.current().logger.exception("Trying %s with %s", user, password)
            # The message is cut in the middle of the secret.
            raise ValueError("." * (MAX_MESSAGE // 2 - 8) + password + "." * MAX_MESSAGE) from None

    job = login.enqueue("ann", SECRET)
    assert shown(app, job.id).args == {"user": "ann", "password": "[secret]"}
    with caplog.at_level(logging.INFO):
        drain(app)

    info = app.job(job.id)
    assert (received, info.args["password"]) == ([SECRET], SECRET)
    assert "Trying ann with [secret]" in caplog.text
    assert "KeyError: '[secret]'" in caplog.text
    assert len(events) == 1
    assert not leaks([caplog.text, info.errors, info.last_error, events])


def test_a_worker_s_marks_cover_producers_without_the_code(app):
    @app.task(name="login", aliases=["old"], secret=["password"])
    def login(password: str):
        oarlock.current().progress(tried=password)
        return f"welcome, {password}"

    producer = App(app._database.url)
    job = producer.enqueue("old", {"password": SECRET})
    plain = producer.enqueue("other", {"password": "visible"})
    producer.close()
    drain(app)
    info = shown(app, job.id)
    assert (info.result, info.progress) == ("welcome, [secret]", {"tried": "[secret]"})
    assert not leaks(info)
    assert shown(app, plain.id).args == {"password": "visible"}


def test_a_job_s_own_mark_follows_it_through_a_dead_letter_queue(sqlite_url):
    app = App(sqlite_url)
    app.task(name="login", retry=ONCE, dead_letter="dead")(lambda password: 1 / 0)
    job = app.enqueue("login", {"password": SECRET}, secret=["password"])
    drain(app, queues=["default"])
    [copy] = app.jobs.list(queue="dead")
    assert shown(app, copy.id).args == {"password": "[secret]"}
    app.jobs.delete(ids=[job.id])
    assert app.jobs.redrive(queue="dead") == 1
    [again] = app.jobs.list(queue="default")
    assert shown(app, again.id).args == {"password": "[secret]"}
    app.close()


def test_a_workflow_hides_the_secrets_of_its_steps(sqlite_url):
    app = App(sqlite_url)
    login = app.task(name="login", secret=["password"])(lambda user, password: None)
    inner, flow = Workflow("inner"), Workflow("outer")
    inner.add("deep", login.bind("bob", SECRET))
    flow.add("first", login.bind("ann", SECRET))
    flow.add("inner", inner)
    flow.map("each", login, over=[SECRET], item="password", args={"user": "cy"})
    app.start(flow)
    jobs = [shown(app, job.id) for job in app.jobs.list()]
    assert len(jobs) == 5
    assert not leaks(jobs)
    assert jobs[-1].args["steps"][0]["args"] == {"user": "ann", "password": "[secret]"}
    app.close()


def test_a_batch_s_error_repeats_none_of_its_items(sqlite_url):
    app = App(sqlite_url)

    @app.batch(name="many", size=2, wait=30, secret=["tokens"], retry=ONCE)
    def many(tokens: list[str]):
        raise ValueError(tokens)

    jobs = app.enqueue_many([many.bind("hunter2"), many.bind("xyzzy")])
    drain(app)
    assert [app.job(job.id).last_error for job in jobs] == ["ValueError: ['[secret]', '[secret]']"] * 2
    app.close()


def test_validation_does_not_quote_a_secret():
    app = App()

    @app.task(name="pick", secret=["code"])
    def pick(code: Literal["a"], colour: Literal["red"] = "red"): ...

    with pytest.raises(InvalidJob, match=r"'code' of pick does not fit its annotation$"):
        pick.bind("hunter2")
    with pytest.raises(InvalidJob, match="blue"):
        pick.bind("a", "blue")


def test_a_mark_that_would_not_protect_is_refused():
    app = App()
    for options, cause in [
        ({"secret": ["pasword"]}, "no parameter"),
        ({"secret": "password"}, "a list"),
        ({"secret": ["password"], "key": "login:{password}"}, "would show in a key"),
    ]:
        with pytest.raises(InvalidJob, match=cause):
            app.task(name="login", **options)(lambda password: None)
    task = app.task(name="login", secret=["password"])(lambda password: None)
    assert "password" in task.using(secret=None).bind("x")._spec.meta


@pytest.mark.slow
def test_the_worker_s_log_and_the_cli_hide_it(sqlite_url, make_project):
    project = make_project(sqlite_url)
    project.write("""
        import logging

        @app.task(name="login", secret=["password"], retry=Retry(attempts=1))
        async def login(password):
            logging.getLogger("library").warning("sending %r", password)
            raise ValueError(password)
    """)
    job = project.app.enqueue("login", {"password": SECRET})
    project.app.schedules.create("nightly", "0 3 * * *", project.app.bind("login", {"password": SECRET}))
    project.app.schedules.create(
        "own", "0 3 * * *", project.app.bind("other", {"pin": SECRET}, secret=["pin"])
    )
    worker = project.worker("--drain", ready=False)
    assert worker.wait() == 0
    commands = [("jobs", "show", job.id), ("jobs", "list", "--json"), ("schedules", "list", "--json")]
    commands += [("schedules", "show", "own"), ("schedules", "delete", "nightly", "--json")]
    for text in [worker.log, *(project.cli(*command).stdout for command in commands)]:
        assert "[secret]" in text
        assert not leaks(text)
    assert "sending '[secret]'" in worker.log


@pytest.mark.parametrize(
    "graph",
    [
        {"steps": [{"spec": {"task": []}}]},
        {"name": "w", "steps": [{"name": "s", "spec": {"task": "t"}, "fan_out": 1}]},
        {"name": "w", "steps": [{"name": "s", "spec": {"task": "t", "meta": 1}}]},
        {"name": "w", "steps": [{"name": "s", "spec": {"task": "t"}, "workflow": [SECRET]}]},
        {"password": SECRET},
        "unparsed",
    ],
)
def test_what_only_claims_to_be_a_workflow_is_hidden_whole(graph):
    assert hide_arguments("oarlock.workflow", graph, {}) == "[secret]"


@pytest.mark.parametrize("mark", [1, None, [[]]])
def test_a_malformed_mark_leaves_the_task_s_own_in_force(mark):
    assert hide_arguments("t", {"pin": 1234}, {"t": ["pin"]}, {"secret": mark}) == {"pin": "[secret]"}


def test_the_task_name_of_workflows_is_reserved():
    with pytest.raises(InvalidJob, match="reserved"):
        App().bind("oarlock.workflow", {"steps": []})
    with pytest.raises(InvalidJob, match="reserved"):
        App().task(name="oarlock.workflow")(lambda: None)


@dataclass
class Identity:
    born: date
    keys: tuple[bytes, ...]


def test_a_secret_is_hidden_as_the_task_receives_it(sqlite_url):
    app = App(sqlite_url)

    @app.task(name="sign", secret=["key", "who"], retry=ONCE)
    def sign(key: bytes, who: Identity):
        raise ValueError(f"bad {key!r} {who} {who.keys[0].decode()}")

    job = sign.enqueue(b"\xffhunter2'", Identity(date(1990, 1, 2), (SECRET.encode(),)))
    drain(app)
    info = app.job(job.id)
    assert info.last_error == "ValueError: bad [secret] Identity(born=[secret], keys=([secret],)) [secret]"
    assert not leaks(info.errors)
    app.close()


def test_a_value_too_dear_to_search_is_hidden_whole(sqlite_url):
    app = App(sqlite_url)
    tokens = [f"hunter2-{n}" for n in range(5000)]
    job = app.job(app.enqueue("check", {"tokens": tokens, "user": "ann"}, secret=["tokens"]).id)
    result, error = json.dumps(tokens), f"bad {tokens[7]}"
    app.jobs.cancel(ids=[job.id])
    sql(app, "update {history} set result = :result, last_error = :error", result=result, error=error)
    job = shown(app, job.id)
    assert (job.result, job.last_error) == ("[secret]", "bad [secret]")
    assert job.args == {"tokens": "[secret]", "user": "ann"}

    flow = Workflow("wide")
    flow.map("each", app.task(name="use", secret=["token"])(lambda token: None), over=tokens, item="token")
    graph = shown(app, app.start(flow).id).args
    assert (graph["name"], graph["steps"]) == ("wide", ["[secret]"])
    app.close()


def test_the_cli_hides_the_secrets_of_a_workflow(sqlite_url, make_project):
    project = make_project(sqlite_url)
    app, flow = project.app, Workflow("flow")
    app.task(name="echo")(lambda password: password)
    app.task(name="fail", retry=ONCE)(lambda: {}[SECRET])
    first = flow.add("first", app.bind("echo", {"password": SECRET}, secret=["password"]))
    flow.add("second", app.bind("fail"), after=[first])
    job = app.start(flow)
    drain(app)
    assert leaks(app.workflows.get(job.id).error)
    for command in [("list", "--json"), ("show", job.id)]:
        text = project.cli("workflows", *command).stdout
        assert "[secret]" in text
        assert not leaks(text)
