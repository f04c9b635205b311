"""Pauses of queues, tenants and limits, what they make of a queue's status, and erasing a tenant."""

import re

import pytest

from oarlock import Limit, Retry
from oarlock.server import Viewer
from tests.server.dashboard.support import declare_tasks, drain, idle_worker, section, words
from tests.support.helpers import advance_clock


def status(site, queue):
    return re.search(f'id="queue-{queue}".*?class="badge ([^"]*)">([^<]*)', site.get("/"), re.DOTALL).groups()


@pytest.mark.parametrize("queue", ["mail", None])
def test_a_tenant_lifts_its_own_pause_and_neither_lifts_nor_shortens_an_operators(app, site, queue):
    app.enqueue("echo", queue="mail", tenant="acme")
    path, fields = ("/queue", {"name": queue}) if queue else ("/tenant", {})
    site.viewer = Viewer("eve", tenant="acme")
    site.post(f"{path}/pause", **fields)
    button = (
        "Resume the queue “mail” for the tenant “acme”"
        if queue
        else "Resume the tenant “acme” in every queue"
    )
    assert site.form("/", button).says().startswith("Resumed")

    site.post(f"{path}/pause", **fields)
    app.queues.pause(queue, "acme") if queue else app.tenants.pause("acme")
    assert not any(">Resume<" in site.get(page) for page in ("/", "/queues", "/queue?name=mail", "/jobs/1"))
    assert "already a pause" in site.post(f"{path}/pause", duration=1, **fields)
    assert "Only an operator can lift" in site.post(f"{path}/resume", **fields)
    assert [(each.until, each.by_tenant) for each in app.queues.pauses()] == [(None, False)]


def test_a_tenant_learns_neither_the_names_nor_the_defaults_of_hidden_queues(app, site):
    app.queues.configure("vault", dead_letter="crypt")
    app.tenants.pause("acme")
    site.viewer = Viewer("eve", tenant="acme")
    assert "vault" not in site.get("/") + site.get("/queues")
    site.post("/queue/pause", name="vault")
    assert "crypt" not in site.get("/queue", name="vault")
    app.enqueue("echo", queue="vault", tenant="acme")
    assert "crypt" in site.get("/queue", name="vault")


def test_a_timed_pause_says_when_it_ends_and_then_ends(app, site):
    job = app.enqueue("echo", queue="mail", tenant="acme")
    form = site.form("/queue", "Add pause", name="mail")
    assert "not both" in form.send(400, duration=60, until="2099-01-01T00:00")
    assert "in the past" in form.send(400, until="2001-01-01T00:00")
    assert re.match(r"Paused the queue “mail” until .* UTC \(in 1 h 56 min\)", form.says(duration=7000))
    assert "(in 1 h 56 min)" in site.why(job)
    assert "paused until" in site.get("/jobs")
    assert "resumes in 1 h" in words(site.get("/queues"))
    advance_clock(app, 7001)
    assert "paused" not in site.why(job)
    assert "no unfinished jobs" in site.form("/tenants", "Pause tenant").says(tenant="acne")


def test_resume_names_the_pauses_that_still_hold(app, site):
    app.enqueue("echo", queue="mail", tenant="acme")
    app.queues.pause("mail")
    app.queues.pause("mail", "acme")
    app.tenants.pause("acme")
    assert site.form("/queues", "Resume mail").says() == (
        "Lifted the pause of the queue “mail”. "
        "Still paused: the tenant “acme” in every queue and the queue “mail” for the tenant “acme”."
    )
    assert "Still paused" in site.form("/queues", "Resume mail", tenant="acme").says()
    assert "Resume mail" not in site.get("/queues", tenant="acme")
    assert site.form("/tenants", "Resume the tenant “acme” in every queue").says().startswith("Resumed")
    assert app.queues.pauses() == []


def test_a_queue_that_a_paused_tenant_holds_is_not_working(app, site):
    for queue, tenant in ("mail", "acme"), ("mail", "acme"), ("sms", "acme"), ("push", "globex"):
        app.enqueue("echo", queue=queue, tenant=tenant)
    app.queues.pause("mail", "acme")
    advance_clock(app, 400)
    idle_worker(app, ["echo"])
    assert status(site, "mail") == ("warn", "tenant paused")
    assert words(site.get("/jobs")).count("ready paused") == 2
    assert "for the tenant “acme”.The pause lasts until it is resumed. It holds 2 jobs." in words(
        site.get("/")
    )
    app.tenants.pause("acme")
    assert [status(site, queue)[1] for queue in ("sms", "push")] == ["tenant paused", "behind"]
    assert site.get("/").count("The tenant “acme” is paused in every queue") == 1


def test_a_full_rate_limit_and_a_paused_limit_are_findings(app, site):
    declare_tasks(app)
    limits = [Limit("tpm", rate=100, per=7000, cost=60)]
    _, held = app.enqueue_many([app.bind("echo", limits=limits, tenant="acme")] * 2)
    drain(app)
    idle_worker(app, ["echo"])
    assert status(site, "default") == ("warn", "rate limited")
    assert re.search(
        "It holds 1 job. The next start is due in 1 h 5. min", section(site.get("/"), "findings")
    )
    assert "The next start is due in 1 h" in site.why(held)
    assert "this job costs 60" in site.get(f"/jobs/{held.id}")

    assert "until it is resumed" in site.form("/limits", "Pause tpm", prefix="tp").says()
    assert status(site, "default") == ("warn", "limit paused")
    site.viewer = Viewer("eve", tenant="acme")
    assert "The limit “tpm” is paused" in site.why(held)
    assert "Resume" not in site.why(held)
    site.viewer = Viewer("ada")
    site.form(f"/jobs/{held.id}", "Resume the limit “tpm”").send()
    assert not app.limits.list()[0].paused


def test_blank_bounds_stay_and_a_limit_that_no_job_uses_is_said_to_be(app, site):
    declare_tasks(app)
    app.enqueue("echo", limits=[Limit("api", rate=100, per=600)], tenant="acme")
    drain(app)
    form = site.form("/limit", "Save limit")
    assert form.says(name="api", tenant="acme", rate=10).endswith("to 10 every 10 min.")
    assert form.says(name="api", tenant="acme", per=3600).endswith("to 10 an hour.")
    assert "both a rate and a period" in form.send(400, name="api", rate=10)
    assert "If its jobs have a tenant, name that too" in form.says(name="api", concurrency=2)
    assert "No job of 'acne'" in site.form("/limit", "Pause limit").says(
        name="api", tenant="acne", duration=60
    )
    found = [
        site.get("/limits", **query).count("<tr id=") for query in ({"prefix": "ap"}, {"prefix": "acme"})
    ]
    assert found == [3, 0]


def test_a_queues_list_of_delays_is_shown_and_kept(app, site):
    app.queues.configure("mail", retry=Retry(4, backoff="linear"))
    site.form("/queue", "Save defaults", name="mail").send(delay="5, 300")
    site.form("/queue", "Save defaults", name="mail").send(attempts=9)
    assert app.queues.list()[0].defaults["retry"] == Retry(9, [5, 300])
    job = app.enqueue("echo", queue="mail", limits=[Limit("line", ordered=True, on_failure="continue")])
    page = words(site.get(f"/jobs/{job.id}"))
    assert "RetriesAfter 5 s, 5 min" in page
    assert "the line goes on past a failed job" in page


def test_erasing_a_tenant_counts_first_and_needs_its_name(app, site):
    app.enqueue_many([app.bind("echo", tenant=tenant) for tenant in ("acme", "acme", "globex")])
    app.schedules.create("nightly", "@daily", app.bind("echo"), tenant="acme")
    assert "Ready jobs2Schedules1" in section(site.get("/tenant/erase", name="acme"), "stock")
    assert "Nothing was found" in site.get("/tenant/erase", name="acne")
    form = site.form("/tenant/erase", "Erase tenant", name="acme")
    assert "type its name exactly" in form.send(400, confirmation="globex")
    assert app.jobs.count() == 3
    assert form.says(confirmation="acme") == "Erased the tenant “acme”, with 2 jobs and 1 schedule."
    assert ([job.tenant for job in app.jobs.list()], app.schedules.list()) == (["globex"], [])
