"""The HTTP API and the dashboard. Needs the `server` extra."""

from importlib.util import find_spec

from oarlock.model.errors import ConfigurationError

if not all(map(find_spec, ["litestar", "uvicorn", "jwt", "jinja2"])):
    raise ConfigurationError("the server needs Oarlock's 'server' extra: pip install 'oarlock[server]'")

from oarlock.server.application import Server
from oarlock.server.dashboard.http import Viewer
from oarlock.server.dashboard.mounted import Dashboard

__all__ = ["Dashboard", "Server", "Viewer"]
