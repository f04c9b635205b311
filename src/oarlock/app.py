"""`App`: a `Client` and a `Registry` joined, with the hooks and workers that need both."""

import os
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from oarlock.client.client import Client
from oarlock.client.declarations import Declarations
from oarlock.client.encryption import Encryption
from oarlock.client.job import Job
from oarlock.client.job_sets import JobSets
from oarlock.client.jobs import Jobs
from oarlock.client.limits import Limits
from oarlock.client.queues import Queues
from oarlock.client.schedules import Schedules
from oarlock.client.subscriptions import Subscriptions
from oarlock.client.tenants import Tenants
from oarlock.client.workers import Workers
from oarlock.client.workflows import Workflows
from oarlock.model import checks, codec
from oarlock.model.call import Call
from oarlock.model.errors import ConfigurationError
from oarlock.model.options import Options
from oarlock.model.secrets.encryption import Keyring
from oarlock.model.signature import dump_unchecked_arguments
from oarlock.store.database.database import DatabaseSettings
from oarlock.tasks.hooks import Hooks, Subscriber
from oarlock.tasks.registry import Registry
from oarlock.tasks.task import Task
from oarlock.tasks.workflow import Workflow, WorkflowOptions
from oarlock.telemetry.events import EventKind

if TYPE_CHECKING:  # a process that only enqueues never loads the worker
    from oarlock.worker.settings import WorkerOptions
    from oarlock.worker.worker import Worker

F = TypeVar("F", bound=Callable[..., Any])


class App(Client, Registry):
    """Opens no connection until it is first used. Safe to share between threads, loops and forks."""

    def __init__(
        self,
        database: str | os.PathLike[str] | None = None,
        *,
        schema: str | None = None,
        migrate: bool = True,
        pool_size: int = 3,
        max_payload_bytes: int = codec.DEFAULT_MAX_BYTES,
        notify: bool = True,
        listen_url: str | None = None,
        encryption_keys: Sequence[str] | None = None,
        encrypt: bool = False,
        share_declarations: bool = False,
    ) -> None:
        if pool_size < 1 or max_payload_bytes < 1:
            raise ConfigurationError("pool_size and max_payload_bytes must be at least 1")
        settings = DatabaseSettings(
            schema or os.environ.get("OARLOCK_SCHEMA") or "oarlock",
            migrate,
            pool_size,
            notify,
            listen_url or os.environ.get("OARLOCK_LISTEN_URL"),
        )
        if encryption_keys is None:
            listed = os.environ.get("OARLOCK_ENCRYPTION_KEYS", "").split(",")
            encryption_keys = [key.strip() for key in listed if key.strip()]
        Client.__init__(
            self, database, settings, max_payload_bytes, Keyring(encryption_keys, by_default=encrypt)
        )
        Registry.__init__(self)
        self._shares_declarations = share_declarations
        self._binding.join(self, Hooks(self._events))
        # Keyed by each task's name, and by each of its aliases.
        self.tasks: Mapping[str, Task[..., Any, Any]] = MappingProxyType(self._tasks)
        self.declarations = Declarations(self, self._published)
        self.encryption = Encryption(self)
        self.tenants = Tenants(self)
        self.jobs = Jobs(self)
        self.job_sets = JobSets(self)
        self.queues = Queues(self)
        self.schedules = Schedules(self)
        self.limits = Limits(self)
        self.subscriptions = Subscriptions(self)
        self.workers = Workers(self)
        self.workflows = Workflows(self)

    @property
    def dependency_overrides(self) -> dict[Callable[..., Any], Callable[..., Any]]:
        """For tests: maps a function that `Depends` names to the one to call instead."""
        return self._hooks.dependency_overrides

    @dependency_overrides.setter
    def dependency_overrides(self, overrides: dict[Callable[..., Any], Callable[..., Any]]) -> None:
        self._hooks.dependency_overrides = overrides

    def on_startup(self, function: F) -> F:
        """Run a function, sync or async, in each worker process before it claims a job."""
        self._hooks.startup.append(function)
        return function

    def on_shutdown(self, function: F) -> F:
        """Run a function, sync or async, in each worker process after its last job."""
        self._hooks.shutdown.append(function)
        return function

    def middleware(self, function: F) -> F:
        """Wrap every attempt in a generator, sync or async, that takes the job and yields once."""
        self._hooks.add_middleware(function)
        return function

    def on(self, *kinds: EventKind) -> Callable[[Subscriber], Subscriber]:
        """Call a function, sync or async, with each JobEvent of these kinds, or of every kind."""
        return self._hooks.on(kinds)

    def start(
        self, flow: Workflow, *, tx: object = None, **options: Unpack[WorkflowOptions]
    ) -> Job[dict[str, Any]]:
        """Start a workflow, and enqueue its first steps. The job's result is the steps' results, by name."""
        return self._send([_workflow_call(flow, options)], tx, advance=True)[0]

    async def astart(
        self, flow: Workflow, *, tx: object = None, **options: Unpack[WorkflowOptions]
    ) -> Job[dict[str, Any]]:
        return (await self._asend([_workflow_call(flow, options)], tx, advance=True))[0]

    def worker(self, **options: Unpack["WorkerOptions"]) -> "Worker":
        """A worker in this process: `await worker.run()`, or `async with worker:` beside a server."""
        from oarlock.worker.settings import WorkerSettings
        from oarlock.worker.worker import Worker

        return Worker(self, WorkerSettings.checked(options))

    def _make_call(self, task: str, args: Mapping[str, Any], options: Options) -> Call[Any]:
        if not (declared := self._tasks.get(task)):
            return super()._make_call(task, args, options)
        signature = declared._signature
        stored = dump_unchecked_arguments(task, signature.serialize(args), self._max_payload_bytes)
        return declared.using(**options)._call_stored(stored, signature.load(stored))


def _workflow_call(flow: Workflow, options: WorkflowOptions) -> Call[dict[str, Any]]:
    if not isinstance(flow, Workflow):
        raise checks.refuse("what app.start starts", "a Workflow", flow)
    return flow.bind(**options)
