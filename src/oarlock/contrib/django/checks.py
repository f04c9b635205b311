"""What `manage.py check` says about Oarlock's database."""

from typing import Any

from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import connections

from oarlock.contrib.django import app
from oarlock.model.errors import ConfigurationError


def check_database(**_: Any) -> list[Any]:
    try:
        in_memory = app._current_handles().in_memory
    except (ImproperlyConfigured, ConfigurationError) as error:
        return [checks.Error(str(error), id="oarlock.E001")]
    connection = connections[app._alias]
    mode = connection.settings_dict["OPTIONS"].get("transaction_mode") or "DEFERRED"
    if connection.vendor == "sqlite" and not in_memory and mode.upper() == "DEFERRED":
        return [
            checks.Warning(
                'An atomic block that reads and then writes fails with "database is locked" '
                "whenever a worker has written in between.",
                hint=f'Set DATABASES["{app._alias}"]["OPTIONS"]["transaction_mode"] to "IMMEDIATE".',
                id="oarlock.W001",
            )
        ]
    return []
