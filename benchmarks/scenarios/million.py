"""How fast a million jobs are drained: plainly, while an old snapshot keeps dead rows, and in one job set."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack

from benchmarks.backlogs import POSTGRESQL, drain, paused_backlog
from benchmarks.bench import Bench
from benchmarks.measures import Bar, Measure
from benchmarks.systems import OARLOCK
from benchmarks.workloads import JOB_SET, PLAIN

HELD, IN_A_SET = "snapshot held", "in one job set"


def run(bench: Bench) -> Iterator[Measure]:
    if not bench.chosen(OARLOCK):
        return
    jobs = bench.scaled(1_000_000)
    with ExitStack() as stack:
        plain, in_a_set = (
            functools.partial(drain, POSTGRESQL, paused_backlog(bench, stack, POSTGRESQL, workload, jobs))
            for workload in (PLAIN, JOB_SET)
        )
        rates = bench.interleave({PLAIN.label: plain, HELD: lambda: plain(held=True), IN_A_SET: in_a_set})
    yield Measure(
        f"Drain {jobs:,} jobs, PostgreSQL",
        "jobs/s",
        rates,
        bars=[Bar(0.8, [PLAIN.label], HELD), Bar(JOB_SET.share, [PLAIN.label], IN_A_SET)],
    )
