"""Huey on SQLite, with durable commits."""

from huey import SqliteHuey

from benchmarks.drivers.protocol import DATABASE, OPTIONS, blocking, main, observe

huey = SqliteHuey(filename=DATABASE.removeprefix("sqlite:///"), fsync=True, results=False)


@huey.task()
def job(n: int) -> None:
    observe(n)


async def install() -> None:
    huey.storage.initialize_schema()


def work() -> None:
    # By default an idle consumer backs off to one poll in ten seconds. This one keeps its first pace.
    poll = OPTIONS.get("poll_seconds", 0.1)
    # One thread is fastest: more only contend for the write lock.
    huey.create_consumer(workers=1, periodic=False, initial_delay=poll, max_delay=poll, backoff=1).run()


main(install=install, connect=blocking(job, job.map), work=work)
