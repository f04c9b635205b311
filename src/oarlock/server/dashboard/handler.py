"""The path of every dashboard request: origin check, login, CSRF check, routing and security headers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

from oarlock.model.errors import OarlockError
from oarlock.server.dashboard import submissions
from oarlock.server.dashboard.http import Request, Response, Viewer, redirect, safe_local_url
from oarlock.server.dashboard.pages import ROUTES
from oarlock.server.dashboard.request_context import Refusal, RequestContext
from oarlock.server.dashboard.site import ASSETS, Site, asset_response
from oarlock.server.errors import HttpError, as_http_error

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_OTHER_SITES = ("cross-site", "same-site")


class Handler(Site, ABC):
    """Answers requests with blocking calls, so it runs on a thread. A subclass decides how people log in."""

    @abstractmethod
    def login_url(self, request: Request, wanted: str) -> str:
        """Where to send someone who is not logged in, and wants this local URL. May raise a 403."""

    def require_login(self, request: Request) -> Response:
        if request.method != "POST":
            return redirect(self.login_url(request, request.here))
        login_url = self.login_url(request, safe_local_url(request.form.get("back", "")))
        if not request.typed:
            return redirect(login_url)
        error = HttpError(403, "your session has ended, so nothing was changed")
        return self.error_page(request, None, error, login_url)

    def handle(self, request: Request, viewer: Viewer | None = None) -> Response:
        try:
            if not request.path:
                response = redirect(request.url("/", **request.query))
            elif request.method == "POST" and request.headers.get("sec-fetch-site") in _OTHER_SITES:
                error = HttpError(403, "the form was sent from another site")
                response = self.error_page(replace(request, body=b""), viewer, error)
            elif request.path in ASSETS:
                response = asset_response(request.path)
            else:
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
        page, context = _route(request), RequestContext(self, request, viewer)
        if request.method != "POST":
            return cast(Response, page(context))
        if viewer.read_only:
            raise HttpError(403, "your access is read-only")
        try:
            outcome = submissions.submit(context, partial(page, context))
        except Exception as error:
            http_error = as_http_error(error, request.method, request.mount + request.path)
            return self._form_again(Refusal(request, http_error), viewer)
        response = redirect(request.base + (outcome.target or safe_local_url(context.form.text("back"))))
        is_plain = outcome.changed and not outcome.warning
        self.set_notice(request, response, f"{outcome.message} {outcome.warning}", "" if is_plain else "warn")
        return response

    def _form_again(self, refusal: Refusal, viewer: Viewer) -> Response:
        """Show a refused form again on its page. If the page no longer has it, raise for `error_page`."""
        request, error = refusal.request, refusal.error
        if request.typed and error.status < 500:
            path, _, query = safe_local_url(request.form.get("back", request.here)).partition("?")
            back = replace(request, method="GET", path=path, query_string=query, body=b"")
            with suppress(HttpError, OarlockError):
                response: Response = _route(back)(RequestContext(self, back, viewer, refusal))
                if refusal.is_shown:
                    response.headers |= error.headers
                    return response
        raise error


def _route(request: Request) -> Callable[[RequestContext], Any]:
    method = "GET" if request.method == "HEAD" else request.method
    for route in ROUTES:
        if route.method == method and (match := route.pattern.fullmatch(request.path)):
            return partial(_call, route.page, [int(each) for each in match.groups()])
    raise HttpError(404, "no such page")


def _call(page: Callable[..., Any], ids: list[int], context: RequestContext) -> Any:
    return page(context, *ids)
