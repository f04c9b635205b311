"""Keys, whatever races them."""

import asyncio
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

from oarlock import App, InvalidJob, JobCancelled, Limit, Retry
from tests.support.helpers import advance_clock, aeventually, drain, eventually, sql


@pytest.fixture
def task(app):
    @app.task(name="t", key="k")
    def task(n: int = 0, items: list[str] | None = None):
        task.ran.append(n)

    task.ran = []
    return task


def seconds_to_wait(job):
    info = job.info()
    return round((info.run_at - info.created_at).total_seconds(), -2)


def test_a_key_is_per_tenant_across_tasks_until_the_job_ends(app, task):
    first = task.enqueue(1)
    jobs = [app.enqueue("other", key="k"), task.using(tenant="acme").enqueue(2)]
    assert [(job.id == first.id, job.created) for job in jobs] == [(True, False), (False, True)]
    assert [app.jobs.find("k", tenant=who).id for who in (None, "acme")] == [first.id, jobs[1].id]
    drain(app)
    assert (app.jobs.find("k"), sql(app, "select * from {job_key}")) == (None, [])
    assert task.enqueue(3).created


def test_repeats_inside_one_batch_all_get_a_real_job(app, task):
    replace = task.using(on_conflict="replace", append="items")
    once = task.using(key=None, idempotency_key="i")
    calls = [replace.bind(1, ["a\0"]), once.bind(2), replace.bind(3, ["b"]), once.bind(4), task.bind(5)]
    jobs = app.enqueue_many(calls)
    assert [job.created for job in jobs] == [True, True, False, False, False]
    assert [job.info().args for job in jobs[2:]] == [
        {"n": 3, "items": ["a\0", "b"]},
        {"n": 2},
        {"n": 3, "items": ["a\0", "b"]},
    ]


def test_debounce_waits_for_quiet_but_no_longer_than_max_wait(app, task):
    debounced = task.using(debounce=1000, max_wait=2000)
    waits = []
    for n in range(3):
        waits.append(seconds_to_wait(debounced.enqueue(n)))
        advance_clock(app, 700)
    assert waits == [1000, 1700, 2000]
    drain(app)
    assert task.ran == [2]


def test_a_throttle_counts_from_the_last_accepted_job_even_if_none_is_kept(app, task):
    throttled = task.using(throttle=1000, retention=0)
    created = []
    for n in range(4):
        created.append(throttled.enqueue(n).created)
        drain(app)
        advance_clock(app, 600)
    assert (created, task.ran) == ([True, False, True, False], [0, 2])


def test_an_idempotency_key_lasts_as_long_as_the_record(app, task):
    once = task.using(key=None, idempotency_key="i")
    first = once.enqueue(1)
    drain(app)
    assert once.enqueue(2).id == first.id
    app.jobs.delete(ids=[first.id])
    assert once.enqueue(3).created


def test_update_and_cancel_by_key(app, task):
    job = task.using(delay=1000, limits=[Limit("l", concurrency=1)]).enqueue(1)
    with pytest.raises(InvalidJob, match="no parameter"):
        app.jobs.update(key="k", args={"m": 2})
    assert app.jobs.update(key="k", args={"n": 2}, delay=0) == 1
    drain(app)
    assert (job.info().state, task.ran, app.jobs.update(key="k", priority=1)) == ("completed", [2], 0)
    task.enqueue(3)
    assert (app.jobs.cancel(key="k"), app.jobs.find("k")) == (1, None)


def test_a_replacement_can_move_a_job_between_lines(app, task):
    first, second = ([Limit(name, ordered=True)] for name in "ab")
    task.using(limits=first, delay=1000).enqueue(1)
    task.using(limits=first, key=None).enqueue(2)
    drain(app)
    task.using(limits=second, on_conflict="replace").enqueue(3)
    drain(app)
    assert (sorted(task.ran), sql(app, "select * from {line}")) == ([2, 3], [])


async def test_a_retry_that_meets_a_successor_is_superseded(app):
    release = threading.Event()

    @app.task(key="k", on_conflict="replace", retry=Retry(delay=0))
    def work(n: int) -> float:
        release.wait(30)
        return 1 / n

    async with app.worker():
        first = work.enqueue(0)
        await aeventually(lambda: first.info().state == "running")
        second = work.enqueue(1)
        assert (second.info().blocked_on, app.jobs.find("k").id) == ("key", second.id)
        release.set()
        assert await second.aresult(30) == 1
    assert (first.info().state, first.info().reason, first.info().attempts) == ("cancelled", "superseded", 1)

    third = work.using(delay=1000).enqueue(2)
    assert not first.retry()
    assert (first.info().reason, third.info().state) == ("superseded", "scheduled")


@pytest.mark.slow
def test_a_crashed_job_that_meets_a_successor_is_superseded(project):
    project.write("""
        @app.task(name="t")
        def work(n: int):
            note("started")
            gate("go")
            if n == 0:
                os._exit(9)
    """)
    project.worker()
    first = project.app.enqueue("t", {"n": 0}, key="k")
    project.await_notes("started")
    second = project.app.enqueue("t", {"n": 1}, key="k", on_conflict="replace")
    project.open_gate("go")
    second.result(60)
    with pytest.raises(JobCancelled, match="superseded"):
        first.result(0)


async def test_every_replacement_gets_a_run_that_starts_after_it(app):
    running, seen, overlaps = set(), [], []

    @app.task(key="k{k}", on_conflict="replace", append="items")
    async def work(k: int, items: list[int]):
        overlaps.append(k in running)
        running.add(k)
        await asyncio.sleep(0.002)
        seen.extend(items)
        running.remove(k)

    def produce(first):
        return [work.enqueue(n % 3, [n]) for n in range(first, first + 60)]

    async with app.worker(), app.worker():
        await asyncio.gather(*(asyncio.to_thread(produce, first) for first in (0, 60, 120)))
        await aeventually(lambda: app.jobs.count() == app.jobs.count(state="completed"))
    assert sorted(seen) == list(range(180))
    assert not any(overlaps)


def test_an_append_past_the_payload_limit_is_refused_and_loses_nothing(url):
    is_file = url.startswith("sqlite")
    connection = sqlite3.connect(url.removeprefix("sqlite:///")) if is_file else psycopg.connect(url)
    with closing(App(url, max_payload_bytes=len('{"items":["é","a"]}'.encode()))) as app, closing(connection):
        task = app.task(name="t", key="k", on_conflict="replace", append="items")(lambda items: None)
        job = task.enqueue(["é"])
        for tx in (None, connection):
            app.enqueue("before", tx=tx)
            with pytest.raises(InvalidJob, match="over the limit of 20 bytes"):
                app.enqueue_many([app.bind("beside"), task.bind(["ab"])], tx=tx)
        task.using(tx=connection).enqueue(["a"])
        connection.commit()
        with pytest.raises(InvalidJob, match="over the limit"):
            task.enqueue([1])
        assert job.info().args == {"items": ["é", "a"]}
        assert [each.task for each in app.jobs.list()] == ["before", "before", "t"]


def test_an_append_keeps_every_value_as_it_was_written(app):
    items = [2**70, 1.0, 1e-7, "\0", "],[", {"b": [], "a": None}]
    for part in ([], items[:3], [], items[3:]):
        args = {"z": items, "é.x": part}
        job = app.enqueue("t", args, key="k", on_conflict="replace", append="é.x")
    assert repr(job.info().args) == repr({"z": items, "é.x": items})


def test_bulk_enqueues_in_opposite_orders_do_not_deadlock(app):
    calls = [app.bind("t", key=str(n), on_conflict="replace") for n in range(300)]
    with ThreadPoolExecutor(2) as pool:
        batches = list(pool.map(app.enqueue_many, [calls, calls[::-1]] * 3))
    assert sum(job.created for jobs in batches for job in jobs) == app.jobs.count() == 300


@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_an_enqueue_waits_for_a_rival_transaction_on_its_key(postgres_url, ending):
    with (
        closing(App(postgres_url)) as app,
        psycopg.connect(postgres_url) as tx,
        ThreadPoolExecutor(1) as pool,
    ):
        rival = app.enqueue("t", key="k", tx=tx)
        waiting = pool.submit(app.enqueue, "t", key="k")
        eventually(lambda: sql(app, "select 1 from pg_locks where not granted"))
        getattr(tx, ending)()
        job = waiting.result(30)
        assert (job.id == rival.id, job.created) == (ending == "commit", ending == "rollback")


async def test_an_open_transaction_on_a_key_stalls_no_other_job_of_its_limit(postgres_url):
    with closing(App(postgres_url)) as app, psycopg.connect(postgres_url) as tx:
        task = app.task(name="t", limits=[Limit("l", concurrency=1)])(lambda n: n)
        held, free = task.using(key="k").enqueue(1), task.enqueue(2)
        task.using(key="k", on_conflict="replace", tx=tx).enqueue(3)
        async with app.worker():
            assert await free.aresult(30) == 2
            tx.commit()
            assert await held.aresult(30) == 3


@pytest.mark.parametrize(
    "options",
    [
        {"key": "{missing}"},
        {"key": "{n"},
        {"key": "{}"},
        {"key": "{n!z}"},
        {"key": "{n:{missing}}"},
        {"group": "{n.}"},
        {"limits": [Limit("{missing}", concurrency=1)]},
        {"limits": [Limit("a", ordered=True), Limit("b", ordered=True)]},
        {"debounce": 1},
        {"key": "k", "debounce": 1, "throttle": 1},
        {"key": "k", "debounce": 2, "max_wait": 1},
        {"key": "k", "append": "n"},
        {"key": "k", "on_conflict": "replace", "append": "missing"},
        {"weight": 2},
        {"dead_letter": "default"},
    ],
)
def test_a_declaration_with_no_meaning_is_refused_where_it_is_written(options):
    with pytest.raises(InvalidJob):
        App().task(name="t", **options)(lambda n: None)


@pytest.mark.parametrize("bounds", [{}, {"concurrency": 0}, {"rate": -1}, {"rate": 1, "per": 0}, {"per": 1}])
def test_a_limit_must_be_positive(bounds):
    with pytest.raises(InvalidJob):
        Limit("l", **bounds)
