import signal
import sqlite3
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import psycopg
import pytest

import oarlock
from oarlock import App, ConfigurationError, DatabaseUnavailable, Limit, Retry, SchemaError, Workflow
from tests.importers.support import await_a_blocked_session, contents, execute, invoke, report
from tests.support.helpers import advance_clock, drain, sql


@pytest.fixture
def old(sqlite_url):
    with closing(App(sqlite_url)) as app:
        app.migrate()
        yield app


@pytest.fixture
def new(postgres_url):
    with closing(App(postgres_url)) as app:
        yield app


@pytest.fixture
def move(sqlite_url, postgres_url):
    return ["move", "--from", sqlite_url, "--database", postgres_url]


@pytest.fixture
def file(sqlite_url):
    return Path(sqlite_url.removeprefix("sqlite:///"))


def dump(file):
    """Not its bytes, which change when the last connection to close makes a checkpoint."""
    with closing(sqlite3.connect(file)) as connection:
        return list(connection.iterdump())


def declare(app, ran):
    @app.task(name="step")
    def step(word: str) -> str:
        ran.append(word)
        return word + "".join(oarlock.current().context)

    @app.task(name="durable")
    def durable() -> str:
        job = oarlock.current()
        first = job.step("first", step.function, "checkpoint")
        child = job.spawn("child", step.using(queue="held").bind("child"))
        return first + job.gather([child])[0] + job.wait_for("go")

    @app.task(name="broken", retry=Retry(attempts=1))
    def broken() -> None:
        oarlock.current().progress(0.5)
        raise ValueError("no\0 \U0001f4a5")

    return step, durable, broken


@pytest.mark.slow
def test_work_carries_on_where_it_stopped(old, new, move, file):
    ran = []
    step, durable, broken = declare(old, ran)
    old.queues.pause("held")
    held, line = step.using(queue="held"), [Limit("line", ordered=True)]
    flow = Workflow("order")
    flow.add("two", held.bind("two"), after=[flow.add("one", step.bind("one"))])
    flow.add("three", step.bind("three"), after=["two"])
    workflow, suspended = old.start(flow), durable.enqueue()
    old.signal(suspended.id, "go", "!")
    head, behind = broken.using(limits=line).enqueue(), step.using(limits=line).enqueue("behind")
    paid = step.using(idempotency_key="payment", tenant="acme").enqueue("paid")
    keyed = held.using(key="k").enqueue("keyed")
    old.schedules.create("yearly", "@yearly", step.bind("yearly"), tz="Asia/Tokyo")
    old.subscriptions.add("event", step)
    old.limits.set("crm", rate=5, per=60)
    drain(old)
    last = step.enqueue("deleted")
    old.jobs.delete(ids=[last.id])
    expected = [old.jobs.list(), old.schedules.list(), old.limits.list(), old.workflows.get(workflow.id)]
    old.close()
    before = dump(file)

    assert report(*move, "--dry-run")["counts"]["history"] == 3
    assert contents(move[-1], "oarlock") == {}
    assert report(*move)["counts"]["job"] == 6
    assert [
        new.jobs.list(),
        new.schedules.list(),
        new.limits.list(),
        new.workflows.get(workflow.id),
    ] == expected

    ran.clear()
    step, *_ = declare(new, ran)
    assert step.using(idempotency_key="payment", tenant="acme").enqueue("again").id == paid.id
    assert step.using(key="k").enqueue("again").id == keyed.id
    assert new.publish("event", {"word": "published"})[0].id > last.id
    assert new.schedules.create("another", "@yearly", step.bind("yearly")).id == 2
    new.queues.resume("held")
    drain(new)
    assert new.job(behind.id).state == "blocked"
    new.jobs.delete(ids=[head.id])
    drain(new)
    assert sorted(ran) == ["behind", "child", "keyed", "published", "three", "two"]
    assert new.job(suspended.id).result == "checkpointchild!"
    assert new.job(workflow.id).result == {"one": "one", "two": "twoone", "three": "threeonetwo"}

    count = new.jobs.count()
    assert report(*move)["notes"] == ["It was moved before, and has not changed since."]
    assert (new.jobs.count(), dump(file)) == (count, before)


# Where to resume an index, which SQLite has no need of. Their defaults start from its head.
ONLY_ON_POSTGRESQL = {
    *(("lane", column) for column in ("run_at", "merged_at")),
    *(("limiter", column) for column in ("version", "waiting_turn", "line_floor", "line_horizon")),
    ("line", "joined_in"),
}


@pytest.mark.slow
def test_no_table_or_column_is_left_behind(old, new, move, file, postgres_url):
    """Each table gets a row with a value of its own in every column, whatever tables there are."""
    new.migrate()
    types = execute(
        postgres_url,
        """select table_name, column_name, data_type from information_schema.columns
        join information_schema.tables using (table_schema, table_name)
        where table_schema = 'oarlock' and table_type = 'BASE TABLE' and table_name <> 'migration'""",
    )
    types = [row for row in types if row[:2] not in ONLY_ON_POSTGRESQL]
    samples = {"boolean": bool, "text": "é\t\\{}".format, "double precision": lambda n: n / 7, "bytea": bytes}
    rows = {}
    for number, (table, column, kind) in enumerate(types, 1):
        rows.setdefault(table, {})[column] = samples.get(kind, int)(number)
    with closing(sqlite3.connect(file, isolation_level=None)) as connection:
        stored = connection.execute(
            """select substr(t.name, 9), c.name from sqlite_master t, pragma_table_info(t.name) c
            where t.type = 'table'
                and t.name not in ('sqlite_sequence', 'oarlock_migration', 'oarlock_placed')"""
        )
        assert set(stored) == {(table, column) for table, column, _ in types}
        connection.execute("create table oarlock_users (name text)")  # the application's own
        for table, row in rows.items():
            columns, marks = ", ".join(f'"{name}"' for name in row), ", ".join("?" * len(row))
            connection.execute(f"insert into oarlock_{table} ({columns}) values ({marks})", [*row.values()])

    assert report(*move)["counts"] == dict.fromkeys(rows, 1)
    for table, row in rows.items():
        columns = ", ".join(f'"{name}"' for name in row)
        assert tuple(row.values()) in execute(postgres_url, f"select {columns} from oarlock.{table}")
    # Every sequence that numbers rows has passed the one that was moved.
    for name, last in execute(
        postgres_url, "select sequencename, last_value from pg_sequences where schemaname = 'oarlock'"
    ):
        table, numbers_rows, _ = name.partition("_id")
        assert not numbers_rows or last == rows[table]["id"]


@contextmanager
def held_up_before_committing(new, url):
    """Within this, a move waits once it has copied every table."""
    new.migrate()
    with psycopg.connect(url, autocommit=True) as gate:
        gate.execute(
            """create function wait() returns trigger language plpgsql
                as $$ begin perform pg_advisory_xact_lock(1); return null; end $$;
            create trigger wait before update on oarlock.imported execute function wait();
            select pg_advisory_lock(1)"""
        )
        yield


@pytest.mark.slow
def test_a_move_that_is_killed_leaves_nothing_and_can_be_repeated(old, new, move, make_project, postgres_url):
    old.enqueue_many(old.bind("task", {"n": n}) for n in range(3000))
    with held_up_before_committing(new, postgres_url):
        process = make_project(postgres_url).start(*move)
        await_a_blocked_session(postgres_url)
        assert "of 3,001 rows" in process.log
        process.signal(signal.SIGKILL)
        process.wait()
    assert new.jobs.count() == 0
    assert report(*move)["counts"] == {"job": 3000}
    assert sql(new, "select id, args from {job} order by id") == sql(
        old, "select id, args from {job} order by id"
    )


@pytest.mark.slow
def test_memory_does_not_grow_with_the_file(old, new, move):
    old.enqueue_many([old.bind("task", {"text": "x" * 20_000})] * 1000)
    new.migrate()
    tracemalloc.start()
    try:
        assert report(*move)["counts"] == {"job": 1000}
        assert tracemalloc.get_traced_memory()[1] < 1000 * 20_000 / 2
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_a_job_enqueued_during_or_after_the_move_is_not_lost(old, new, move, postgres_url):
    with ThreadPoolExecutor() as pool:
        with held_up_before_committing(new, postgres_url):
            moving = pool.submit(report, *move)
            await_a_blocked_session(postgres_url)
            old.enqueue("during")
        with pytest.raises(DatabaseUnavailable, match="written to meanwhile"):
            moving.result()
    assert report(*move)["counts"] == {"job": 1}

    new.enqueue("mine")
    late = old.enqueue("step", {"word": "after"}, key="k", priority=3, limits=[Limit("line", ordered=True)])
    flow = Workflow("late")
    flow.add("only", old.bind("step", {"word": "step"}))
    old.start(flow)
    old.enqueue("step", {"word": "cancelled"}, key="gone")
    sql(old, "insert into {cancel} (key) values ('gone')")
    old.enqueue("unknown", dead_letter="dead")
    old.jobs.fail_unknown(task="unknown")
    assert report(*move)["counts"] == {"waiting jobs": 2}
    assert report(*move)["counts"] == {"already imported": 2}
    carried, original = new.jobs.find("k").info(), late.info()
    assert (carried.id, carried.priority, carried.limits) == (3, 3, original.limits)
    ran = []
    declare(new, ran)
    drain(new)
    assert sorted(ran) == ["after", "step"]


@pytest.mark.slow
async def test_a_live_worker_is_refused_and_a_dead_one_s_job_runs_again(make_project, sqlite_url, new, move):
    project = make_project(sqlite_url)
    project.write("""
        @app.task(name="step")
        def step(word):
            note("started")
            gate("never")
    """)
    job = project.app.enqueue("step", {"word": "again"})
    worker = project.worker()
    project.await_notes("started")
    assert "live workers" in report(*move, "--dry-run")["notes"][0]
    with pytest.raises(ConfigurationError, match="live workers"):
        invoke(*move)
    worker.close()
    sql(project.app, "update {lease} set period = 0.2")
    advance_clock(project.app, 60)
    report(*move)

    declare(new, [])
    async with new.worker():
        assert await new.jobs.handle(job.id).aresult(timeout=60) == "again"


@pytest.mark.slow
def test_a_wrong_source_or_target_is_refused(old, new, move, file, postgres_url, tmp_path):
    def refused(source, message, *flags, target=postgres_url, error=ConfigurationError):
        for rehearsal in ([], ["--dry-run"]):
            with pytest.raises(error, match=message):
                invoke("move", "--from", source, "--database", target, *flags, *rehearsal)

    (tmp_path / "notes.txt").write_text("This is no database at all, whatever it is called.")
    refused(f"sqlite:///{tmp_path}/missing.db", "there is no file")
    refused(f"sqlite:///{tmp_path}/notes.txt", "not a database")
    refused(move[2], "no tables with the prefix other_", "--from-schema", "other")
    refused(postgres_url, "goes --from a sqlite", target=move[2])
    assert not (tmp_path / "missing.db").exists()

    # Another file, whose jobs have the same ids.
    with closing(App(tmp_path / "other.db")) as other:
        other.enqueue("other")
    report("move", "--from", f"sqlite:///{tmp_path}/other.db", "--database", postgres_url)
    old.enqueue("task")
    refused(move[2], "has rows in .*job")
    sql(old, "alter table {job} add column colour text")
    refused(move[2], "differ in the table job: colour", error=SchemaError)
    sql(old, "insert into {migration} (version, oldest_reader) values (99, 1)")
    refused(move[2], "schema version 99", error=SchemaError)
    assert [job.task for job in new.jobs.list()] == ["other"]
