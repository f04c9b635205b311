"""schema.sql is what the migrations build, and the doctor notices a database that is not."""

import json
import re
import sqlite3
import uuid
from contextlib import closing
from urllib.parse import urlsplit

import psycopg
import pytest

from oarlock import App
from oarlock.store.postgres import drift, indexes
from oarlock.store.reports import doctor
from tests.support import citus
from tests.support.helpers import advance_clock, eventually

EVERYTHING = """
    select relname, relkind, reloptions, relreplident, pg_get_indexdef(oid), array(
        select (attname, atttypid, attcollation, attnotnull, attidentity, pg_get_expr(adbin, adrelid))::text
        from pg_attribute left join pg_attrdef on (adrelid, adnum) = (attrelid, attnum)
        where attrelid = c.oid and attnum > 0 and not attisdropped order by attnum
    ) from pg_class c where relnamespace = 'oarlock'::regnamespace and relkind in ('r', 'i', 'S') order by 1
"""


def problems(app, *checks):
    found = doctor.examine(app._database, 3600)
    return [each for each in found if not each.ok and each.check in (checks or ["schema"])]


@pytest.fixture
def postgres(postgres_url):
    with closing(App(postgres_url)) as app, psycopg.connect(postgres_url, autocommit=True) as admin:
        app.migrate()
        yield app, admin


def test_schema_sql_builds_what_the_migrations_do(postgres):
    _, admin = postgres
    migrated = admin.execute(EVERYTHING).fetchall()
    admin.execute("drop schema oarlock cascade; create schema oarlock")
    admin.execute("set local search_path = oarlock;" + drift.source())
    assert admin.execute(EVERYTHING, prepare=False).fetchall() == migrated


def test_the_check_knows_every_object_that_the_migrations_make(postgres):
    app, _ = postgres
    found = app._database.run(drift.catalog())
    assert {name for _, name in found.keys() ^ drift.expected(app._database.dialect).keys()} == {
        f"{table}_id_seq" for table in ("audit_entry", "hint", "lease", "schedule", "signal", "tally")
    }


def test_schema_sql_says_how_sqlite_differs(sqlite_url):
    with closing(App(sqlite_url)) as app:
        app.migrate()
    with closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"))) as file:
        found = file.execute("""
            select m.name || '.' || p.name from sqlite_master m, pragma_table_info(m.name) p
            where m.type = 'table' and m.name like 'oarlock%' and m.name <> 'oarlock_placed'
            union all select name from sqlite_master where type = 'index' and sql is not null
        """).fetchall()
    shared = re.sub(r"(?m)^.*PostgreSQL only.*\n", "", drift.source())
    described = {"signal_by_job", *re.findall(r"(?m)^create index (\w+)", shared)}
    for table, body in re.findall(r"(?ms)^create table (\w+) \(\n(.*?)^\)", shared):
        described |= {f"{table}.{name}" for name in re.findall(r"(?m)^    (?!primary |unique )(\w+)", body)}
    assert {name.removeprefix("oarlock_") for (name,) in found} == described


@pytest.mark.parametrize("schema", ["oarlock", "order"])
def test_a_migrated_database_has_not_drifted(url, schema):
    with closing(App(url, schema=schema)) as app:
        app.migrate()
        advance_clock(app, 5)
        assert problems(app, "schema", "indexes", "Citus") == []


def test_each_change_to_postgresql_is_named_and_harmless_additions_are_not(postgres):
    app, admin = postgres
    admin.execute("""
        set local search_path = oarlock;
        drop index job_ready, job_blocked;
        create index job_blocked on job (queue) where state = 'ready';
        alter table hint drop constraint hint_pkey, set unlogged;
        alter table job alter crashes set default 1, alter lone_crashes type integer, add mine text;
        alter table lease drop about, disable trigger refuse_old_worker;
        alter table lane replica identity default;
        alter table signal add required integer not null, replica identity full;
        drop table awaited;
        drop view jobs;
        create or replace function line_horizon() returns bigint language sql as 'select 1';
        create unique index strict on job (task);
        create index helpful on job (task);
        create table own (id integer primary key);
    """)
    found = problems(app)
    assert sorted(each.message.split(",")[0].partition(" is `")[0] for each in found) == [
        "column job.crashes",
        "column job.lone_crashes",
        "column lease.about is missing",
        "column signal.required was added",
        "function line_horizon was changed",
        "index awaited_pkey is missing",
        "index hint_pkey is missing",
        "index job_blocked",
        "index job_ready is missing",
        "index strict was added",
        "table awaited is missing",
        "table hint",
        "table lane",
        "trigger refuse_old_worker is missing or disabled",
        "view jobs is missing",
    ]
    assert "not checked" in problems(app, "workers")[0].message
    for each in found:
        if each.message.startswith(("index job_ready", "index hint_pkey")):
            admin.execute(each.remedy.removeprefix("Run: "))
    assert len(problems(app)) == len(found) - 2


def test_each_change_to_sqlite_is_named(sqlite_url):
    with closing(App(sqlite_url)) as app, closing(sqlite3.connect(app._database.path)) as file:
        app.migrate()
        file.executescript("""
            drop index oarlock_job_ready;
            drop trigger oarlock_announce_job;
            alter table oarlock_queue add mine text;
            create unique index strict on oarlock_job (task);
            create index helpful on oarlock_job (task);
            create table own (id);
            create unique index own_id on own (id);
        """)
        found = {each.message.split(",")[0]: each.remedy for each in problems(app)}
        file.execute(found.pop("index oarlock_job_ready is missing").removeprefix("Run: "))
        assert sorted(found) == sorted(each.message.split(",")[0] for each in problems(app))
        assert sorted(found) == [
            "index strict was added",
            "table oarlock_queue was changed",
            "trigger oarlock_announce_job is missing or disabled",
        ]
        file.executescript("insert into oarlock_migration (version, oldest_reader) values (99, 1)")
        assert problems(app) == []


@pytest.mark.unpooled
def test_a_role_that_can_only_read_the_version_gets_the_checks_of_the_catalog(postgres, postgres_url):
    _, admin = postgres
    role = f"reader_{uuid.uuid4().hex}"
    admin.execute(f"""
        create role {role} login;
        alter role {role} set default_transaction_read_only = on;
        grant usage on schema oarlock to {role};
        grant select on oarlock.migration to {role};
        drop index oarlock.job_ready;
    """)
    parts = urlsplit(postgres_url)
    url = parts._replace(netloc=f"{role}@{parts.hostname}:{parts.port}").geturl()
    try:
        with closing(App(url, migrate=False)) as app:
            assert [each.message for each in problems(app)] == ["index job_ready is missing"]
            assert "permission denied" in problems(app, "workers")[0].message
    finally:
        admin.execute(f"drop owned by {role}; drop role {role}")


@pytest.mark.slow
def test_bloated_and_invalid_indexes_are_named_and_rebuilt(postgres, postgres_url, make_project):
    app, admin = postgres
    project = make_project(postgres_url)

    def reindex(*options):
        done = project.cli("doctor", "--reindex", "--json", *options, check=False)
        return [each["message"] for each in json.loads(done.stdout) if each["check"] == "reindex"]

    admin.execute("""
        insert into oarlock.job_key (tenant, kind, key)
        select '', 'key', (select string_agg(md5(n || ' ' || m), '') from generate_series(1, 40) m)
        from generate_series(1, 12000) n
    """)
    admin.execute("analyze oarlock.job_key")
    [(size,)] = admin.execute("select pg_relation_size('oarlock.job_key_pkey')")
    assert size > indexes.MIN_BLOATED_BYTES
    assert problems(app, "indexes") == []

    admin.execute("delete from oarlock.job_key where key > '01'")
    app.enqueue_many([app.bind("twin")] * 2)
    with pytest.raises(psycopg.errors.UniqueViolation):
        admin.execute("create unique index concurrently job_ready_ccnew on oarlock.job (task)")
    admin.execute("update pg_index set indisvalid = false where indexrelid = 'oarlock.job_blocked'::regclass")
    # The server's counts of rows arrive a moment after each change.
    found = eventually(
        lambda: (
            admin.execute("vacuum analyze oarlock.job_key") and len(f := problems(app, "indexes")) == 3 and f
        )
    )
    assert sorted(" ".join(each.message.split()[:3]) for each in found if "takes" not in each.message) == [
        "job_blocked is invalid,",
        "job_ready_ccnew is left",
    ]
    assert problems(app) == []

    with psycopg.connect(postgres_url) as old:
        old.execute("select from oarlock.job for update")
        assert reindex("--old-after", 0) == ["not begun, as it would wait for an old transaction"]
    dropped, rebuilt, validated = reindex("--old-after", 3600)
    assert dropped == "dropped job_ready_ccnew"
    assert re.fullmatch(r"rebuilt job_key_pkey, from \d\d MiB to 0 MiB", rebuilt)
    assert validated.startswith("rebuilt job_blocked")
    assert problems(app, "schema", "indexes") == []


def test_on_citus_distributed_tables_and_triggers_on_shards_are_named(postgres):
    app, admin = postgres
    if not citus.workers(admin):
        pytest.skip("needs a Citus cluster at OARLOCK_TEST_POSTGRES")
    for statement in (
        "create table orders (id bigint primary key)",
        "create table local_orders (id bigint primary key)",
        "select create_distributed_table('orders', 'id', shard_count => 2)",
        """create function confirm() returns trigger language plpgsql
            as $$ begin perform oarlock.enqueue('confirm'); return null; end $$""",
        "create trigger fine after insert on local_orders for each row execute function confirm()",
    ):
        admin.execute(statement)
    assert problems(app, "Citus", "schema") == []
    for statement in (
        "set citus.enable_unsafe_triggers = on",
        "create trigger confirm after insert on orders for each row execute function confirm()",
        "select create_distributed_table('oarlock.job', 'id', shard_count => 2)",
        "select citus_add_local_table_to_metadata('oarlock.line')",
        "select create_reference_table('oarlock.queue')",
    ):
        admin.execute(statement)
    tables, trigger = problems(app, "Citus")
    assert tables.message.startswith("Citus manages oarlock.job, oarlock.line, oarlock.queue, but")
    assert trigger.message.startswith("trigger confirm on orders")
    for table in ("job", "line", "queue"):
        admin.execute(f"select undistribute_table('oarlock.{table}')")
    assert problems(app, "Citus") == [trigger]
