"""The HTTP API. Needs the `server` extra."""

from importlib.util import find_spec

from oarlock.errors import ConfigurationError

if not all(map(find_spec, ["litestar", "uvicorn", "jwt"])):
    raise ConfigurationError("the server needs Oarlock's 'server' extra: pip install 'oarlock[server]'")

from oarlock.server.assembly import Server

__all__ = ["Server"]
