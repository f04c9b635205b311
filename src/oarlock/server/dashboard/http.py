"""The dashboard's request, response and viewer, independent of ASGI and Django."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import parse_qsl, quote, urlencode

from oarlock.model import checks
from oarlock.model.errors import ConfigurationError, InvalidJob
from oarlock.server.errors import HttpError
from oarlock.store.access.audit import Actor

# Room for the largest arguments, percent-encoded.
MAX_FORM_BYTES = 4 * 1024 * 1024
MAX_FIELDS = 100
# The hidden fields of every form. `fixed` names a form's other hidden fields.
FORM_FIELDS = ("csrf", "back", "form_id", "fixed")

# No dot and no double slash in the path, so that a redirect to it cannot leave the dashboard.
_LOCAL_URL = re.compile(r"/(?:\w+/)*\w*(?:\?[\w.~%&=+-]*)?", re.ASCII)
_QUOTED = re.compile(r'("{1,9})(\s.*|.*\s)\1', re.DOTALL)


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

    @property
    def actor(self) -> Actor:
        return Actor(str(self.name), self.tenant)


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

    @property
    def typed(self) -> dict[str, str]:
        """The fields of the form that are not hidden."""
        hidden = {*FORM_FIELDS, *self.form.get("fixed", "").split()}
        return {name: value for name, value in self.form.items() if name not in hidden}

    @property
    def here(self) -> str:
        return local_url(self.path, **self.query)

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
    given = urlencode({name: quoted(value) for name, value in parameters.items() if value not in (None, "")})
    return f"{path}?{given}" if given else path


def safe_local_url(target: str) -> str:
    return target if _LOCAL_URL.fullmatch(target) else "/"


def quoted(value: object) -> str:
    """The value as it must be sent for `unquoted` to give it back."""
    text = str(value)
    return text if unquoted(text) == text else f'"{text}"'


def unquoted(text: str) -> str:
    """Drop the spaces around what was typed or pasted. A name that really has some is in double quotes."""
    text = text.strip()
    return text[1:-1] if _QUOTED.fullmatch(text) else text


def redirect(location: str) -> Response:
    return Response(303, headers={"Location": location})


def _fields(encoded: str) -> dict[str, str]:
    try:
        pairs = parse_qsl(encoded, max_num_fields=MAX_FIELDS)
    except ValueError:
        raise HttpError(400, f"the request has more than {MAX_FIELDS} fields") from None
    fields = {name: text for name, value in pairs if (text := unquoted(value))}
    if "ids" in fields:  # which is sent once for each row that is selected
        fields["ids"] = " ".join(value for name, value in pairs if name == "ids").strip()
    return fields
