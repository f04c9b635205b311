"""Whether millions of other rows, or stale statistics about them, make jobs dearer to claim.

The cost is all the time that PostgreSQL spends on a worker's statements, from its start until it has run a
fixed number of jobs. Claims are not singled out, so a slow scan shows wherever it is hiding.
"""

import functools
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, NamedTuple

import psycopg

from benchmarks.bench import Bench
from benchmarks.databases import PostgresDatabase
from benchmarks.measures import Bar, Measure
from benchmarks.processes import start_worker
from benchmarks.systems import OARLOCK

FEW = 1000
MANY = 5_000_000
JOBS = 20_000


class Kind(NamedTuple):
    """Where rows of one kind live, and the SQL for each column in which they differ from a ready job."""

    table: str
    changes: Mapping[str, str]


READY = Kind("job", {})
KINDS = {
    "ready": READY,
    "scheduled": Kind("job", {"state": "'scheduled'", "run_at": "run_at + 86400 + n"}),
    "finished": Kind(
        "history", {"state": "'completed'", "finished_at": "run_at", "delete_at": "run_at + 86400 + n"}
    ),
    "unknown-task": Kind("job", {"task": "'another_job'"}),
}

COLUMNS_OF_SAMPLE = """
    select attname from pg_attribute where attrelid = 'sample'::regclass and attnum > 0
    intersect select attname from pg_attribute where attrelid = %s::regclass
"""
END_OTHER_SESSIONS = """
    select pg_terminate_backend(pid, 5000) from pg_stat_activity
    where datname = current_database() and backend_type = 'client backend' and pid <> pg_backend_pid()
"""
TOTALS = """
    select active_time, pg_stat_get_tuples_inserted('oarlock.history'::regclass)
    from pg_stat_database where datname = current_database()
"""


def run(bench: Bench) -> Iterator[Measure]:
    if not bench.chosen(OARLOCK):
        return
    jobs, many = bench.scaled(JOBS), FEW + bench.scaled(MANY - FEW)
    baseline = f"{FEW:,} of each"
    cases = {baseline: (READY, FEW)} | {f"{many:,} {name}": (kind, many) for name, kind in KINDS.items()}
    bars = [Bar(1.5, against=[baseline], subject=label) for label in cases if label != baseline]

    with ExitStack() as stack:
        databases = {label: stack.enter_context(bench.database(OARLOCK, jobs=1)) for label in cases}
        bench.status(f"building {len(KINDS)} tables of {many:,} rows")
        with ThreadPoolExecutor(len(KINDS)) as pool:
            list(pool.map(lambda label: _populate(databases[label], *cases[label], jobs), cases))
        trials = {label: functools.partial(_cost, database, jobs) for label, database in databases.items()}

        for statistics, upkeep in (
            ("stale", "checkpoint"),
            ("fresh", "analyze oarlock.job, oarlock.history"),
        ):
            for database in databases.values():
                with database.connect() as connection:
                    connection.execute(upkeep)
            yield Measure(
                f"Claim cost, {statistics} statistics",
                "µs of database time a job",
                bench.interleave(trials),
                bars,
                note=f"Over {jobs:,} more jobs. Stale statistics date from when there were {baseline}.",
                lower_is_better=True,
            )


def _populate(database: PostgresDatabase, kind: Kind, rows: int, jobs: int) -> None:
    with database.connect() as connection:
        # Copying one real job is several times faster than enqueueing, and survives changes of schema.
        connection.execute("create table sample as select * from oarlock.job")
        for table in ("job", "history"):
            connection.execute(f"alter table oarlock.{table} set (autovacuum_enabled = false)")
        for each in KINDS.values():
            _add_rows(connection, each, FEW)
        connection.execute("analyze")
        _add_rows(connection, kind, rows - FEW)
        _add_rows(connection, READY, jobs)


def _add_rows(connection: psycopg.Connection[Any], kind: Kind, count: int) -> None:
    table = f"oarlock.{kind.table}"
    values = {column: column for (column,) in connection.execute(COLUMNS_OF_SAMPLE, [table])}
    values |= {"id": "nextval('oarlock.job_id')", **kind.changes}
    connection.execute(
        f"insert into {table} ({', '.join(values)}) "
        f"select {', '.join(values.values())} from (select generate_series(1, {count}) as n) numbers, sample"
    )


def _cost(database: PostgresDatabase, jobs: int) -> float:
    with database.connect() as connection:
        # Keeps this session's own time out of the totals.
        connection.execute("set track_activities = off")
        milliseconds_before, finished_before = _totals(connection)
        with start_worker(OARLOCK, database, milestones=[jobs]) as worker:
            worker.wait_for_reports(1)
        milliseconds, finished = _totals(connection)
        _add_rows(connection, READY, finished - finished_before)
    return 1000 * (milliseconds - milliseconds_before) / (finished - finished_before)


def _totals(connection: psycopg.Connection[Any]) -> tuple[float, int]:
    # A session's figures are sure to be counted only once it has ended.
    connection.execute(END_OTHER_SESSIONS)
    return connection.execute(TOTALS).fetchone()
