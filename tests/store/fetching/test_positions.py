"""Speed costs no correctness: jobs behind the scan's position are found, and none is hoarded."""

import asyncio
import time
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime, timedelta

import psycopg
import pytest

import oarlock
from oarlock import App, Retry
from oarlock.model.claims import Outcome, Scope
from oarlock.store.fetching import positions
from oarlock.store.fetching.claimer import Claimer
from oarlock.store.jobs import leases
from oarlock.store.jobs.outcomes import complete, settle
from tests.support.helpers import advance_clock, aeventually, sql


@contextmanager
def snapshot_held(url):
    with psycopg.connect(url) as connection:
        connection.execute("set transaction isolation level repeatable read")
        connection.execute("select 1")
        yield


@pytest.mark.parametrize("held", [False, True], ids=["healthy", "snapshot held"])
@pytest.mark.parametrize("cause", ["late commit", "retry", "handed back", "higher priority", "overdue"])
def test_a_job_behind_the_position_is_claimed_while_the_backlog_lasts(postgres_url, monkeypatch, cause, held):
    if held:  # as if the dead rows had made rescans dear, which takes a million of them
        monkeypatch.setattr("oarlock.store.fetching.scanner.CHEAP_SCAN", 0)
    app = App(postgres_url)
    database = app._database
    lease = database.run(leases.open_lease("remote", 10**6))
    claimer = Claimer(database, Scope())
    with snapshot_held(postgres_url) if held else nullcontext(), psycopg.connect(postgres_url) as slow:
        job = app.enqueue("task", tx=slow if cause == "late commit" else None)
        app.enqueue_many([app.bind("task")] * 20_000)
        advance_clock(app, 10)
        passed = []
        while len(passed) < 500:
            passed += claimer.claim(lease, 100)
        match cause:
            case "late commit":
                slow.commit()
            case "retry" | "handed back":
                database.run(settle([Outcome(passed[0], "released")]))
                if cause == "retry":
                    sql(app, "update {job} set state = 'scheduled' where id = :id", id=job.id)
            case "higher priority":
                job = app.enqueue("task", priority=1)
            case "overdue":
                job = app.enqueue("task", run_at=datetime.now(UTC) - timedelta(days=1))
        # Counted in claims at a steady pace, so that a slow machine only makes this easier.
        for _ in range(1000 if held else 100):
            time.sleep(0.01)
            claims = claimer.claim(lease, 5)
            if job.id in [claim.id for claim in claims]:
                break
            database.run(complete([Outcome(claim, "completed") for claim in claims]))
        else:
            pytest.fail("the job was passed over")
    app.close()


def test_however_dear_a_rescan_is_the_next_is_due_within_ten_seconds():
    sweep = positions.Sweep()
    for _ in range(3):
        sweep.rescanned(0, [], cost=3.0)
    assert sweep.rest + sweep.cost < 10


@pytest.mark.slow
async def test_a_worker_hoards_no_slow_jobs_even_after_a_run_of_quick_ones(app):
    release = asyncio.Event()
    started = []

    @app.task(retry=Retry(attempts=1))
    async def work(slow: bool):
        if slow:
            started.append(oarlock.current().id)
            await release.wait()

    await app.aenqueue_many([work.bind(False)] * 3000 + [work.bind(True)] * 40)
    async with app.worker(concurrency=2):
        await aeventually(lambda: len(started) == 2 and app.jobs.count(state="running") == 2)
        async with app.worker(concurrency=38):
            await aeventually(lambda: len(started) == 40)
            release.set()
    assert len(set(started)) == 40
    assert app.jobs.count(state="completed") == 3040
