"""Flow control from SQL."""

import asyncio
import json
import sqlite3
from contextlib import closing
from datetime import UTC, datetime

import psycopg
import pytest

from oarlock import App, InvalidJob, JobCancelled, Limit, Retry
from oarlock.model.json_options import from_plain
from tests.store.jobs.sql_producer import cancel_by_sql, enqueue_by_sql
from tests.support.helpers import aeventually, drain, sql


@pytest.fixture
def postgres(postgres_url):
    with closing(App(postgres_url)) as app, psycopg.connect(postgres_url, autocommit=True) as connection:
        app.migrate()
        yield app, connection


@pytest.fixture
def sqlite(sqlite_url):
    with closing(App(sqlite_url)) as app, closing(sqlite3.connect(sqlite_url[10:])) as connection:
        app.migrate()
        yield app, connection


def enqueue_many(connection, jobs):
    return connection.execute("select * from oarlock.enqueue_many(%s::json)", [json.dumps(jobs)]).fetchall()


def test_bulk_enqueue_answers_in_order_and_applies_keys(postgres):
    app, connection = postgres
    keyed = {"task": "t", "key": "k", "on_conflict": "replace", "append": "ns"}
    jobs = [{"task": "z", "args": {"b": 1.5, "a": "\0"}}, keyed | {"args": {"ns": [1]}}, {"task": "a"}]
    (z, _), (t, created), (a, _), repeat = enqueue_many(connection, [*jobs, keyed | {"args": {"ns": [2]}}])
    assert (created, repeat) == (True, (t, False))
    assert [(app.job(i).task, app.job(i).args) for i in (z, t, a)] == [
        ("z", {"b": 1.5, "a": "\0"}),
        ("t", {"ns": [1, 2]}),
        ("a", {}),
    ]
    of_rows = """select count(*) from oarlock.enqueue_many((
        select json_agg(json_build_object('task', 't', 'args', json_build_object('n', n)))
        from generate_series(1, %s) n))"""
    assert [connection.execute(of_rows, [n]).fetchone() for n in (0, 500)] == [(0,), (500,)]


def test_sql_and_python_store_the_same_job_and_share_its_line(postgres):
    app, connection = postgres
    ran = []
    app.task(name="t")(lambda n: ran.append(n))
    limits = [{"name": "line", "ordered": True}, {"name": "api", "rate": 50, "shared": True}]
    options = {"limits": limits, "group": "g", "weight": 2, "labels": ["y", "x"], "tenant": "acme"}
    options |= {"retry": {"attempts": 2}}
    [(first, _)] = enqueue_many(connection, [options | {"task": "t", "args": {"n": 0}}])
    second = app.enqueue("t", {"n": 1}, priority=9, **from_plain(options)).id
    one, other = ((job.limits, job.group, job.labels, job.retry) for job in map(app.job, (first, second)))
    assert one == other
    drain(app)
    assert ran == [0, 1]


@pytest.mark.parametrize(
    "bad",
    [
        {"tsak": "t"},
        7,
        {"task": "t", "args": [1]},
        {"task": "t", "debounce": 1},
        {"task": "t", "limits": [{"name": "l", "concurrency": 0}]},
    ],
)
def test_one_bad_job_refuses_the_whole_bulk(postgres, bad):
    app, connection = postgres
    with pytest.raises(psycopg.errors.InvalidParameterValue, match="oarlock: "):
        enqueue_many(connection, [{"task": "fine"}, bad])
    assert app.jobs.count() == 0


def test_sql_and_python_share_subscriptions(postgres):
    app, connection = postgres
    app.subscriptions.add("e", "a", limits=[Limit("l", concurrency=2)], retry=Retry(4), debounce=5, key="k")
    connection.execute("""select oarlock.subscribe('e', 'b', '{"queue": "q"}')""")
    published = connection.execute("""select id from oarlock.publish('e', '{"n": 1}', tenant => 'acme')""")
    a, b = (app.job(job_id) for (job_id,) in published)
    assert (a.limits, a.retry, a.state) == ([Limit("l", concurrency=2)], Retry(4), "scheduled")
    assert (b.queue, b.tenant, b.args) == ("q", "acme", {"n": 1})
    assert [job.info().queue for job in app.publish("e")] == ["default", "q"]
    assert connection.execute("select oarlock.unsubscribe('e', 'b')").fetchone() == (True,)
    assert connection.execute("select * from oarlock.publish('unheard')").fetchall() == []
    with pytest.raises(psycopg.errors.InvalidParameterValue, match="unknown field"):
        connection.execute("""select oarlock.subscribe('e', 'b', '{"qeue": "q"}')""")


def test_a_sqlite_trigger_can_enqueue(sqlite):
    app, connection = sqlite
    ran = []
    app.task(name="greet")(lambda name: ran.append(name))
    app.queues.configure("default", priority=3)
    connection.executescript("""
        create table users (name text);
        create trigger greet after insert on users begin
            insert into oarlock_enqueue (task, args) values ('greet', json_object('name', new.name));
        end;
    """)
    connection.execute("insert into users values ('rolled back')")
    connection.rollback()
    connection.execute("insert into users values ('Ann'), ('Bø')")
    connection.execute("insert into oarlock_enqueue (task, delay, priority) values ('later-ø', 60, -1)")
    connection.commit()
    drain(app)
    assert sorted(ran) == ["Ann", "Bø"]
    assert [(job.state, job.priority) for job in app.jobs.list()] == [("scheduled", -1)] + [
        ("completed", 3)
    ] * 2


def test_sqlite_refuses_what_python_would(sqlite):
    app, connection = sqlite
    bad = {
        "queue": [" ", "a\x1fb", "a\0b", "x" * 256, 5],
        "args": ["[1]", "{", b"{}", "{}\0", json.dumps({"a": "x" * 2**20})],
        "priority": [1.5, "1", 2**31],
        "delay": [-1, "soon", 1e12],
        "timeout": [0],
    }
    for column, values in bad.items():
        for value in values:
            with pytest.raises(sqlite3.IntegrityError, match=f"oarlock: .*{column}"):
                connection.execute(f"insert into oarlock_enqueue (task, {column}) values ('t', ?)", [value])
    connection.commit()
    assert app.jobs.count() == 0


def test_sql_takes_every_option_that_python_takes(app):
    options = {
        "queue": "q",
        "priority": 3,
        "tenant": "acmé",
        "run_at": "2099-01-01T01:00:00.250+01:00",
        "retry": {"attempts": 2, "backoff": "fixed", "jitter": None},
        "timeout": 9,
        "limits": [{"name": "b", "ordered": True, "shared": False}, {"name": 'a"', "rate": 50, "per": 0.5}],
        "group": "[1]",
        "weight": 2,
        "labels": ["y", "日本", "y"],
        "dead_letter": "dead",
        "retention": 5,
    }
    ids = enqueue_by_sql(app, {"task": "t"} | options)[0], app.enqueue("t", **from_plain(options)).id
    fields = "queue, rank, tenant, run_at, state, timeout, dead_letter, retention"
    one, other = sql(app, f"select {fields} from {{job}}")
    assert one == other
    one, other = ((job.limits, job.group, job.labels, job.retry, job.run_at) for job in map(app.job, ids))
    assert one == other
    assert one[-1] == datetime(2099, 1, 1, 0, 0, 0, 250_000, UTC)
    assert len(set(sql(app, "select limit_id from {line}"))) == 1


def test_sql_refuses_every_option_that_python_refuses(app):
    limit = {"name": "l", "concurrency": 1}
    for options in [
        *({name: "a\nb"} for name in ("key", "idempotency_key", "group", "tenant", "dead_letter")),
        *({"key": "k", name: 0} for name in ("debounce", "throttle", "timeout", "expires")),
        *({name: 1} for name in ("debounce", "throttle", "max_wait", "weight")),
        *({"key": "k", name: "other"} for name in ("on_conflict", "key_while", "append")),
        *({"key": "k", "debounce": 2, name: 1} for name in ("delay", "throttle", "max_wait", "expires")),
        {"key": "k", "on_conflict": "replace", "key_while": "waiting"},
        {"key": "k" * 1025},
        {"group": "g", "weight": 1001},
        {"dead_letter": "default"},
        {"run_at": "1969-01-01T00:00:00Z"},
        *(
            {"retry": retry}
            for retry in ([], {"tries": 1}, {"attempts": 0}, {"jitter": 2}, {"backoff": "no"})
        ),
        *({"labels": labels} for labels in ([" "], [None], list(map(str, range(33))))),
        *(
            {"limits": [limit | bad]}
            for bad in ({"name": None}, {"concurrency": None}, {"rate": 0}, {"per": 1})
        ),
        *({"limits": [limit | bad]} for bad in ({"other": 1}, {"ordered": True, "concurrency": 2})),
        *({"limits": limits} for limits in (limit, ["l"], [limit, limit])),
        {"limits": [{"name": name, "ordered": True} for name in "ab"]},
        {"limits": [limit | {"name": str(n)} for n in range(17)]},
    ]:
        with pytest.raises(InvalidJob):
            app.bind("t", **from_plain(options))
        with pytest.raises((sqlite3.IntegrityError, psycopg.errors.InvalidParameterValue), match="oarlock: "):
            enqueue_by_sql(app, {"task": "t"} | options)
    assert app.jobs.count() == 0


def test_sql_cannot_append_past_the_payload_limit(app):
    job = {"task": "t", "key": "k", "debounce": 5, "append": "items", "args": {"items": ["x" * 400_000]}}
    (first, _), (second, created) = enqueue_by_sql(app, job), enqueue_by_sql(app, job)
    with pytest.raises((sqlite3.IntegrityError, psycopg.errors.InvalidParameterValue), match="appended"):
        enqueue_by_sql(app, job)
    assert (second, created, len(app.job(first).args["items"])) == (first, False, 2)


def test_sqlite_refuses_a_name_that_is_not_utf_8(sqlite):
    _, connection = sqlite
    for name in ("café au lait".encode("latin-1"), b"\xa3", b"\xed\xa0\x80"):
        with pytest.raises(sqlite3.IntegrityError, match="UTF-8"):
            connection.execute(
                """insert into oarlock_enqueue (task, "group") values ('t', cast(? as text))""", [name]
            )


def test_sqlite_publishes_to_the_subscriptions_that_python_stored(sqlite):
    app, connection = sqlite
    app.subscriptions.add("e", "a", limits=[Limit("l", concurrency=2)], retry=Retry(4), debounce=5, key="k")
    app.subscriptions.add("e", "b", queue="q", labels=["x"])
    with connection:
        for event in ("e", "e", "unheard"):
            connection.execute("""insert into oarlock_publish values (?, '{"n": 1}', 'acme')""", [event])
    b, _, a = app.jobs.list()
    assert (a.limits, a.retry, a.state) == ([Limit("l", concurrency=2)], Retry(4), "scheduled")
    assert (b.queue, b.tenant, b.args, b.labels) == ("q", "acme", {"n": 1}, ["x"])


def test_a_job_cancelled_from_sql_frees_its_key_at_once_and_never_runs(app):
    ran = []
    task = app.task(name="t", limits=[Limit("line", ordered=True)])(lambda n: ran.append(n))
    first, theirs = task.using(key="k").enqueue(1), task.using(key="k", tenant="acme").enqueue(2)
    cancel_by_sql(app, key="k")
    cancel_by_sql(app, id=theirs.id, tenant="other")
    assert (first.info().blocked_on, app.jobs.find("k")) == ("cancel", None)
    assert task.using(key="k").enqueue(3).created
    drain(app)
    assert (sorted(ran), first.info().state, first.info().key) == ([2, 3], "cancelled", "k")
    for neither_or_both in ({}, {"id": 1, "key": "k"}):
        with pytest.raises((sqlite3.IntegrityError, psycopg.errors.InvalidParameterValue), match="either"):
            cancel_by_sql(app, **neither_or_both)


async def test_sql_stops_a_running_job(app):
    @app.task
    async def endless():
        await asyncio.Event().wait()

    job = endless.enqueue()
    async with app.worker():
        await aeventually(lambda: job.info().state == "running")
        cancel_by_sql(app, id=job.id)
        with pytest.raises(JobCancelled, match="requested"):
            await job.aresult(30)
