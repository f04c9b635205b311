"""A worker's run under one lease: start its threads, run jobs until `stop`, then shut down gracefully."""

import asyncio
import logging
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Protocol

from oarlock.background import start_loop, suppress_and_log
from oarlock.model.claims import Outcome, Scope
from oarlock.model.errors import SchemaError
from oarlock.store.database.database import BACKGROUND_TIMEOUT
from oarlock.store.database.operation import column
from oarlock.store.fetching.claimer import Claimer
from oarlock.store.jobs.outcomes import Verdict
from oarlock.tasks.batch import BatchTask
from oarlock.tasks.registry import Registry
from oarlock.tasks.running_job import RunningJob
from oarlock.telemetry.logs import log_fields
from oarlock.telemetry.recording import Recorder
from oarlock.worker.allowance import Allowance
from oarlock.worker.attempt_log import AttemptLog
from oarlock.worker.batching import BatchSlots
from oarlock.worker.completer import Completer
from oarlock.worker.fetcher import Fetcher
from oarlock.worker.heartbeat import LOST, Lease
from oarlock.worker.maintenance_loop import MaintenanceLoop
from oarlock.worker.processes import subprocesses
from oarlock.worker.processes.isolation import Isolation
from oarlock.worker.scheduler import Scheduler
from oarlock.worker.settings import WorkerSettings
from oarlock.worker.slots import YIELD_EVERY, YIELD_EVERY_ON_SQLITE, Slots
from oarlock.worker.watchdog import Watchdog, interrupt_all, running

log = logging.getLogger("oarlock")

# After the grace period, interrupted jobs get UNWIND_SECONDS to stop, and the completer FLUSH_SECONDS.
UNWIND_SECONDS = 1.0
FLUSH_SECONDS = 2.0
CHECK_INTERVAL = 1.0
DRAIN_CHECK_INTERVAL = 0.05
SCHEMA_CHECK_INTERVAL = 3.0
_TICK = 0.01


class SupervisorLink(Protocol):
    """Requests from a child process to its supervisor. Any thread may make them."""

    def request_replacement(self) -> None:
        """Start a process to take over from this one."""

    def announce_exit(self, unsaved: Sequence[Outcome], *, drained: bool = False) -> None:
        """Have the supervisor save `unsaved` once this process is gone, and kill it if it lingers."""


class RunLoop:
    def __init__(
        self,
        registry: Registry,
        settings: WorkerSettings,
        lease: Lease,
        isolation: Isolation,
        supervisor: SupervisorLink | None,
        recorder: Recorder,
    ) -> None:
        self._database = registry._client._database
        self._database.serves_a_worker = True
        self._settings = settings
        self._scheduler = Scheduler.of_worker(registry, settings)
        self._lease = lease
        self._supervisor = supervisor
        self._abandoned = False
        self._published = registry._published() if registry._shares_declarations else []
        self._loop = asyncio.get_running_loop()
        self._attempt_log = AttemptLog()
        self._recorder = recorder
        self._completer = Completer(self._database, lease.id, self._saved, settings.deploy_window)
        report = self._completer.report
        yield_every = YIELD_EVERY if self._database.remote else YIELD_EVERY_ON_SQLITE
        all_slots = [
            (scope, Slots(registry._tasks, size, isolation, report, yield_every))
            for scope, size in _scopes(registry, settings)
        ]
        all_slots += [
            (settings.scope(names), BatchSlots(task, names, isolation, report))
            for task, names in _batch_tasks(registry).items()
        ]
        self._fetchers = [
            Fetcher(Claimer(self._database, scope), slots, self._completer, self._lease_is_valid)
            for scope, slots in all_slots
        ]
        self._all_slots = [fetcher.slots for fetcher in self._fetchers]
        self._completer.count_waiting = lambda: sum(len(slots.waiting) for slots in self._all_slots)
        self._completer.hand_back_waiting = lambda: [slots.hand_back() for slots in self._all_slots]
        self._allowance = Allowance(settings)
        if supervisor and (settings.max_jobs_per_process or settings.max_memory):
            for slots in self._all_slots:
                slots.may_start = self._may_start
        self._retiring = False
        self._check_now = threading.Event()
        self._closed = False
        self._ending = asyncio.Event()
        self._deadline = float("inf")
        self._stuck: set[RunningJob] = set()
        self._schema_check_at = time.monotonic() + SCHEMA_CHECK_INTERVAL
        self.drained = False
        self.fatal_error: SchemaError | None = None

    def stop(self, grace: float) -> None:
        """Stop claiming, and give running jobs `grace` seconds. Thread-safe; a second call can shorten it."""
        self._deadline = min(self._deadline, time.monotonic() + grace)
        if not self._closed:
            for fetcher in self._fetchers:
                fetcher.stop()
            self._loop.call_soon_threadsafe(self._ending.set)

    async def run(self) -> list[Outcome]:
        """Return the outcomes that are still unsaved, including those of attempts that would not stop."""
        maintenance_loop = MaintenanceLoop(self._database, self._scheduler, self._published)
        watchdog = Watchdog(self._all_slots, self._check_lease, self._give_up_on, self._abandon)
        with ExitStack() as stack:
            stack.callback(self._close)
            stack.enter_context(self._database.listener.subscribed("work", self._wake))
            stack.enter_context(self._database.listener.subscribed("cancel", self._check_now.set))
            parts: list[MaintenanceLoop | Watchdog | Fetcher] = [maintenance_loop, watchdog, *self._fetchers]
            for part in parts:
                stack.callback(part.stop)
                start_loop(type(part).__name__.lower(), part.run)
            start_loop("completer", self._completer.run)
            start_loop("checks", self._run_checks)
            await self._ending.wait()
            await self._wind_down()
            return self._unsaved()

    def _unsaved(self) -> list[Outcome]:
        unstopped = [job._interrupted_outcome() for _, job in running(self._all_slots)]
        return unstopped + self._completer.stop()

    def _abandon(self) -> None:
        """A stuck task blocks the event loop, so `_wind_down` cannot run and the supervisor must kill us."""
        if self._supervisor and not self._abandoned:
            self._abandoned = True
            self._supervisor.announce_exit(self._unsaved())

    async def _wind_down(self) -> None:
        def only_stuck_jobs_remain() -> bool:
            return all(job in self._stuck for _, job in running(self._all_slots))

        for slots in self._all_slots:
            if isinstance(slots, BatchSlots):
                slots.stop_waiting()
        await _until(lambda: only_stuck_jobs_remain() or time.monotonic() > self._deadline)
        interrupt_all(self._all_slots, "release")
        await _until(only_stuck_jobs_remain, UNWIND_SECONDS)
        for _, job in running(self._all_slots):
            subprocesses.signal_trees(job._subprocesses, signal.SIGKILL)
        await _until(lambda: self._completer.all_saved, FLUSH_SECONDS)

    def _close(self) -> None:
        self._closed = True
        self._check_now.set()
        self._completer.stop()
        self._attempt_log.flush()
        for slots in self._all_slots:
            slots.close()

    def _wake(self) -> None:
        for fetcher in self._fetchers:
            fetcher.wake.set()

    def _saved(self, outcomes: Sequence[Outcome], verdicts: Sequence[Verdict]) -> None:
        self._attempt_log.write(outcomes, verdicts)
        self._recorder.saved(outcomes, verdicts)
        if any(o.claim.in_lane or o.claim.parent_id or o.kind != "completed" for o in outcomes):
            self._wake()  # these outcomes can make jobs claimable, and NOTIFY may be throttled

    def _lease_is_valid(self) -> bool:
        return time.monotonic() < self._lease.valid_until[0]

    def _check_lease(self) -> None:
        if self._lease.valid_until[0] == LOST:
            if self._deadline > time.monotonic():
                log.warning("This worker's lease was taken away; its jobs belong to others now")
                self.stop(0)
        elif not self._lease_is_valid():
            if any(job._interruption is None for _, job in running(self._all_slots)):
                log.warning("The lease could not be renewed, so this worker stops its jobs")
            interrupt_all(self._all_slots, "release")

    def _give_up_on(self, job: RunningJob) -> None:
        remedy = "its process will be replaced" if self._supervisor else "it keeps its slot until it returns"
        log.warning("The task does not stop when told to; %s", remedy, extra=log_fields(job._claim))
        if self._supervisor:
            self._stuck.add(job)
            self._retire()

    def _may_start(self) -> bool:
        allowed = self._allowance.take()
        self._check_allowance()
        return allowed

    def _check_allowance(self) -> None:
        if self._allowance.spent and not self._retiring:
            self._retire()
            log.info("Worker %d is being replaced, as %s", self._lease.id, self._allowance.spent)

    def _retire(self) -> None:
        """Have another process take over, and stop with no deadline, so that running jobs can finish."""
        is_first, self._retiring = not self._retiring, True
        if self._supervisor and is_first and self._deadline == float("inf"):
            self._supervisor.request_replacement()
        self.stop(float("inf"))

    def _run_checks(self) -> None:
        while not self._closed:
            self._check_now.wait(DRAIN_CHECK_INTERVAL if self._settings.drain else CHECK_INTERVAL)
            self._check_now.clear()
            with suppress_and_log("checking on jobs"):
                self._check_schema()
                if self._allowance.check():
                    self._check_allowance()
                self._completer.release_orphans()
                self._stop_cancelled()
                if self._settings.drain and not self._ending.is_set() and self._is_drained():
                    self.drained = True
                    self.stop(self._settings.grace)
            time.sleep(_TICK)  # SQLite's listener sets `_check_now` on every commit, which would spin

    def _check_schema(self) -> None:
        if time.monotonic() > self._schema_check_at:
            self._schema_check_at = time.monotonic() + SCHEMA_CHECK_INTERVAL
            try:
                self._database.recheck_schema(BACKGROUND_TIMEOUT)
            except SchemaError as error:
                self.fatal_error = error
                self.stop(0)

    def _stop_cancelled(self) -> None:
        if not self._completer.holds_nothing:
            op = column("cancelling_under_lease", lease=self._lease.id)
            if ids := set(self._database.run(op, timeout=BACKGROUND_TIMEOUT)):
                for slots in self._all_slots:
                    slots.hand_back()
                for slots, job in running(self._all_slots):
                    if job._claim.id in ids:
                        slots.interrupt(job, "cancel")

    def _is_drained(self) -> bool:
        if not self._completer.holds_nothing or not all(fetcher.empty_since for fetcher in self._fetchers):
            return False
        return not any(fetcher.claimer.has_pending_work() for fetcher in self._fetchers)


def _batch_tasks(registry: Registry) -> dict[BatchTask, list[str]]:
    names: dict[BatchTask, list[str]] = {}
    for name, task in registry._tasks.items():
        if isinstance(task, BatchTask):
            names.setdefault(task, []).append(name)
    return names


def _scopes(registry: Registry, settings: WorkerSettings) -> list[tuple[Scope, int]]:
    """A queue with a concurrency of its own gets slots of its own. The others share the worker's."""
    scope = settings.scope(
        (name for name, task in registry._tasks.items() if not isinstance(task, BatchTask))
    )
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
