"""How long the migration from the first schema holds producers up, with a large backlog."""

import functools
import time
from collections.abc import Iterator
from contextlib import closing

from benchmarks.bench import Bench
from benchmarks.measures import Bar, Measure
from benchmarks.systems import OARLOCK, OARLOCK_SQLITE, System
from oarlock import App
from oarlock.store.database import migrations
from oarlock.store.database.operation import rows

JOBS = 1_000_000
LANES = 10_000
# Half of the jobs are plain. The others have a key, and a lane and a limit among many.
FILL = [
    """
    with recursive numbers (n) as (select 1 union all select n + 1 from numbers where n < cast(:jobs as
    integer))
    insert into {job} (rank, run_at, created_at, state, queue, task, tenant, args, key, lane, flow)
    select 0, n, n, 'ready', 'default', 'job', '', '{}', case when n % 2 = 0 then 'key ' || n end,
        case when n % 2 = 0 then 'lane ' || (n / 2 % :lanes) end,
        case when n % 2 = 0 then '{"limits":[{"name":"lane ' || (n / 2 % :lanes) || '","concurrency":5}]}' end
    from numbers
    """,
    """
    insert into {lane} (id, rank, turn_at, queue, task, tenant, group_name, labels, flow)
    select lane, 0, 0, 'default', 'job', '', '', '', min(flow) from {job} where lane is not null group by lane
    """,
    "insert into {limiter} (id) select id from {lane}",
    "insert into {limit_lane} (limit_id, lane) select id, id from {lane}",
]


def run(bench: Bench) -> Iterator[Measure]:
    jobs = bench.scaled(JOBS)

    def trial(system: System) -> float:
        with bench.database(system) as database, closing(App(database.url)) as app:
            store = app._database
            migrations.remove(store)
            migrations.migrate(store, migrations.shipped(store.dialect)[:1], timeout=60)
            for statement in FILL:
                store.run_unchecked(rows(statement, jobs=jobs, lanes=LANES), timeout=300)
            began = time.perf_counter()
            app.migrate()
            return time.perf_counter() - began

    names = dict(zip(("PostgreSQL", "SQLite"), bench.chosen(OARLOCK, OARLOCK_SQLITE), strict=False))
    yield Measure(
        f"Migrate {jobs:,} waiting jobs in {LANES:,} lanes from the first schema",
        "s",
        bench.interleave({name: functools.partial(trial, system) for name, system in names.items()}),
        [Bar(3, subject=name) for name in names],
        note="The migration is one transaction, and producers wait for no longer than it takes.",
        lower_is_better=True,
    )
