"""Oarlock's migrations as operations of Django's."""

from typing import Any

from django.db.migrations.operations.base import Operation

from oarlock.contrib.django import app


class MigrateTo(Operation):  # type: ignore[misc]
    """Ignores routers, as the OARLOCK setting names the database.

    Whatever `version` is, applying it migrates to the newest schema, because a project's data migration
    that depends on version 1 enqueues with the installed code. Reversing version 1 drops every table and
    job. Reversing a later version changes nothing.
    """

    reduces_to_sql = False

    def __init__(self, version: int) -> None:
        self.version = version

    def describe(self) -> str:
        return f"Bring Oarlock's tables to version {self.version}"

    def state_forwards(self, *_: Any) -> None:
        pass

    def database_forwards(self, label: str, editor: Any, *_: Any) -> None:
        if editor.connection.alias == app._alias:
            app._current_handles().borrowed.migrate()

    def database_backwards(self, label: str, editor: Any, *_: Any) -> None:
        if editor.connection.alias == app._alias and self.version == 1:
            app._current_handles().borrowed.undo_migrations()
