"""What Oarlock does as Django starts."""

from importlib import import_module
from typing import Any

from django.apps import AppConfig
from django.core import checks
from django.db.backends.base.base import NO_DB_ALIAS
from django.db.backends.signals import connection_created
from django.db.models.signals import post_migrate
from django.utils.module_loading import module_has_submodule

from oarlock.contrib.django import app
from oarlock.contrib.django.checks import check_database


class OarlockConfig(AppConfig):  # type: ignore[misc]
    name = "oarlock.contrib.django"
    label = "oarlock"

    def ready(self) -> None:
        checks.register(check_database)
        connection_created.connect(_close_before_database_changes)
        post_migrate.connect(_migrate_without_migrations, sender=self)
        installed = self.apps.get_app_configs()
        names = [f"{each.name}.tasks" for each in installed if module_has_submodule(each.module, "tasks")]
        self.task_modules = [import_module(name) for name in [*names, *app._configuration.task_modules]]


def _close_before_database_changes(connection: Any, **_: Any) -> None:
    """Django uses NO_DB_ALIAS to copy or drop a database, which PostgreSQL refuses while we are connected."""
    if connection.alias == NO_DB_ALIAS:
        app.close()


def _migrate_without_migrations(sender: Any, using: str, **_: Any) -> None:
    """Test runners can be told to skip migrations and make tables from models, of which Oarlock has none."""
    from django.db.migrations.loader import MigrationLoader

    if using == app._alias and MigrationLoader.migrations_module(sender.label)[0] is None:
        app.migrate()
