"""Each action does what its page said, to the jobs that it showed, and once."""

import re
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from oarlock import App, Workflow
from oarlock.server import Viewer
from tests.server.dashboard.support import (
    Form,
    Mounted,
    declare_tasks,
    drain,
    hold,
    idle_worker,
    sign_in,
    words,
)
from tests.support.helpers import advance_clock, sql
from tests.support.proxy import Proxy


def ids(app, **filters):
    return sorted(job.id for job in app.jobs.list(limit=10_000, **filters))


def test_cancelling_running_jobs_spares_those_that_started_since(app, site):
    older, ends, stays, newer = app.enqueue_many([app.bind("echo")] * 4)
    worker = idle_worker(app)
    for job in ends, stays:
        hold(app, job, worker)
    form = site.form("/bulk", "Cancel 2 jobs", action="cancel", state="running")
    sql(app, "update {job} set state = 'ready', lease = null where id = :id", id=ends.id)
    for job in older, newer:
        hold(app, job, worker)
    assert form.says().startswith("Cancelled 1 job. 1 other job had changed")
    assert [job.id for job in app.jobs.list() if job.cancelling or job.finished_at] == [stays.id]


def test_a_bulk_change_of_many_takes_no_job_that_came_to_match_among_them(app, site):
    jobs = app.enqueue_many([app.bind("echo", delay=3600)] * 1201)
    newcomer, leaver = jobs[600], jobs[700]
    newcomer.retry()
    form = site.form("/bulk", "Delete 1,200 jobs", action="delete", state="scheduled")
    app.jobs.update(ids=[newcomer.id], delay=3600)
    leaver.cancel()
    assert form.says().startswith("Deleted 1,199 jobs.")
    assert ids(app) == [newcomer.id, leaver.id]


def test_a_bulk_change_leaves_what_is_past_its_limit_or_has_failed_again(app, site, monkeypatch):
    monkeypatch.setattr("oarlock.server.dashboard.pages.bulk.MAX_AT_ONCE", 3)
    declare_tasks(app)
    beyond, again, *_ = app.enqueue_many([app.bind("explode")] * 4)
    drain(app)
    form = site.form("/bulk", "Delete 3 jobs", action="delete", state="failed")
    assert "These are the newest 3, and more may match" in form.text
    advance_clock(app, 1)
    again.retry()
    drain(app)
    assert form.says().startswith("Deleted 2 jobs.")
    assert ids(app) == [beyond.id, again.id]


def test_selected_jobs_are_changed_only_where_the_action_applies(app, site):
    declare_tasks(app)
    done, failed, unselected = app.enqueue("echo"), app.enqueue("explode"), app.enqueue("explode")
    later = app.enqueue("echo", delay=3600)
    drain(app)
    form = site.form("/bulk", "Retry 2 jobs", action="retry", ids=[done.id, failed.id, later.id])
    assert "does not apply to 1 of the 3" in form.text
    assert form.says() == "Retried 2 jobs."
    assert (ids(app, state="ready"), unselected.info().state) == ([failed.id, later.id], "failed")
    assert "No job was selected" in site.get("/bulk", action="delete", selected=1)


def test_a_retry_says_which_jobs_stay_failed_for_their_keys(app, site):
    declare_tasks(app)
    failed = [app.enqueue("explode", key=f"k{n}", retention=0) for n in range(6)]
    drain(app)
    stale = site.form(f"/jobs/{failed[0].id}", "Retry")
    newer = [app.enqueue("echo", key=f"k{n}") for n in range(4)]
    why = f"because job {newer[0].id} is waiting with the same key"
    assert stale.says() == f"Job {failed[0].id} was not retried, {why}."
    page = site.get(f"/jobs/{failed[0].id}")
    assert (f"It cannot be retried now, {why}" in page, ">Retry<" in page) == (True, False)

    form = site.form("/bulk", "Retry 6 jobs", action="retry", state="failed")
    assert f"4 jobs will be left alone: job {failed[0].id}, {why}" in form.text
    notice = form.says()
    assert notice.startswith(f"Retried 2 jobs. 4 jobs were left alone: job {failed[0].id}, {why};")
    assert notice.endswith("and 1 more.")
    assert ids(app, state="failed") == [job.id for job in failed[:4]]


@pytest.mark.parametrize("button", ["Run now", "Yes, delete"])
def test_a_stale_page_leaves_a_job_that_someone_has_cancelled(app, site, button):
    job = app.enqueue("echo", delay=3600)
    form = site.form(f"/jobs/{job.id}", button)
    job.cancel()
    assert form.says().endswith("it has changed since the page was shown, and is cancelled now.")
    assert job.info().state == "cancelled"


@pytest.mark.parametrize("button", ["Retry", "Replay as a new job", "Yes, delete", "Retry workflow"])
def test_a_stale_page_leaves_a_job_that_has_been_retried_and_has_failed_again(app, site, button):
    declare_tasks(app)
    flow = Workflow("order")
    flow.add("only", app.bind("explode"))
    job = app.start(flow) if "workflow" in button else app.enqueue("explode")
    drain(app)
    form = site.form(f"/jobs/{job.id}", button)
    advance_clock(app, 1)
    job.retry()
    drain(app)
    before = app.jobs.list()
    assert "has changed since the page was shown" in form.says()
    assert app.jobs.list() == before


@pytest.mark.slow
def test_a_signal_is_not_kept_for_a_wait_that_the_page_did_not_show(app, site):
    declare_tasks(app)
    job = app.enqueue("onboard")
    drain(app)
    form = site.form(f"/jobs/{job.id}", "Send signal")
    refused = Form(site, form.send(400, value="{by: me}"), "Send signal")
    assert (refused.fields["value"], "must be JSON" in refused.text) == ("{by: me}", True)
    refused.send(value='" padded "')
    drain(app)
    assert job.result(0) == " padded "
    assert "no longer waits" in form.send(409, value="1")


def test_a_form_takes_effect_once_however_often_it_is_sent(app, site, host):
    declare_tasks(app)
    schedule = app.schedules.create("nightly", "@daily", app.bind("report"))
    enqueue, run = site.form("/enqueue", "Enqueue job"), site.form("/schedules", "Run now nightly")
    with ThreadPoolExecutor(4) as pool:
        pages = list(pool.map(lambda _: enqueue.send(task="echo"), range(4)))
        list(pool.map(lambda _: run.send(), range(4)))
    assert all("<title>Job 1," in page for page in pages)
    Mounted(host, app)  # another server
    assert enqueue.says(task="echo") == "That form had been sent already. Enqueued job 1."
    assert [job.task for job in app.jobs.list()] == ["report", "echo"]

    enqueue.send(task="echo", priority=1)
    site.form("/schedules", "Run now nightly").send()
    assert app.jobs.count() == 4
    pause = site.form("/schedules", "Pause nightly")
    pause.send()
    app.schedules.resume(schedule.id)
    pause.send()
    assert not app.schedules.get(schedule.id).paused


def test_a_form_whose_answer_was_lost_is_not_applied_again_unasked(postgres_url, host, monkeypatch):
    monkeypatch.setattr("oarlock.server.dashboard.submissions.PATIENCE", 0)
    address = urlsplit(postgres_url)
    with Proxy(address.port) as proxy:
        app = App(postgres_url.replace(f":{address.port}", f":{proxy.port}"))
        site = Mounted(host, app)
        form = site.form("/enqueue", "Enqueue job")
        proxy.drop_reply_to(b"only-once")
        again = Form(site, form.send(503, task="echo", args='{"value": "only-once"}'), "Send again")
        warned = Form(site, again.send(409), "Enqueue job")
        assert "may have taken effect" in warned.text
        assert app.jobs.count() == 1
        warned.send()
        assert app.jobs.count(task="echo") == 2
        app.close()


TYPED = {"task": "echo", "queue": "mail", "args": '{"value": "<long & careful>"}'}


def kept(form):
    return {name: form.fields[name] for name in TYPED}


def test_a_form_that_meets_an_outage_can_be_sent_again(app, site, monkeypatch):
    declare_tasks(app)
    form, database = site.form("/enqueue", "Enqueue job"), app._database
    blocker = database.connect(30)
    blocker.execute(database.begin, {})
    if database.remote:
        blocker.run_script(database.dialect.expand("lock table {spent_token};"))
    with monkeypatch.context() as patch:
        patch.setattr("oarlock.server.dashboard.request_context.BACKGROUND_TIMEOUT", 0.2)
        again = Form(site, form.send(503, **TYPED), "Send again")
    blocker.close()
    assert (kept(again), "database is unavailable" in again.text) == (TYPED, True)
    assert again.says() == "Enqueued job 1."


@pytest.mark.slow
def test_a_form_that_meets_a_quota_or_an_ended_session_can_be_sent_again(app, serve):
    client = serve(api_keys=["key:acme", "other:globex"], max_waiting_jobs=1)
    sign_in(client, "key")
    first = app.enqueue("first", tenant="acme")
    form = Form(client, client.form("/enqueue", "Enqueue job").send(429, **TYPED), "Enqueue job")
    assert (kept(form), "quota of 1 waiting" in form.text) == (TYPED, True)
    first.cancel()

    client.form("/", "Sign out").send()
    form = Form(client, form.send(403), "Send again")
    assert (kept(form), "Your session has ended" in form.text) == (TYPED, True)
    sign_in(client, "other")
    form = Form(client, form.send(403), "Send again")
    sign_in(client, "key")
    form.send()
    assert [(job.tenant, job.args) for job in app.jobs.list(task="echo")] == [
        ("acme", {"value": "<long & careful>"})
    ]


def test_a_form_is_good_only_for_the_viewer_it_was_shown_to(app, site):
    site.viewer = Viewer("ada", tenant="acme")
    form = site.form("/enqueue", "Enqueue job")
    site.viewer = Viewer("ada", tenant="globex")
    form.send(403, task="echo")
    assert app.jobs.count() == 0


def test_spaces_around_what_is_typed_are_dropped_and_those_of_real_names_kept(app, site):
    site.post("/enqueue", task=" echo ", queue="default ", tenant="\u00a0acme", key="order:7\t")
    [job] = app.jobs.list()
    assert (job.task, job.queue, job.tenant, job.key) == ("echo", "default", "acme", "order:7")
    assert site.job_ids(key=" order:7\n", tenant="acme ") == [job.id]
    for name in ("default ", '"default "', '"default"'):
        padded = app.enqueue("echo", queue=name, key=name)
        link = re.search(
            r'<dt>Key</dt><dd><a class="quiet" href="/ops([^"]*)', site.get(f"/jobs/{padded.id}")
        )[1]
        assert re.findall(r'<tr id="job-(\d+)"', site.get(link)) == [str(padded.id)]
    site.form("/queues", "Pause default ").send()
    assert [queue.name for queue in app.queues.list() if queue.paused] == ["default "]


@pytest.mark.parametrize(
    ("given", "field"),
    [
        ("2026-12-26T19:00:00Z", 'value="2026-12-26T19:00" .*datetime-local'),
        ("2026-12-26T19:00:05+02:00", 'value="2026-12-26T17:00:05" .*datetime-local'),
        ("2026-12-26", 'value="2026-12-26T00:00" .*datetime-local'),
        ("2026-12-26T19:00:00.000001Z", 'value="2026-12-26T19:00:00.000001Z" (?!.*datetime-local)'),
    ],
)
def test_the_filter_form_holds_a_time_however_it_was_given(host, sqlite_url, given, field):
    assert re.search(f'name="until" {field}', Mounted(host, App(sqlite_url)).get("/jobs", until=given))


def test_cancelling_says_what_else_it_reaches(app, site):
    flow = Workflow("order")
    flow.add("only", app.bind("echo"))
    workflow = app.start(flow)
    assert "Its unfinished steps are cancelled" in words(site.get(f"/workflows/{workflow.id}"))
    site.form(f"/workflows/{workflow.id}", "Yes, cancel it").send()
    assert app.jobs.count(state="cancelled") == 2
