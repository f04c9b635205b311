"""Adapts ASGI requests to the dashboard's `Handler`, which runs on threads."""

import asyncio
from collections.abc import Awaitable, Callable, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from oarlock.server.dashboard.handler import Handler
from oarlock.server.dashboard.http import MAX_FORM_BYTES, Request, Viewer

Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Any]]
Send = Callable[[Any], Awaitable[None]]


class AsgiAdapter:
    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        # Few threads, so that pages cannot use up the app's connections. Separate pools, so that a long bulk
        # change blocks no page.
        self._readers = ThreadPoolExecutor(2, thread_name_prefix="oarlock-dashboard")
        self._writers = ThreadPoolExecutor(2, thread_name_prefix="oarlock-dashboard")

    async def handle(
        self, scope: Scope, receive: Receive, send: Send, mount: str, path: str, viewer: Viewer | None = None
    ) -> None:
        body = bytearray()
        while len(body) <= MAX_FORM_BYTES:
            message = await receive()
            if message["type"] == "http.disconnect":
                return
            body += message.get("body", b"")
            if not message.get("more_body"):
                break
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        # HTTP/2 sends each cookie in a header of its own.
        headers["cookie"] = b"; ".join(v for name, v in scope["headers"] if name == b"cookie").decode(
            "latin-1"
        )
        request = Request(
            method=scope["method"],
            mount=mount,
            path=path,
            query_string=scope["query_string"].decode(errors="replace"),
            headers=headers,
            body=bytes(body),
            scheme=scope.get("scheme", "http"),
            client=scope["client"][0] if scope.get("client") else None,
        )
        threads = self._writers if request.method == "POST" else self._readers
        response = await asyncio.get_running_loop().run_in_executor(
            threads, self._handler.handle, request, viewer
        )
        lines = [*response.headers.items(), ("Content-Length", str(len(response.body)))]
        lines += [("Set-Cookie", cookie) for cookie in response.cookies]
        encoded = [(name.lower().encode(), value.encode()) for name, value in lines]
        await send({"type": "http.response.start", "status": response.status, "headers": encoded})
        await send({"type": "http.response.body", "body": b"" if request.method == "HEAD" else response.body})
