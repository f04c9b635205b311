"""What every request goes through: who it is from, whether they may, and how the answer is dressed."""

import hashlib
import logging
import threading
import time
from collections.abc import Callable, Hashable
from functools import cache, cached_property, partial
from importlib.resources import files
from typing import Any, cast

import jinja2

from oarlock.app import App
from oarlock.server.api.problems import Refusal, as_refusal
from oarlock.server.dashboard import wording
from oarlock.server.dashboard.pages import ROUTES
from oarlock.server.dashboard.request_context import Visit
from oarlock.server.dashboard.signed_tokens import Seals, set_cookie
from oarlock.server.dashboard.web import Request, Response, Viewer, local_url, redirect
from oarlock.store.database.database import BACKGROUND_TIMEOUT
from oarlock.store.database.operation import T
from oarlock.store.jobs import remote_leases
from oarlock.store.reports.queue_stats import QueueStats
from oarlock.telemetry.logs import printable

log = logging.getLogger("oarlock")

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
ASSETS = {
    "/static/dashboard.css": "text/css; charset=utf-8",
    "/static/dashboard.js": "text/javascript; charset=utf-8",
    "/static/icon.svg": "image/svg+xml",
}
NOTICE_COOKIE = "oarlock_notice"
NOTICE_LIFE = 60


class Site:
    """Its methods block. A subclass says how people get in."""

    # Whether people sign in here, and so can sign out here.
    has_login = False

    def __init__(self, app: App) -> None:
        self.app = app
        self.seals = Seals(self.read_secret)
        # For jobs of tasks that the app does not declare.
        self.job_defaults: dict[str, Any] = {}
        self._remembered: dict[Hashable, tuple[float, Any]] = {}
        self._remembering = threading.Lock()

    @cached_property
    def census(self) -> QueueStats:
        return QueueStats(self.app._database)

    def read_secret(self) -> str:
        return self.app._database.run(remote_leases.secret("dashboard"), timeout=BACKGROUND_TIMEOUT)

    def turn_away(self, request: Request) -> Response:
        raise NotImplementedError

    def check_room(self, tenant: str | None, jobs: int) -> None:
        """Refuse new jobs that would put a tenant over a quota."""

    def answer(self, request: Request, viewer: Viewer | None = None) -> Response:
        try:
            if not request.path:
                response = redirect(request.url("/", **request.query))
            elif request.path in ASSETS:
                response = _asset(request.path)
            else:
                _check_origin(request)
                response = self.admit(request, viewer)
        except Exception as error:
            response = self.apologise(request, viewer, error)
        response.headers = HEADERS | response.headers
        return response

    def admit(self, request: Request, viewer: Viewer | None) -> Response:
        if viewer is None:
            return self.turn_away(request)
        if request.method == "POST":
            self.seals.check_form(request, viewer)
        return self.dispatch(request, viewer)

    def dispatch(self, request: Request, viewer: Viewer) -> Response:
        method = "GET" if request.method == "HEAD" else request.method
        for route in ROUTES:
            if route.method == method and (match := route.pattern.fullmatch(request.path)):
                if method == "POST" and viewer.read_only:
                    raise Refusal(403, "your access is read-only")
                return route.page(Visit(self, request, viewer), *map(int, match.groups()))
        raise Refusal(404, "no such page")

    def apologise(self, request: Request, viewer: Viewer | None, error: Exception) -> Response:
        refusal = as_refusal(error, request.method, request.mount + request.path)
        values = {"status": refusal.status, "message": printable(str(refusal)), "notice": None}
        # With no form and no notice it needs no database, which may be what is wrong.
        response = self._page(request, viewer, "problem.html", Response(refusal.status), values)
        response.headers |= refusal.headers
        return response

    def render(
        self, request: Request, viewer: Viewer | None, template: str, status: int, values: dict[str, Any]
    ) -> Response:
        response, notice = Response(status), None
        # A page that refreshes itself in another tab must not use the notice up.
        if "oarlock-refresh" not in request.headers and (notice := self.seals.unseal(request, NOTICE_COOKIE)):
            set_cookie(request, response, NOTICE_COOKIE, "", 0)
        shared = {
            "csrf": self.seals.form_token(request, response, viewer),
            "notice": notice and notice["text"],
            "query": request.query,
            "form": request.form,
            "here": local_url(request.path, **request.query),
        }
        return self._page(request, viewer, template, response, shared | values)

    def announce(self, request: Request, viewer: Viewer, response: Response, message: str) -> None:
        log.info("Dashboard, by %s: %s", printable(str(viewer.name)), printable(message))
        self.seals.seal(request, response, NOTICE_COOKIE, {"text": wording.clip(message, 200)}, NOTICE_LIFE)
        with self._remembering:
            self._remembered.clear()

    def remember(self, key: Hashable, seconds: float, read: Callable[[], T]) -> T:
        """However many people watch, the database is asked once in a while."""
        with self._remembering:
            moment = time.monotonic()
            self._remembered = {key: kept for key, kept in self._remembered.items() if kept[0] > moment}
            if key not in self._remembered:
                self._remembered[key] = moment + seconds, read()
            return cast(T, self._remembered[key][1])

    def _page(
        self,
        request: Request,
        viewer: Viewer | None,
        template: str,
        response: Response,
        values: dict[str, Any],
    ) -> Response:
        page = _templates().get_template(template)
        text = page.render(
            values,
            url=request.url,
            asset=partial(_asset_url, request),
            viewer=viewer,
            may_change=viewer is not None and not viewer.read_only,
            is_operator=viewer is not None and viewer.tenant is None,
            has_login=self.has_login,
        )
        response.body = text.encode(errors="replace")
        response.headers["Content-Type"] = "text/html; charset=utf-8"
        return response


def _check_origin(request: Request) -> None:
    if request.method == "POST" and request.headers.get("sec-fetch-site") in ("cross-site", "same-site"):
        raise Refusal(403, "the form was sent from another site")


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("oarlock.server.dashboard"),
        autoescape=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= wording.FILTERS
    return environment


@cache
def _read_asset(path: str) -> tuple[bytes, str]:
    content = files("oarlock.server.dashboard").joinpath(path[1:]).read_bytes()
    return content, hashlib.sha256(content).hexdigest()[:12]


def _asset(path: str) -> Response:
    headers = {"Content-Type": ASSETS[path], "Cache-Control": "max-age=31536000, immutable"}
    return Response(200, _read_asset(path)[0], headers)


def _asset_url(request: Request, name: str) -> str:
    return request.url(f"/static/{name}", v=_read_asset(f"/static/{name}")[1])
