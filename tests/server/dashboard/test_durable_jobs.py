"""What a job's page shows of steps, undos, streams and job sets."""

import pytest

import oarlock
from oarlock import Fail, Retry, Snooze, Workflow
from tests.server.dashboard.support import declare_tasks, drain, section, words
from tests.support.helpers import advance_clock


def refuse(*_):
    raise ConnectionError("no route")


def test_steps_that_failed_or_are_retrying(app, site):
    @app.task(name="fetch")
    def fetch():
        job = oarlock.current()
        try:
            job.step("primary", refuse)
        except ConnectionError:
            job.using(retry=Retry(attempts=3, delay=7000, jitter=0)).step("backup", refuse)

    job = fetch.enqueue()
    drain(app)
    steps = section(site.get(f"/jobs/{job.id}"), "steps")
    assert "primary failed ConnectionError: no route" in steps
    assert "backup retrying ConnectionError: no routeAttempt 1 failed. The next is due in 1 h" in steps
    assert "One of its steps failed" in site.why(job)


def test_an_undo_that_fails_is_visible_until_it_is_retried(app, site):
    stuck = {"hotel"}

    def release(what):
        if what in stuck:
            raise Fail("desk closed")

    @app.task(name="trip")
    def trip():
        for what in ("flight", "hotel"):
            oarlock.current().using(undo=release).step(what, str, what)
        raise Fail("no car")

    job = trip.enqueue()
    drain(app)
    page, undo_id = site.get(f"/jobs/{job.id}"), job.info().undo_id
    assert 'flight undone "flight" hotel done not undone yet' in section(page, "steps")
    assert f"have not been undone: job #{undo_id} failed" in words(page)
    assert f"because job {undo_id}, which undoes its steps, has not completed" in page
    undo = site.get(f"/jobs/{undo_id}")
    assert f"It undoes the steps of job #{job.id}. A retry runs only the undos that failed" in words(undo)
    assert ("desk closed" in undo, "Replay as a new job" in undo) == (True, False)

    stuck.clear()
    site.form(f"/jobs/{undo_id}", "Retry").send()
    drain(app)
    assert f"Its steps have been undone by job #{undo_id}" in words(site.get(f"/jobs/{job.id}"))


@pytest.mark.slow
def test_rerunning_from_a_chosen_step(app, site):
    ran = []
    note = app.task(name="note")(lambda name: ran.append(name))

    @app.task(name="pipeline")
    def pipeline():
        for name in "abc":
            oarlock.current().step(name, ran.append, name)
        raise Fail

    flow = Workflow("graph")
    flow.add(
        "end", pipeline.bind(), after=[flow.add("y", note.bind("y"), after=[flow.add("x", note.bind("x"))])]
    )
    for start, step, again in (pipeline.enqueue, "b", "bc"), (lambda: app.start(flow), "y", "yabc"):
        job = start()
        drain(app)
        ran.clear()
        form = site.form(f"/jobs/{job.id}", "Rerun from step")
        assert "no step named 'z'" in words(form.send(400, from_step="z"))
        assert f"the step “{step}”" in form.says(from_step=step)
        drain(app)
        assert "".join(ran) == again


def test_the_stream_and_the_snoozes(app, site):
    @app.task(name="talk", secret=["password"], retry=Retry(delay=0))
    def talk(password):
        job = oarlock.current()
        for value in ["<b>It", " is ", password[:4], password[4:]] if job.attempt == 1 else [{"n": 1}]:
            job.stream.write(value)
        raise OSError if job.attempt == 1 else Snooze(7000)

    job = talk.enqueue("swordfish")
    drain(app)
    advance_clock(app, 8000)
    drain(app)
    page = site.get(f"/jobs/{job.id}")
    assert section(page, "stream") == (
        'Stream6 values <b>It is [secret] The task began again here, at value 5. {"n":1} '
        'The task began again here, at value 6. {"n":1}'
    )
    assert "Snoozed2 times" in words(page)
    assert "It has snoozed 2 times, and is due in 1 h" in site.why(job)


def test_a_job_sets_counts_members_and_ending(app, site):
    declare_tasks(app)
    rows = app.job_sets.create("import", on_success=app.bind("echo"))
    members = [app.enqueue(task, job_set=rows.id) for task in ("echo", "echo", "explode", "unknown")]
    drain(app)
    page = site.get(f"/jobs/{rows.id}")
    assert "4 jobs in the set3 ended 1 waiting 0 running 2 completed 1 failed" in section(page, "members")
    assert all(f'id="job-{job.id}"' in page for job in members)
    assert ("no live worker" in page.lower(), "open job set" in page) == (False, True)
    assert f"Job set#{rows.id}" in words(site.get(f"/jobs/{members[0].id}"))

    site.form(f"/jobs/{rows.id}", "Yes, close it").send()
    assert rows.counts().status == "closed"
    members[3].cancel()
    drain(app)
    assert "1 failed job and 1 failed job set" in site.get("/")
    assert "Replay 1 job?" in site.get("/bulk", action="replay", state="failed")
