"""Job sets: their counts, and callbacks that fire exactly once."""

import asyncio
from contextlib import closing

import pytest

import oarlock
from oarlock import Fail, InvalidJob, JobCancelled, JobFailed, JobNotFound, Limit, Workflow
from oarlock.store.jobs import finalize
from tests.store.workflows.remote import Remote
from tests.support.helpers import advance_clock, drain, eventually, sql
from tests.tasks.test_durable import connect


@pytest.fixture
def fired():
    return []


@pytest.fixture
def members(app, fired):
    @app.task(name="report")
    def report(event: str):
        job = oarlock.current()
        fired.append((event, job.job_set.counts().total, job.tenant))

    return app.job_sets.create(
        "rows", on_end=report.bind("end"), on_success=report.bind("success"), tenant="acme"
    )


def tally(job_set):
    counts = job_set.counts()
    states = ("waiting", "running", "completed", "failed", "cancelled")
    return counts.status, {state: getattr(counts, state) for state in states if getattr(counts, state)}


def test_a_set_ends_once_it_is_closed_and_the_jobs_that_its_members_added_have_ended(app, members, fired):
    @app.task(retention=0)
    def crawl(depth: int):
        job = oarlock.current()
        if depth:
            app.enqueue_many([crawl.using(job_set=job.job_set.id).bind(depth - 1)] * 2)

    crawl.using(job_set=members.id).enqueue(1)
    drain(app)
    assert (tally(members), fired) == (("open", {"completed": 3}), [])
    crawl.using(job_set=members.id, delay=60, key="k", limits=[Limit("l", concurrency=1)]).enqueue(2)
    assert (members.close(), members.close()) == (True, False)
    drain(app)
    assert (tally(members), fired) == (("closed", {"waiting": 1, "completed": 3}), [])
    advance_clock(app, 61)
    drain(app)
    assert (tally(members), members.job.result(0)) == (("completed", {"completed": 10}), None)
    assert sorted(fired) == [("end", 10, "acme"), ("success", 10, "acme")]
    with pytest.raises(InvalidJob, match="has ended"):
        crawl.using(job_set=members.id).enqueue(0)


def test_success_fires_once_the_members_that_did_not_complete_have_been_retried(app, members, fired):
    errors = [Fail("no")] * 2

    @app.task
    def load():
        if errors:
            raise errors.pop()

    failing, cancelled = app.enqueue_many([load.using(job_set=members.id).bind()] * 2)
    cancelled.cancel()
    members.close()
    drain(app)
    assert tally(members) == ("failed", {"failed": 1, "cancelled": 1})
    with pytest.raises(JobFailed, match="member_failed"):
        members.job.result(0)
    for job in (failing, failing, cancelled):
        assert [event for event, *_ in fired] == ["end"]
        assert job.retry()
        drain(app)
    assert (tally(members), [event for event, *_ in fired]) == (
        ("completed", {"completed": 2}),
        ["end", "success"],
    )


def test_cancelling_a_set_cancels_its_members_and_fires_nothing(app, members, fired):
    app.enqueue_many([app.bind("load", job_set=members.id)] * 3)
    assert (asyncio.run(members.acancel()), members.cancel()) == (True, False)
    drain(app)
    assert (tally(members), fired, members.job.retry()) == (("cancelled", {"cancelled": 3}), [], False)
    with pytest.raises(JobCancelled):
        members.job.result(0)


def test_workflows_can_be_members_and_callbacks_and_a_task_can_wait_for_a_set(app):
    @app.task
    def load(): ...

    flow = Workflow("flow")
    flow.add("load", load.bind())

    async def fill() -> int:
        rows = await app.job_sets.acreate(on_success=flow.bind())
        await app.astart(flow, job_set=rows.id)
        await rows.aclose()
        return rows.id

    @app.task
    async def importer():
        job = oarlock.current()
        rows = app.job_sets.handle(await job.astep("fill", fill))
        await job.agather([rows.job])
        return (await rows.acounts()).completed

    job = importer.enqueue()
    drain(app)
    advance_clock(app, 5)
    drain(app)
    assert (job.result(0), app.workflows.count(status="completed")) == (1, 2)


def test_a_set_and_its_members_are_part_of_the_callers_transaction(app, url, members, fired):
    with closing(connect(url)) as connection:
        lost = app.job_sets.create(tx=connection)
        app.enqueue("load", job_set=lost.id, tx=connection)
        members.close(tx=connection)
        connection.rollback()
    with pytest.raises(JobNotFound):
        lost.counts()
    assert tally(members) == ("open", {})
    members.close()
    drain(app)
    assert len(fired) == 2


def test_a_set_does_not_end_while_a_transaction_is_adding_to_it(postgres_url):
    with closing(oarlock.App(postgres_url)) as app, closing(connect(postgres_url)) as connection:
        rows, remote = app.job_sets.create(on_end=app.bind("report")), Remote(app)
        app.enqueue("load", job_set=rows.id, tx=connection)
        assert rows.close()
        remote.reconcile()
        connection.commit()
        advance_clock(app, 1)
        remote.reconcile()
        assert (tally(rows), app.jobs.count(task="report")) == (("closed", {"waiting": 1}), 0)


def test_sql_adds_a_job_to_a_set(app, url, members):
    job = app.enqueue("load")
    if url.startswith("sqlite"):
        sql(app, "insert into {add_to_job_set} values (:rows, :id)", rows=members.id, id=job.id)
    else:
        sql(app, "select {add_to_job_set}(:rows, :id)", rows=members.id, id=job.id)
    assert (job.info().job_set, tally(members)) == (members.id, ("open", {"waiting": 1}))


def test_a_sets_members_are_pruned_after_it_however_many_they_are(app, monkeypatch):
    monkeypatch.setattr(finalize, "RELEASE_BATCH", 2)
    load, rows = app.task(name="load", retention=0)(lambda: None), app.job_sets.create(retention=0)
    app.enqueue_many([load.using(job_set=rows.id).bind()] * 7)
    rows.close()

    async def main():
        async with app.worker():
            await asyncio.to_thread(
                eventually,
                lambda: (
                    not sql(
                        app, "select id from {job} union all select id from {history} where delete_at is null"
                    )
                ),
            )

    asyncio.run(main())


def test_what_cannot_join_a_set_is_refused(app, members):
    member, plain = app.bind("load", job_set=members.id), app.enqueue("load")
    refused = [
        lambda: app.enqueue("load", job_set=plain.id),
        lambda: app.enqueue("load", job_set="rows"),
        lambda: app.enqueue_many([member, app.bind("load", job_set=plain.id + 100)]),
        lambda: app.job_sets.create(on_end=member),
        lambda: app.job_sets.create(on_end=print),
        lambda: app.schedules.create("nightly", "0 0 * * *", member),
        lambda: app.subscriptions.add("joined", "load", job_set=members.id),
        lambda: Workflow("flow").add("step", member),
    ]
    for call in refused:
        with pytest.raises(InvalidJob):
            call()
    for method in ("close", "counts", "cancel"):
        with pytest.raises(JobNotFound):
            getattr(app.job_sets.handle(plain.id), method)()
    assert (members.counts().total, plain.info().state) == (0, "ready")


@pytest.mark.slow
def test_each_callback_fires_once_across_workers_and_the_commands_manage_a_set(project):
    project.write("""
        @app.task(name="load")
        def load(): ...

        @app.task(name="report")
        def report():
            note("report", id=oarlock.current().job_set.id)
    """)
    app = project.app
    first = int(project.cli("job-sets", "create", "rows", "--on-success", "report").stdout)
    project.cli("enqueue", "load", "--job-set", first)
    assert project.cli_json("job-sets", "show", first)["waiting"] == 1
    project.worker("--processes", 2)
    project.cli("job-sets", "close", first)
    sets = [app.job_sets.create(on_end=app.bind("report")) for _ in range(20)]
    for each in sets:
        app.enqueue_many([app.bind("load", job_set=each.id)] * 10)
        each.close()
    ids = [first, *(each.id for each in sets)]
    eventually(lambda: not app.jobs.count(state=["ready", "running", "blocked"]))
    assert sorted(note["id"] for note in project.await_notes("report", len(ids))) == ids
    assert "already ended" in project.cli("job-sets", "cancel", first, check=False).stderr
