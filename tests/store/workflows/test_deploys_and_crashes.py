"""Durable tasks in real worker processes that are killed, or replaced by ones with other code."""

import sqlite3
from contextlib import closing
from urllib.parse import urlsplit

import psycopg
import pytest

import oarlock
from oarlock import App, JobFailed
from tests.support.helpers import drain, eventually, sql
from tests.support.proxy import Proxy

SAGA = """
import sqlite3
from contextlib import closing

URL = os.environ["OARLOCK_DATABASE_URL"]


def connect():
    if URL.startswith("sqlite"):
        return sqlite3.connect(URL.removeprefix("sqlite:///"), timeout=60)
    import psycopg

    return psycopg.connect(URL)


def boundary(name):
    # Dies the first time it gets here.
    if not (HERE / f"{name}.passed").exists():
        (HERE / f"{name}.passed").touch()
        note("killed", boundary=name)
        os.kill(os.getpid(), signal.SIGKILL)


def effect(name):
    with closing(connect()) as db:

        def write() -> str:
            db.execute(f"insert into effects values ('{name}')")
            return name.upper()

        result = oarlock.current().step(name, write, tx=db)
        boundary(f"{name} saved")
        db.commit()
    boundary(f"{name} committed")
    return result


@app.task(name="parcel")
def parcel() -> str:
    return "PARCEL"


@app.task(name="order")
def order() -> list[str]:
    job = oarlock.current()
    done = [effect("reserve"), job.step("quote", lambda: note("quoted") or "QUOTE")]
    boundary("quoted")
    job.sleep("cool-off", 0.05)
    boundary("slept")
    done.append(job.wait_for("approved"))
    boundary("approved")
    done.append(effect("charge"))
    child = job.spawn("parcel", parcel.bind())
    boundary("spawned")
    done += job.gather([child])
    boundary("gathered")
    return done
"""


@pytest.mark.slow
def test_a_saga_killed_at_every_boundary_has_each_effect_once(project):
    app, url = project.app, project.url
    app.migrate()
    connect = sqlite3.connect if url.startswith("sqlite") else psycopg.connect
    with closing(connect(url.removeprefix("sqlite:///"))) as db, db:
        db.execute("create table effects (name text)")
    project.write(SAGA)
    job = app.enqueue("order")
    for value in ("YES", "never consumed"):
        app.signal(job.id, "approved", value)
    project.worker()
    assert job.result(100) == ["RESERVE", "QUOTE", "YES", "CHARGE", "PARCEL"]
    assert len(project.notes("killed")) == job.info().crashes == 9
    assert sql(app, "select name from effects order by name") == [("charge",), ("reserve",)]
    assert (len(project.notes("quoted")), app.jobs.count(task="parcel")) == (1, 1)


@pytest.mark.slow
def test_a_step_that_always_kills_its_worker_still_fails_the_job(project):
    project.write("""
        @app.task(name="poison")
        def poison():
            job = oarlock.current()
            job.step("fine", int)
            job.step("fatal", os.kill, os.getpid(), signal.SIGKILL)
    """)
    job = project.app.enqueue("poison")
    project.worker()
    with pytest.raises(JobFailed, match="crashed"):
        job.result(100)


@pytest.mark.slow
def test_a_lost_answer_repeats_no_step_child_or_signal(postgres_url):
    port, calls, losses = urlsplit(postgres_url).port, [], []
    with Proxy(port) as proxy, closing(App(postgres_url.replace(f":{port}/", f":{proxy.port}/"))) as app:

        @app.task
        def child():
            pass

        @app.task
        def unlucky() -> list:
            job, answers = oarlock.current(), []
            for name, call in {
                "lost-step": lambda name: job.step(name, calls.append, name),
                "lost-spawn": lambda name: job.spawn(name, child.bind()).created,
                "lost-wait": lambda name: job.wait_for(name, signal="go"),
            }.items():
                losses.append(proxy.drop_reply_to(name.encode()))
                answers.append(call(name))
            return answers

        job = unlucky.enqueue()
        for value in (1, 2):
            app.signal(job.id, "go", value)
        drain(app)
        assert [loss.is_set() for loss in losses] == [True] * 3
        assert (job.result(0), job.info().errors) == ([None, True, 1], [])
        assert (calls, app.jobs.count()) == (["lost-step"], 2)


OLD = """
def quote() -> str:
    note("quote")
    return "ten"


def parked():
    job = oarlock.current()
    job.step("quote", quote)
    job.wait_for("approved")


for name in ("reordered", "renamed", "retyped", "rekinded", "removed"):
    app.task(name=name)(parked)
"""

NEW = """
def quote() -> str:
    note("quote")
    return "eleven"


def cents() -> int:
    return 1000


@app.task(name="reordered")
def reordered():
    job = oarlock.current()
    return [job.step("added", cents), job.wait_for("approved"), job.step("quote", quote)]


@app.task(name="renamed")
def renamed():
    return oarlock.current().wait_for("approved", signal="accepted")


@app.task(name="retyped")
def retyped():
    try:
        return oarlock.current().step("quote", cents)
    except BaseException:
        return "swallowed"


@app.task(name="rekinded")
def rekinded():
    oarlock.current().sleep("quote", 0)
"""


@pytest.mark.slow
def test_a_parked_job_resumes_under_new_code_or_says_why_it_cannot(project):
    app = project.app
    project.write(OLD)
    jobs = {name: app.enqueue(name) for name in ("reordered", "renamed", "retyped", "rekinded", "removed")}
    project.cli("worker", "tasks:app", "--drain")
    assert app.jobs.count(state="blocked") == 5

    project.write(NEW, module="deployed")
    for name, job in jobs.items():
        app.signal(job.id, "accepted" if name == "renamed" else "approved", "yes")
    project.worker(module="deployed")
    assert jobs["reordered"].result(60) == [1000, "yes", "ten"]
    assert jobs["renamed"].result(60) == "yes"
    with pytest.raises(JobFailed, match=r"incompatible.*saved result of step 'quote' no longer fits"):
        jobs["retyped"].result(60)
    with pytest.raises(JobFailed, match=r"incompatible.*'quote' was saved by step"):
        jobs["rekinded"].result(60)
    assert len(project.notes("quote")) == 5
    assert jobs["removed"].info().state == "ready"
    assert [queue.unserved_tasks for queue in app.queues.list()] == [["removed"]]


@pytest.mark.slow
def test_a_sleep_that_spans_overlapping_workers_resumes_once(project):
    project.write("""
        @app.task(name="nap")
        def nap(n: int):
            job = oarlock.current()
            job.step("before", note, "before", n=n)
            job.sleep("nap", 3600)
            note("after", n=n)
    """)
    app = project.app
    project.worker()
    jobs = [app.enqueue("nap", {"n": n}) for n in range(20)]
    eventually(lambda: app.jobs.count(state="scheduled") == 20)
    project.worker()
    # Moving the clock would also end the workers' leases, so the sleeps are shortened instead.
    sql(app, "update {checkpoint} set value = '0' where kind = 'sleep'")
    sql(app, "update {job} set run_at = {now}")
    for job in jobs:
        job.result(60)
    for event in ("before", "after"):
        assert sorted(note["n"] for note in project.notes(event)) == list(range(20))
