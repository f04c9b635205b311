"""The thread that enforces timeouts, and detects jobs that will not stop or that block the event loop."""

import asyncio
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator

from oarlock.model.attempt import Interruption
from oarlock.tasks.running_job import RunningJob
from oarlock.telemetry.logs import log_fields
from oarlock.worker.processes import subprocesses
from oarlock.worker.slots import Slots

log = logging.getLogger("oarlock")

BUSY_TICK = 0.05
IDLE_TICK = 0.25
# A warning is logged if the event loop, or the whole interpreter, is blocked for this long.
STALL_SECONDS = 1.0
# An interrupted attempt that is still running after this long will not stop by itself.
STUCK_AFTER_SECONDS = 5.0
KILL_SUBPROCESSES_AFTER = 2.0


def running(all_slots: list[Slots]) -> Iterator[tuple[Slots, RunningJob]]:
    for slots in all_slots:
        for job in slots.running.copy():
            yield slots, job


def interrupt_all(all_slots: list[Slots], why: Interruption) -> None:
    for slots, job in running(all_slots):
        slots.interrupt(job, why)


class Watchdog:
    def __init__(
        self,
        all_slots: list[Slots],
        check_lease: Callable[[], None],
        on_stuck: Callable[[RunningJob], None],
        on_loop_stuck: Callable[[], None],
    ) -> None:
        self._all_slots = all_slots
        self._check_lease = check_lease
        self._on_stuck = on_stuck
        self._on_loop_stuck = on_loop_stuck
        self._loop = asyncio.get_running_loop()
        self._stopping = threading.Event()
        self._pinged_at: float | None = None
        self._reported_ping: float | None = None
        self._stuck: set[RunningJob] = set()

    def stop(self) -> None:
        self._stopping.set()

    def run(self) -> None:
        last = time.monotonic()
        while not self._stopping.wait(
            BUSY_TICK if any(slots.running for slots in self._all_slots) else IDLE_TICK
        ):
            now = time.monotonic()
            if now - last > STALL_SECONDS + IDLE_TICK:
                # The heartbeat was probably stalled too. Let it renew before `_check_lease` stops any job.
                self._report_stall(last, now)
                self._pinged_at = None
                self._stopping.wait(IDLE_TICK)
            else:
                self._check_lease()
                self._check_jobs(now)
                self._check_loop(now)
            last = time.monotonic()

    def _check_jobs(self, now: float) -> None:
        self._stuck &= {job for _, job in running(self._all_slots)}
        for slots, job in running(self._all_slots):
            timeout = job._claim.timeout
            if job._interruption is None:
                if timeout and job._timed_from and now - job._timed_from > timeout:
                    slots.interrupt(job, "timeout")
            elif job._subprocesses and now - job._interrupted_at > KILL_SUBPROCESSES_AFTER:
                subprocesses.signal_trees(job._subprocesses, signal.SIGKILL)
                job._subprocesses = ()
            elif now - job._interrupted_at > STUCK_AFTER_SECONDS and job not in self._stuck:
                self._stuck.add(job)
                self._on_stuck(job)

    def _check_loop(self, now: float) -> None:
        pinged_at = self._pinged_at
        if pinged_at is None:
            if any(slots.running for slots in self._all_slots):
                self._pinged_at = now
                self._loop.call_soon_threadsafe(self._pong)
        elif now - pinged_at > STALL_SECONDS:
            handle = asyncio.current_task(self._loop)
            job = next(filter(None, (slots.job_of(handle) for slots in self._all_slots)), None)
            if job in self._stuck:
                self._on_loop_stuck()
            elif job and self._reported_ping != pinged_at:
                self._reported_ping = pinged_at
                log.warning(
                    "%s is blocking the event loop: make it a plain def, or await the slow call",
                    job.task,
                    extra=log_fields(job._claim),
                )

    def _pong(self) -> None:
        self._pinged_at = None

    def _report_stall(self, began: float, now: float) -> None:
        jobs = {job for _, job in running(self._all_slots)}
        jobs |= {slow.job for slots in self._all_slots if (slow := slots.last_slow) and slow.ended_at > began}
        suspects = {job.task for job in jobs if job._started_at and job._started_at < now - STALL_SECONDS}
        if suspects:
            log.warning(
                'This process stood still for %.1f s. If %s held the GIL, give it executor="process"',
                now - began,
                " or ".join(sorted(suspects)),
            )
