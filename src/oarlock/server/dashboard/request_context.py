"""`RequestContext`, which every page receives: the request, the viewer, the database and responses."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from oarlock.model.records import PauseInfo
from oarlock.server.changes import OnJob
from oarlock.server.dashboard.form_fields import Fields
from oarlock.server.dashboard.http import Request, Response, Viewer, redirect
from oarlock.server.dashboard.site import Site
from oarlock.server.errors import HttpError
from oarlock.store.database.database import BACKGROUND_TIMEOUT
from oarlock.store.database.operation import Op, T, now
from oarlock.store.flow import pauses


class Outcome(NamedTuple):
    """What a form did. `message` is shown on the page `target`, or by default on the form's own page."""

    message: str
    target: str | None = None
    # Something that the viewer may not have expected.
    warning: str = ""
    changed: bool = True
    on_job: OnJob | None = None


def unchanged(message: str, target: str | None = None) -> Outcome:
    return Outcome(message, target, changed=False)


@dataclass
class Refusal:
    """A form that was refused, and is to be shown again with what was typed."""

    request: Request
    error: HttpError
    is_shown: bool = False

    def take(self, path: str, name: str | None) -> bool:
        """Whether the form with this action and hidden `name` is the refused one. Each form asks."""
        is_this = path == self.request.here and name in (None, self.request.form.get("name"))
        self.is_shown |= is_this
        return is_this


Page = TypeVar("Page", bound=Callable[..., Response])
Change = TypeVar("Change", bound=Callable[..., Outcome])


class Route(NamedTuple):
    method: str
    pattern: re.Pattern[str]
    # A `Page` for GET, and a `Change` for POST.
    page: Callable[..., Any]


class Routes(list[Route]):
    """The pages of one module. `ID` in a path matches a number, which is passed to the page."""

    def get(self, path: str) -> Callable[[Page], Page]:
        return self._add("GET", path)

    def post(self, path: str) -> Callable[[Change], Change]:
        return self._add("POST", path)

    def _add(self, method: str, path: str) -> Callable[[Any], Any]:
        def add(page: Any) -> Any:
            self.append(Route(method, re.compile(path.replace("ID", "([0-9]{1,18})")), page))
            return page

        return add


class RequestContext:
    def __init__(self, site: Site, request: Request, viewer: Viewer, refusal: Refusal | None = None) -> None:
        self._refusal = refusal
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

    @cached_property
    def pauses(self) -> list[PauseInfo]:
        return self.run(pauses.describe())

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
        shared = {"now": self.now, "refusal": self._refusal}
        status = self._refusal.error.status if self._refusal else status
        return self.site.render(self.request, self.viewer, template, status, shared | values)

    def redirect(self, path: str, /, **parameters: object) -> Response:
        return redirect(self.request.url(path, **parameters))
