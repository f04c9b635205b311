"""The dashboard's request, response and viewer, independent of ASGI and Django."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import parse_qsl, quote, urlencode

from oarlock.model import checks
from oarlock.model.errors import ConfigurationError, InvalidJob
from oarlock.server.errors import HttpError

# Room for the largest arguments, percent-encoded.
MAX_FORM_BYTES = 4 * 1024 * 1024
MAX_FIELDS = 100


@dataclass(frozen=True)
class Viewer:
    """Who is looking at the dashboard. With a `tenant` they see only what is that tenant's."""

    name: str
    tenant: str | None = field(default=None, kw_only=True)
    read_only: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        try:
            if self.tenant is not None:
                checks.name("a viewer's tenant", self.tenant)
        except InvalidJob as error:
            raise ConfigurationError(str(error)) from None


@dataclass
class Request:
    method: str
    # Where the dashboard is mounted, and the rest of the path.
    mount: str
    path: str
    query_string: str
    # Names are in lower case.
    headers: Mapping[str, str]
    body: bytes
    scheme: str
    client: str | None

    @property
    def base(self) -> str:
        return quote(self.mount)

    @cached_property
    def query(self) -> dict[str, str]:
        return _fields(self.query_string)

    @cached_property
    def form(self) -> dict[str, str]:
        if len(self.body) > MAX_FORM_BYTES:
            raise HttpError(413, f"the form is over the limit of {MAX_FORM_BYTES:,} bytes")
        return _fields(self.body.decode(errors="replace"))

    def cookie(self, name: str) -> str:
        match = re.search(rf"(?:^|[;,]\s*){name}=([\w.-]+)", self.headers.get("cookie", ""), re.ASCII)
        return match[1] if match else ""

    def url(self, path: str, /, **parameters: object) -> str:
        return self.base + local_url(path, **parameters)


@dataclass
class Response:
    status: int
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)
    # Values of Set-Cookie.
    cookies: list[str] = field(default_factory=list)


def local_url(path: str, /, **parameters: object) -> str:
    given = urlencode({name: value for name, value in parameters.items() if value not in (None, "")})
    return f"{path}?{given}" if given else path


def redirect(location: str) -> Response:
    return Response(303, headers={"Location": location})


def _fields(encoded: str) -> dict[str, str]:
    try:
        return dict(parse_qsl(encoded, max_num_fields=MAX_FIELDS))
    except ValueError:
        raise HttpError(400, f"the request has more than {MAX_FIELDS} fields") from None
