"""A live worker keeps its jobs, however they behave, and a stale one changes nothing."""

import os
import signal
import sqlite3
import time
from contextlib import closing

import pytest

from oarlock import App, DatabaseUnavailable
from oarlock.model.claims import Failure, Outcome, Scope
from oarlock.store.database.operation import now
from oarlock.store.fetching.claimer import Claimer
from oarlock.store.jobs.leases import Reaper, close, open_lease, renew
from oarlock.store.jobs.outcomes import complete, settle
from tests.support.helpers import advance_clock, eventually

LEASE = 2
# For a lease that must not lapse, even if a busy machine stalls its heartbeat for two seconds.
KEPT_LEASE = 5


@pytest.mark.slow
def test_jobs_that_run_long_block_the_loop_or_hold_the_gil_run_once(project):
    project.write(f"""
        import contextlib, ctypes

        @app.task(name="neighbour")
        async def neighbour():
            note("start", task="neighbour")
            await agate("finish")

        @app.task(name="blocker")
        async def blocker():
            note("start", task="blocker")
            time.sleep({KEPT_LEASE + 3})

        @app.task(name="hog")
        def hog():
            note("start", task="hog")
            # A hog that stopped its own process in mid-write would stall SQLite, and so prove nothing.
            with getattr(app._database, "_writer", contextlib.nullcontext()):
                ctypes.PyDLL(None).sleep({KEPT_LEASE + 3})
    """)
    app = project.app
    workers = [project.worker("--lease", KEPT_LEASE, "--queues", queue, ready=False) for queue in "ab"]
    jobs = [app.enqueue("neighbour", queue=queue) for queue in "ab"]
    project.await_notes("start", 2)
    culprits = [app.enqueue("blocker", queue="a"), app.enqueue("hog", queue="b")]
    project.await_notes("start", 4)
    project.worker("--lease", KEPT_LEASE)
    for job in culprits:
        job.result(60)
    project.open_gate("finish")
    for job in jobs:
        job.result(30)
    assert len(project.notes("start")) == 4
    workers[0].await_log("blocker is blocking the event loop")
    workers[1].await_log("If hog")


LATE = """
import oarlock.worker.run_loop
oarlock.worker.run_loop.UNWIND_SECONDS = 30  # or the process might end before its late writes are tried

@app.task(name="late")
def late(ending: str):
    job = oarlock.current()
    if (HERE / "second.gate").exists():
        note("second")
        job.progress("new")
        gate("finish")
        return "new"
    note("first")
    gate("thaw")
    try:
        job.progress("old")
    except oarlock.ClaimLost:
        note("refused")
    if ending == "raise":
        raise ValueError("old")
    if ending == "fail":
        raise oarlock.Fail("old")
    if ending == "snooze":
        raise oarlock.Snooze(60)
    return "old"
"""
ENDINGS = ["return", "raise", "fail", "snooze"]


@pytest.mark.slow
@pytest.mark.parametrize(("url", "frozen"), [("postgres", "machine"), ("sqlite", "child")], indirect=["url"])
def test_a_frozen_workers_late_writes_are_refused(project, freeze, frozen):
    """A frozen child's jobs go to its sibling, where they are still running at the thaw."""
    project.write(LATE)
    app = project.app
    worker = project.worker("--lease", LEASE, "--processes", 2 if frozen == "child" else 1)
    jobs = app.enqueue_many(app.bind("late", {"ending": ending}) for ending in ENDINGS)
    holders = {note["pid"] for note in project.await_notes("first", 4)}
    stale = holders.pop() if frozen == "child" else -worker.pid
    count = sum(frozen == "machine" or note["pid"] == stale for note in project.notes("first"))
    project.open_gate("second")
    freeze(stale)
    if frozen == "machine":
        project.worker("--lease", LEASE)
        project.open_gate("finish")
        assert [job.result(30) for job in jobs] == ["new"] * 4
    project.await_notes("second", count)
    jobs = [job for job in jobs if job.info().crashes]

    project.open_gate("thaw")
    os.kill(stale, signal.SIGCONT)
    project.await_notes("refused", count)
    worker.await_log("is ready", 3 if frozen == "child" else 2)
    project.open_gate("finish")
    assert [job.result(30) for job in jobs] == ["new"] * count
    for info in (job.info() for job in jobs):
        assert (info.progress, [error.type for error in info.errors]) == ("new", ["LeaseLapsed"])


def test_an_earlier_claim_is_refused_though_the_same_worker_holds_the_job_again(app):
    database, job = app._database, app.enqueue("t")
    lease = database.run(open_lease("remote", 3600))

    def claim():
        [claimed] = eventually(lambda: Claimer(database, Scope()).claim(lease, 1))
        return claimed

    earlier = claim()
    database.run(settle([Outcome(earlier, "released")]))
    current = claim()
    assert database.run(complete([Outcome(earlier, "completed", '"old"')])) == []
    failure = Failure("ValueError", "old")
    for late in (
        Outcome(earlier, "completed", '"old"'),
        Outcome(earlier, "error", failure=failure),
        Outcome(earlier, "failed", failure=failure, reason="permanent"),
        Outcome(earlier, "snoozed"),
        Outcome(earlier, "released"),
    ):
        database.run(settle([late]))
        assert (job.info().state, job.info().errors) == ("running", [])
    database.run(settle([Outcome(current, "completed", '"new"')]))
    assert job.result(0) == "new"


def test_a_late_renewal_does_not_revive_a_lease(app):
    database = app._database
    kept, lapsed = (database.run(open_lease("worker", 60)) for _ in range(2))
    database.run(close(lapsed))
    assert database.run(renew([kept, lapsed]))[1] == {kept}


def test_a_producer_behind_a_sqlite_writer_is_told_why_it_gave_up(sqlite_url):
    app = App(sqlite_url)
    app.migrate()
    call = app.bind("t")
    with closing(sqlite3.connect(app._database.path)) as outsider:
        outsider.execute("begin immediate")
        with pytest.raises(DatabaseUnavailable, match=r"stayed locked by another writer for 0\.1 s"):
            app._database.run(app._database.dialect.put([(call._spec, call._args)]), timeout=0.1)
    assert (app.enqueue("t").id, app.jobs.count()) == (1, 1)
    app.close()


def test_a_short_outage_does_not_count_against_a_short_lease(app):
    database = app._database
    lease = database.run(open_lease("worker", 1.0))
    reaper = Reaper(interval=0.2)
    reaper.saw_writable(database.run(now()))
    advance_clock(app, 1.5)
    moment = database.run(now())
    reaper.saw_writable(moment)
    assert database.run(reaper.reap()) == []
    for n in range(1, 7):
        reaper.saw_writable(moment + n * 0.2)
    assert database.run(reaper.reap()) == [lease]


@pytest.mark.slow
def test_workers_wait_out_a_sqlite_writer_that_outlasts_their_leases(sqlite_url, make_project):
    project = make_project(sqlite_url)
    project.write("""
        @app.task(name="held")
        async def held(until: str):
            note("start")
            await agate(until)
    """)
    app = project.app
    for worker in [project.worker("--lease", KEPT_LEASE, "--concurrency", 3, ready=False) for _ in range(2)]:
        worker.await_log("is ready")
    jobs = app.enqueue_many(app.bind("held", {"until": until}) for until in ["during", "after"] * 3)
    project.await_notes("start", 6)
    with closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"), timeout=30)) as outsider:
        outsider.execute("begin immediate")
        project.open_gate("during")
        time.sleep(KEPT_LEASE + 2)
    thawed = time.time()
    eventually(lambda: all(worker.seen_at.timestamp() > thawed + 1 for worker in app.workers.list()))
    project.open_gate("after")
    for job in jobs:
        job.result(30)
    assert (len(project.notes("start")), len(app.workers.list())) == (6, 2)


@pytest.mark.slow
def test_many_processes_on_one_database_claim_no_job_twice(project):
    project.write("""
        @app.task(name="once")
        async def once(n: int):
            note("ran", n=n)

        if __name__ == "__main__":
            import sys
            app.migrate()
            note("producer")
            gate("go")
            for n in range(150):
                once.enqueue(int(sys.argv[1]) * 150 + n)
    """)
    worker = project.worker("--processes", 8, "--concurrency", 4)
    producers = [project.start(n, python=["tasks.py"]) for n in range(4)]
    # Thirteen Pythons that are starting could keep a running job off the cores, which is logged as a stall.
    worker.await_log("is ready", 8)
    project.await_notes("producer", 4)
    project.open_gate("go")
    assert [producer.wait(100) for producer in producers] == [0] * 4
    eventually(lambda: project.app.jobs.count(state="completed") == 600, 60)
    assert sorted(note["n"] for note in project.notes("ran")) == list(range(600))
    assert worker.log.count("WARNING") == worker.log.count("WARNING A connection pooler")
    assert "ERROR" not in worker.log
