"""The dashboard inside another application, behind that application's login."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any
from urllib.parse import urlencode

from oarlock.app import App
from oarlock.model.errors import ConfigurationError
from oarlock.server.dashboard.asgi import AsgiAdapter, Receive, Scope, Send
from oarlock.server.dashboard.handler import Handler
from oarlock.server.dashboard.http import Request, Viewer
from oarlock.server.errors import HttpError
from oarlock.server.settings import ServerSettings, by_tenant

Authorize = Callable[[Any], Viewer | Awaitable[Viewer | None] | None]


class Dashboard:
    """An ASGI application to mount, and URL patterns for Django.

    `authorize`, sync or async, is given each request's ASGI scope, or under Django its HttpRequest. It
    returns a Viewer, or None for somebody who may not come in and is sent to `login_url`.
    """

    def __init__(
        self,
        app: App,
        *,
        authorize: Authorize,
        login_url: str | None = None,
        min_schedule_interval: int | Mapping[str, int] | None = None,
    ) -> None:
        if not callable(authorize):
            raise ConfigurationError("authorize must be a function that returns a Viewer or None")
        self._authorize = authorize
        self._handler = _MountedHandler(app, login_url)
        settings = ServerSettings(min_schedule_interval=min_schedule_interval)  # validates the value
        self._handler.schedule_intervals = by_tenant(settings.min_schedule_interval)
        self._asgi = AsgiAdapter(self._handler)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            viewer = await self._identify(scope, asyncio.to_thread)
            mount = scope.get("root_path", "").rstrip("/")
            await self._asgi.handle(scope, receive, send, mount, scope["path"].removeprefix(mount), viewer)

    @property
    def django_urls(self) -> tuple[list[Any], str, str]:
        """For `path("jobs/", dashboard.django_urls)`. The first page's name is `oarlock:dashboard`."""
        from oarlock.server.dashboard.django_views import patterns

        return patterns(self._handler, self._identify), "oarlock", "oarlock"

    async def _identify(self, request: object, in_thread: Callable[..., Awaitable[Any]]) -> Viewer | None:
        viewer = await in_thread(self._authorize, request)
        if inspect.isawaitable(viewer):
            viewer = await viewer
        # Any other value, such as a user object or a bool, might have been meant to deny access.
        if not isinstance(viewer, Viewer | None):
            raise ConfigurationError(f"authorize must return a Viewer or None, not {type(viewer).__name__}")
        return viewer


class _MountedHandler(Handler):
    def __init__(self, app: App, login_url: str | None) -> None:
        super().__init__(app)
        self._login_url = login_url

    def login_url(self, request: Request, wanted: str) -> str:
        if self._login_url is None:
            raise HttpError(403, "you may not see this dashboard")
        login_url = str(self._login_url)  # Django's may be lazy
        return login_url + ("&" if "?" in login_url else "?") + urlencode({"next": request.base + wanted})
