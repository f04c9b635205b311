"""What a page is given: who asked for what, the database, and ways to answer."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from oarlock.server.api.problems import Refusal
from oarlock.server.dashboard.fields import Fields
from oarlock.server.dashboard.web import Request, Response, Viewer, local_url, redirect
from oarlock.store.database.database import BACKGROUND_TIMEOUT
from oarlock.store.database.operation import Op, T, now

if TYPE_CHECKING:
    from oarlock.server.dashboard.site import Site

Page = TypeVar("Page", bound=Callable[..., Response])

# With no dot or second slash in its path, it cannot lead out of the dashboard.
_WITHIN = re.compile(r"/(?:\w+/)*\w*(?:\?[\w.~%&=+-]*)?", re.ASCII)


class Route(NamedTuple):
    method: str
    pattern: re.Pattern[str]
    page: Callable[..., Response]


class Routes(list[Route]):
    """`ID` in a path is a number, which is passed to the page."""

    def get(self, path: str) -> Callable[[Page], Page]:
        return self._add("GET", path)

    def post(self, path: str) -> Callable[[Page], Page]:
        return self._add("POST", path)

    def _add(self, method: str, path: str) -> Callable[[Page], Page]:
        def add(page: Page) -> Page:
            self.append(Route(method, re.compile(path.replace("ID", "([0-9]{1,18})")), page))
            return page

        return add


class Visit:
    def __init__(self, site: "Site", request: Request, viewer: Viewer) -> None:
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
        """The tenant that a filter or a form is about. A tenant has no choice."""
        return self.viewer.tenant or fields.name("tenant")

    def check_owner(self, tenant: str | None, what: str) -> None:
        if self.viewer.tenant not in (None, tenant):
            raise Refusal(404, f"no such {what}")

    def check_operator(self) -> None:
        if not self.is_operator:
            raise Refusal(403, "this concerns every tenant, so it is for operators only")

    def show(self, template: str, *, status: int = 200, **values: Any) -> Response:
        return self.site.render(self.request, self.viewer, template, status, {"now": self.now} | values)

    def go(self, path: str, /, **parameters: object) -> Response:
        return redirect(self.request.url(path, **parameters))

    def done(self, message: str, path: str | None = None, /, **parameters: object) -> Response:
        """Go to a page, by default the one that the form was on, and say there what was done."""
        target = local_url(path, **parameters) if path else within(self.form.text("back"))
        response = redirect(self.request.base + target)
        self.site.announce(self.request, self.viewer, response, message)
        return response


def within(target: str) -> str:
    return target if _WITHIN.fullmatch(target) else "/"
