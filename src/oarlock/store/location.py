"""Which database a connection string means."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from oarlock.model.errors import ConfigurationError
from oarlock.store.database.database import Database, DatabaseSettings

DEFAULT_URL = "sqlite:///oarlock.db"

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9]*)(?:\+\w+)?://")


def configured_url(url: str | os.PathLike[str] | None) -> str:
    if isinstance(url, os.PathLike):
        return "sqlite:///" + os.fspath(url).replace("%", "%25").replace("?", "%3F")
    return url or os.environ.get("OARLOCK_DATABASE_URL") or os.environ.get("DATABASE_URL") or DEFAULT_URL


def open_database(url: str, settings: DatabaseSettings, directory: Path) -> Database:
    """A handle that has not connected yet. A relative SQLite path starts from `directory`."""
    url = url.strip()
    if not re.fullmatch(r"[a-z_][a-z0-9_]{0,39}", settings.schema):
        raise ConfigurationError("the schema name must be 1 to 40 lower-case letters, digits or underscores")
    match = _SCHEME.match(url)
    scheme, rest = (match[1].lower(), url[match.end() :]) if match else (None, url)
    if scheme in ("sqlite", "sqlite3"):
        from oarlock.store.sqlite.database import SQLite

        return SQLite(directory / _sqlite_path(rest), settings)
    if scheme in ("postgres", "postgresql", "postgis"):
        return _open_postgres(f"postgresql://{rest}", settings)
    if scheme is None and re.match(r"[a-z_]+\s*=", url):
        return _open_postgres(url, settings)
    # The text is not repeated, as it may hold a password.
    found = f"the scheme {scheme}:// is not supported" if scheme else "it has no scheme"
    raise ConfigurationError(f"bad database URL: {found}; use sqlite:///path.db or postgresql://host/name")


def _sqlite_path(rest: str) -> Path:
    path, _, options = rest.partition("?")
    if path in ("", "/", ":memory:", "/:memory:") or "mode=memory" in options:
        raise ConfigurationError(
            "bad database URL: an in-memory SQLite database cannot keep jobs; name a file"
        )
    if not path.startswith("/"):
        raise ConfigurationError("bad database URL: write sqlite:///relative.db or sqlite:////absolute.db")
    return Path(unquote(path[1:])).expanduser()


def _open_postgres(conninfo: str, settings: DatabaseSettings) -> Database:
    try:
        from oarlock.store.postgres.database import Postgres
    except ImportError as error:
        raise ConfigurationError(f"PostgreSQL needs Oarlock's 'postgres' extra: {error}") from None
    return Postgres(conninfo, settings)
