"""A worker's life under one lease: claim and run until told to stop, then wind down."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Protocol

from oarlock.model.claims import Outcome, Scope
from oarlock.store.database.database import BACKGROUND_TIMEOUT
from oarlock.store.database.operation import column
from oarlock.store.fetching.claimer import Claimer
from oarlock.store.jobs.outcomes import Verdict
from oarlock.tasks.batch import BatchTask
from oarlock.tasks.running_job import RunningJob, log_fields
from oarlock.telemetry.recording import Recorder
from oarlock.worker import attempt
from oarlock.worker.attempt_log import Narrator
from oarlock.worker.batching import BatchCrew
from oarlock.worker.completer import Ledger
from oarlock.worker.fetcher import Intake
from oarlock.worker.heartbeat import LOST, Kept
from oarlock.worker.isolation import Isolation
from oarlock.worker.maintenance_loop import Upkeep
from oarlock.worker.scheduler import Scheduler
from oarlock.worker.settings import WorkerSettings
from oarlock.worker.slots import YIELD_EVERY, YIELD_EVERY_ON_SQLITE, Crew
from oarlock.worker.threads import riding_out, start_thread
from oarlock.worker.watchdog import Watchdog, interrupt_all, running

if TYPE_CHECKING:
    from oarlock.app import App

log = logging.getLogger("oarlock")

# After the grace period: how long interrupted jobs get to stop, and outcomes to be saved.
UNWIND = 1.0
FLUSH = 2.0
CHECK_INTERVAL = 1.0
DRAIN_CHECK_INTERVAL = 0.05
_TICK = 0.01


class Overseer(Protocol):
    """What a supervisor can be asked, from any thread."""

    def retire(self) -> None:
        """Start a process to take over from this one."""

    def part(self, unsaved: Sequence[Outcome], *, drained: bool = False) -> None:
        """End this process if it does not exit, and then save these."""


class Shift:
    def __init__(
        self,
        app: "App",
        settings: WorkerSettings,
        lease: Kept,
        isolation: Isolation,
        supervisor: Overseer | None,
        recorder: Recorder,
    ) -> None:
        self._database = app._database
        self._database.serves_a_worker = True
        self._settings = settings
        self._scheduler = Scheduler.of_worker(app, settings)
        self._lease = lease
        self._supervisor = supervisor
        self._abandoned = False
        self._loop = asyncio.get_running_loop()
        self._narrator = Narrator()
        self._recorder = recorder
        self._ledger = Ledger(self._database, lease.id, self._saved)
        report = self._ledger.report
        yield_every = YIELD_EVERY if self._database.remote else YIELD_EVERY_ON_SQLITE
        crews = [
            (scope, Crew(app.tasks, size, isolation, report, yield_every))
            for scope, size in _scopes(app, settings)
        ]
        crews += [
            (settings.scope(names), BatchCrew(task, names, isolation, report))
            for task, names in _batch_tasks(app).items()
        ]
        self._intakes = [
            Intake(Claimer(self._database, scope), crew, self._ledger, self._lease_is_valid)
            for scope, crew in crews
        ]
        self._crews = [intake.crew for intake in self._intakes]
        self._check_now = threading.Event()
        self._over = False
        self._ending = asyncio.Event()
        self._deadline = float("inf")
        self._stuck: set[RunningJob] = set()
        self.drained = False

    def stop(self, grace: float) -> None:
        """Stop claiming, and give running jobs this long. Any thread may call it, and again to hurry."""
        self._deadline = min(self._deadline, time.monotonic() + grace)
        if not self._over:
            for intake in self._intakes:
                intake.stop()
            self._loop.call_soon_threadsafe(self._ending.set)

    async def run(self) -> list[Outcome]:
        """Gives the outcomes that are unsaved, and those of attempts that would not stop."""
        upkeep = Upkeep(self._database, self._scheduler)
        watchdog = Watchdog(self._crews, self._check_lease, self._give_up_on, self._abandon)
        with ExitStack() as stack:
            stack.callback(self._close)
            stack.enter_context(self._database.listener.subscribed("work", self._wake))
            stack.enter_context(self._database.listener.subscribed("cancel", self._check_now.set))
            parts: list[Upkeep | Watchdog | Intake] = [upkeep, watchdog, *self._intakes]
            for part in parts:
                stack.callback(part.stop)
                start_thread(type(part).__name__.lower(), part.run)
            start_thread("ledger", self._ledger.run)
            start_thread("checks", self._run_checks)
            await self._ending.wait()
            await self._wind_down()
            return self._unsaved()

    def _unsaved(self) -> list[Outcome]:
        unstopped = [attempt.interrupted(job) for _, job in running(self._crews)]
        return unstopped + self._ledger.stop()

    def _abandon(self) -> None:
        """A task that will not stop holds the loop, so nothing here can wind down."""
        if self._supervisor and not self._abandoned:
            self._abandoned = True
            self._supervisor.part(self._unsaved())

    async def _wind_down(self) -> None:
        def only_stuck_jobs_remain() -> bool:
            return all(job in self._stuck for _, job in running(self._crews))

        for crew in self._crews:
            if isinstance(crew, BatchCrew):
                crew.hurry()
        await _until(lambda: only_stuck_jobs_remain() or time.monotonic() > self._deadline)
        interrupt_all(self._crews, "release")
        await _until(only_stuck_jobs_remain, UNWIND)
        await _until(lambda: self._ledger.all_saved, FLUSH)

    def _close(self) -> None:
        self._over = True
        self._check_now.set()
        self._ledger.stop()
        self._narrator.sum_up()
        for crew in self._crews:
            crew.close()

    def _wake(self) -> None:
        for intake in self._intakes:
            intake.wake.set()

    def _saved(self, outcomes: Sequence[Outcome], verdicts: Sequence[Verdict]) -> None:
        self._narrator.tell(outcomes, verdicts)
        self._recorder.saved(outcomes, verdicts)
        if any(o.claim.in_lane or o.claim.linked or o.kind != "completed" for o in outcomes):
            self._wake()  # there may be a hint to act on, and the notification may be throttled

    def _lease_is_valid(self) -> bool:
        return time.monotonic() < self._lease.valid_until[0]

    def _check_lease(self) -> None:
        if self._lease.valid_until[0] == LOST:
            if self._deadline > time.monotonic():
                log.warning("This worker's lease was taken away; its jobs belong to others now")
                self.stop(0)
        elif not self._lease_is_valid():
            if any(job._interruption is None for _, job in running(self._crews)):
                log.warning("The lease could not be renewed, so this worker stops its jobs")
            interrupt_all(self._crews, "release")

    def _give_up_on(self, job: RunningJob) -> None:
        remedy = "its process will be replaced" if self._supervisor else "it keeps its slot until it returns"
        log.warning("The task does not stop when told to; %s", remedy, extra=log_fields(job._claim))
        if self._supervisor:
            if not self._stuck and self._deadline == float("inf"):
                self._supervisor.retire()
            self._stuck.add(job)
            self.stop(float("inf"))  # its neighbours did nothing wrong, and may finish

    def _run_checks(self) -> None:
        while not self._over:
            self._check_now.wait(DRAIN_CHECK_INTERVAL if self._settings.drain else CHECK_INTERVAL)
            self._check_now.clear()
            with riding_out("checking on jobs"):
                self._ledger.audit()
                self._stop_cancelled()
                if self._settings.drain and not self._ending.is_set() and self._is_drained():
                    self.drained = True
                    self.stop(self._settings.grace)
            time.sleep(_TICK)  # on SQLite, every commit looks like a cancellation

    def _stop_cancelled(self) -> None:
        if not self._ledger.holds_nothing:
            op = column("cancelling_under_lease", lease=self._lease.id)
            if ids := set(self._database.run(op, timeout=BACKGROUND_TIMEOUT)):
                for crew in self._crews:
                    crew.hand_back()
                for crew, job in running(self._crews):
                    if job.id in ids:
                        crew.interrupt(job, "cancel")

    def _is_drained(self) -> bool:
        if not self._ledger.holds_nothing or not all(intake.starved_since for intake in self._intakes):
            return False
        return not any(intake.claimer.has_pending_work() for intake in self._intakes)


def _batch_tasks(app: "App") -> dict[BatchTask, list[str]]:
    names: dict[BatchTask, list[str]] = {}
    for name, task in app.tasks.items():
        if isinstance(task, BatchTask):
            names.setdefault(task, []).append(name)
    return names


def _scopes(app: "App", settings: WorkerSettings) -> list[tuple[Scope, int]]:
    """A queue with a concurrency of its own gets slots of its own. The others share the worker's."""
    scope = settings.scope((name for name, task in app.tasks.items() if not isinstance(task, BatchTask)))
    if settings.queues is None:
        return [(scope, settings.concurrency)]
    scopes = [(scope._replace(queues=frozenset([queue])), n) for queue, n in settings.queues.items() if n]
    if shared := frozenset(queue for queue, n in settings.queues.items() if n is None):
        scopes.append((scope._replace(queues=shared), settings.concurrency))
    return scopes


async def _until(condition: Callable[[], bool], timeout: float = float("inf")) -> None:
    deadline = time.monotonic() + timeout
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(_TICK)
