"""The OARLOCK setting, and the URL of a database in DATABASES."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import msgspec
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured

from oarlock.model import codec
from oarlock.store.location import configured_url


class Configuration(msgspec.Struct, rename="upper", forbid_unknown_fields=True):
    database: str = "default"
    task_modules: Sequence[str] = ()
    schema: str | None = None
    pool_size: int = 3
    max_payload_bytes: int = codec.DEFAULT_MAX_BYTES
    notify: bool = True
    listen_url: str | None = None


def read_configuration() -> Configuration:
    try:
        return msgspec.convert(getattr(settings, "OARLOCK", {}), Configuration)
    except msgspec.ValidationError as error:
        raise ImproperlyConfigured(f"the OARLOCK setting is wrong: {error}") from None


def url_of(connection: Any) -> str:
    if connection.vendor == "sqlite":
        name = str(connection.settings_dict["NAME"])
        return configured_url(Path(unquote(urlsplit(name).path) if name.startswith("file:") else name))
    if connection.vendor == "postgresql":
        return _conninfo(connection)
    raise ImproperlyConfigured(
        f"Oarlock needs SQLite or PostgreSQL, but the database {connection.alias!r} is "
        f'{connection.display_name}: name another in OARLOCK["DATABASE"]'
    )


def is_in_memory(connection: Any) -> bool:
    return bool(connection.vendor == "sqlite" and connection.is_in_memory_db())


def _conninfo(connection: Any) -> str:
    try:
        from psycopg import conninfo, pq
    except ImportError:
        raise ImproperlyConfigured("PostgreSQL needs psycopg 3: pip install 'oarlock[postgres]'") from None
    # The rest of what Django passes, such as its cursor class, is for its own connections.
    known = {option.keyword.decode() for option in pq.Conninfo.get_defaults()}
    parameters = {name: value for name, value in connection.get_connection_params().items() if name in known}
    if role := connection.settings_dict["OPTIONS"].get("assume_role"):
        escaped = role.replace("\\", "\\\\").replace(" ", "\\ ")
        parameters["options"] = f"{parameters.get('options', '')} -c role={escaped}"
    return conninfo.make_conninfo(**parameters)
