"""`Server`: the ASGI application that joins the HTTP API and the dashboard."""

import re
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any, Self, Unpack, cast
from urllib.parse import quote

from litestar import Litestar, Router
from litestar.config.cors import CORSConfig
from litestar.datastructures import State
from litestar.di import Provide
from litestar.exceptions import HTTPException

from oarlock.app import App
from oarlock.server import errors
from oarlock.server.api.openapi import describe_errors, openapi_config
from oarlock.server.api.paging import read_paging
from oarlock.server.api.requests import ApiRequest
from oarlock.server.api.routes import (
    cron,
    dead_letters,
    flow_control,
    health,
    job_sets,
    jobs,
    leases,
    streams,
    system,
    workflows,
)
from oarlock.server.api.service import Service
from oarlock.server.dashboard.asgi import AsgiAdapter
from oarlock.server.dashboard.standalone import StandaloneHandler
from oarlock.server.settings import ServerOptions, ServerSettings

_API = [
    jobs.router,
    streams.router,
    streams.watch_router,
    job_sets.router,
    leases.router,
    dead_letters.router,
    cron.router,
    workflows.router,
    flow_control.router,
    flow_control.admin_router,
    system.router,
]
# The paths that the dashboard handles: /ui and below, and the root, which redirects there.
_IN_DASHBOARD = re.compile(r"/?|/ui(/.*)?", re.DOTALL)
_QUEUE_IN_PATH = re.compile(r"(.*?/api/v1/queues/)(.+)(/(?:lease|pause|resume))", re.DOTALL)


class Server:
    """The HTTP API and the dashboard of an app's database, as an ASGI application.

    Its background threads start with its lifespan or `async with`, or else with its first request.
    """

    def __init__(self, app: App, **options: Unpack[ServerOptions]) -> None:
        self._service = Service(app, ServerSettings(**options))
        self._litestar = _build_litestar(self._service)
        self._dashboard = (
            AsgiAdapter(StandaloneHandler(self._service)) if self._service.settings.dashboard else None
        )
        describe_errors(self._litestar.openapi_schema)

    async def __aenter__(self) -> Self:
        self._service.start()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._service.stop()

    async def __call__(
        self,
        scope: MutableMapping[str, Any],
        receive: Callable[[], Awaitable[Any]],
        send: Callable[[Any], Awaitable[None]],
    ) -> None:
        scope = dict(scope)  # Litestar changes the scope, which may belong to a host application
        if scope["type"] != "lifespan":
            self._service.start()
            if prefix := self._service.settings.root_path.rstrip("/"):  # the proxy has removed this prefix
                scope["root_path"], scope["path"] = (
                    prefix + scope.get("root_path", ""),
                    prefix + scope["path"],
                )
            root = scope.get("root_path", "").rstrip("/")
            page = scope["type"] == "http" and _IN_DASHBOARD.fullmatch(scope["path"].removeprefix(root))
            if page and self._dashboard:
                await self._dashboard.handle(scope, receive, send, f"{root}/ui", page[1] or "")
                return
            if scope.get("method") == "HEAD" and scope["path"].endswith(("/health", "/ready")):
                scope["method"] = "GET"  # as some probes ask; the ASGI server drops the body
            # ASGI decodes the path, so a slash in a queue's name is encoded again, or routing would split it.
            if "/queues/" in scope["path"] and (match := _QUEUE_IN_PATH.fullmatch(scope["path"])):
                scope["path"] = match[1] + quote(match[2], safe="") + match[3]
        await self._litestar(cast(Any, scope), receive, send)


def _build_litestar(service: Service) -> Litestar:
    settings = service.settings
    api = Router(
        "/api/v1",
        route_handlers=_API,
        security=[{"bearer": []}],
        dependencies={"paging": Provide(read_paging)},
    )
    cors = CORSConfig(allow_origins=list(settings.cors_origins), expose_headers=["Retry-After"])
    return Litestar(
        [api, health.router],
        request_class=ApiRequest,
        request_max_body_size=settings.max_body_bytes,
        exception_handlers={Exception: errors.respond, HTTPException: errors.respond},
        state=State({"service": service}, deep_copy=False),
        cors_config=cors if settings.cors_origins else None,
        openapi_config=openapi_config(),
        logging_config=None,
        debug=False,
        on_startup=[service.start],
        on_shutdown=[service.stop],
    )
