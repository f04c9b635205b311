"""Celery on Redis. It acknowledges a job after running it, as the others do, and keeps no results."""

from collections.abc import Sequence

from celery import Celery

from benchmarks.drivers.protocol import DATABASE, OPTIONS, blocking, main, observe

app = Celery("bench", broker=DATABASE)
app.conf.update(
    task_acks_late=True,
    task_ignore_result=True,
    worker_prefetch_multiplier=100,
    broker_pool_limit=100,
)


@app.task(name="job")
def job(n: int) -> None:
    observe(n)


def enqueue_many(numbers: Sequence[int]) -> None:
    with app.producer_or_acquire() as producer:
        for n in numbers:
            job.apply_async((n,), producer=producer)


def work() -> None:
    quiet = ["--loglevel=WARNING", "--without-gossip", "--without-mingle", "--without-heartbeat"]
    app.worker_main(["worker", f"--pool={OPTIONS.get('pool', 'solo')}", "--concurrency=1", *quiet])


main(connect=blocking(job.delay, enqueue_many), work=work)
