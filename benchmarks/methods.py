"""Ways of measuring that several scenarios share. Every system is measured by the same one."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import psutil

from benchmarks.bench import Bench
from benchmarks.databases import Database, finds_any
from benchmarks.measures import Bar, Measure
from benchmarks.processes import Worker, run_driver, start_worker
from benchmarks.systems import System


def drain_rate(system: System, database: Database, jobs: int) -> float:
    """Jobs per second, from the first job's start until the database shows them all finished."""
    with start_worker(system, database, milestones=[1, jobs]) as worker, database.connect() as connection:
        # The database is left alone until the last job starts: watching it would slow the worker.
        (_, began), _ = worker.wait_for_reports(2)
        for _ in worker.polling():
            # A query sees the state as of its start, however long it takes.
            asked = time.time()
            if not finds_any(connection, system.unfinished):
                break
    return jobs / (asked - began)


@contextmanager
def idle_worker(bench: Bench, system: System) -> Iterator[tuple[Worker, Database]]:
    """A worker that has proved itself with one job, which is its first report, and now waits for more."""
    with bench.database(system, jobs=1) as database, start_worker(system, database) as worker:
        worker.wait_for_reports(1)
        yield worker, database


def core_shares(watched: Mapping[str, Sequence[psutil.Process]], seconds: float) -> dict[str, list[float]]:
    """The percentage of a core that each group of processes uses, all over the same period."""

    def spent() -> dict[str, float]:
        return {label: sum(sum(each.cpu_times()[:2]) for each in group) for label, group in watched.items()}

    before = spent()
    time.sleep(seconds)
    return {label: [100 * (after - before[label]) / seconds] for label, after in spent().items()}


def start_delays(bench: Bench, system: System, *, jobs: int, gap: float) -> list[float]:
    """Milliseconds from calling enqueue in one process to the job's start in an idle other."""
    warm_up = [0.001] * 100 + [gap]
    with idle_worker(bench, system) as (worker, database):
        run_driver(system, database, "trickle", gaps=warm_up + [gap] * jobs)
        reports = worker.wait_for_reports(1 + len(warm_up) + jobs)
    return [delay / 1000 for _, delay in sorted(reports)[-jobs:]]


def delay_measure(
    title: str, delays: dict[str, list[list[float]]], rank: int, bars: Sequence[Bar] = (), note: str = ""
) -> Measure:
    samples = {label: [percentile(trial, rank) for trial in trials] for label, trials in delays.items()}
    return Measure(f"{title}, p{rank}", "ms", samples, bars, note, lower_is_better=True)


def percentile(values: Sequence[float], rank: int) -> float:
    """By nearest rank, so the answer is always a value that was seen."""
    return sorted(values)[math.ceil(len(values) * rank / 100) - 1]
