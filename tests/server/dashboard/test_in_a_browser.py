"""Each page and each action, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from oarlock import Limit, Retry, Workflow
from oarlock.server import Server
from tests.server.dashboard.browsing import fill, follow, press, refresh, says
from tests.server.dashboard.support import declare_tasks, drain, hold, idle_worker, one_of_everything

pytestmark = pytest.mark.tools

MARKER = """<i id=m>"' data-m='1" data-m="1 &amp; {{7*7}} ../é"""


def test_users_text_stays_text_and_every_page_fits_a_phone(app, site, page):
    page.set_viewport_size({"width": 375, "height": 700})
    for path in one_of_everything(app, MARKER, tenant=MARKER):
        response = page.goto(site.base + path)
        assert (response.status, response.headers["content-type"]) == (200, "text/html; charset=utf-8"), path
        seen = page.evaluate(
            """() => ({
                injected: document.querySelectorAll('#m, [data-m]').length,
                overflows: document.documentElement.scrollWidth > innerWidth,
                unlabelled: [...document.querySelectorAll('input:not([type=hidden]), select, textarea')]
                    .filter(field => !field.labels.length && !field.ariaLabel).length,
                text: document.body.textContent
                    + [...document.querySelectorAll('input, option')].map(e => e.value),
            })"""
        )
        assert MARKER in seen.pop("text") or "preview" in path, path  # whose error quotes it
        assert seen == {"injected": 0, "overflows": False, "unlabelled": 0}, path
    page.goto(f"{site.base}/queues")
    press(page, f"Pause {MARKER}")
    says(page, f"Paused the queue “{MARKER}”")
    assert [queue.name for queue in app.queues.list() if queue.paused] == [MARKER]


def test_signing_in_and_out(app, host, page):
    host.application = server = Server(app, admin_token="admin-token", api_keys=["acme-key:acme:ro"])
    app.enqueue("theirs", tenant="globex")
    app.enqueue("ours", tenant="acme")
    page.goto(f"{host.base}/ui/jobs?state=ready")
    fill(page, token="wrong")
    press(page, "Sign in")
    says(page, "The token is unknown")
    fill(page, token="acme-key")
    press(page, "Sign in")
    expect(page).to_have_url(f"{host.base}/ui/jobs?state=ready")
    expect(page.locator("tbody .lead a")).to_have_text([re.compile("ours")])
    expect(page.get_by_role("link", name=re.compile("Enqueue|Workers|Delete"))).to_have_count(0)
    assert page.evaluate("document.cookie") == ""
    press(page, "Sign out")
    page.goto(host.base)
    fill(page, token="admin-token")
    press(page, "Sign in")
    follow(page, "Workers")
    says(page, "No worker is running")
    host.stop(server)


def test_the_overview_tells_an_empty_queue_from_a_dead_worker_as_things_change(app, site, page, url):
    idle_worker(app, ["echo"], ["served"])
    page.goto(site.base)
    if url.startswith("sqlite"):  # the tests' PostgreSQL runs without fsync, which the doctor finds
        says(page, "Nothing is stuck")
    expect(page.locator("#queue-served .badge")).to_have_text("empty")
    page.locator("#passed summary").click()

    app.enqueue("echo", queue="orphaned")
    refresh(page)
    says(page, "“orphaned” has 1 unfinished job and no live worker")
    expect(page.locator("#queue-orphaned .badge")).to_have_text("no worker")
    expect(page.locator("#passed summary")).to_be_focused()
    expect(page.locator("#passed dl")).to_be_visible()

    app.queues.pause("served")
    refresh(page)
    press(page, "Resume the queue “served”")
    assert not any(queue.paused for queue in app.queues.list())

    site.viewer = None
    refresh(page)
    expect(page.locator("#stale")).to_contain_text("This page shows how things were at")


def test_the_charts_show_what_happened_in_each_period(app, site, page):
    declare_tasks(app)
    app.enqueue_many([app.bind("echo")] * 3 + [app.bind("explode")])
    drain(app)
    page.goto(site.base)
    for period, slots in (("Week", 84), ("Day", 96), ("Hour", 60)):
        follow(page, period)
        expect(page.locator(".key")).to_have_text(
            ["3 completed", "1 failed", "0 retried", re.compile("on average")]
        )
        assert page.locator(".chart").first.locator(".slot").count() == slots
        assert page.locator(".bars.completed").bounding_box()["height"] > 10


def test_the_keyboard_and_the_themes(app, site, page, request):
    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    page.goto(f"{site.base}/enqueue")
    # Later tests use this tab, and a stored theme would override the scheme that they emulate.
    request.addfinalizer(lambda: page.evaluate("localStorage.clear()"))
    light = background()
    page.emulate_media(color_scheme="dark")
    dark = background()
    page.emulate_media(color_scheme="light")
    page.get_by_role("button", name="Dark theme").press("Enter")
    page.reload()
    assert background() == dark != light
    for key in ("Tab", "Enter", "Tab"):  # by way of "Skip to content"
        page.keyboard.press(key)
    page.keyboard.type("typed")
    page.keyboard.press("Enter")
    says(page, "Enqueued job 1")
    assert app.job(1).task == "typed"
    page.get_by_role("button", name="Light theme").press("Enter")
    assert background() == light


def test_filters_go_in_the_address(app, site, page):
    wanted = app.enqueue("a", queue="q 1", labels=["red"], key="k&1", tenant="acme")
    app.enqueue("a", queue="q 1")
    page.goto(f"{site.base}/jobs")
    follow(page, "Ready")
    fill(page, queue="q 1", label="red", key="k&1", since="2020-01-01T00:00")
    press(page, "Filter")
    expect(page).to_have_url(
        f"{site.base}/jobs?state=ready&queue=q+1&label=red&key=k%261&since=2020-01-01T00%3A00"
    )
    expect(page.locator("tbody tr")).to_have_count(1)
    follow(page, "Failed")
    says(page, "No job matches")
    fill(page, id=f"#{wanted.id}")
    press(page, "Open")
    expect(page).to_have_url(f"{site.base}/jobs/{wanted.id}")


def test_a_search_that_was_cut_short_goes_on_until_it_finds_something(app, site, page, monkeypatch):
    monkeypatch.setattr("oarlock.store.reports.job_search.SECONDS", 0)
    rare = app.enqueue("rare")
    app.enqueue_many([app.bind("common")] * 900)
    page.goto(f"{site.base}/jobs?task=rare")
    says(page, "The search stopped at")
    follow(page, "Keep searching")
    expect(page.locator(f"#job-{rare.id}")).to_be_visible()


def test_enqueueing_a_job_and_following_it(app, site, page):
    declare_tasks(app)
    page.goto(f"{site.base}/enqueue")
    fill(page, task="echo", args="{value: 1}", priority=5, delay=3600, labels="a, b")
    press(page, "Enqueue job")
    expect(page.get_by_role("alert")).to_contain_text("must be JSON")
    fill(page, args='{"value": "héllo"}')
    press(page, "Enqueue job")
    [job] = app.jobs.list()
    assert (job.args, job.priority, job.labels, job.state) == ({"value": "héllo"}, 5, ["a", "b"], "scheduled")
    press(page, "Cancel job")
    assert app.job(job.id).state == "cancelled"
    press(page, "Retry")
    drain(app)
    refresh(page)
    expect(page.locator("#result pre")).to_have_text('"héllo"')
    expect(page.locator("#progress")).to_contain_text("75%")
    page.get_by_text("Delete…").click()
    press(page, "Yes, delete")
    says(page, "No jobs yet")


def test_attempts_have_their_tracebacks(app, site, page):
    declare_tasks(app)
    job = app.enqueue("explode", retry=Retry(attempts=2, delay=3600))
    drain(app)
    page.goto(f"{site.base}/jobs/{job.id}")
    expect(page.locator("#why")).to_contain_text("Attempt 1 of 2 failed")
    press(page, "Run now")
    drain(app)
    page.reload()
    expect(page.locator("#attempts summary strong")).to_have_text(["Attempt 2", "Attempt 1"])
    page.get_by_text("Attempt 1").click()
    expect(page.locator("#error-1 pre")).to_contain_text("in explode", use_inner_text=True)
    press(page, "Replay as a new job")
    expect(page).to_have_url(f"{site.base}/jobs/{job.info().replay_id}")


def test_a_durable_job_shows_its_steps_and_children_and_takes_a_signal(app, site, page):
    declare_tasks(app)
    job = app.enqueue("onboard")
    drain(app)
    page.goto(f"{site.base}/jobs/{job.id}")
    expect(page.locator("#steps")).to_contain_text('"ADA"')
    expect(page.locator("#children .badge")).to_have_text("completed")
    fill(page, value='{"by": "grace"}')
    press(page, "Send signal")
    drain(app)
    assert job.result(0) == {"by": "grace"}


def test_failures_are_grouped_and_changed_in_bulk_after_a_count(app, site, page):
    declare_tasks(app)
    app.enqueue_many([app.bind("explode", {"kind": "KeyError"})] * 3 + [app.bind("explode")] * 2)
    app.enqueue("explode", {"kind": "KeyError"}, retry=Retry(delay=3600))
    drain(app)
    page.goto(f"{site.base}/failures")
    expect(page.locator("#failed .lead > a")).to_have_text(["explode KeyError", "explode ValueError"])
    expect(page.locator("#failed td strong")).to_have_text(["3", "2"])

    follow(page, "Cancel explode KeyError: 'no good'")
    press(page, "Cancel 1 job")
    page.locator("#failed").get_by_role("link", name="Retry explode KeyError").click()
    press(page, "Retry 3 jobs")
    says(page, "Retried 3 jobs.")
    assert (app.jobs.count(state="ready"), app.jobs.count(state="failed")) == (3, 2)

    follow(page, "Replay explode ValueError: no good")
    fill(page, to="second chance")
    press(page, "Replay 2 jobs")
    assert app.jobs.count(queue="second chance") == 2
    says(page, "all have been dealt with")

    app.jobs.delete(state="ready")
    app.enqueue("explode", queue="pay", dead_letter="dead")
    drain(app)
    page.reload()
    follow(page, "Redrive explode dead")
    press(page, "Redrive 1 job")
    assert [job.queue for job in app.jobs.list(state="ready")] == ["pay"]

    drain(app)
    page.reload()
    follow(page, "Delete explode ValueError: no good")
    follow(page, "Go back")
    assert app.jobs.count(state="failed", replayed=False) == 1
    follow(page, "Delete explode ValueError: no good")
    press(page, "Delete 1 job")
    assert app.jobs.count(state="failed", replayed=False) == 0


def test_pausing_and_adjusting_a_queue(app, site, page):
    app.queues.configure("mail", retry=Retry(attempts=3, backoff="linear"))
    page.goto(f"{site.base}/queues")
    press(page, "Pause mail")
    assert app.queues.list()[0].paused
    press(page, "Resume mail")
    follow(page, "mail")
    fill(page, attempts=7, timeout="soon")
    press(page, "Save defaults")
    expect(page.get_by_role("alert")).to_contain_text("Timeout must be a number of seconds")
    fill(page, timeout=30)
    press(page, "Save defaults")
    fill(page, tenant="acme")
    press(page, "Add pause")
    [queue] = app.queues.list()
    assert (queue.paused, queue.paused_tenants) == (False, ["acme"])
    assert queue.defaults == {"retry": Retry(attempts=7, backoff="linear"), "timeout": 30}
    press(page, "Resume the queue “mail” for the tenant “acme”")
    assert app.queues.list()[0].paused_tenants == []


def test_adjusting_the_limit_that_holds_a_job(app, site, page):
    declare_tasks(app)
    _, held = app.enqueue_many([app.bind("echo", limits=[Limit("api", rate=1, per=3600)])] * 2)
    drain(app)
    page.goto(f"{site.base}/jobs/{held.id}")
    expect(page.locator("#why")).to_contain_text("The limit “api” is full.It allows 1 an hour")
    follow(page, "Adjust")
    fill(page, rate=5)
    press(page, "Save limit")
    expect(page.locator("tbody tr")).to_contain_text("5 an hour adjusted")
    drain(app)
    assert held.info().state == "completed"
    press(page, "Reset api")
    assert not any(limit.overridden for limit in app.limits.list())


def test_workers_and_what_they_hold(app, site, page):
    hold(app, job := app.enqueue("encode"), idle_worker(app, ["encode", "resize"]))
    page.goto(f"{site.base}/workers")
    expect(page.locator("tbody tr")).to_contain_text(re.compile(r"alive.*1 of 4", re.DOTALL))
    follow(page, "box pid 4242")
    expect(page.locator(".tags li")).to_have_text(["encode", "resize"])
    follow(page, f"encode #{job.id}")
    press(page, "Cancel job")
    says(page, "It ends once its worker has stopped it")


def test_a_schedules_life(app, site, page):
    page.goto(f"{site.base}/schedules")
    follow(page, "New schedule")
    fill(page, name="nightly", rule="0 25 * * *", tz="Asia/Tokyo", task="report", args='{"kind": "tax"}')
    press(page, "Create schedule")
    expect(page.get_by_role("alert")).to_contain_text("Bad rule")
    fill(page, rule="30 3 * * *")
    expect(page.locator("#preview li")).to_have_text([re.compile("03:30:00 JST")] * 5)
    press(page, "Create schedule")
    expect(page.locator("#upcoming dd")).to_have_text([re.compile("03:30:00 JST")] * 5)
    follow(page, "Edit")
    fill(page, rule="45 4 * * *")
    press(page, "Save schedule")
    expect(page.locator("#upcoming dd")).to_have_text([re.compile("04:45:00 JST")] * 5)
    follow(page, "Schedules")
    press(page, "Pause nightly")
    assert app.schedules.get("nightly").paused
    press(page, "Resume nightly")
    assert app.schedules.get("nightly").state == "active"
    press(page, "Run now nightly")
    assert [(job.task, job.args) for job in app.jobs.list()] == [("report", {"kind": "tax"})]
    follow(page, "nightly")
    page.get_by_text("Delete…").click()
    press(page, "Yes, delete")
    says(page, "No schedules yet")


def test_a_workflow_is_drawn_in_the_colours_of_its_states(app, site, page):
    declare_tasks(app)
    flow = Workflow("order")
    first = flow.add("first", app.bind("echo"))
    many = flow.map("many", app.tasks["echo"], over=[1, 2], after=[first])
    flow.add("broken", app.bind("explode"), after=[first], on_failure="continue")
    stuck = flow.add("stuck", app.bind("unknown"), after=[many])
    flow.add("last", app.bind("echo"), after=[first, stuck])
    job = app.start(flow)
    drain(app)
    page.goto(f"{site.base}/workflows?status=running")
    follow(page, f"order #{job.id}")
    expect(page.locator(".graph .status")).to_have_text(
        ["completed", "completed · 2 of 2 done", "failed", "running", "pending"]
    )
    colours = page.locator(".graph rect").evaluate_all(
        "boxes => boxes.map(box => getComputedStyle(box).stroke)"
    )
    assert len(set(colours)) == 4
    page.get_by_text("Cancel workflow…").click()
    assert app.workflows.get(job.id).status == "running"
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="Yes")).to_have_count(0)
    page.get_by_text("Cancel workflow…").click()
    with page.expect_navigation():
        page.get_by_role("button", name="Yes").click()
    assert app.workflows.get(job.id).status == "cancelled"
    press(page, "Retry workflow")
    assert app.workflows.get(job.id).status == "running"
    page.locator(".graph a", has_text="broken").click()
    says(page, "as step broken")
