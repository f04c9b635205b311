"""The dashboard of `oarlock serve`, which people enter with one of the server's credentials."""

import time

from oarlock.server.access import Principal, is_local
from oarlock.server.api.problems import Refusal
from oarlock.server.api.quotas import quota_of
from oarlock.server.api.service import Service
from oarlock.server.dashboard.request_context import within
from oarlock.server.dashboard.signed_tokens import set_cookie
from oarlock.server.dashboard.site import Site
from oarlock.server.dashboard.web import Request, Response, Viewer, local_url, redirect
from oarlock.server.settings import by_tenant
from oarlock.store.jobs import remote_leases

SESSION_COOKIE = "oarlock_session"
SESSION_LIFE = 12 * 3600


class ServedSite(Site):
    def __init__(self, service: Service) -> None:
        super().__init__(service.app)
        self._service = service
        self.census = service.census
        self._anyone = _viewer(service.credentials.anyone)
        self.has_login = self._anyone is None
        self.job_defaults = {"queue": service.settings.default_queue, "retention": service.settings.retention}

    def read_secret(self) -> str:
        """With the credentials in it, so that changing one ends the sessions it may have begun."""
        settings = self._service.settings
        return ascii(
            [super().read_secret(), sorted(settings.api_keys), settings.jwt_secret, settings.admin_token]
        )

    def check_room(self, tenant: str | None, jobs: int) -> None:
        most = quota_of(by_tenant(self._service.settings.max_waiting_jobs), tenant or "")
        if (
            tenant
            and most
            and self.app._database.run(remote_leases.count_waiting(tenant, most)) + jobs > most
        ):
            raise Refusal(429, f"{jobs} more would be over this tenant's quota of {most} waiting jobs")

    def admit(self, request: Request, viewer: Viewer | None) -> Response:
        if self._service.settings.dev and not is_local(request.headers.get("host"), request.client):
            raise Refusal(403, "in development mode the server answers only this machine, at localhost")
        if request.path == "/login" and self.has_login:
            return self._sign_in(request) if request.method == "POST" else self._ask(request, 200)
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        by_header = scheme.lower() == "bearer"
        if by_header:
            viewer = _viewer(self._service.credentials.identify(token.strip()))
        else:
            viewer = self._anyone or self._in_session(request)
        if viewer is None:
            if by_header:
                raise Refusal(401, "the token is unknown, has expired, or is only for workers")
            return self.turn_away(request)
        try:
            if request.method == "POST" and not by_header:  # no browser adds that header by itself
                self.seals.check_form(request, viewer)
            if (request.method, request.path) == ("POST", "/logout"):
                response = redirect(request.url("/login"))
                set_cookie(request, response, SESSION_COOKIE, "", 0)
                return response
            self._service.request_rates.spend(viewer.tenant or "")
            return self.dispatch(request, viewer)
        except Exception as error:
            return self.apologise(request, viewer, error)

    def turn_away(self, request: Request) -> Response:
        wanted = local_url(request.path, **request.query) if request.method == "GET" else "/"
        return redirect(request.url("/login", next=None if wanted == "/" else wanted))

    def _in_session(self, request: Request) -> Viewer | None:
        claims = self.seals.unseal(request, SESSION_COOKIE)
        return Viewer(**claims["viewer"]) if claims else None

    def _ask(self, request: Request, status: int, error: str | None = None) -> Response:
        return self.render(request, None, "login.html", status, {"error": error})

    def _sign_in(self, request: Request) -> Response:
        self.seals.check_form(request, None)
        principal = self._service.credentials.identify(request.form.get("token", "").strip())
        if principal is None:
            return self._ask(request, 403, "That token is unknown or has expired.")
        if (viewer := _viewer(principal)) is None:
            return self._ask(request, 403, "That is the worker token. Use the admin token or an API key.")
        response = redirect(request.base + within(request.query.get("next", "/")))
        life = int(min(SESSION_LIFE, principal.expires_at - time.time()))
        self.seals.seal(request, response, SESSION_COOKIE, {"viewer": vars(viewer)}, life)
        return response


def _viewer(principal: Principal | None) -> Viewer | None:
    if principal is None or not principal.reads:
        return None
    name = "admin" if principal.admin else principal.view or "developer"
    return Viewer(name, tenant=principal.view, read_only=not principal.writes)
