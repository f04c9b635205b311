"""Adapts Django's requests to the dashboard's `Handler`, so that Django's sessions and login apply."""

from collections.abc import Awaitable, Callable
from importlib import import_module
from typing import Any

from asgiref.sync import async_to_sync, sync_to_async

from oarlock.server.dashboard.handler import Handler
from oarlock.server.dashboard.http import Request, Viewer

# Django has no type annotations.
conf, http, urls, transaction = (
    import_module(f"django.{name}") for name in ("conf", "http", "urls", "db.transaction")
)


def patterns(handler: Handler, identify: Callable[..., Awaitable[Viewer | None]]) -> list[Any]:
    def view(received: Any, path: str = "") -> Any:
        request = Request(
            method=received.method,
            mount=received.path.removesuffix(f"/{path}"),
            path=f"/{path}",
            query_string=received.META.get("QUERY_STRING", ""),
            headers={name.lower(): value for name, value in received.headers.items()},
            body=received.body,
            scheme=received.scheme,
            client=received.META.get("REMOTE_ADDR"),
        )
        viewer = async_to_sync(identify)(received, lambda function, *args: sync_to_async(function)(*args))
        response = handler.handle(request, viewer)
        sent = http.HttpResponse(response.body, status=response.status, headers=response.headers)
        for cookie in response.cookies:
            sent.cookies.load(cookie)
        return sent

    vars(view)["csrf_exempt"] = True  # the handler has its own CSRF check
    # on SQLite, ATOMIC_REQUESTS would lock Oarlock's own connections out
    for alias in conf.settings.DATABASES:
        transaction.non_atomic_requests(using=alias)(view)
    return [urls.path("", view, name="dashboard"), urls.path("<path:path>", view)]
