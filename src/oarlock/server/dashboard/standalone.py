"""The dashboard of `oarlock serve`, where people log in with one of the server's credentials."""

import time

from oarlock.server.api.quotas import check_waiting, quota_of
from oarlock.server.api.service import Service
from oarlock.server.auth import Principal, bearer_token, require_local
from oarlock.server.dashboard.handler import Handler
from oarlock.server.dashboard.http import Request, Response, Viewer, local_url, redirect
from oarlock.server.dashboard.request_context import safe_local_url
from oarlock.server.dashboard.signed_tokens import set_cookie
from oarlock.server.errors import HttpError
from oarlock.server.settings import by_tenant
from oarlock.store.jobs import remote_leases

SESSION_COOKIE = "oarlock_session"
SESSION_SECONDS = 12 * 3600


class StandaloneHandler(Handler):
    def __init__(self, service: Service) -> None:
        super().__init__(service.app)
        self._service = service
        self.queue_stats = service.queue_stats
        self._anyone = _viewer(service.credentials.anyone)
        self.has_login = self._anyone is None
        self.job_defaults = {"queue": service.settings.default_queue, "retention": service.settings.retention}

    def read_secret(self) -> str:
        """The signing secret includes the credentials, so that changing one ends every session."""
        settings = self._service.settings
        return ascii(
            [super().read_secret(), sorted(settings.api_keys), settings.jwt_secret, settings.admin_token]
        )

    def check_quota(self, tenant: str | None, jobs: int) -> None:
        if tenant and (most := quota_of(by_tenant(self._service.settings.max_waiting_jobs), tenant)):
            waiting = self.app._database.run(remote_leases.count_waiting(tenant, most))
            check_waiting(waiting, jobs, most)

    def authorize_and_dispatch(self, request: Request, viewer: Viewer | None) -> Response:
        if self._service.settings.dev:
            require_local(request.headers.get("host"), request.client)
        if request.path == "/login" and self.has_login:
            return self._sign_in(request) if request.method == "POST" else self._login_page(request, 200)
        if (token := bearer_token(request.headers)) is None:
            if (viewer := self._anyone or self._in_session(request)) is None:
                return self.require_login(request)
        elif (viewer := _viewer(self._service.credentials.identify(token))) is None:
            raise HttpError(401, "the token is unknown, has expired, or is only for workers")
        try:
            # A bearer token needs no CSRF check, as no browser sends one by itself.
            if request.method == "POST" and token is None:
                self.signer.check_form(request, viewer)
            if (request.method, request.path) == ("POST", "/logout"):
                response = redirect(request.url("/login"))
                set_cookie(request, response, SESSION_COOKIE, "", 0)
                return response
            self._service.request_rates.spend(viewer.tenant or "")
            return self.dispatch(request, viewer)
        except Exception as error:
            return self.error_page(request, viewer, error)

    def require_login(self, request: Request) -> Response:
        wanted = local_url(request.path, **request.query) if request.method == "GET" else "/"
        return redirect(request.url("/login", next=None if wanted == "/" else wanted))

    def _in_session(self, request: Request) -> Viewer | None:
        claims = self.signer.read_signed_cookie(request, SESSION_COOKIE)
        return Viewer(**claims["viewer"]) if claims else None

    def _login_page(self, request: Request, status: int, error: str | None = None) -> Response:
        return self.render(request, None, "login.html", status, {"error": error})

    def _sign_in(self, request: Request) -> Response:
        self.signer.check_form(request, None)
        principal = self._service.credentials.identify(request.form.get("token", "").strip())
        if principal is None:
            return self._login_page(request, 403, "That token is unknown or has expired.")
        if (viewer := _viewer(principal)) is None:
            return self._login_page(
                request, 403, "That is the worker token. Use the admin token or an API key."
            )
        response = redirect(request.base + safe_local_url(request.query.get("next", "/")))
        max_age = int(min(SESSION_SECONDS, principal.expires_at - time.time()))
        self.signer.set_signed_cookie(request, response, SESSION_COOKIE, {"viewer": vars(viewer)}, max_age)
        return response


def _viewer(principal: Principal | None) -> Viewer | None:
    if principal is None or not principal.reads:
        return None
    name = "admin" if principal.admin else principal.view or "developer"
    return Viewer(name, tenant=principal.view, read_only=not principal.writes)
