"""Dramatiq on Redis, with its default middleware."""

import threading
from collections.abc import Sequence

import dramatiq
from dramatiq.brokers.redis import RedisBroker

from benchmarks.drivers.protocol import DATABASE, OPTIONS, blocking, main, observe

broker = RedisBroker(url=DATABASE)


@dramatiq.actor(broker=broker)
def job(n: int) -> None:
    observe(n)


def enqueue_many(numbers: Sequence[int]) -> None:
    for n in numbers:
        job.send(n)


def work() -> None:
    # It polls, and by default backs off to once a second, also when it has fetched all that it may.
    worker = dramatiq.Worker(
        broker, worker_threads=OPTIONS.get("threads", 1), worker_timeout=OPTIONS.get("poll_ms", 10)
    )
    worker.queue_prefetch = 100
    worker.start()
    threading.Event().wait()


main(connect=blocking(job.send, enqueue_many), work=work)
