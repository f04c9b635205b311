"""A worker inside a process: its hooks, its lease, and one shift after another."""

import asyncio
import os
import socket
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import TYPE_CHECKING, Protocol, Self

from oarlock.model.claims import Outcome
from oarlock.model.errors import DatabaseUnavailable
from oarlock.store.database.database import BACKGROUND_TIMEOUT
from oarlock.store.jobs import leases, secret_arguments
from oarlock.tasks.hooks import hooked
from oarlock.telemetry.recording import Recorder
from oarlock.worker.heartbeat import Keeper, Kept
from oarlock.worker.isolation import Isolation
from oarlock.worker.run_loop import FLUSH, Overseer, Shift
from oarlock.worker.scheduler import Scheduler
from oarlock.worker.settings import WorkerSettings
from oarlock.worker.threads import complain, in_thread, start_thread

if TYPE_CHECKING:
    from oarlock.app import App


class Custodian(Protocol):
    """Whoever renews a worker's lease: a supervisor, or a thread beside it."""

    supervisor: Overseer | None

    def keep(self, lease: int, valid_until: float) -> Kept: ...

    async def give_up(self, lease: int, unsaved: Sequence[Outcome], *, drained: bool) -> None: ...


class Worker:
    """Made by `app.worker(...)`. A thread renews its lease, so no task may hold the GIL for long."""

    def __init__(self, app: "App", settings: WorkerSettings, target: str | None = None) -> None:
        self._app = app
        self._settings = settings
        self._target = target
        self._shift: Shift | None = None
        self._grace: float | None = None
        self._working = asyncio.Event()

    async def run(self) -> None:
        """Work until `stop` is called or, with `drain`, nothing is left. Cancelling it stops it too."""
        work = asyncio.create_task(self._run_with_own_keeper())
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
        if self._shift:
            self._shift.stop(self._grace)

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

    async def _run_with_own_keeper(self) -> None:
        await in_thread(self._app._database.ensure_schema)
        with _own_keeper(self._app, self._settings) as custodian:
            await self._work(custodian)

    async def _work(self, custodian: Custodian) -> None:
        app = self._app
        async with hooked(app._hooks), Isolation(app, self._target) as isolation, _recording(app) as recorder:
            while lease := await self._open_lease(custodian):
                shift = self._shift = Shift(
                    app, self._settings, lease, isolation, custodian.supervisor, recorder
                )
                if self._grace is not None:
                    shift.stop(self._grace)
                self._working.set()
                unsaved = await shift.run()
                await custodian.give_up(lease.id, unsaved, drained=shift.drained)
                if shift.drained or custodian.supervisor:  # which gives a new lease a new process
                    break

    async def _open_lease(self, custodian: Custodian) -> Kept | None:
        settings, database = self._settings, self._app._database
        queues = None if settings.queues is None else sorted(settings.queues)
        about = leases.About(
            socket.gethostname(), os.getpid(), queues, sorted(self._app.tasks), settings.concurrency
        )
        scheduler = Scheduler.of_worker(self._app, settings)

        secrets = {name: task._signature.secret for name, task in self._app.tasks.items()}

        def start() -> tuple[int, float]:
            scheduler.prepare()
            database.run(secret_arguments.declare(secrets), timeout=BACKGROUND_TIMEOUT)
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
                return custodian.keep(*opening.result())
            except DatabaseUnavailable as error:
                complain("starting", error)
                await asyncio.sleep(0.5)
        return None


@asynccontextmanager
async def _recording(app: "App") -> AsyncIterator[Recorder]:
    recorder = Recorder(app._database, app._hooks.events)
    metering = in_thread(recorder.meter.run)
    try:
        yield recorder
    finally:
        recorder.meter.stop()
        await asyncio.wait([metering], timeout=FLUSH)


class _ThreadCustodian:
    supervisor: Overseer | None = None

    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper

    def keep(self, lease: int, valid_until: float) -> Kept:
        kept = Kept(lease, memoryview(bytearray(8)).cast("d"))
        kept.valid_until[0] = valid_until
        self._keeper.keep(kept)
        return kept

    async def give_up(self, lease: int, unsaved: Sequence[Outcome], *, drained: bool) -> None:
        self._keeper.give_up(lease, unsaved)
        with suppress(TimeoutError):
            async with asyncio.timeout(FLUSH):
                while not self._keeper.has_closed_all:
                    await asyncio.sleep(0.005)


@contextmanager
def _own_keeper(app: "App", settings: WorkerSettings) -> Iterator[Custodian]:
    database = app._database
    keeper = Keeper(database, settings.lease)

    def run() -> None:
        with database.pool.one_fewer():  # the keeper's connection counts against the pool's size
            keeper.run()

    start_thread("keeper", run)
    try:
        yield _ThreadCustodian(keeper)
    finally:
        keeper.stop()
