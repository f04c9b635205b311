"""Each figure means what it reads as, and Failures offers only work that is still to be done."""

import html
import re
import threading

import pytest

import oarlock
from oarlock import App, Fail, Retry, Workflow
from oarlock.store.reports import causes
from tests.server.dashboard.support import Mounted, declare_tasks, drain, section, words
from tests.support.helpers import aeventually, sql


def groups(site, part="failed"):
    """The ids that each group on Failures links to, by its message and its count."""
    table = re.search(f'id="{part}".*?</section>', site.get("/failures"), re.DOTALL)[0]
    found = {}
    for row in re.findall(r"<tr>\s*<td.*?</tr>", table, re.DOTALL):
        listed = site.get(html.unescape(re.search('href="/ops([^"]*)"', row)[1]))
        ids = sorted(map(int, re.findall(r'<tr id="job-(\d+)"', listed)))
        assert f"<strong>{len(ids)}</strong>" in row
        found[words(row.partition("</a>")[2].partition("</td>")[0])] = ids
    return found


@pytest.mark.parametrize("encrypt", [False, True])
def test_failures_are_grouped_by_where_and_what(url, host, encrypt):
    app = App(url, encryption_keys=["k" * 32], encrypt=encrypt)

    def refund(message):
        raise RuntimeError(message)

    @app.task(name="pay", retry=Retry(attempts=1))
    def pay(message, refunding=False):
        if refunding:
            refund(message)
        raise RuntimeError(message)

    messages = ["database is read-only", "card ch_3Mq9 already charged", "card 41 already charged"]
    app.enqueue_many([*map(pay.bind, messages), pay.bind(messages[0], True)])
    drain(app)
    site = Mounted(host, app)
    assert groups(site) == {
        "in pay (test_figures.py) card * already charged": [2, 3],
        "in pay (test_figures.py) database is read-only": [1],
        "in refund (test_figures.py) database is read-only": [4],
    }
    for message, ids in {"Read-Only": [4, 1], "card * charged": [3, 2], "ch_3Mq9": [2], "%": []}.items():
        assert site.job_ids(message=message) == ids
    app.close()


@pytest.mark.parametrize(
    ("message", "pattern"),
    [
        ("order 17 of 3f2b8c1e-aaaa-bbbb-cccc-0123456789ab not found.", "order * of * not found."),
        ("no mailbox ada@example.com for cus_NffrFeUfNVabc", "no mailbox * for *"),
        ("GET /users/7/orders took 1.25s at 2030-01-31", "GET /users/*/orders took * at *"),
        ("HTTP 429 from api, status=503, error 123456", "HTTP 429 from api, status=503, error *"),
        ("'user_name' is missing", "'user_name' is missing"),
    ],
)
def test_ids_are_left_out_of_a_cause(message, pattern):
    assert causes.pattern_of(message) == pattern


def test_searching_messages_cannot_find_out_a_secret(app, site):
    declare_tasks(app)
    job = app.enqueue("explode", {"message": "swordfish"})
    drain(app)
    assert site.job_ids(message="sword") == [job.id]
    sql(app, "insert into {secret_argument} (task, name) values ('explode', 'message')")
    assert (site.job_ids(message="sword"), site.job_ids(message="ValueError")) == ([], [job.id])
    assert "Nothing to retry" in site.get("/bulk", action="retry", state="failed", message="sword")


@pytest.fixture
def fan_out(app):
    """A workflow whose second step has failed for one of its four items."""
    broken = {3}

    @app.task(name="item", dead_letter="dead")
    def item(n: int = 0):
        if n in broken:
            raise Fail("no")

    flow = Workflow("wide")
    flow.map("items", item, over=range(4), after=[flow.add("first", item.bind())], on_failure="continue")
    workflow = app.start(flow)
    drain(app)
    return workflow, broken


def test_the_overview_counts_failures_as_its_table_does(app, site, fan_out):
    declare_tasks(app)
    failed = app.enqueue_many([app.bind("explode", tenant="acme")] * 2)
    drain(app)

    def column(**query):
        return sum(map(int, re.findall(r'<a class="error"[^>]*>(\d+)</a>', site.get("/", **query))))

    assert ("3 failed jobs and 1 failed workflow." in site.get("/"), column()) == (True, 3)
    app.jobs.replay(ids=[job.id for job in failed])
    assert ("1 failed job and 1 failed workflow." in site.get("/"), column()) == (True, 1)
    assert column(tenant="acme") == 0
    assert "Failures in the last hour 3 failed" in words(site.get("/"))
    assert "Throughput in the last hour 4 completed Bars: jobs per min" in words(site.get("/"))


def test_a_fan_out_links_to_its_own_jobs_and_a_repair_clears_its_failures(app, site, fan_out):
    workflow, broken = fan_out
    page = site.get(f"/workflows/{workflow.id}")
    assert ("1 of 4 failed" in page, "4 jobs: 3 completed, 1 failed" in words(page)) == (True, True)
    assert f"/ops/jobs?parent={workflow.id}&amp;step=items" in page
    first_run = site.job_ids(parent=workflow.id, step="items")
    assert (len(first_run), len(groups(site)), len(groups(site, "dead_letter"))) == (4, 2, 1)

    broken.clear()
    site.form(f"/workflows/{workflow.id}", "Retry workflow").send()
    drain(app)
    second_run = site.job_ids(parent=workflow.id, step="items")
    assert (len(second_run), set(first_run) & set(second_run)) == (4, set())
    assert site.job_ids(parent=workflow.id, step="nothing") == []
    assert groups(site) == groups(site, "dead_letter") == {}


def test_a_copy_that_the_first_release_made_is_not_offered_once_its_job_is_retried(app, site):
    declare_tasks(app)
    jobs = app.enqueue_many([app.bind("explode", dead_letter="dead")] * 2)
    drain(app)
    sql(app, "update {history} set meta = null")
    jobs[0].retry()
    [[offered]] = groups(site, "dead_letter").values()
    assert app.job(offered).meta["dead_letter_of"] == jobs[1].id


async def test_a_cancelled_job_that_ran_to_its_end_says_so(app, site):
    started, heard = threading.Event(), threading.Event()

    @app.task(name="stubborn")
    def stubborn():
        started.set()
        while not oarlock.current()._interruption:  # `cancelled` would count as having noticed
            heard.wait(0.01)

    job = stubborn.enqueue()
    async with app.worker():
        await aeventually(started.is_set)
        await job.acancel()
        await aeventually(lambda: job.info().state == "cancelled")
    page = site.get(f"/jobs/{job.id}")
    assert "1 of 25 used Attempt 1 ran to its end" in section(page, "attempts")
    assert ("Its work has been done" in page, ">Retry<" in page) == (True, False)
    site.form(f"/jobs/{job.id}", "Yes, run it again").send()
    job.cancel()
    assert "ran to its end" not in site.get(f"/jobs/{job.id}")
