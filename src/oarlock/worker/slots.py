"""A worker's concurrency slots: the claims that wait for one, and the attempts running in them.

Jobs start and end on the event loop, on task threads and on the fetcher's thread. `waiting`, `_free` and
`running` are the only shared state, and each use of them is one atomic call, so the hot path takes no lock.
"""

import asyncio
import contextvars
import signal
import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from time import monotonic, sleep
from typing import Any, NamedTuple

import msgspec

from oarlock.model.attempt import Interruption
from oarlock.model.claims import CRASHES_BEFORE_ISOLATION, Claim, Outcome, unstarted
from oarlock.store.fetching.maintenance import EXPIRED
from oarlock.tasks.running_job import RunningJob
from oarlock.tasks.task import Task
from oarlock.telemetry.failures import describe, stack_of
from oarlock.worker import attempt
from oarlock.worker.processes import subprocesses
from oarlock.worker.processes.isolation import Isolation
from oarlock.worker.threads import ThreadPool

# Jobs shorter than this are claimed ahead of a free slot.
# Behind longer ones a claim would wait past MAX_SLOT_WAIT.
QUICK_JOB_SECONDS = 0.15
# The watchdog blames a stall on a job that took longer than this.
SLOW_JOB_SECONDS = 0.05
# A claim that must start this soon to keep a rate limit goes before those that are already waiting.
URGENT_SECONDS = 0.25
# The event loop releases the GIL after this many quick jobs. It does so more often on SQLite, where
# the thread that waits for the GIL may hold the database's write lock.
YIELD_EVERY = 64
YIELD_EVERY_ON_SQLITE = 16


class _Meta(msgspec.Struct):
    executor: object = None


_read_meta = msgspec.json.Decoder(_Meta).decode


class SlowJob(NamedTuple):
    job: RunningJob
    ended_at: float


class Slots:
    def __init__(
        self,
        tasks: Mapping[str, Task[..., Any, Any]],
        size: int,
        isolation: Isolation,
        report: Callable[[Outcome], None],
        yield_every: int = YIELD_EVERY,
    ) -> None:
        self.size = size
        self.waiting: deque[Claim] = deque()
        self.running: set[RunningJob] = set()
        self.quick_finishes = 0
        self.last_slow: SlowJob | None = None
        self.missed_a_start = False
        # Says whether this process may start another job, if there is a bound on that.
        self.may_start: Callable[[], bool] | None = None
        # Set when no more than `low_water` claims are waiting and a job has ended.
        self.has_room = threading.Event()
        self.low_water = 0
        self._tasks = dict(tasks)
        self._process_tasks = {name for name, task in tasks.items() if "executor" in task._settings.values}
        self._free: deque[None] = deque([None] * size)
        self._isolation = isolation
        self._report = report
        self._yield_every = yield_every
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()
        # Each attempt runs in a copy, so it sees the start-up hooks' context variables but no other job's.
        self._context = contextvars.copy_context()
        self._threads = ThreadPool()
        self._claimed_at = monotonic()

    @property
    def free_slots(self) -> int:
        return len(self._free)

    def accept(self, claims: list[Claim]) -> None:
        self._claimed_at = monotonic()
        soon = self._claimed_at + URGENT_SECONDS
        if urgent := [claim for claim in claims if claim.start_by and claim.start_by < soon]:
            self.waiting.extendleft(reversed(urgent))
            claims = [claim for claim in claims if not claim.start_by or claim.start_by >= soon]
        self.waiting.extend(claims)
        if any(self._tasks[claim.task]._is_async for claim in (claims or urgent)[:1]):
            self._loop.call_soon_threadsafe(self._fill_slots)
        else:
            self._fill_slots()

    def hand_back(self) -> list[Claim]:
        """Release the claims that have not started."""
        claims = []
        with suppress(IndexError):
            while True:
                claims.append(self.waiting.popleft())
                self._report(unstarted(claims[-1]))
        return claims

    def interrupt(self, job: RunningJob, why: Interruption) -> None:
        if job._interruption is None:
            if why == "timeout" and not job._isolated:
                job._hung_at = self._stack_of(job)
            job._interrupted_at, job._interruption = monotonic(), why
            if stop := job._stop:
                job._noticed = True
                self._loop.call_soon_threadsafe(stop)
            elif job._subprocesses:  # a thread cannot be stopped, but it may be waiting for one of these
                job._noticed = True
                job._subprocesses = subprocesses.signal_trees(job._subprocesses, signal.SIGTERM)

    def job_of(self, handle: object) -> RunningJob | None:
        return next((job for job in self.running.copy() if handle and job._handle is handle), None)

    def close(self) -> None:
        self._threads.close()

    def _stack_of(self, job: RunningJob) -> str | None:
        """None for a task that is awaiting, whose CancelledError will show where."""
        if job._thread and not job._stop:
            return stack_of(job._thread)
        blocks_loop = job._handle and asyncio.current_task(self._loop) is job._handle
        return stack_of(self._loop_thread) if blocks_loop else None

    def _fill_slots(self) -> None:
        while self.waiting:
            try:
                self._free.pop()
            except IndexError:
                return
            if job := self._next_job():
                self._start(job)
            else:
                self._free.append(None)

    def _next_job(self) -> RunningJob | None:
        while True:
            try:
                claim = self.waiting.popleft()
            except IndexError:
                return None
            if claim.expires_at and claim.expires_at <= claim.claimed_at + monotonic() - self._claimed_at:
                self._report(Outcome(claim, "failed", failure=EXPIRED, reason="expired"))
            else:
                job = RunningJob(self._tasks[claim.task], claim)
                if claim.crashes or claim.meta or claim.task in self._process_tasks:
                    job._isolated = _needs_isolation(job)
                self.running.add(job)  # first, as `may_start` can begin a shutdown that must wait for it
                if self.may_start is None or job._isolated or self.may_start():
                    return job
                self.running.discard(job)
                self._report(unstarted(claim))

    def _start(self, job: RunningJob) -> None:
        if not (job._task._is_async or job._isolated):
            try:
                self._threads.submit(partial(self._work_on_thread, job))
            except RuntimeError as error:  # the system has no thread to spare
                self._report(Outcome(job._claim, "snoozed", failure=describe(error), delay=1.0))
                self.running.discard(job)
                self._free.append(None)
        elif threading.get_ident() == self._loop_thread:
            self._start_on_loop(job)
        else:
            self._loop.call_soon_threadsafe(self._start, job)

    def _start_on_loop(self, job: RunningJob) -> None:
        job._handle = asyncio.Task(
            self._work_on_loop(job), loop=self._loop, name=job._task.name, context=self._context.copy()
        )

    async def _work_on_loop(self, job: RunningJob) -> None:
        job._stop = job._handle.cancel if job._handle else None
        outcome = self._begin(job)
        if outcome is None:
            timeout = job._claim.timeout
            timer = (
                timeout
                and not job._isolated
                and self._loop.call_later(timeout, self.interrupt, job, "timeout")
            )
            try:
                outcome = await (self._isolation.run(job) if job._isolated else attempt.run_on_loop(job))
            except (GeneratorExit, Exception) as error:  # an awaited task can raise GeneratorExit
                outcome = Outcome(job._claim, "error", failure=describe(error))
            if timer:
                timer.cancel()
        job._stop = job._handle = None
        if (self.quick_finishes + 1) % self._yield_every == 0 and self.waiting:
            # Without a real sleep the loop retakes the GIL before the fetcher or completer can wake,
            # and the database sits idle until `waiting` is empty.
            sleep(1e-6)
        if following := self._finish(job, outcome):
            (self._start_on_loop if following._task._is_async else self._start)(following)

    def _work_on_thread(self, first: RunningJob) -> None:
        job: RunningJob | None = first
        while job:
            outcome = self._begin(job) or self._context.copy().run(attempt.run_on_thread, job, self._loop)
            job = self._finish(job, outcome)
            if job and (job._task._is_async or job._isolated):
                return self._start(job)
        return None

    def _begin(self, job: RunningJob) -> Outcome | None:
        """Return an outcome if the job must not start: it missed `start_by` or was interrupted."""
        job._started_at = monotonic()
        if not job._isolated:
            job._timed_from = job._started_at
        start_by = job._claim.start_by
        if start_by and job._started_at > start_by:
            self.missed_a_start = True
            return unstarted(job._claim)
        return job._interrupted_outcome() if job._interruption else None

    def _finish(self, job: RunningJob, outcome: Outcome) -> RunningJob | None:
        """Report the outcome, and return the job that takes over the slot."""
        outcome.seconds = monotonic() - job._started_at
        if outcome.seconds < QUICK_JOB_SECONDS:
            self.quick_finishes += 1  # only sizes the prefetch, so a lost update is harmless
        if outcome.seconds >= SLOW_JOB_SECONDS:
            self.last_slow = SlowJob(job, monotonic())
        if job._interruption and job._subprocesses:
            subprocesses.signal_trees(job._subprocesses, signal.SIGKILL)
        self._report(outcome)
        self.running.discard(job)
        following = self._next_job()
        if following is None:
            self._free.append(None)
            self._fill_slots()  # claims may have arrived while this slot looked taken
        if len(self.waiting) <= self.low_water and not self.has_room.is_set():
            self.has_room.set()
        return following


def _needs_isolation(job: RunningJob) -> bool:
    claim, task = job._claim, job._task
    asked = claim.meta and '"executor"' in claim.meta and _read_meta(claim.meta).executor
    if asked or claim.crashes >= CRASHES_BEFORE_ISOLATION:
        return task._importable
    return "executor" in task._settings.values
