"""A transaction that stands still holds up no claim or job that it has not locked."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

from oarlock import App, Limit, Workflow
from oarlock.model.claims import Outcome, Scope
from oarlock.store.database.operation import query
from oarlock.store.fetching.claimer import Claimer
from oarlock.store.jobs import leases, outcomes
from oarlock.store.postgres.connection import PostgresConnection
from tests.support.helpers import advance_clock, aeventually, eventually


def test_a_lane_that_a_frozen_worker_has_changed_holds_up_no_claim(postgres_url):
    frozen, thaw, claimed = threading.Event(), threading.Event(), set()

    def freeze_while_serving_the_lane():
        yield query("set local idle_in_transaction_session_timeout = 0; update {lane} set turn_at = 0")
        frozen.set()
        thaw.wait(60)

    with closing(App(postgres_url)) as app, ThreadPoolExecutor() as threads:
        database = app._database
        lease, claimer = database.run(leases.open_lease("remote", 3600)), Claimer(database, Scope())
        app.enqueue("task", group="some")
        claimer.scanner.scan()
        threads.submit(database.run, freeze_while_serving_the_lane())
        try:
            assert frozen.wait(30)
            later = {app.enqueue("task", group="some").id, app.enqueue("task").id}
            eventually(
                lambda: claimed.update(each.id for each in claimer.claim(lease, 10)) or claimed >= later
            )
        finally:
            thaw.set()
        eventually(lambda: claimed.update(each.id for each in claimer.claim(lease, 10)) or len(claimed) == 3)


@pytest.mark.parametrize("limits", [None, [Limit("many", concurrency=10)]], ids=["plain", "limited"])
async def test_an_uncommitted_cancellation_holds_up_no_other_outcome(postgres_url, limits):
    with closing(App(postgres_url)) as app, psycopg.connect(postgres_url) as caller:
        finish = asyncio.Event()

        @app.task(limits=limits)
        async def task():
            await finish.wait()

        locked, *others = await app.aenqueue_many([task.bind()] * 5)
        async with app.worker():
            await aeventually(lambda: app.jobs.count(state="running") == 5)
            caller.execute("select oarlock.cancel(%s)", [locked.id])
            finish.set()
            for job in [*others, await task.aenqueue()]:
                await job.aresult(30)
            assert locked.info().state == "running"
            caller.rollback()
            await locked.aresult(30)


@pytest.mark.slow
def test_a_worker_that_freezes_after_any_statement_holds_up_no_plain_job(postgres_url, monkeypatch):
    """The bystander works within each freeze, so it would time out if it waited for the worker's locks."""
    with closing(App(postgres_url)) as app, closing(App(postgres_url)) as other:
        bystander = Claimer(other._database, Scope(tasks=frozenset(["unrelated"])))
        bystander.scanner._maintain = lambda scan: False  # that is left for the worker to freeze in
        other_lease, lease = (each._database.run(leases.open_lease("remote", 3600)) for each in (other, app))
        claimer = Claimer(app._database, Scope(tasks=frozenset(["task"])))
        flow = Workflow("flow")
        flow.add("step", app.bind("task", group="new"))
        limits = [Limit("line", ordered=True), Limit("rate", rate=100)]
        app.enqueue_many([flow.bind(), app.bind("task", limits=limits, key="k", delay=5)])
        advance_clock(app, 10)
        execute, frozen_after = PostgresConnection.execute, []

        def then_freeze(connection, statement, parameters):
            rows = execute(connection, statement, parameters)
            with monkeypatch.context() as patch:
                patch.setattr(PostgresConnection, "execute", execute)
                job = other.enqueue("unrelated")
                [claim] = bystander.claim(other_lease, 1)
                assert other._database.run(outcomes.complete([Outcome(claim, "completed")])) == [job.id]
            frozen_after.append(statement.text["named"])
            return rows

        monkeypatch.setattr(PostgresConnection, "execute", then_freeze)
        for kind in ("released", "completed"):
            claims = []
            while len(claims) < 2:
                claims += claimer.claim(lease, 10)
            app._database.run(outcomes.settle([Outcome(claim, kind) for claim in claims]))
        claimer.scanner.scan()
        assert sum("announce" in text for text in frozen_after) >= 2
