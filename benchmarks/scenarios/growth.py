"""Whether ten times the size takes ten times as long: workflow chains, loops of gathers, and many queues."""

import asyncio
import functools
import time
from collections.abc import Callable, Iterator
from contextlib import closing

import oarlock
from benchmarks.bench import Bench
from benchmarks.errors import BenchmarkError
from benchmarks.measures import Bar, Measure
from benchmarks.systems import OARLOCK, OARLOCK_SQLITE, System
from oarlock import App, Workflow

ENGINES = {"PostgreSQL": OARLOCK, "SQLite": OARLOCK_SQLITE}
MOST_GROWTH = 15
Load = Callable[[App, int], object]


def chain(app: App, steps: int) -> None:
    flow, last = Workflow("chain"), []
    for n in range(steps):
        last = [flow.add(f"step{n}", app.bind("noop"), after=last)]
    app.start(flow)


def loop(app: App, rounds: int) -> None:
    app.enqueue("loop", {"rounds": rounds})


def queues(app: App, count: int) -> None:
    app.enqueue_many(app.bind("noop", queue=f"queue{n}") for n in range(count))


def grouped_queues(app: App, count: int) -> None:
    app.enqueue_many(app.bind("noop", queue=f"queue{n}", group="group") for n in range(count))


# What each is called, how it is enqueued, its larger size, and what that counts.
SHAPES: list[tuple[str, Load, int, str]] = [
    ("A chain of workflow steps", chain, 10_000, "steps"),
    ("A durable task that spawns and gathers in a loop", loop, 1000, "rounds"),
    ("One job in each queue", queues, 10_000, "queues"),
    ("One job with a group in each queue", grouped_queues, 10_000, "queues"),
]


def run(bench: Bench) -> Iterator[Measure]:
    if not bench.chosen(OARLOCK):
        return
    for engine, system in ENGINES.items():
        for title, load, size, unit in SHAPES:
            small = bench.scaled(size // 10)
            trials = {
                f"{n:,} {unit}": functools.partial(_trial, bench, system, load, n)
                for n in (small, 10 * small)
            }
            smaller, larger = trials
            bar = Bar(MOST_GROWTH, against=[smaller], subject=larger, aim=load is loop)
            note = "Each round replays the rounds before it, from one read." if load is loop else ""
            yield Measure(
                f"{title}, {engine}", "s", bench.interleave(trials), [bar], note, lower_is_better=True
            )


def _trial(bench: Bench, system: System, load: Load, size: int) -> float:
    with bench.database(system) as database:
        return seconds_to_drain(database.url, load, size)


def seconds_to_drain(url: str, load: Load, size: int) -> float:
    """With the worker in this process, so that no start-up time flatters the ratio."""
    with closing(App(url)) as app:

        @app.task(name="noop")
        async def noop() -> None:
            pass

        @app.task(name="loop")
        async def gather_in_a_loop(rounds: int) -> None:
            job = oarlock.current()
            for n in range(rounds):
                await job.agather([await job.aspawn(f"child{n}", noop.bind())])

        load(app, size)
        began = time.perf_counter()
        asyncio.run(app.worker(drain=True).run())
        seconds = time.perf_counter() - began
        if unfinished := app.jobs.count() - app.jobs.count(state="completed"):
            raise BenchmarkError(f"{unfinished} jobs did not complete")
        return seconds
