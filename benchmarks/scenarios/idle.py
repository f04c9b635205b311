"""How much processor time and memory a worker uses when there is nothing to do. Runs once."""

import time
from collections.abc import Iterator
from contextlib import ExitStack

from benchmarks.bench import Bench
from benchmarks.measures import Bar, Measure
from benchmarks.methods import core_shares, idle_worker
from benchmarks.systems import DRAMATIQ, HUEY, OARLOCK, OARLOCK_SQLITE, POSTGRESQL_PEERS, REDIS_PEERS

SETTLING_SECONDS = 3
ON_SQLITE = OARLOCK_SQLITE.variant("SQLite")
SLOW_POLLS = DRAMATIQ.variant("default polling", poll_ms=1000)


def run(bench: Bench) -> Iterator[Measure]:
    seconds = bench.scaled(15)
    systems = bench.chosen(OARLOCK, ON_SQLITE, *POSTGRESQL_PEERS, *REDIS_PEERS, SLOW_POLLS, HUEY)
    # Idle workers do not compete, so all are watched over the same period.
    with ExitStack() as stack:
        workers = {system.label: stack.enter_context(idle_worker(bench, system))[0] for system in systems}
        bench.status(f"watching for {seconds} s")
        time.sleep(SETTLING_SECONDS)
        shares = core_shares({label: worker.processes() for label, worker in workers.items()}, seconds)
        megabytes = {
            label: [sum(each.memory_info().rss for each in worker.processes()) / 1e6]
            for label, worker in workers.items()
        }
    yield Measure(
        "Processor time of an idle worker",
        "% of a core",
        shares,
        bars=[Bar(1), Bar(1, subject=ON_SQLITE.label)],
        note=f"One run of {seconds} s. All of a worker's processes count; the database's do not.",
        lower_is_better=True,
    )
    yield Measure(
        "Memory of an idle worker",
        "MB resident",
        megabytes,
        note="The sum over a worker's processes, which counts shared pages twice.",
        lower_is_better=True,
    )
