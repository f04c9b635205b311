"""Why a job is not running, and what the overview finds."""

import oarlock
from oarlock import Limit, Workflow
from oarlock.server import Viewer
from tests.server.dashboard.support import Mounted, declare_tasks, drain, hold, idle_worker, words
from tests.support.helpers import advance_clock, sql


def test_each_thing_in_a_jobs_way_is_named_until_it_is_gone(app, site):
    job = app.enqueue("resize", queue="images", tenant="acme", delay=7000)
    app.queues.pause("images")
    app.queues.pause("images", "acme")
    for cause in (
        "It is due in 1 h",
        "“images” is paused.",
        "paused for the tenant “acme”",
        "No live worker serves",
    ):
        assert cause in site.why(job)
    site.viewer = Viewer("ada", tenant="acme")
    assert site.why(job).count("Only an operator can lift it") == 2
    assert "Resume" not in site.why(job)
    site.viewer = Viewer("ada")

    job.retry()
    app.queues.resume("images")
    app.queues.resume("images", "acme")
    idle_worker(app, ["resize"], ["other"])
    idle_worker(app, ["crop"], ["images"])
    assert "knows the task “resize”" in site.why(job)
    assert "paused" not in site.why(job)
    assert "of the queue “images” knows “resize”" in words(site.get("/"))

    worker = idle_worker(app, ["resize"], concurrency=1)
    assert "Nothing holds it back" in site.why(job)
    hold(app, running := app.enqueue("resize", queue="images"), worker)
    assert "Every worker that can run it is busy" in site.why(job)
    advance_clock(app, 400)
    assert "A ready job has waited 6 min" in words(site.get("/"))
    advance_clock(app, 400)
    assert "Its worker was last heard from 13 min ago" in site.why(running)
    assert "3 workers stopped sending heartbeats" in words(site.get("/"))


def test_keys_lines_sleeps_children_and_steps(app, site):
    declare_tasks(app)

    @app.task(name="nap")
    def nap():
        oarlock.current().sleep("nap", 7000)

    @app.task(name="parent")
    def parent():
        job = oarlock.current()
        job.gather([job.spawn("child", app.bind("unknown"))])

    line = [Limit("ledger", ordered=True)]
    head, behind = app.enqueue("explode", limits=line), app.enqueue("echo", limits=line)
    sleeper, gatherer = nap.using(key="k").enqueue(), parent.enqueue()
    flow = Workflow("order")
    flow.add("step", app.bind("unknown"))
    workflow = app.start(flow)
    app.enqueue("explode", dead_letter="dead")
    drain(app)
    successor = nap.using(key="k", on_conflict="replace").enqueue()
    idle_worker(app, app.tasks)

    assert (
        f"an older one has failed.Retry, replay or delete it to move the line on. Job #{head.id}"
        in site.why(behind)
    )
    assert "A failed job holds up the ordered limit “ledger”" in words(site.get("/"))
    assert "asleep, and is due to wake in 1 h" in site.why(sleeper)
    assert f"same key, and must end first. Job #{sleeper.id}" in site.why(successor)
    assert "waits for 1 job to end" in site.why(gatherer)
    assert "waits for its steps" in words(site.get(f"/jobs/{workflow.id}?plain=1"))
    assert "waits to be redriven" in site.why(app.jobs.list(queue="dead")[0])
    assert "dead dead letters" in words(site.get("/"))


def test_the_overview_has_the_doctors_findings_for_operators(make_project, postgres_url, host):
    app = make_project(postgres_url).app
    sql(app, "-- writes\nalter table {job} set (autovacuum_enabled = false)")
    site = Mounted(host, app)
    assert "Autovacuum: it is off for oarlock.job" in words(site.get("/"))
    site.viewer = Viewer("ada", tenant="acme")
    assert "autovacuum" not in site.get("/").lower()


def test_a_cycle_of_waits_is_named_but_not_to_a_tenant_who_cannot_see_its_jobs(app, site):
    line = [Limit("line", ordered=True, shared=True)]

    @app.task(key="k", limits=line, tenant="acme")
    def approval():
        oarlock.current().wait_for("go")

    first = approval.enqueue()
    first.cancel()
    second, behind = approval.enqueue(), app.enqueue("other", tenant="globex", limits=line)
    drain(app)
    first.retry()
    story = f"job {first.id} waits for its key, which job {second.id} has"
    for job, start in (first, "It is one of"), (second, "It is one of"), (behind, "It is held up by"):
        assert f"{start} 2 jobs that wait for each other: " in site.why(job)
        assert story in site.why(job)
    site.viewer = Viewer("ada", tenant="globex")
    assert "It is held up by 2 jobs that wait for each other." in site.why(behind)
    drain(app)
    assert "each other" not in site.why(behind)
