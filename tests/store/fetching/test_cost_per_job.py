"""Whatever options jobs carry, they are enqueued, claimed and finished in batches. Nothing here is timed."""

from collections import Counter

import pytest

from benchmarks.workloads import JOB_SET, WORKLOADS, enqueue
from oarlock.model.claims import Outcome, Scope
from oarlock.store.fetching.claimer import Claimer
from oarlock.store.jobs import leases, outcomes
from tests.support.helpers import sql

JOBS = 5000
CLAIM = 1000
# Inserting, claiming, deleting and keeping a plain job are four writes. The others are those of its key, of
# its place in a line, and its share of those of its lane and limits.
ROW_WRITES = {
    "plain": 4,
    "a key of its own": 6,
    "one of 1,000 priorities": 4,
    "one of 100 tasks in 10 queues": 4,
    "a label of its own": 4.1,
    "one of 1,000 groups": 5.2,
    "one of 1,000 limits of concurrency 5": 6.5,
    "a concurrency limit of its own": 8,
    "one of 1,000 ordered limits": 9.5,
    "a shared rate that never binds": 4.1,
    "key, group, group's limit and shared rate": 8.5,
    "membership of one job set": 4.1,
}


def counting_writes(app):
    """Gives a function that tells how many rows of Oarlock's tables have been written."""
    database = app._database
    tables = ("job", "history", "job_key", "lane", "limiter", "line", "hint")
    sql(app, "create table {writes} (n integer)")
    if database.remote:
        body = "$$ begin insert into {writes} values (1); return null; end $$"
        sql(app, f"create function {{count_write}}() returns trigger language plpgsql as {body}")
    action = (
        "execute function {count_write}()"
        if database.remote
        else "begin insert into {writes} values (1); end"
    )
    for table in tables:
        for event in ("insert", "update", "delete"):
            sql(
                app,
                f"create trigger count_{event}_{table} after {event} on {{{table}}} for each row {action}",
            )
    return lambda: sql(app, "select count(*) from {writes}")[0][0]


@pytest.mark.slow
@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.label)
def test_statements_and_row_writes_for_each_job_are_few(app, workload, monkeypatch):
    database, sent = app._database, Counter()
    lease, claimer = database.run(leases.open_lease("remote", 600)), Claimer(database, Scope())
    writes, compile = counting_writes(app), database.dialect.statement
    monkeypatch.setattr(database.dialect, "statement", lambda name: sent.update([name]) or compile(name))
    monkeypatch.setattr("oarlock.store.fetching.scanner.CHEAP_SCAN", float("inf"))
    enqueue(app, workload, JOBS)
    finished = batches = 0
    while claims := claimer.claim(lease, CLAIM):
        list(outcomes.save(database, [Outcome(claim, "completed") for claim in claims]))
        finished, batches = finished + len(claims), batches + 1
    assert finished == JOBS
    assert batches <= JOBS / 250
    if database.remote:  # a scan, a claim and a finish, each of which is one round trip
        # A job set also looks once for each batch at whether it has ended.
        assert sent.total() <= (15 if workload is JOB_SET else 3) * batches + 5, sent
    else:  # its scan takes a statement for each stream, and no round trips
        assert sent.total() - sent["next_stream"] <= 30 * batches, sent
    assert writes() <= ROW_WRITES[workload.label] * JOBS
