"""The tasks. Each returns the number of its claim, so a stored result says which attempt it came from."""

import asyncio
import os
import signal
import time

import oarlock
from oarlock import App, Limit, Retry, RunningJob
from tests.chaos.application import add_row, transaction, use_fillable_disk
from tests.chaos.log import REFUSAL, Began, Ended, Guard, Saw, Stepped, Streamed, Ticked, Undid, Wrote, note

# Outages fail attempts too, and must not use them up.
PERSISTENT = Retry(attempts=1000, backoff="fixed", delay=0.1)
EVERY_MISSED = 3600

use_fillable_disk()
app = App()


def begin(job: RunningJob, tag: int, part: str = "") -> int:
    claim = job._claim  # in an undo job, `job.id` is that of the job being undone
    note(Began(claim.id, claim.number, tag, part, claim.claimed_at, time.time()))
    return claim.number


def end(job: RunningJob) -> int:
    note(Ended(job._claim.id, job._claim.number, time.time()))
    return job._claim.number


@app.task(name="plain", queue="bulk", retry=PERSISTENT)
async def plain(tag: int, part: str = "") -> int:
    return begin(oarlock.current(), tag, part)


@app.task(name="work", retry=PERSISTENT)
async def work(tag: int, part: str = "", seconds: float = 0.0, failures: int = 0) -> int:
    """HTTP workers have their own version."""
    job = oarlock.current()
    claim = begin(job, tag, part)
    if part:
        for step, result in (await job.acontext()).items():
            if isinstance(result, int):
                note(Saw(tag, step, result))
    await asyncio.sleep(seconds)
    end(job)
    if job.attempt <= failures and job.queue != "dead":
        raise RuntimeError(f"{REFUSAL}{claim}")
    return claim


@app.task(name="stubborn", retry=PERSISTENT)
def stubborn(tag: int, seconds: float) -> int:
    """Never asks whether it should stop, so after a freeze it goes on writing."""
    job = oarlock.current()
    claim = begin(job, tag)
    for _ in range(3):
        time.sleep(seconds / 3)
        asked_at = time.time()
        try:
            job.progress(claim)
        except oarlock.OarlockError:
            continue
        note(Wrote(job.id, claim, asked_at))
    return end(job)


@app.task(name="hesitant", retry=PERSISTENT, timeout=0.5)
async def hesitant(tag: int) -> int:
    job = oarlock.current()
    claim = begin(job, tag)
    if claim == 1:
        raise oarlock.Snooze(0.1)
    if claim == 2:
        await asyncio.Event().wait()
    return end(job)


@app.task(name="throttled", retry=PERSISTENT)
async def throttled(tag: int, pause: dict[str, str | bool]) -> int:
    job = oarlock.current()
    if begin(job, tag) == 1:
        raise (oarlock.Snooze if tag % 2 else oarlock.RetryIn)(0.5, **pause)
    return end(job)


@app.task(name="poison", retry=PERSISTENT)
def poison(tag: int) -> None:
    begin(oarlock.current(), tag)
    os.kill(os.getpid(), signal.SIGKILL)


@app.batch(name="batched", size=8, wait=0.05, retry=PERSISTENT)
async def batched(tag: list[int]) -> list[int | Exception]:
    jobs = oarlock.current_batch()
    for job, each in zip(jobs, tag, strict=True):
        begin(job, each)
    await asyncio.sleep(0.01)
    return [
        RuntimeError(f"{REFUSAL}{end(job)}") if job.attempt == 1 and each % 5 == 0 else end(job)
        for job, each in zip(jobs, tag, strict=True)
    ]


@app.task(name="pay", retry=PERSISTENT)
def pay(tag: int, seconds: float, failures: int) -> int:
    job = oarlock.current()
    claim = begin(job, tag)
    time.sleep(seconds)
    end(job)
    with transaction() as tx:
        add_row(tx, "effects", tag)
        plain.using(tx=tx).enqueue(tag, "receipt")
        job.complete(tx=tx, result=claim)
        if job.attempt <= failures:
            raise RuntimeError(f"{REFUSAL}{claim}")
    return claim


@app.task(name="saga", retry=PERSISTENT)
def saga(tag: int) -> int:
    job = oarlock.current()
    claim = begin(job, tag)
    asked_at = time.time()

    def choose() -> int:
        time.sleep(0.05)
        return claim

    chosen = job.step("choose", choose)
    note(Saw(tag, "choice", chosen))
    if chosen == claim:
        note(Wrote(job.id, claim, asked_at))
    with transaction() as tx:
        job.step("debit", add_row, tx, "effects", tag, tx=tx)
    job.sleep("rest", 0.1)
    note(Saw(tag, "signal", job.wait_for("go")))
    calls = {"near": work.bind(tag, "near"), "far": work.using(queue="remote").bind(tag, "far")}
    results = job.gather([job.spawn(part, call) for part, call in calls.items()])
    for part, result in zip(calls, results, strict=True):
        note(Saw(tag, part, result))
    return end(job)


@app.task(name="booking", retry=PERSISTENT)
def booking(tag: int, desk: str, fails: bool) -> int:
    """Two steps with undos, the first with a retry policy and both with a limit."""
    job = oarlock.current()
    claim = begin(job, tag)
    for step in (1, 2):
        times: list[float] = []

        def book(step: int = step, times: list[float] = times) -> int:
            if step == 1 and claim < 3:
                raise ConnectionError("not yet")
            times.append(time.time())
            time.sleep(0.05)
            times.append(time.time())
            return step

        limit = Limit(desk, concurrency=1, shared=True)
        options = job.using(
            retry=PERSISTENT, limits=[limit], undo=lambda step: note(Undid(tag, step, time.time()))
        )
        options.step(f"book-{step}", book)
        if times:
            note(Stepped(tag, step, Guard(desk, concurrency=1), *times))
        job.sleep(f"rest-{step}", 0.1)
    if fails:
        raise oarlock.Fail("no room")
    return end(job)


@app.task(name="opener", retry=PERSISTENT)
def opener(tag: int, part: str) -> int:
    """Adds a member to its own job set, and closes the set."""
    job = oarlock.current()
    begin(job, tag, part)
    late = work.using(job_set=job.job_set.id, tenant=job.tenant, idempotency_key=f"late-{tag}")
    late.enqueue(tag, "late", 0.05)
    job.job_set.close()
    return end(job)


@app.task(name="talk", retry=PERSISTENT)
async def talk(tag: int) -> int:
    job = oarlock.current()
    claim = begin(job, tag)
    for n in range(6):
        asked_at = time.time()
        await job.stream.awrite([claim, n])
        note(Streamed(job.id, (claim, n)))
        note(Wrote(job.id, claim, asked_at))
        await asyncio.sleep(0.05)
    return end(job)


@app.task(name="tick", retry=PERSISTENT)
async def tick() -> None:
    job = oarlock.current()
    note(Ticked(job.schedule.name, int(job.schedule.due_at.timestamp()), job.id))


app.schedule("declared", 1, tick.using(limits=[Limit("ticks", concurrency=2)]).bind(), catch_up=EVERY_MISSED)
