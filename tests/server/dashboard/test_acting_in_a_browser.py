"""In Chromium, an action touches what was shown, once, however the page and the jobs have moved."""

import pytest
from playwright.sync_api import expect

from oarlock import Workflow
from oarlock.server import Viewer
from tests.server.dashboard.browsing import fill, follow, press, refresh, says
from tests.server.dashboard.support import hold, idle_worker

pytestmark = pytest.mark.tools


def test_a_confirmation_holds_to_the_jobs_that_it_listed(app, site, page):
    worker, (late, listed) = idle_worker(app), app.enqueue_many([app.bind("echo")] * 2)
    hold(app, listed, worker)
    page.goto(f"{site.base}/jobs?state=running")
    follow(page, "Cancel…")
    hold(app, late, worker)
    press(page, "Cancel 1 job")
    assert (listed.info().cancelling, late.info().cancelling) == (True, False)


def test_selected_rows_are_acted_on(app, site, page):
    jobs = app.enqueue_many([app.bind("echo")] * 3)
    page.goto(f"{site.base}/jobs")
    page.get_by_label("Select all on this page").check()
    page.get_by_label(f"Select job {jobs[1].id}").uncheck()
    press(page, "Cancel selected")
    press(page, "Cancel 2 jobs")
    assert [job.info().state for job in jobs] == ["cancelled", "ready", "cancelled"]


def test_a_double_click_and_a_form_sent_again_make_one_job(app, site, page):
    page.goto(f"{site.base}/enqueue")
    fill(page, task="echo")
    sent = page.evaluate("new URLSearchParams(new FormData(document.querySelector('main form'))).toString()")
    with page.expect_navigation():
        page.get_by_role("button", name="Enqueue job").dblclick()
    again = page.request.post(
        f"{site.base}/enqueue", data=sent, headers={"Content-Type": "application/x-www-form-urlencoded"}
    )
    assert "had been sent already" in again.text()
    assert app.jobs.count() == 1


def test_run_now_on_a_stale_page_leaves_a_cancelled_job(app, site, page):
    job = app.enqueue("echo", delay=3600)
    page.goto(f"{site.base}/jobs/{job.id}")
    job.cancel()
    press(page, "Run now")
    says(page, "has changed since the page was shown")
    assert job.info().state == "cancelled"


@pytest.mark.parametrize("path", ["/", "/queues"])
def test_a_refresh_never_gives_the_focus_to_another_queues_button(app, site, page, path):
    for queue in ("first", "second"):
        app.queues.pause(queue)
    page.goto(site.base + path)
    page.locator("[aria-label^=Resume][aria-label*=first]").focus()
    app.queues.resume("first")
    refresh(page)
    expect(page.locator("[aria-label^=Resume]")).to_have_count(1)
    assert page.evaluate("document.activeElement.tagName") == "BODY"


def test_a_live_page_does_not_go_on_as_someone_else(app, site, page):
    app.enqueue_many([app.bind("echo", queue="mail", tenant=tenant) for tenant in ("acme", "globex")])
    site.viewer = Viewer("ada", tenant="acme")
    page.goto(f"{site.base}/queues")
    site.viewer = Viewer("eve", tenant="globex")
    refresh(page)
    expect(page.locator("#stale")).to_contain_text("signed in as someone else")
    press(page, "Pause mail")
    says(page, "nothing was changed")
    assert app.queues.pauses() == []


def test_a_time_with_an_offset_survives_the_filter_button(app, site, page):
    app.enqueue("echo")
    page.goto(f"{site.base}/jobs?until=2020-12-26T19:00:00Z")
    press(page, "Filter")
    says(page, "No job matches")


def test_the_list_of_workflows_refreshes(app, site, page):
    page.goto(f"{site.base}/workflows")
    flow = Workflow("onboarding")
    flow.add("step", app.bind("echo"))
    app.start(flow)
    refresh(page)
    says(page, "onboarding")


def test_pausing_and_erasing_a_tenant(app, site, page):
    app.enqueue("echo", tenant="acme")
    page.goto(f"{site.base}/tenants")
    page.locator("#pause [name=tenant]").fill("acme ")
    page.locator("#pause select").select_option(label="1 hour")
    press(page, "Pause tenant")
    expect(page.locator("#paused")).to_contain_text("“acme” is paused in every queue")
    assert app.job(1).blocked_until
    page.locator("#erase input").fill("acme")
    press(page, "Count what it has…")
    fill(page, confirmation="acme")
    press(page, "Erase tenant")
    says(page, "No tenant is paused")
    assert app.jobs.count() == 0
