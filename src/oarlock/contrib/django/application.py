"""The App of a Django project: it lives in one of DATABASES, and joins that database's transactions."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, cast

from asgiref.sync import sync_to_async
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import connections, transaction
from django.utils.connection import ConnectionProxy

from oarlock.app import App
from oarlock.contrib.django.configuration import is_in_memory, read_configuration, url_of
from oarlock.contrib.django.connections import JobConnections
from oarlock.model.attempt import running_job
from oarlock.model.errors import ConfigurationError
from oarlock.store.borrowed import BorrowedDatabase
from oarlock.store.database.database import Database, DatabaseSettings
from oarlock.tasks.batch import BatchTask
from oarlock.tasks.task import Task

F = TypeVar("F", bound=Callable[..., Any])

_producing = ContextVar("oarlock_producing", default=False)


def _on_djangos_connection(method: F) -> F:
    """Have `_database` give Django's connection during the method, even inside a running job."""

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        token = _producing.set(True)
        try:
            return method(*args, **kwargs)
        finally:
            _producing.reset(token)

    @functools.wraps(method)
    async def acall(*args: Any, **kwargs: Any) -> Any:
        token = _producing.set(True)
        try:
            return await method(*args, **kwargs)
        finally:
            _producing.reset(token)

    return cast(F, acall if inspect.iscoroutinefunction(method) else call)


class _Handles(NamedTuple):
    # The database's NAME when these were made. The test runner changes it.
    name: object
    # The database through Oarlock's own connections, and through Django's.
    own: Database
    borrowed: BorrowedDatabase
    in_memory: bool


class DjangoApp(App):
    def __init__(self) -> None:
        self._configuration = configured = read_configuration()
        super().__init__(
            schema=configured.schema,
            migrate=False,
            pool_size=configured.pool_size,
            max_payload_bytes=configured.max_payload_bytes,
            notify=configured.notify,
            listen_url=configured.listen_url,
        )
        self._alias = configured.database
        # The NAME and the settings as Django starts, before a test runner or a Sandbox changes them.
        self._real_name = settings.DATABASES.get(self._alias, {}).get("NAME", "")
        self._real_settings = self._settings
        self._handles: _Handles | None = None
        self._sandboxed: BorrowedDatabase | None = None
        self._job_connections = JobConnections()
        self.on_startup(self._job_connections.start_worker)
        self._hooks.middleware.append(self._job_connections.around_job)

    _send = _on_djangos_connection(App._send)
    _asend = _on_djangos_connection(App._asend)
    signal = _on_djangos_connection(App.signal)
    asignal = _on_djangos_connection(App.asignal)
    publish = _on_djangos_connection(App.publish)
    apublish = _on_djangos_connection(App.apublish)
    _job_on_djangos_connection = _on_djangos_connection(App.job)

    def migrate(self) -> list[int]:
        if self._url is not None:
            return super().migrate()
        with transaction.atomic(using=self._alias):
            return (self._sandboxed or self._current_handles().borrowed).migrate()

    async def amigrate(self) -> list[int]:
        return await sync_to_async(self.migrate)()

    def close(self) -> None:
        super().close()
        if self._handles:
            self._handles.own.close()

    @property
    def _database(self) -> Database:
        if self._url is not None:
            return super()._database
        if self._sandboxed:
            return self._sandboxed
        handles = self._current_handles()
        if _producing.get() or handles.in_memory:
            return handles.borrowed
        # A running job's steps and progress must outlast a rollback of its own work.
        joins = running_job.get() is None and connections[self._alias].in_atomic_block
        return handles.borrowed if joins else handles.own

    def _point_at(self, url: str, schema: str | None = None) -> None:
        """Refuse any other database, where an enqueue would survive the rollback of an atomic block."""
        own = self._current_handles().own
        requested = self._open(url, own.settings._replace(schema=schema or own.settings.schema))
        # URLs are not compared, because a database backend may generate a password for each process.
        if (requested.label, requested.settings.schema) != (own.label, own.settings.schema):
            raise ConfigurationError(
                f"this project's jobs are in DATABASES[{self._alias!r}], which is {own.label}, and cannot "
                f"join its transactions from {requested.label}: leave out --database. "
                'To listen to the server itself, past a pooler, set OARLOCK["LISTEN_URL"]'
            )

    def _register(self, task: Task[..., Any, Any], aliases: Sequence[str]) -> Task[..., Any, Any]:
        if isinstance(task, BatchTask):  # its function runs outside the middleware of its jobs
            task._batch_function = self._job_connections.around_function(task._batch_function)
        elif not task._is_async:
            task._signature.call_by_name = self._job_connections.around_hidden_coroutine(
                task._signature.call_by_name
            )
        return super()._register(task, aliases)

    def _current_handles(self) -> _Handles:
        if self._alias not in connections:
            raise ImproperlyConfigured(f'OARLOCK["DATABASE"] is {self._alias!r}, which is not in DATABASES')
        name, handles = connections.settings[self._alias]["NAME"], self._handles
        if handles is None or handles.name != name:
            with self._opening:
                if (handles := self._handles) is None or handles.name != name:
                    self.close()
                    connection = connections[self._alias]
                    wanted = self._real_settings
                    if name != self._real_name:  # LISTEN_URL leads to the real database
                        wanted = wanted._replace(listen_url=None)
                    own = self._open_alias(url_of(connection), wanted)
                    in_memory = is_in_memory(connection)
                    borrowed = BorrowedDatabase(
                        own, ConnectionProxy(connections, self._alias), reachable=not in_memory
                    )
                    handles = self._handles = _Handles(name, own, borrowed, in_memory)
        return handles

    def _open_alias(self, url: str, wanted: DatabaseSettings) -> Database:
        opened = self._open(url, wanted)
        opened.django_alias = self._alias
        return opened

    @contextmanager
    def _in_test_database(self, schema: str) -> Iterator[None]:
        """For a Sandbox: jobs use the test's connections, and so see what it has not committed."""
        handles = self._current_handles()
        connection, before = connections[self._alias], self._sandboxed
        named_for_tests = handles.name == connection.settings_dict["TEST"]["NAME"]
        if handles.name == self._real_name and not (handles.in_memory or named_for_tests):
            raise ConfigurationError(
                f"a Sandbox needs Django's test database, but {self._alias!r} is still {handles.own.label}: "
                "use a TestCase under `manage.py test`, or pytest-django's `db` fixture"
            )
        own = self._open_alias(handles.own.url, handles.own.settings._replace(schema=schema))
        with ExitStack() as stack:
            stack.enter_context(self._job_connections.sharing())
            stack.callback(setattr, self, "_sandboxed", before)
            self._sandboxed = borrowed = BorrowedDatabase(own, connection, reachable=False)
            self.migrate()
            try:
                yield
            finally:
                if not connection.needs_rollback:  # otherwise the rollback removes the schema
                    borrowed.remove()
