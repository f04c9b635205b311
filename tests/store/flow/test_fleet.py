"""Limits across several worker processes, judged by what the tasks themselves wrote down."""

import math
import os
import signal
import time
from collections import defaultdict
from contextlib import closing

import pytest

from oarlock import App, Limit
from tests.support.helpers import advance_clock, eventually, sql

TASKS = """
    @app.task(name="work")
    async def work(name: str, n: int = 0, hang: bool = False):
        note("start", name=name, n=n, id=oarlock.current().id, began=oarlock.current()._started_at)
        await (agate("go") if hang else asyncio.sleep(0.01))
        note("end", name=name, n=n, id=oarlock.current().id)
"""


def most_at_once(notes, killed=None, killed_at=math.inf):
    """The notes are in the order of their writing. A killed process's jobs end with it."""
    running, most = defaultdict(set), defaultdict(int)
    for note in notes:
        attempts = running[note["name"]]
        if note["at"] > killed_at:
            attempts -= {attempt for attempt in attempts if attempt[0] == killed}
        (attempts.add if note["event"] == "start" else attempts.discard)((note["pid"], note["id"]))
        most[note["name"]] = max(most[note["name"]], len(attempts))
    return most


def enqueue(app, name, count, **options):
    return app.enqueue_many(app.bind("work", {"name": name, "n": n}, **options) for n in range(count))


@pytest.mark.slow
def test_eight_workers_never_exceed_a_limit_while_higher_priorities_arrive(project):
    project.write(TASKS)
    app, one = project.app, [Limit("one", concurrency=1)]
    app.queues.pause("default")
    enqueue(app, "one", 20, limits=one)
    enqueue(app, "line", 30, limits=[Limit("line", ordered=True)])
    for group in "abc":
        enqueue(app, "three", 20, limits=[Limit("three", concurrency=3)], group=group)
    enqueue(app, "rate", 30, limits=[Limit("rate", rate=10, per=1), Limit("wide", concurrency=4)])
    project.worker("--processes", 8, "--concurrency", 2).await_log("is ready", 8)
    app.queues.resume("default")
    for priority in range(20):
        enqueue(app, "one", 1, limits=one, priority=priority)
        app.enqueue(
            "work",
            {"name": "line", "n": 30 + priority},
            limits=[Limit("line", ordered=True)],
            priority=priority,
        )
    project.await_notes("end", 180, timeout=90)

    most, starts = most_at_once(project.notes()), project.notes("start")
    assert (most["one"], most["line"]) == (1, 1)
    assert most["three"] <= 3
    assert most["rate"] <= 4
    assert [note["n"] for note in starts if note["name"] == "line"] == list(range(50))
    assert len({note["pid"] for note in starts}) > 1
    # The attempt's own start, as a busy machine may stall a task before it can read the clock.
    times = sorted(note["began"] for note in starts if note["name"] == "rate")
    assert min(later - earlier for earlier, later in zip(times, times[10:], strict=False)) > 0.99


@pytest.mark.slow
def test_limits_rates_and_order_hold_across_a_kill(project):
    project.write(TASKS)
    app = project.app
    kinds = {"two": [Limit("two", concurrency=2)], "line": [Limit("line", ordered=True)]}
    doomed = project.worker()
    [lease] = [worker.id for worker in app.workers.list()]
    for name in ("two", "two", "line"):
        app.enqueue("work", {"name": name, "n": -1, "hang": True}, limits=kinds[name])
    hourly = [Limit("rate", rate=3, per=3600)]
    app.enqueue_many([app.bind("work", {"name": "rate", "hang": True}, limits=hourly)] * 2)
    [pid] = {note["pid"] for note in project.await_notes("start", 5)}
    for name, limits in kinds.items():
        enqueue(app, name, 15, limits=limits)
    project.worker("--processes", 2)
    eventually(lambda: app.jobs.count(state="blocked") == 30)

    os.kill(pid, signal.SIGSTOP)
    killed_at = time.time()
    doomed.signal(signal.SIGKILL)
    os.kill(pid, signal.SIGKILL)
    sql(app, "update {lease} set period = 1 where id = :id", id=lease)
    project.open_gate("go")
    project.await_notes("end", 34, timeout=90)
    # The starts that died with their worker still count, which leaves room to run one of them again.
    eventually(lambda: [job.blocked_on for job in app.jobs.list(state="blocked")] == ["limit:rate"])
    assert sum(note["name"] == "rate" for note in project.notes("start")) == 3
    app.limits.set("rate", rate=4, per=3600)
    project.await_notes("end", 35)
    most = most_at_once(project.notes(), pid, killed_at)
    assert (most["line"], most["two"]) in [(1, 1), (1, 2)]
    assert [note["n"] for note in project.notes("start") if note["name"] == "line"] == [-1, -1, *range(15)]


@pytest.mark.slow
def test_workers_that_contend_for_hundreds_of_limits_drain_every_job(postgres_url, make_project):
    project = make_project(postgres_url)
    project.write('app.task(name="t")(lambda: None)')
    app = project.app
    app.enqueue_many([app.bind("t", limits=[Limit(str(n), concurrency=1)]) for n in range(500)] * 8)
    assert project.worker("--processes", 4, "--drain", ready=False).wait(100) == 0
    assert app.jobs.count(state="completed") == 4000


@pytest.mark.slow
def test_workers_that_start_on_a_heap_of_upkeep_do_not_deadlock(postgres_url, make_project):
    project = make_project(postgres_url)
    project.write('app.task(name="t")(lambda: None)')
    app = project.app
    with closing(App(postgres_url)) as other:
        kinds = [{"key": str(n), "limits": [Limit(str(n % 50), concurrency=2)]} for n in range(1000)]
        other.enqueue_many(other.bind("t", delay=60, **options) for options in kinds)
        other.enqueue_many([other.bind("t", queue="idle", expires=60, group="g")] * 2000)
        other.enqueue_many([other.bind("t", queue="old", retention=60)] * 2000)
        other.jobs.cancel(queue="old")
    advance_clock(app, 120)
    worker = project.worker("--processes", 3, "--queues", "default")
    eventually(lambda: (app.jobs.count(), app.jobs.count(state=["completed", "failed"])) == (3000, 3000), 90)
    worker.signal(signal.SIGTERM)
    worker.wait()
    assert app.jobs.count(reason="expired") == 2000
    assert sql(app, "select deadlocks from pg_stat_database where datname = current_database()") == [(0,)]
