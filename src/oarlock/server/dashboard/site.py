"""What the pages of one dashboard share: rendering, notices, static files and a short-lived cache."""

import hashlib
import secrets
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import cache, cached_property, partial
from importlib.resources import files
from typing import Any, cast

from oarlock.app import App
from oarlock.model.errors import OarlockError
from oarlock.server.dashboard.http import Request, Response, Viewer, local_url, quoted, safe_local_url
from oarlock.server.dashboard.signed_tokens import TokenSigner, set_cookie
from oarlock.server.errors import HttpError, as_http_error
from oarlock.server.templating import templates
from oarlock.store.database.database import BACKGROUND_TIMEOUT
from oarlock.store.database.operation import T
from oarlock.store.jobs import remote_leases
from oarlock.store.reports.queue_stats import CHEAP_SECONDS, MAX_REST, REST_FACTOR, QueueStats
from oarlock.telemetry.logs import printable

ASSETS = {
    "/static/dashboard.css": "text/css; charset=utf-8",
    "/static/dashboard.js": "text/javascript; charset=utf-8",
    "/static/icon.svg": "image/svg+xml",
}
NOTICE_COOKIE = "oarlock_notice"
NOTICE_SECONDS = 60
# A cookie holds 4 KiB, and JSON and base64 make a text up to four times as long.
MAX_NOTICE_BYTES = 900


class Site:
    """Imports no page, so that pages can import it. The subclass `Handler` adds login and routing."""

    # Whether people sign in here, and so can sign out here.
    has_login = False

    def __init__(self, app: App) -> None:
        self.app = app
        self.signer = TokenSigner(self.read_secret)
        # Options for enqueued jobs whose task the app does not declare.
        self.job_defaults: dict[str, Any] = {}
        # The shortest interval that each tenant may give a schedule.
        self.schedule_intervals: Mapping[str, int] = {}
        self._cache: dict[Hashable, tuple[float, Any]] = {}
        self._cache_lock = threading.Lock()

    @cached_property
    def queue_stats(self) -> QueueStats:
        return QueueStats(self.app._database)

    def read_secret(self) -> str:
        return self.app._database.run(remote_leases.secret("dashboard"), timeout=BACKGROUND_TIMEOUT)

    def check_quota(self, tenant: str | None, jobs: int) -> None:
        """Refuse new jobs that would put a tenant over a quota. Only `StandaloneHandler` has quotas."""

    def error_page(
        self, request: Request, viewer: Viewer | None, error: Exception, login_url: str | None = None
    ) -> Response:
        """Works while the database is down. A refused form is offered again, with the same CSRF token."""
        http_error = as_http_error(error, request.method, request.mount + request.path)
        response, typed, hidden = Response(http_error.status), {}, {}
        with suppress(HttpError):  # the form is too large
            if request.method == "POST" and request.path != "/login":
                typed = request.typed
                hidden = {name: value for name, value in request.form.items() if name not in typed}
                if http_error.status == 409:  # a new `form_id` lets the viewer resend after the warning
                    hidden["form_id"] = secrets.token_urlsafe(12)
        values = {
            "status": http_error.status,
            "message": printable(str(http_error)),
            "notice": None,
            "typed": typed,
            "hidden": hidden,
            "action": request.here if typed else None,
            "back": safe_local_url(hidden.get("back", "/")),
            "login_url": login_url,
        }
        if viewer and (self.signer.has_secret or http_error.status < 500):
            with suppress(OarlockError):
                values["csrf"] = self.signer.form_token(request, response, viewer)
        response = self._page(request, viewer, "problem.html", response, values)
        response.headers |= http_error.headers
        return response

    def render(
        self, request: Request, viewer: Viewer | None, template: str, status: int, values: dict[str, Any]
    ) -> Response:
        response, notice = Response(status), None
        # An automatic refresh in another tab must not consume the notice.
        if "oarlock-refresh" not in request.headers and (
            notice := self.signer.read_signed_cookie(request, NOTICE_COOKIE)
        ):
            set_cookie(request, response, NOTICE_COOKIE, "", 0)
        shared = {
            "csrf": self.signer.form_token(request, response, viewer),
            "form_id": secrets.token_urlsafe(12),
            "notice": notice,
            "query": request.query,
            "here": request.here,
        }
        return self._page(request, viewer, template, response, shared | values)

    def set_notice(self, request: Request, response: Response, message: str, tone: str) -> None:
        text = printable(message).strip().encode()[:MAX_NOTICE_BYTES].decode(errors="ignore")
        claims = {"text": text, "tone": tone}
        self.signer.set_signed_cookie(request, response, NOTICE_COOKIE, claims, NOTICE_SECONDS)
        with self._cache_lock:
            self._cache.clear()

    def cached(self, key: Hashable, seconds: float | None, read: Callable[[], T]) -> T:
        """`read()`, at most once in `seconds`, so that the cost does not grow with the number of viewers.

        If `seconds` is None, the result is kept for a time in proportion to how long `read` took.
        """
        with self._cache_lock:
            moment = time.monotonic()
            self._cache = {key: kept for key, kept in self._cache.items() if kept[0] > moment}
            if key not in self._cache:
                value, cost = read(), time.monotonic() - moment
                if seconds is None:
                    seconds = 0 if cost < CHEAP_SECONDS else min(cost * REST_FACTOR, MAX_REST)
                self._cache[key] = moment + seconds, value
            return cast(T, self._cache[key][1])

    def _page(
        self,
        request: Request,
        viewer: Viewer | None,
        template: str,
        response: Response,
        values: dict[str, Any],
    ) -> Response:
        page = templates().get_template(template)
        text = page.render(
            values,
            url=request.url,
            quoted=quoted,
            local_url=local_url,
            asset=partial(_asset_url, request),
            viewer=viewer,
            may_change=viewer is not None and not viewer.read_only,
            is_operator=viewer is not None and viewer.tenant is None,
            has_login=self.has_login,
        )
        response.body = text.encode(errors="replace")
        response.headers["Content-Type"] = "text/html; charset=utf-8"
        return response


@cache
def _read_asset(path: str) -> tuple[bytes, str]:
    content = files("oarlock.server.dashboard").joinpath(path[1:]).read_bytes()
    return content, hashlib.sha256(content).hexdigest()[:12]


def asset_response(path: str) -> Response:
    headers = {"Content-Type": ASSETS[path], "Cache-Control": "max-age=31536000, immutable"}
    return Response(200, _read_asset(path)[0], headers)


def _asset_url(request: Request, name: str) -> str:
    return request.url(f"/static/{name}", v=_read_asset(f"/static/{name}")[1])
