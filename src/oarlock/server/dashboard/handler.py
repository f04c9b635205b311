"""The path of every dashboard request: origin check, login, CSRF check, routing and security headers."""

from abc import ABC, abstractmethod

from oarlock.server.dashboard.http import Request, Response, Viewer, redirect
from oarlock.server.dashboard.pages import ROUTES
from oarlock.server.dashboard.request_context import RequestContext
from oarlock.server.dashboard.site import ASSETS, Site, asset_response
from oarlock.server.errors import HttpError

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Handler(Site, ABC):
    """Its methods block. A subclass decides how people log in."""

    @abstractmethod
    def require_login(self, request: Request) -> Response:
        """The response to someone who is not logged in."""

    def handle(self, request: Request, viewer: Viewer | None = None) -> Response:
        try:
            if not request.path:
                response = redirect(request.url("/", **request.query))
            elif request.path in ASSETS:
                response = asset_response(request.path)
            else:
                _check_origin(request)
                response = self.authorize_and_dispatch(request, viewer)
        except Exception as error:
            response = self.error_page(request, viewer, error)
        response.headers = HEADERS | response.headers
        return response

    def authorize_and_dispatch(self, request: Request, viewer: Viewer | None) -> Response:
        if viewer is None:
            return self.require_login(request)
        if request.method == "POST":
            self.signer.check_form(request, viewer)
        return self.dispatch(request, viewer)

    def dispatch(self, request: Request, viewer: Viewer) -> Response:
        method = "GET" if request.method == "HEAD" else request.method
        for route in ROUTES:
            if route.method == method and (match := route.pattern.fullmatch(request.path)):
                if method == "POST" and viewer.read_only:
                    raise HttpError(403, "your access is read-only")
                return route.page(RequestContext(self, request, viewer), *map(int, match.groups()))
        raise HttpError(404, "no such page")


def _check_origin(request: Request) -> None:
    if request.method == "POST" and request.headers.get("sec-fetch-site") in ("cross-site", "same-site"):
        raise HttpError(403, "the form was sent from another site")
