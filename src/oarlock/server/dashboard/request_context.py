"""`RequestContext`, which every page receives: the request, the viewer, the database and responses."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from oarlock.server.dashboard.form_fields import Fields
from oarlock.server.dashboard.http import Request, Response, Viewer, local_url, redirect
from oarlock.server.dashboard.site import Site
from oarlock.server.errors import HttpError
from oarlock.store.database.database import BACKGROUND_TIMEOUT
from oarlock.store.database.operation import Op, T, now

Page = TypeVar("Page", bound=Callable[..., Response])

# No dot and no double slash in the path, so that a redirect to it cannot leave the dashboard.
_LOCAL_URL = re.compile(r"/(?:\w+/)*\w*(?:\?[\w.~%&=+-]*)?", re.ASCII)


class Route(NamedTuple):
    method: str
    pattern: re.Pattern[str]
    page: Callable[..., Response]


class Routes(list[Route]):
    """The pages of one module. `ID` in a path matches a number, which is passed to the page."""

    def get(self, path: str) -> Callable[[Page], Page]:
        return self._add("GET", path)

    def post(self, path: str) -> Callable[[Page], Page]:
        return self._add("POST", path)

    def _add(self, method: str, path: str) -> Callable[[Page], Page]:
        def add(page: Page) -> Page:
            self.append(Route(method, re.compile(path.replace("ID", "([0-9]{1,18})")), page))
            return page

        return add


class RequestContext:
    def __init__(self, site: Site, request: Request, viewer: Viewer) -> None:
        self.site = site
        self.app = site.app
        self.request = request
        self.viewer = viewer
        self.query = Fields(request.query)
        self.form = Fields(request.form)

    def run(self, op: Op[T]) -> T:
        return self.app._database.run(op, timeout=BACKGROUND_TIMEOUT)

    @cached_property
    def now(self) -> float:
        return self.run(now())

    @property
    def is_operator(self) -> bool:
        return self.viewer.tenant is None

    def tenant_in(self, fields: Fields) -> str | None:
        """The tenant that a filter or a form names. A viewer who is a tenant always gets their own."""
        return self.viewer.tenant or fields.name("tenant")

    def check_owner(self, tenant: str | None, what: str) -> None:
        if self.viewer.tenant not in (None, tenant):
            raise HttpError(404, f"no such {what}")

    def check_operator(self) -> None:
        if not self.is_operator:
            raise HttpError(403, "this concerns every tenant, so it is for operators only")

    def render(self, template: str, *, status: int = 200, **values: Any) -> Response:
        return self.site.render(self.request, self.viewer, template, status, {"now": self.now} | values)

    def redirect(self, path: str, /, **parameters: object) -> Response:
        return redirect(self.request.url(path, **parameters))

    def redirect_with_notice(
        self, message: str, path: str | None = None, /, **parameters: object
    ) -> Response:
        """Redirect to `path`, by default the form's own page, and show `message` there."""
        target = local_url(path, **parameters) if path else safe_local_url(self.form.text("back"))
        response = redirect(self.request.base + target)
        self.site.set_notice(self.request, self.viewer, response, message)
        return response


def safe_local_url(target: str) -> str:
    return target if _LOCAL_URL.fullmatch(target) else "/"
