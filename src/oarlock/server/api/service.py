"""What the routes of one server share: the database, credentials, quotas and background threads."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any

from oarlock.app import App
from oarlock.background import start_loop
from oarlock.client import enqueue
from oarlock.client.job import Job
from oarlock.model.call import Call
from oarlock.model.errors import DatabaseUnavailable, JobNotFound
from oarlock.server.api.batching import Batcher
from oarlock.server.api.change_poller import ChangePoller
from oarlock.server.api.dispatch import Deadlines, Dispatcher
from oarlock.server.api.ids import LeaseTokens
from oarlock.server.api.quotas import RequestRates, WaitingJobs
from oarlock.server.api.reporting import Receipt, Report, apply_reports, until_unlocked
from oarlock.server.auth import Credentials
from oarlock.server.errors import HttpError
from oarlock.server.settings import ServerSettings, by_tenant
from oarlock.store.database.database import BACKGROUND_TIMEOUT
from oarlock.store.database.operation import Op, T
from oarlock.store.jobs import remote_leases
from oarlock.store.jobs.remote_leases import QueuePolicy
from oarlock.store.reports import job_reads, workflow_reads
from oarlock.store.reports.queue_stats import QueueStats
from oarlock.store.workflows import job_sets
from oarlock.telemetry import tracing
from oarlock.telemetry.meter import Meter
from oarlock.telemetry.prometheus import Exporter
from oarlock.telemetry.recording import Recorder
from oarlock.worker.heartbeat import Heartbeat
from oarlock.worker.maintenance_loop import MaintenanceLoop
from oarlock.worker.settings import DEFAULT_LEASE

# How long a request waits for the database in all, its turn for a connection included.
REQUEST_TIMEOUT = 1.5 * BACKGROUND_TIMEOUT
# How long the queues' stored defaults are cached.
POLICY_CACHE_SECONDS = 0.25
STOP_TIMEOUT = 2.0
LONG_WAIT = 10.0
TICK = 0.5


class Service:
    def __init__(self, app: App, settings: ServerSettings) -> None:
        self.app = app
        self.settings = settings
        self.credentials = Credentials(settings)
        self.database = database = app._database
        self.request_rates = RequestRates(by_tenant(settings.max_request_rate))
        self.waiting_jobs = WaitingJobs(
            by_tenant(settings.max_waiting_jobs), lambda *which: self.run(remote_leases.count_waiting(*which))
        )
        self.deadlines = Deadlines(database)
        self.dispatcher = Dispatcher(database, self.deadlines)
        self.job_changes = ChangePoller(lambda ids: self.run(job_reads.versions(ids)))
        self.workflow_changes = ChangePoller(lambda ids: self.run(workflow_reads.versions(ids)))
        self.queue_stats = QueueStats(database)
        self.exporter = Exporter(database)
        self.stopping = False
        self._recorder = Recorder(database, app._hooks.events)
        self._loops: list[Dispatcher | Heartbeat | MaintenanceLoop | Meter] = []
        self._threads: list[threading.Thread] = []
        self._executor = ThreadPoolExecutor(database.settings.pool_size, thread_name_prefix="oarlock-server")
        self._enqueues = Batcher(self._enqueue_now)
        self._reports = Batcher(self._apply_many)
        self._policy_reads = Batcher(self._read_policies)
        self._policies: tuple[float, dict[str, QueuePolicy]] = 0.0, {}
        self._token_reads = Batcher(self._read_tokens)
        self._tokens: LeaseTokens | None = None
        self._long_waits: set[asyncio.Future[Any]] = set()

    def start(self) -> None:
        if not self._threads and not self.stopping:
            self._loops = [
                self.dispatcher,
                Heartbeat(self.database, DEFAULT_LEASE),
                MaintenanceLoop(self.database),
                self._recorder.meter,
            ]
            self._threads = [start_loop(type(loop).__name__.lower(), loop.run) for loop in self._loops]

    async def stop(self) -> None:
        """End long polls, event streams and the background threads. Other requests are still answered."""
        self.stopping = True
        for future in self._long_waits:
            future.cancel()
        for loop in self._loops:
            loop.stop()
        deadline = time.monotonic() + STOP_TIMEOUT
        for thread in self._threads:
            await asyncio.to_thread(thread.join, max(0.0, deadline - time.monotonic()))

    async def hold(self, future: asyncio.Future[Any], timeout: float | None) -> None:
        """Wait for `future`, the timeout or the server's stop. Then cancel `future`."""
        self._long_waits.add(future)
        if timeout is not None and timeout >= LONG_WAIT:
            # Round up to a multiple of `TICK`, so that one wake-up of the process ends many long waits.
            timeout += -(time.monotonic() + timeout) % TICK
        try:
            await asyncio.wait([future], timeout=0 if self.stopping else timeout)
        finally:
            self._long_waits.remove(future)
            if not future.cancel() and not future.cancelled():
                future.exception()  # or asyncio logs it as never retrieved

    async def call(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Run a blocking call of the library."""
        running = asyncio.get_running_loop().run_in_executor(
            self._executor, partial(function, *args, **kwargs)
        )
        try:
            async with asyncio.timeout(REQUEST_TIMEOUT):
                return await running
        except TimeoutError:
            raise DatabaseUnavailable(
                f"{self.database.label} did not answer in {REQUEST_TIMEOUT:g} s"
            ) from None

    async def run(self, op: Op[T]) -> T:
        return await self.call(self.database.run, op, timeout=BACKGROUND_TIMEOUT)

    async def tokens(self) -> LeaseTokens:
        return self._tokens or await self._token_reads.submit(None)

    async def policies(self) -> dict[str, QueuePolicy]:
        valid_until, policies = self._policies
        return policies if time.monotonic() < valid_until else await self._policy_reads.submit(None)

    async def enqueue(self, tenant: str, calls: list[Call[Any]]) -> list[Job[Any]]:
        # The trace is attached now, because `_enqueues` sends its batch outside this request's context.
        calls = tracing.continuing(calls, tracing.current())
        spec = calls[0]._spec
        for set_id in enqueue.job_sets_of([calls]):
            with suppress(JobNotFound):  # which the enqueue reports
                if tenant and await self.run(job_sets.tenant_of(set_id)) != tenant:
                    raise HttpError(403, "this job set belongs to another tenant")
        async with self.reserve_quota(tenant, len(calls), spec.idempotency_key):
            # A keyed job may wait for an open transaction, so it is not batched with other requests' jobs.
            if len(calls) == 1 and spec.key is None and spec.idempotency_key is None and not spec.parent_id:
                return [await self._enqueues.submit(calls[0])]
            return await self._enqueue_now(calls)

    @asynccontextmanager
    async def reserve_quota(self, tenant: str, jobs: int, idempotency_key: str | None) -> AsyncIterator[None]:
        """A repeated `idempotency_key` adds no job, so it is let through even if the quota is full."""
        async with AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(self.waiting_jobs.reserve(tenant, jobs))
            except HttpError:
                if idempotency_key is None or not await self.run(
                    remote_leases.is_repeat(tenant, idempotency_key)
                ):
                    raise
            yield

    async def report(self, reports: list[Report]) -> list[Receipt]:
        return await until_unlocked(self._apply_many if len(reports) > 1 else self._apply_one, reports)

    async def _enqueue_now(self, calls: list[Call[Any]]) -> list[Job[Any]]:
        jobs = await self.call(self.app.enqueue_many, calls)
        self.dispatcher.wake()
        return jobs

    async def _apply_one(self, reports: list[Report]) -> list[Receipt]:
        return [await self._reports.submit(reports[0])]

    async def _apply_many(self, reports: list[Report]) -> list[Receipt]:
        return await self.call(apply_reports, self.database, reports, self._recorder)

    async def _read_tokens(self, requests: list[None]) -> list[LeaseTokens]:
        self._tokens = self._tokens or LeaseTokens(await self.run(remote_leases.secret("lease tokens")))
        return [self._tokens] * len(requests)

    async def _read_policies(self, requests: list[None]) -> list[dict[str, QueuePolicy]]:
        self._policies = (
            time.monotonic() + POLICY_CACHE_SECONDS,
            await self.run(remote_leases.queue_policies()),
        )
        return [self._policies[1]] * len(requests)
