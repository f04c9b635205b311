"""`Worker`: runs the hooks, opens a lease and runs a `RunLoop` under it, again if the lease is lost."""

import asyncio
import os
import socket
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Protocol, Self

from oarlock.background import in_thread, log_retried_error, start_loop
from oarlock.model.claims import Outcome
from oarlock.model.errors import DatabaseUnavailable
from oarlock.store.database.database import BACKGROUND_TIMEOUT
from oarlock.store.flow import declarations
from oarlock.store.jobs import leases
from oarlock.store.reports import secret_arguments
from oarlock.tasks.registry import Registry
from oarlock.telemetry import logs
from oarlock.telemetry.recording import Recorder
from oarlock.worker.heartbeat import Heartbeat, Lease, shared_deadline
from oarlock.worker.lifespan import lifespan
from oarlock.worker.processes import subprocesses
from oarlock.worker.processes.isolation import Isolation
from oarlock.worker.run_loop import FLUSH_SECONDS, RunLoop, SupervisorLink
from oarlock.worker.scheduler import Scheduler
from oarlock.worker.settings import WorkerSettings


class LeaseRenewer(Protocol):
    """Renews a worker's lease: the supervisor process, or a `Heartbeat` thread in the worker's own."""

    supervisor: SupervisorLink | None

    def start_renewing(self, lease: int, valid_until: float) -> Lease: ...

    async def give_up(self, lease: int, unsaved: Sequence[Outcome], *, drained: bool) -> None: ...


class Worker:
    """Made by `app.worker(...)`. A thread renews its lease, so no task may hold the GIL for long."""

    def __init__(self, app: Registry, settings: WorkerSettings, target: str | None = None) -> None:
        self._registry = app
        self._settings = settings
        self._target = target
        self._run_loop: RunLoop | None = None
        self._grace: float | None = None
        self._working = asyncio.Event()

    async def run(self) -> None:
        """Work until `stop` is called or, with `drain`, nothing is left. Cancelling it stops it too."""
        work = asyncio.create_task(self._run_with_own_heartbeat())
        try:
            await asyncio.shield(work)
        except asyncio.CancelledError:
            self.stop()
            try:
                await asyncio.shield(work)
            except asyncio.CancelledError:
                self.stop(grace=0)
                await work
            raise

    def stop(self, grace: float | None = None) -> None:
        """Stop claiming, wait for running jobs, and hand back the rest. Safe from any thread."""
        self._grace = self._settings.grace if grace is None else grace
        if self._run_loop:
            self._run_loop.stop(self._grace)

    async def __aenter__(self) -> Self:
        self._running = asyncio.create_task(self.run())
        working = asyncio.create_task(self._working.wait())
        try:
            await asyncio.wait([self._running, working], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            await self.__aexit__()
            raise
        finally:
            working.cancel()
        if self._running.done():
            self._running.result()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.stop()
        await self._running

    async def _run_with_own_heartbeat(self) -> None:
        await in_thread(self._registry._client._database.ensure_schema)
        with _own_heartbeat(self._registry, self._settings) as renewer:
            await self._work(renewer)

    async def _work(self, renewer: LeaseRenewer) -> None:
        registry = self._registry
        subprocesses.track()
        logs.keep_enabled()
        async with (
            lifespan(registry._hooks),
            Isolation(self._target, self._settings) as isolation,
            _recording(registry) as recorder,
        ):
            while lease := await self._open_lease(renewer):
                run_loop = self._run_loop = RunLoop(
                    registry, self._settings, lease, isolation, renewer.supervisor, recorder
                )
                if self._grace is not None:
                    run_loop.stop(self._grace)
                self._working.set()
                unsaved = await run_loop.run()
                await renewer.give_up(lease.id, unsaved, drained=run_loop.drained)
                if run_loop.fatal_error:
                    raise run_loop.fatal_error
                if run_loop.drained or renewer.supervisor:  # a supervisor starts a new process instead
                    break

    async def _open_lease(self, renewer: LeaseRenewer) -> Lease | None:
        settings, database = self._settings, self._registry._client._database
        queues = None if settings.queues is None else sorted(settings.queues)
        signatures = {name: task._signature.digest for name, task in self._registry._tasks.items()}
        about = leases.About(
            *(socket.gethostname(), os.getpid(), queues, sorted(signatures), settings.concurrency),
            signatures,
            database.dialect.keyring.ids,
        )
        scheduler = Scheduler.of_worker(self._registry, settings)

        secrets = {name: task._signature.secret for name, task in self._registry._tasks.items()}

        def start() -> tuple[int, float]:
            scheduler.prepare()
            database.run(secret_arguments.declare(secrets), timeout=BACKGROUND_TIMEOUT)
            if self._registry._shares_declarations:
                database.run(declarations.publish(self._registry._published()), timeout=BACKGROUND_TIMEOUT)
            valid_until = time.monotonic() + settings.lease
            lease = database.run(
                leases.open_lease("worker", settings.lease, about), timeout=BACKGROUND_TIMEOUT
            )
            return lease, valid_until

        while self._grace is None:
            opening = in_thread(start)
            while not opening.done() and self._grace is None:
                await asyncio.wait([opening], timeout=0.1)
            if opening.cancel():
                break
            try:
                return renewer.start_renewing(*opening.result())
            except DatabaseUnavailable as error:
                log_retried_error("starting", error)
                await asyncio.sleep(0.5)
        return None


@asynccontextmanager
async def _recording(registry: Registry) -> AsyncIterator[Recorder]:
    recorder = Recorder(registry._client._database, registry._hooks.events)
    metering = start_loop("meter", recorder.meter.run)
    try:
        yield recorder
    finally:
        recorder.meter.stop()
        await in_thread(lambda: metering.join(FLUSH_SECONDS))


class _ThreadRenewer:
    supervisor: SupervisorLink | None = None

    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat

    def start_renewing(self, lease: int, valid_until: float) -> Lease:
        renewed = Lease(lease, shared_deadline())
        renewed.valid_until[0] = valid_until
        self._heartbeat.start_renewing(renewed)
        return renewed

    async def give_up(self, lease: int, unsaved: Sequence[Outcome], *, drained: bool) -> None:
        self._heartbeat.give_up(lease, unsaved)
        await in_thread(lambda: self._heartbeat.wait_until_closed(FLUSH_SECONDS))


@contextmanager
def _own_heartbeat(registry: Registry, settings: WorkerSettings) -> Iterator[LeaseRenewer]:
    database = registry._client._database
    heartbeat = Heartbeat(database, settings.lease)

    def run() -> None:
        with database.pool.one_fewer():  # the heartbeat's connection counts against the pool's size
            heartbeat.run()

    start_loop("heartbeat", run)
    try:
        yield _ThreadRenewer(heartbeat)
    finally:
        heartbeat.stop()
