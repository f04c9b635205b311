"""Cost follows the work done. These count the rows and steps that statements really use; none is timed."""

import re
import sqlite3
from contextlib import closing

import psycopg
import pytest

from oarlock import App, Limit
from oarlock.model.claims import LOWEST_RANK, Failure, LaneRequest, Outcome, Scope, Stream
from oarlock.store.database.operation import query
from oarlock.store.fetching import maintenance
from oarlock.store.fetching.claimer import Claimer
from oarlock.store.flow import lanes, limits
from oarlock.store.jobs import controls, leases, outcomes, results
from oarlock.store.jobs.selection import Selection
from oarlock.store.reports import job_search
from tests.support.helpers import advance_clock, sql

CROWD = 10_000
FEW = 10
ANY_LABELS = lanes.label_filter(Scope(), [])
HEAD = Stream("default", "task", 0, 0, 0, 0, FEW)
ROWS_READ = """
    select sum(pg_stat_get_xact_tuples_returned(c.oid)) from pg_class c
    where c.relnamespace = cast('{schema}' as regnamespace) and c.relkind in ('r', 'i')
"""


def effort(app, op):
    """Run an operation. Gives its result, and the rows it read or, on SQLite, its steps in tens."""
    database = app._database
    if database.remote:

        def counted():
            yield query("select 1 from {queue} {lock}")  # the counters are exact within a transaction
            [(before,)] = yield query(ROWS_READ)
            result = yield from op
            return result, (yield query(ROWS_READ))[0][0] - before

        return database.run(counted())
    steps = []
    connection = database.connect(30)
    connection.execute(database.dialect.statement("now"), {})  # reads the schema
    connection.raw.set_progress_handler(lambda: steps.append(1), 10)
    try:
        return database.run_on(connection, op, timeout=30), len(steps)
    finally:
        connection.close()


def add_crowd(app):
    """Rows of every kind that no claim below has any business with."""
    finished = app.enqueue_many([app.bind("finished")] * CROWD)
    archive = app._database.dialect.archive
    app._database.run(
        archive([(job.id, 0, "null") for job in finished[::2]], "completed", None, completing=False)
    )
    app._database.run(
        archive([(job.id, 0, "") for job in finished[1::2]], "failed", "expired", completing=False)
    )
    for options in ({}, {"delay": 86400, "expires": 10**6}, {"group": "g", "queue": "elsewhere"}):
        app.enqueue_many([app.bind("another", **options)] * CROWD)
    app.enqueue_many([app.bind("task", priority=-1)] * CROWD)


def from_lanes(app, lease, count):
    request = LaneRequest(lease, count, count, count, LOWEST_RANK, "", 0, 1, 1)
    return app._database.dialect.claim_from_lanes(
        request, [Stream("default", "task", 0, 0, 0, 0, 33)], ANY_LABELS
    )


def every_hot_operation(app):
    """Takes a few jobs through each path, and gives the effort of each operation."""
    dialect, efforts = app._database.dialect, {}

    def run(name, op):
        result, efforts[name] = effort(app, op)
        return result

    def put(name, count=FEW, **options):
        call = app.bind("task", **options)
        return [job_id for job_id, _ in run(name, dialect.put([(call._spec, call._args)] * count))]

    lease = app._database.run(leases.open_lease("remote", 10**6))
    put("put", 2 * FEW, retention=1)
    put("put keyed", 2, key="k", on_conflict="replace", delay=100, expires=200)
    head = next(s for s in run("scan", dialect.scan(0, Scope(), ANY_LABELS)).plain if s.task == "task")
    head.depth = FEW
    first = run("claim one stream", dialect.claim_plain(lease, [head], FEW)).claims
    second = run(
        "claim two streams", dialect.claim_plain(lease, [head, Stream("x", "y", 0, 0, 0, 0, FEW)], FEW)
    ).claims
    assert len(first) == len(second) == FEW
    assert len(run("complete", outcomes.complete([Outcome(claim, "completed") for claim in first]))) == FEW
    run("fail", outcomes.settle([Outcome(claim, "error", failure=Failure("E", "")) for claim in second]))

    put("put limited", limits=[Limit("l", concurrency=FEW, rate=FEW)])
    _, limited, _ = run("claim from lanes", from_lanes(app, lease, FEW))
    assert len(limited) == FEW
    run("settle limited", outcomes.settle([Outcome(claim, "completed") for claim in limited]))
    run("wake", limits.wake(0))

    put("put in line", 1, limits=[Limit("line", ordered=True)])
    put("put with a key", 1, key="own", group="g")
    _, limited, _ = run("claim from a line", from_lanes(app, lease, FEW))
    assert (
        len(run("complete limited", outcomes.complete([Outcome(claim, "completed") for claim in limited])))
        == 2
    )
    run("audit", limits.miscounts())
    run("forget", limits.forget_idle())

    advance_clock(app, 300)
    for chore in (maintenance.expire, maintenance.promote, maintenance.prune, maintenance.reconcile):
        run(chore.__name__, chore(0))
    run("read", job_search.newest(Selection({"ids": [second[0].id]}), 1))
    run("first page", job_search.newest(Selection({}), FEW))
    run("failed", job_search.newest(Selection({"state": "failed"}), FEW))
    run("by key", job_search.newest(Selection({"key": "k"}), FEW))
    run("by tenant", job_search.newest(Selection({"tenant": "t"}), FEW))
    run("select for a change", job_search.ids_after(Selection({"ids": [1], "state": "ready"}), 0, FEW))
    run("await", results.endings_of([second[0].id]))
    assert len(run("cancel", controls.cancel([claim.id for claim in second])).done) == FEW
    run("close", leases.close(lease))
    return efforts


@pytest.mark.slow
@pytest.mark.parametrize("statistics", ["none", "stale", "fresh"])
def test_no_hot_operation_reads_the_crowd(app, statistics):
    if app._database.remote:
        for table in ("job", "history"):
            sql(app, f"alter table {{{table}}} set (autovacuum_enabled = false)")
    if statistics == "stale":
        app.enqueue("another")
        sql(app, "analyze -- as they are now")
        every_hot_operation(app)  # so that the plans for tiny tables are the ones cached
    add_crowd(app)
    if statistics == "fresh":
        sql(app, "analyze -- as they are now")
    app._database.housekeep()  # as a worker does every second
    # Steps over the crowd's dead rows once.
    Claimer(app._database, Scope(tasks=frozenset())).scanner.scan()
    efforts = every_hot_operation(app)
    assert {name: cost for name, cost in efforts.items() if cost > CROWD / 5} == {}
    # The measure can tell: a statement that does read the crowd shows as such.
    assert effort(app, job_search.count(Selection({"task": "another"})))[1] > CROWD / 2


@pytest.mark.slow
@pytest.mark.parametrize("groups", [1, CROWD])
def test_a_claim_reads_only_a_few_of_many_lanes(app, groups):
    app.enqueue_many(
        app.bind("task", group=str(n % groups), limits=[Limit(str(n), concurrency=1)]) for n in range(CROWD)
    )
    lease = app._database.run(leases.open_lease("remote", 10**6))
    (_, claims, _), cost = effort(app, from_lanes(app, lease, 2))
    assert len(claims) == 2
    assert cost < CROWD / 10


def test_sqlite_searches_its_large_tables_by_index(sqlite_url):
    app = App(sqlite_url)
    app.migrate()
    dialect, connection = app._database.dialect, app._database.connect(30)
    hot = [
        "read_stream",
        "jobs_of_streams",
        "mark_running",
        "next_stream",
        "archivable",
        "archive",
        "delete_live",
    ]
    for name in [
        *hot,
        "read_chosen",
        "promote_due",
        "lock_expired",
        "lock_prunable",
        "jobs_of_lanes",
        "first_of_lanes",
    ]:
        text = dialect.statement(name).text["named"]
        plan = connection.raw.execute(
            f"explain query plan {text}", dict.fromkeys(re.findall(r":(\w+)", text))
        )
        steps = [step for *_, step in plan]
        assert any(step.startswith("SEARCH") for step in steps), name
        assert not [
            step for step in steps if re.match(r"SCAN (oarlock_job|oarlock_history|j)\b|USE TEMP", step)
        ], name
    connection.close()


def test_sqlites_statistics_on_the_queue_are_forgotten_by_every_connection(sqlite_url):
    def plan():
        theirs.execute("select * from oarlock_job").fetchall()  # explaining does not notice a new schema
        return theirs.execute("explain query plan select * from oarlock_job where id in (1, 2, 3)").fetchall()

    app = App(sqlite_url)
    app.enqueue("task")
    with closing(sqlite3.connect(app._database.path, isolation_level=None, cached_statements=0)) as theirs:
        by_index = plan()
        theirs.executescript("create table users (id integer); insert into users values (1); analyze")
        app._database.housekeep()
        assert theirs.execute("select tbl from sqlite_stat1").fetchall() == [("users",)]
        assert plan() == by_index
    app.close()


def test_a_resumed_claim_does_not_step_over_rows_that_a_snapshot_keeps(postgres_url):
    app = App(postgres_url)
    database = app._database
    app.enqueue_many([app.bind("task")] * (CROWD + 2 * FEW))
    advance_clock(app, 10)
    lease = database.run(leases.open_lease("remote", 10**6))
    with psycopg.connect(postgres_url) as old:
        old.execute("set transaction isolation level repeatable read")
        old.execute("select 1")
        claimer = Claimer(database, Scope())
        assert len(claimer.claim(lease, CROWD)) == CROWD
        resumed = effort(app, database.dialect.claim_plain(lease, claimer.scanner.plain.streams(0, FEW), FEW))
        from_head = effort(app, database.dialect.claim_plain(lease, [HEAD], FEW))
    assert len(resumed[0][1]) == len(from_head[0][1]) == FEW
    assert resumed[1] < 10 * FEW < CROWD < from_head[1]
    app.close()


def test_claims_recover_when_a_snapshot_ends_though_nothing_vacuums(postgres_url):
    app = App(postgres_url)
    sql(app, "alter table {job} set (autovacuum_enabled = false)")
    database = app._database
    app.enqueue_many([app.bind("task")] * (CROWD + 3 * FEW))
    lease = database.run(leases.open_lease("remote", 10**6))

    def rows_read_from_the_head():
        claimed, cost = effort(app, database.dialect.claim_plain(lease, [HEAD], FEW))
        assert len(claimed[1]) == FEW
        return cost

    with psycopg.connect(postgres_url) as old:
        old.execute("set transaction isolation level repeatable read")
        old.execute("select 1")
        assert len(Claimer(database, Scope()).claim(lease, CROWD)) == CROWD
        assert rows_read_from_the_head() > CROWD
    rows_read_from_the_head()  # finds the entries dead, and marks them so for every later scan
    assert rows_read_from_the_head() < 10 * FEW
    app.close()


def test_pruning_proceeds_in_batches(app):
    jobs = app.enqueue_many([app.bind("task", retention=1)] * (3 * maintenance.BATCH + 1))
    archive = app._database.dialect.archive
    app._database.run(archive([(job.id, 0, "null") for job in jobs], "completed", None, completing=False))
    advance_clock(app, 2)
    left = []
    while app._database.run(maintenance.prune(0)):
        left.append(app.jobs.count())
    assert (left, app.jobs.count()) == ([2 * maintenance.BATCH + 1, maintenance.BATCH + 1, 1], 0)
