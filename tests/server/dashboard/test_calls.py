"""Enqueueing and scheduling under declarations, and what is shown of encrypted and secret values."""

import html
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

import oarlock
from oarlock import App, Limit, Retry
from oarlock.server import Viewer
from tests.server.dashboard.support import Form, Mounted, drain, idle_worker, section, sign_in, words
from tests.support.helpers import dump

KEY = "k" * 32
FORMS = [
    ("/enqueue", "Enqueue job", {}),
    ("/schedules/new", "Create schedule", {"name": "s", "rule": "@daily"}),
]


@pytest.fixture
def owner(url):
    """The application that has the tasks' code, and the key."""
    with closing(App(url, encryption_keys=[KEY])) as owner:
        limits = [Limit("psp:{order}", concurrency=1)]

        @owner.task(name="charge", queue="payments", retry=Retry(2, [7, 9]), limits=limits, secret=["pin"])
        def charge(order: int, pin: str = ""): ...

        yield owner


def first_job(app):
    return app.jobs.list()[0] if app.jobs.count() else app.schedules.trigger("s").info()


@pytest.mark.slow
@pytest.mark.parametrize(("path", "button", "more"), FORMS)
def test_a_published_declaration_checks_the_form_and_gives_the_options(app, serve, owner, path, button, more):
    owner.declarations.publish()
    sign_in(site := serve(admin_token="admin"), "admin")
    assert "chargeorder, pin (optional)" in words(site.get(path)).replace("charge ", "charge")
    form = site.form(path, button)
    misspelt = form.send(400, task="chrage", args='{"order": 1}', **more)
    assert ("did you mean “charge”?" in misspelt, 'name="anyway"' in misspelt) == (True, True)
    for args, complaint in ('{"ordr": 1}', "no parameter 'ordr'"), ('{"order": "1"}', "must have type"):
        assert complaint in html.unescape(form.send(400, task="charge", args=args, **more))
    assert "not checked" not in form.says(task="charge", args='{"order": 7}', attempts=5, **more)
    job = first_job(app)
    assert (job.queue, job.retry.later_delays, job.limits) == (
        "payments",
        (9,),
        [Limit("psp:7", concurrency=1)],
    )
    assert job.retry.attempts == (5 if path == "/enqueue" else 2)


@pytest.mark.parametrize(("path", "button", "more"), FORMS)
def test_a_task_with_no_declaration_is_warned_of(app, site, path, button, more):
    idle_worker(app, ["charge"])
    assert "No declarations are published" in site.get(path)
    form = site.form(path, button)
    assert "did you mean" in form.send(400, task="charg", **more)
    assert "“charge” has no published declaration" in form.says(task="charge", **more)
    assert "is known to no Python worker" in form.says(task="charg", anyway=1, **more | {"name": "other"})


def test_editing_a_schedule_keeps_its_secrets_and_what_the_form_does_not_show(host, owner):
    site, charge = Mounted(host, owner), owner.tasks["charge"]
    call = charge.using(priority=3, encrypt=True).bind(1, "t0psecret")
    path = f"/schedules/{owner.schedules.create('s', '0 3 * * *', call, catch_up=600).id}/edit"
    assert "t0psecret" not in site.get(path)
    stale = site.form(path, "Save schedule")
    site.form(path, "Save schedule").send(
        rule="30 4 * * *", tz="Asia/Tokyo", jitter=20, until="2099-01-01T00:00"
    )
    assert "has been changed since" in (refused := stale.send(409, rule="0 5 * * *"))
    assert Form(site, refused, "Save schedule").fields["rule"] == "0 5 * * *"
    site.form(path, "Save schedule").send(args='{"order": 2, "pin": "[secret]"}')
    assert "not passed on" in site.form(path, "Save schedule").send(400, task="other", anyway=1)

    saved, job = owner.schedules.get("s"), owner.schedules.trigger("s").info()
    assert (saved.rule, saved.tz, saved.jitter, saved.catch_up) == ("30 4 * * *", "Asia/Tokyo", 20, 600)
    assert saved.until == datetime(2099, 1, 1, tzinfo=UTC)
    assert (job.args, job.priority, job.encrypted) == ({"order": 2, "pin": "t0psecret"}, 3, True)
    assert [limit.name for limit in job.limits] == ["psp:2"]
    assert "t0psecret" not in dump(owner)
    charge.enqueue(5)
    assert site.job_ids(schedule=saved.id) == [job.id]


def test_a_schedules_end_and_a_tenants_least_interval(app, host):
    site = Mounted(host, app, min_schedule_interval={"*": 3600})
    soon = datetime.now(UTC) + timedelta(minutes=2.5)
    made = app.schedules.create("s", "* * * * *", app.bind("echo"), tenant="acme", until=soon)
    assert section(site.get(f"/schedules/{made.id}"), "upcoming").count("UTC") in (2, 3)
    assert app.schedules.describe("*/5 * * * *") in site.get("/schedules/preview", rule="*/5 * * * *")
    site.viewer = Viewer("eve", tenant="acme")
    edit, refusal = (
        site.form(f"/schedules/{made.id}/edit", "Save schedule"),
        "shortest interval allowed is 3,600 s",
    )
    assert refusal in site.get("/schedules/preview", rule="*/5 * * * *")
    assert refusal in edit.send(400, rule="*/5 * * * *")
    assert refusal in site.post("/schedules/new", 400, name="t", rule="@every 1m", task="echo")
    edit.send(rule="@hourly", until="")
    assert (app.schedules.get(made.id).rule, app.schedules.get(made.id).until) == ("@hourly", None)


def test_a_dashboard_without_the_key_says_so_and_loses_nothing(app, host, owner):
    @owner.task(name="ask", encrypt=True)
    def ask(email: str):
        oarlock.current().step("echo", str, email)
        oarlock.current().stream.write(email)
        oarlock.current().wait_for("answer")

    job, schedule = (
        ask.enqueue("ada@example.com"),
        owner.schedules.create("s", "@daily", ask.bind("ada@example.com")),
    )
    owner.declarations.publish()
    drain(owner)
    assert Mounted(host, owner).get(f"/jobs/{job.id}").count("ada@example.com") == 3
    site = Mounted(host, app)
    pages = [site.get(path) for path in (f"/jobs/{job.id}", "/jobs", f"/schedules/{schedule.id}")]
    assert "a key that this dashboard does not have" in pages[0]
    assert not any("ada@" in page or "$enc:" in page for page in pages)
    assert "an encryption key" in site.form(f"/jobs/{job.id}", "Send signal").send(409, value='"yes"')
    assert "no encryption key" in site.post("/enqueue", 400, task="ask", args='{"email": "x"}')
    site.form(f"/schedules/{schedule.id}/edit", "Save schedule").send(rule="@hourly")
    assert owner.schedules.trigger("s").info().args == {"email": "ada@example.com"}


def test_secrets_stay_hidden_in_nested_fields_results_steps_and_children(site, owner):
    child = owner.task(name="child")(lambda note: note)

    @owner.task(name="pay", secret=["card.number", "result.token", "steps.login"])
    def pay(card: dict):
        job = oarlock.current()
        job.step("login", lambda: "hush-session")
        job.gather([job.spawn("tell", child.bind(f"paid with {card['number']}"))])
        return {"token": "hush-token", "brand": card["brand"]}

    job = pay.enqueue({"number": "hush-4242", "brand": "visa"})
    drain(owner)
    pages = [site.get(path) for path in (f"/jobs/{job.id}", f"/jobs/{job.id + 1}", "/jobs")]
    assert all("[secret]" in page and "hush" not in page for page in pages)
    assert "visa" in section(pages[0], "result")
