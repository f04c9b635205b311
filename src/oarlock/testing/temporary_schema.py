"""Pointing an App at a temporary schema for the length of one test."""

import asyncio
import os
import secrets
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from oarlock.app import App
from oarlock.model.errors import DatabaseUnavailable
from oarlock.store.database.operation import column, rows
from oarlock.store.location import configured_url
from oarlock.testing import connections

_DROP_TIMEOUT = 3.0


@contextmanager
def temporary_schema(app: App, database: object, loop: asyncio.AbstractEventLoop | None) -> Iterator[None]:
    """The schema gets a random name, so no real job is seen or dropped even in a real database."""
    schema = f"oarlock_sandbox_{secrets.token_hex(4)}"
    with ExitStack() as stack:
        if database is None and (in_test_database := getattr(app, "_in_test_database", None)):
            stack.enter_context(in_test_database(schema))  # a DjangoApp uses Django's test database
        elif not isinstance(database, str | os.PathLike | None):
            # The test's rollback removes the schema.
            stack.enter_context(_pointed_at(app, connections.url_of(database), schema))
            connections.borrow(app, database, loop)
        else:
            folder = stack.enter_context(TemporaryDirectory(prefix="oarlock-"))
            stack.enter_context(_pointed_at(app, configured_url(database or Path(folder, "jobs.db")), schema))
            app.migrate()
            stack.callback(_drop_schema, app)
        yield


@contextmanager
def _pointed_at(app: App, url: str, schema: str) -> Iterator[None]:
    before = app._url, app._opened, app._settings
    App._point_at(app, url, schema)  # DjangoApp's override refuses any other database
    app._settings = app._settings._replace(listen_url=None)
    try:
        yield
    finally:
        app.close()
        app._url, app._opened, app._settings = before


def _drop_schema(app: App) -> None:
    database = app._database
    try:
        for statement in database.run(column("removal_script")):
            database.run(rows(statement), timeout=_DROP_TIMEOUT)
    except DatabaseUnavailable as error:
        warnings.warn(
            f"{database.settings.schema} was not dropped; is a transaction still open? {error}", stacklevel=1
        )
