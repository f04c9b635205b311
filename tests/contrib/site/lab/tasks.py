import os

from asgiref.sync import sync_to_async
from django.db import connection, transaction

import oarlock
from lab.models import Note
from oarlock import Limit, Retry
from oarlock.contrib.django import app

ONCE = Retry(attempts=1)


@app.task(retry=ONCE)
def shout(pk: int) -> str:
    return Note.objects.get(pk=pk).text.upper()


@app.task(limits=[Limit("shouts", concurrency=1, rate=1, per=60)], group="{pk}")
async def ashout(pk: int) -> str:
    return (await Note.objects.aget(pk=pk)).text.upper()


@app.task(retry=ONCE)
def shout_behind_a_wrapper(pk: int) -> str:
    return ashout(pk)


@app.batch(size=10, wait=0, retry=ONCE)
def shout_many(pks: list[int]) -> list[str]:
    return [Note.objects.get(pk=pk).text.upper() for pk in pks]


@app.task(retry=Retry(attempts=2))
def hand_on() -> None:
    """The first attempt rolls back."""
    job = oarlock.current()
    with transaction.atomic():
        write.enqueue(f"from attempt {job.attempt}")
        job.complete(tx=connection)
        if job.attempt == 1:
            raise RuntimeError


@app.task
def nap() -> int:
    job = oarlock.current()
    job.step("before", lambda: Note.objects.create(text="before").pk)
    job.sleep("nap", 86400)
    return Note.objects.count()


def _about_this_job() -> dict[str, int]:
    return {"pid": os.getpid(), "queries": len(connection.queries)}


@app.task(retry=ONCE)
def write(text: str) -> dict[str, int]:
    Note.objects.create(text=text)
    return _about_this_job()


@app.task(retry=ONCE)
async def awrite(text: str) -> dict[str, int]:
    await Note.objects.acreate(text=text)
    return await sync_to_async(_about_this_job)()


@app.task(executor="process", retry=ONCE)
def count_apart() -> int:
    return Note.objects.count()


@app.task(retry=ONCE)
def leave_a_transaction_open() -> None:
    transaction.atomic().__enter__()
    Note.objects.create(text="never committed")
