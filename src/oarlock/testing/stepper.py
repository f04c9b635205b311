"""`Stepper`: runs a Sandbox's jobs one at a time, with the real worker's parts.

Nothing else touches the database while a job runs. So the order is the same on every run, the clock
can jump between jobs, and everything can share one connection that never commits.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from oarlock.app import App
from oarlock.background import in_thread, start_loop
from oarlock.model.claims import Claim, Outcome
from oarlock.store.database import clock
from oarlock.store.database.operation import Op, T
from oarlock.store.fetching import maintenance
from oarlock.store.fetching.claimer import Claimer
from oarlock.store.flow import limits
from oarlock.store.jobs import leases
from oarlock.store.jobs.outcomes import BUSY, STALE, Verdict, settle
from oarlock.tasks.batch import BatchTask
from oarlock.tasks.running_job import RunningJob
from oarlock.tasks.task import Task
from oarlock.telemetry.recording import Recorder
from oarlock.worker import attempt
from oarlock.worker.attempt_log import AttemptLog
from oarlock.worker.batching import BatchSlots
from oarlock.worker.lifespan import lifespan
from oarlock.worker.processes.isolation import Isolation
from oarlock.worker.scheduler import Scheduler
from oarlock.worker.settings import DEFAULT_LEASE, WorkerSettings
from oarlock.worker.slots import Slots
from oarlock.worker.watchdog import Watchdog

# A drain fails after this many attempts, so that jobs that enqueue each other cannot hang a test.
MAX_ATTEMPTS = 10_000
# No other worker competes for a row, so one that stays locked this long is held by the test itself.
_LOCK_WAIT_SECONDS = 10.0


class _InThisProcess(Isolation):
    """Runs isolated jobs in this process, as a new one would lack the test's patches and settings."""

    async def run(self, job: RunningJob) -> Outcome:
        job._timed_from = time.monotonic()
        try:
            return await attempt.run(job)
        except asyncio.CancelledError:
            return job._interrupted_outcome()


class Stepper:
    def __init__(self, app: App, queues: Sequence[str] | None, lease: int, *, allow_errors: bool) -> None:
        self._app = app
        self._database = app._database
        self._settings = WorkerSettings.checked({"queues": queues, "drain": True})
        self._scope = self._settings.scope(app.tasks)
        self._claimer = Claimer(self._database, self._scope)
        self._lease = lease
        self._allow_errors = allow_errors
        self._attempt_log = AttemptLog()
        self._recorder = Recorder(self._database, app._hooks.events)
        self._outcomes: asyncio.Queue[Outcome] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        self._all_slots = self._make_slots(app.tasks)
        # The job of each attempt so far.
        self.attempted: list[int] = []

    @classmethod
    @asynccontextmanager
    async def working(
        cls, app: App, queues: Sequence[str] | None, *, allow_errors: bool
    ) -> AsyncIterator["Stepper"]:
        database = app._database
        async with lifespan(app._hooks):
            about = leases.About("sandbox", 0, None, sorted(app.tasks), 1)
            lease = await in_thread(lambda: database.run(leases.open_lease("worker", DEFAULT_LEASE, about)))
            stepper = cls(app, queues, lease, allow_errors=allow_errors)
            all_slots = list(set(stepper._all_slots.values()))
            watchdog = Watchdog(all_slots, lambda: None, lambda _: None, lambda: None)
            start_loop("watchdog", watchdog.run)
            try:
                yield stepper
            finally:
                watchdog.stop()
                for slots in all_slots:
                    slots.close()
                await stepper.run(leases.close(lease))

    async def run(self, op: Op[T]) -> T:
        return await in_thread(lambda: self._database.run(op))

    async def fire_schedules(self) -> None:
        await in_thread(Scheduler.of_worker(self._app, self._settings).prepare)

    async def drain(self) -> None:
        while claims := await in_thread(self._claim):
            if len(self.attempted) >= MAX_ATTEMPTS:
                raise AssertionError(
                    f"there is still work after {MAX_ATTEMPTS:,} attempts, such as {claims[0].task}"
                )
            self.attempted += [claim.id for claim in claims]
            self._all_slots[claims[0].task].accept(claims)
            outcomes = [await self._outcomes.get() for _ in claims]
            verdicts = await in_thread(partial(self._save, outcomes))
            self._attempt_log.write(outcomes, verdicts)
            self._recorder.saved(outcomes, verdicts)
            for outcome, verdict in zip(outcomes, verdicts, strict=True):
                if outcome.failure and verdict != STALE and not self._allow_errors:
                    raise AssertionError(
                        f"attempt {outcome.claim.attempt} at job {outcome.claim.id} of {outcome.claim.task} "
                        "failed. If that is meant, pass allow_errors=True\n\n"
                        f"{outcome.failure.traceback or outcome.failure}"
                    )

    def _make_slots(self, tasks: Mapping[str, Task[..., Any, Any]]) -> dict[str, Slots]:
        def report(outcome: Outcome) -> None:
            self._loop.call_soon_threadsafe(self._outcomes.put_nowait, outcome)

        isolation = _InThisProcess(None, self._settings)
        all_slots = dict.fromkeys(tasks, Slots(tasks, 1, isolation, report))
        for name, task in tasks.items():
            if isinstance(task, BatchTask):
                all_slots[name] = slots = BatchSlots(task, [name], isolation, report)
                slots.stop_waiting()
        return all_slots

    def _claim(self) -> list[Claim]:
        """Claim the next job. If its task is a `BatchTask`, also claim enough to fill its batch."""
        claims = self._claim_one()
        if claims and isinstance(task := self._app.tasks[claims[0].task], BatchTask):
            companions = Claimer(self._database, self._scope._replace(tasks=frozenset([claims[0].task])))
            while (room := task._batching.size - len(claims)) and (
                more := companions.claim(self._lease, room)
            ):
                claims += more
        return claims

    def _claim_one(self) -> list[Claim]:
        self._run_due_maintenance()
        self._claimer.scanner.scan()
        claims = self._claimer.claim(self._lease, 1)
        while not claims:
            # A claimer that remembers its positions may pass a job over for a while. A new one cannot.
            self._claimer = Claimer(self._database, self._scope)
            claims = self._claimer.claim(self._lease, 1)
            if (
                not claims
                and not self._run_due_maintenance()
                and self._claimer.scanner.next_due > time.monotonic()
            ):
                break
        return claims

    def _run_due_maintenance(self) -> bool:
        """Expire, promote and reconcile what is due, and return whether there was anything."""
        rounds = 0
        for _ in _while_locked():
            timers = self._database.run(clock.timers())
            if timers.other > timers.now:
                break
            for task in (maintenance.expire, maintenance.promote, maintenance.reconcile, limits.wake):
                while self._database.run(task(0.0)):
                    pass
            rounds += 1
        return rounds > 0

    def _save(self, outcomes: Sequence[Outcome]) -> list[Verdict]:
        verdicts = []
        for outcome in outcomes:
            tries = (self._database.run(settle([outcome]))[0] for _ in _while_locked())
            verdicts.append(next(verdict for verdict in tries if verdict != BUSY))
        return verdicts


def _while_locked() -> Iterator[None]:
    deadline = time.monotonic() + _LOCK_WAIT_SECONDS
    while time.monotonic() < deadline:
        yield
    raise AssertionError("a job stays locked by another transaction: commit it or roll it back first")
