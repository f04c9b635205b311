"""The dashboard of `oarlock serve`, where people log in with one of the server's credentials."""

import secrets
import time

from oarlock.server.api.quotas import check_waiting, quota_of
from oarlock.server.api.service import Service
from oarlock.server.auth import Principal, bearer_token, require_local
from oarlock.server.dashboard.handler import Handler
from oarlock.server.dashboard.http import Request, Response, Viewer, redirect, safe_local_url
from oarlock.server.dashboard.signed_tokens import set_cookie
from oarlock.server.errors import HttpError
from oarlock.server.settings import by_tenant
from oarlock.store.access import spent_tokens
from oarlock.store.database.database import BACKGROUND_TIMEOUT
from oarlock.store.database.operation import Op, T
from oarlock.store.jobs import remote_leases

SESSION_COOKIE = "oarlock_session"
SESSION_SECONDS = 12 * 3600


class StandaloneHandler(Handler):
    def __init__(self, service: Service) -> None:
        super().__init__(service.app)
        self._service = service
        self.queue_stats = service.queue_stats
        self._anyone = service.credentials.anyone and _viewer(service.credentials.anyone)
        self.has_login = self._anyone is None
        self.job_defaults = {"queue": service.settings.default_queue, "retention": service.settings.retention}
        self.schedule_intervals = by_tenant(service.settings.min_schedule_interval)

    def read_secret(self) -> str:
        """The signing secret includes the credentials, so that changing one ends every session."""
        settings = self._service.settings
        tokens = [sorted(settings.api_keys), settings.jwt_secret, settings.admin_token]
        return ascii([super().read_secret(), *tokens, settings.read_only_token, settings.jwt_audience])

    def check_quota(self, tenant: str | None, jobs: int) -> None:
        if tenant and (most := quota_of(by_tenant(self._service.settings.max_waiting_jobs), tenant)):
            waiting = self._run(remote_leases.count_waiting(tenant, most))
            check_waiting(waiting, jobs, most)

    def authorize_and_dispatch(self, request: Request, viewer: Viewer | None) -> Response:
        if self._service.settings.dev:
            require_local(request.headers.get("host"), request.client)
        if request.path == "/login" and self.has_login:
            return self._sign_in(request) if request.method == "POST" else self._login_page(request, 200)
        token, session = bearer_token(request.headers), None
        if token is not None:
            viewer = _viewer(self._service.credentials.identify(token))
        elif self._anyone:
            viewer = self._anyone
        elif claims := self.signer.read_signed_cookie(request, SESSION_COOKIE):
            viewer, session = Viewer(**claims["viewer"]), str(claims["session"])
        else:
            return self.require_login(request)
        try:
            if session and self._run(spent_tokens.outcome_of(session)) is not None:
                return self.require_login(request)
            # A bearer token needs no CSRF check, as no browser sends one by itself.
            if request.method == "POST" and token is None:
                self.signer.check_form(request, viewer)
            if (request.method, request.path) == ("POST", "/logout"):
                return self._sign_out(request, session)
            self._service.request_rates.spend(viewer.tenant or "")
            return self.dispatch(request, viewer)
        except Exception as error:
            return self.error_page(request, viewer, error)

    def login_url(self, request: Request, wanted: str) -> str:
        return request.url("/login", next=None if wanted == "/" else wanted)

    def _run(self, op: Op[T]) -> T:
        return self.app._database.run(op, timeout=BACKGROUND_TIMEOUT)

    def _login_page(self, request: Request, status: int, error: str | None = None) -> Response:
        return self.render(request, None, "login.html", status, {"error": error})

    def _sign_in(self, request: Request) -> Response:
        self.signer.check_form(request, None)
        try:
            principal = self._service.credentials.identify(request.form.get("token", ""))
            viewer = _viewer(principal)
        except HttpError as error:
            return self._login_page(request, 403, str(error))
        # End any earlier session, or a copy of its cookie would stay valid after signing out.
        if replaced := self.signer.read_signed_cookie(request, SESSION_COOKIE):
            self._end_session(replaced["session"])
        response = redirect(request.base + safe_local_url(request.query.get("next", "/")))
        max_age = int(min(SESSION_SECONDS, principal.expires_at - time.time()))
        claims = {"viewer": vars(viewer), "session": secrets.token_urlsafe(18)}
        self.signer.set_signed_cookie(request, response, SESSION_COOKIE, claims, max_age)
        return response

    def _sign_out(self, request: Request, session: str | None) -> Response:
        if session:
            self._end_session(session)
        response = redirect(request.url("/login"))
        set_cookie(request, response, SESSION_COOKIE, "", 0)
        return response

    def _end_session(self, session: str) -> None:
        # The row must outlast the cookie, which expires by the server's clock and not the database's.
        self._run(spent_tokens.spend(session, 2 * SESSION_SECONDS))


def _viewer(principal: Principal) -> Viewer:
    if not principal.reads:
        raise HttpError(401, "that is the worker token: use the admin token or an API key")
    return Viewer(principal.name, tenant=principal.view, read_only=not principal.writes)
