"""Other people's PostgreSQL: its defaults, its encoding, and its other databases."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlsplit

import psycopg
import pytest

import oarlock
from oarlock import App, InvalidJob, JobFailed, Limit, Retry, Workflow
from oarlock.model.errors import DatabaseLocked
from oarlock.store.database import migrations
from oarlock.store.database.operation import query, rows
from tests.hosting.tour import take_the_tour
from tests.support.helpers import drain, new_database, sql
from tests.support.pooler import FORGETFUL, Pooler

ODD_DEFAULTS = {
    "default_transaction_isolation": "serializable",
    "standard_conforming_strings": "off",
    "backslash_quote": "off",
    "array_nulls": "off",
    "transform_null_equals": "on",
    "quote_all_identifiers": "on",
    "DateStyle": "German",
    "IntervalStyle": "sql_standard",
    "TimeZone": "Pacific/Chatham",
    "bytea_output": "escape",
    "extra_float_digits": "-3",
    "search_path": "nowhere",
    "client_encoding": "LATIN1",
}
TEXT = "caf\xe9 can\u2019t \\ \U0001f6a3"


def set_defaults(url, defaults):
    with psycopg.connect(url, autocommit=True) as admin:
        for name, value in defaults.items():
            admin.execute(f"alter database {admin.info.dbname} set {name} = '{value}'")


@pytest.fixture
def empty_url(direct_server_url):
    with new_database(direct_server_url) as url:
        yield url


@pytest.fixture(params=["direct", pytest.param("pooled", marks=pytest.mark.tools)])
def reach(request):
    if request.param == "direct":
        yield lambda url: url
        return
    with Pooler(request.getfixturevalue("direct_server_url"), **FORGETFUL) as pooler:
        yield pooler.url


@pytest.mark.slow
def test_everything_works_under_odd_defaults(empty_url, reach, make_project):
    set_defaults(empty_url, ODD_DEFAULTS)
    take_the_tour(make_project(reach(empty_url)))


@pytest.mark.parametrize("level", ["repeatable read", "serializable"])
def test_rival_keyed_enqueues_all_succeed_whatever_the_default_isolation(empty_url, reach, level):
    set_defaults(empty_url, {"default_transaction_isolation": level})
    with closing(App(reach(empty_url), pool_size=8)) as app, ThreadPoolExecutor(8) as threads:
        assert sql(app, "show transaction_isolation") == [("read committed",)]
        jobs = threads.map(lambda n: app.enqueue("t", {"n": n}, key="k", on_conflict="replace"), range(100))
        assert len({job.id for job in jobs}) == 1


def test_the_printed_migrations_and_the_sql_functions_do_not_depend_on_how_strings_are_read(empty_url):
    set_defaults(empty_url, {"standard_conforming_strings": "off"})
    with closing(App(empty_url, migrate=False)) as app:
        with psycopg.connect(empty_url) as connection:
            connection.execute(migrations.script(app._database.dialect, transaction=False))
        with psycopg.connect(empty_url) as connection:
            jobs = json.dumps([{"task": "t-x", "args": {"text": "\0"}}])
            connection.execute("select oarlock.enqueue_many(%s::json)", [jobs])
            for item in "\0", "\\":
                app.enqueue(
                    "t", {"items": [item]}, key="k", on_conflict="replace", append="items", tx=connection
                )
        assert [job.args for job in app.jobs.list()] == [{"items": ["\0", "\\"]}, {"text": "\0"}]


def test_every_function_with_a_backslash_fixes_how_strings_are_read(postgres_url):
    with closing(App(postgres_url)) as app:
        app.migrate()
        found = sql(
            app,
            "select proname, prosrc, proconfig from pg_proc "
            "where pronamespace = cast('oarlock' as regnamespace)",
        )
    escaping = {name: settings or [] for name, source, settings in found if "\\" in source}
    assert escaping
    assert [name for name in escaping if "standard_conforming_strings=on" not in escaping[name]] == []


@pytest.mark.parametrize("code", ["serialization_failure", "deadlock_detected"])
def test_a_conflict_is_no_outage(postgres_url, code):
    with psycopg.connect(postgres_url) as connection:
        connection.execute(f"""
            create sequence tries;
            create function loses_twice() returns bigint language plpgsql as $$ begin
                if nextval('tries') % 3 <> 0 then raise {code}; end if;
                return currval('tries');
            end $$
        """)

    def in_a_transaction():
        yield query("delete from {hint}")
        yield query("select loses_twice()")

    with closing(App(postgres_url)) as app:
        assert app._database.run(rows("select loses_twice()")) == [(3,)]
        [connection] = app._database.pool._idle
        with pytest.raises(DatabaseLocked):
            app._database.run(in_a_transaction())
        assert app._database.pool._idle == [connection]
        assert connection.usable()


@pytest.fixture(params=["LATIN1", "WIN1251"])
def narrow(request, direct_server_url):
    name = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(direct_server_url, autocommit=True) as admin:
        admin.execute(f"create database {name} template template0 encoding '{request.param}' locale 'C'")
        with closing(App(urlsplit(direct_server_url)._replace(path=f"/{name}").geturl())) as app:
            yield app
        admin.execute(f"drop database {name} with (force)")


def test_a_narrow_encoding_costs_no_job_its_attempts_or_its_values(narrow):
    @narrow.task(name="fails", retry=Retry(attempts=2, delay=0), dead_letter="dead")
    def fails():
        raise ValueError("can\u2019t \U0001f6a3")

    @narrow.task(name="echo")
    def echo(value):
        oarlock.current().progress(text=value)
        oarlock.current().stream.write(value)
        return value

    @narrow.task(name="durable")
    def durable():
        job = oarlock.current()
        return [
            job.step("s", lambda: TEXT),
            job.wait_for("go"),
            *job.gather([job.spawn("c", echo.bind(TEXT))]),
        ]

    failing, parent, single = fails.enqueue(), durable.enqueue(), echo.enqueue(TEXT)
    keyed = echo.using(key="k", limits=[Limit("l", concurrency=1)]).enqueue(TEXT)
    bulk = narrow.enqueue_many([echo.bind(TEXT)] * 2)
    with psycopg.connect(narrow._database.url) as connection:
        bulk.append(echo.using(tx=connection).enqueue(TEXT))
    narrow.signal(parent.id, "go", TEXT)
    flow = Workflow("flow")
    flow.add("second", echo.bind(flow.add("first", echo.bind(TEXT)).result))
    started = narrow.start(flow)
    drain(narrow)

    assert [job.result(0) for job in (single, keyed, *bulk)] == [TEXT] * 5
    assert (single.info().progress, list(single.stream())) == ({"text": TEXT}, [TEXT])
    assert (parent.result(0), started.result(0)["second"]) == ([TEXT] * 3, TEXT)
    with pytest.raises(JobFailed, match=r"exhausted\): ValueError: can.*t \\ud83d\\udea3"):
        failing.result(0)
    assert (len(failing.info().errors), narrow.jobs.count(queue="dead")) == (2, 1)


def test_a_name_that_the_encoding_cannot_hold_is_refused_and_spares_the_callers_transaction(narrow):
    name = "\u65e5"
    with psycopg.connect(narrow._database.url) as connection:
        for options in {"key": name}, {"queue": name}, {"tenant": name}, {"group": name}:
            with pytest.raises(InvalidJob, match="database cannot hold"):
                narrow.enqueue("t", tx=connection, **options)
        narrow.enqueue("t", tx=connection)
    with pytest.raises(InvalidJob, match="database cannot hold"):
        narrow.queues.pause(name)
    assert narrow.jobs.count() == 1
