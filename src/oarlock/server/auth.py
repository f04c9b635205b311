"""Authentication: which tenant or role a token stands for, and what it may do."""

import hashlib
import math
import re
import secrets
from collections.abc import Mapping
from ipaddress import ip_address
from typing import NamedTuple

import jwt

from oarlock.model import checks
from oarlock.model.errors import ConfigurationError, InvalidJob
from oarlock.server.errors import HttpError
from oarlock.server.settings import ServerSettings
from oarlock.store.access.audit import Actor

DEV_TENANT = "tenant1"
JWT_LEEWAY = 60

UNKNOWN_TOKEN = "the token is unknown or has expired"

_READ = re.compile(r"(?<![a-z])(?:(?:read|view)(?:[_-]?(?:only|all))?|list|ro)(?![a-z])")
_FITS_A_HEADER = re.compile(r"[!-~]+")


class Principal(NamedTuple):
    # The tenant of the jobs that it creates. Empty for the admin, whose jobs have none.
    tenant: str = ""
    reads: bool = False
    writes: bool = False
    works: bool = False
    sees_all: bool = False
    admin: bool = False
    expires_at: float = math.inf
    # What the audit log calls it.
    name: str = ""

    @property
    def actor(self) -> Actor:
        return Actor(self.name, None if self.admin else self.view)

    @property
    def view(self) -> str | None:
        """The tenant that its reads and bulk changes are limited to, or None for all."""
        return None if self.sees_all else self.tenant

    def sees(self, tenant: str | None) -> bool:
        return self.sees_all or (self.reads and tenant == self.tenant)


ADMIN = Principal(reads=True, writes=True, works=True, sees_all=True, admin=True, name="admin")
READER = Principal(reads=True, sees_all=True, name="reader")
WORKER = Principal(works=True)


class Credentials:
    """The configured tokens. No error message quotes one, or any part of an entry that might be one."""

    def __init__(self, settings: ServerSettings) -> None:
        if not (
            settings.dev
            or settings.api_keys
            or settings.jwt_secret
            or settings.worker_token
            or settings.admin_token
            or settings.read_only_token
        ):
            raise ConfigurationError(
                "the server has no credentials: give it --api-keys, --jwt-secret, --worker-token, "
                "--read-only-token or --admin-token, or use --dev to accept any token on this machine"
            )
        self._pepper = secrets.token_bytes(32)
        self._known: dict[bytes, Principal] = {}
        self._jwt_secret = settings.jwt_secret
        self._jwt_audience = settings.jwt_audience
        self._tenants_work = settings.dev and not settings.worker_token
        # The principal of every unknown token, in development mode with no tenant credentials.
        self.anyone = None
        if settings.dev and not settings.api_keys and not settings.jwt_secret:
            self.anyone = self._tenant(DEV_TENANT, "developer", writes=True)._replace(sees_all=True)
        for number, entry in enumerate(settings.api_keys, 1):
            self._add_key(f"API key {number}", entry)
        if settings.worker_token:
            self._add("the worker token", settings.worker_token, WORKER)
        if settings.admin_token:
            self._add("the admin token", settings.admin_token, ADMIN)
        if settings.read_only_token:
            self._add("the read-only token", settings.read_only_token, READER)
        if settings.jwt_secret:
            try:
                jwt.get_algorithm_by_name("HS256").prepare_key(settings.jwt_secret)
            except jwt.InvalidKeyError:
                raise ConfigurationError("the JWT secret must be a shared secret for HS256") from None

    def identify(self, token: str) -> Principal:
        """The principal that `token` stands for. Raises a 401 if there is none."""
        if principal := self._known.get(self._digest(token)) or self._from_jwt(token) or self.anyone:
            return principal
        raise HttpError(401, UNKNOWN_TOKEN)

    def _digest(self, token: str) -> bytes:
        # Tokens are looked up by keyed digest, so that the time a lookup takes reveals nothing about them.
        return hashlib.blake2b(token.encode(errors="replace"), key=self._pepper).digest()

    def _add(self, label: str, token: str, principal: Principal) -> None:
        if not _FITS_A_HEADER.fullmatch(token):
            raise ConfigurationError(f"{label} must be printable ASCII with no spaces")
        known = self._known.setdefault(self._digest(token), principal)
        if known._replace(name=principal.name) != principal:
            raise ConfigurationError(f"{label} is the same as another credential")

    def _add_key(self, label: str, entry: str) -> None:
        match [part.strip() for part in entry.split(":")]:
            case [token, tenant, *access] if token and _is_name(tenant) and access in ([], ["rw"], ["ro"]):
                self._add(label, token, self._tenant(tenant, f"{tenant} ({label})", writes=access != ["ro"]))
            case _:
                raise ConfigurationError(f"{label} must be TOKEN:TENANT, TOKEN:TENANT:ro or TOKEN:TENANT:rw")

    def _from_jwt(self, token: str) -> Principal | None:
        """PyJWT checks the signature first, so only a token that the secret signed is told what it lacks."""
        if not self._jwt_secret or not token.isascii():
            return None
        try:
            claims = jwt.decode(
                token,
                self._jwt_secret,
                ["HS256"],
                options={"require": ["exp", "sub"]},
                audience=self._jwt_audience,
                leeway=JWT_LEEWAY,
            )
        except jwt.InvalidAudienceError:
            if self._jwt_audience:
                raise HttpError(401, "the token's aud is not this server's audience") from None
            raise HttpError(401, "the token has an aud, and the server has no --jwt-audience") from None
        except jwt.MissingRequiredClaimError as error:
            raise HttpError(401, f"the token has no {error.claim}") from None
        except jwt.ImmatureSignatureError:
            raise HttpError(401, "the token's nbf or iat is in the future") from None
        except (jwt.PyJWTError, OverflowError, RecursionError):
            return None
        tenant, scopes = claims["sub"], claims.get("scope") or claims.get("scp") or ""
        if isinstance(scopes, list) and all(isinstance(scope, str) for scope in scopes):
            scopes = " ".join(scopes)
        if not _is_name(tenant):
            raise HttpError(401, "the token's sub is not a tenant's name")
        if not isinstance(scopes, str):
            raise HttpError(401, "the token's scope is neither text nor a list of it")
        name = f"{tenant} ({claims['name'] if _is_name(claims.get('name')) else 'JWT'})"
        expires_at = min(int(claims["exp"]), checks.LATEST_TIMESTAMP) + JWT_LEEWAY
        principal = self._tenant(tenant, name, writes=_may_write(set(scopes.lower().split())))
        return principal._replace(expires_at=expires_at)

    def _tenant(self, tenant: str, name: str, *, writes: bool) -> Principal:
        return Principal(tenant, reads=True, writes=writes, works=writes and self._tenants_work, name=name)


def _may_write(scopes: set[str]) -> bool:
    """A scope such as `jobs:read` makes a token read-only, unless it has `jobs:write` too."""
    if "write" in scopes or ("jobs:write" in scopes and "read" not in scopes):
        return True
    return all(_READ.sub("write", scope) in scopes for scope in scopes if "write" not in scope)


def _is_name(tenant: object) -> bool:
    try:
        return bool(checks.name("tenant", tenant))
    except InvalidJob:
        return False


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def bearer_token(headers: Mapping[str, str]) -> str | None:
    """None unless the Authorization header has the Bearer scheme."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


def require_local(host_header: str | None, client: str | None) -> None:
    """For `--dev`. The Host header is checked too, as any web page can point its name at this machine."""
    host = "localhost" if host_header is None else re.sub(r":[0-9]*$", "", host_header).strip("[]").lower()
    if not is_loopback(host) or not (client is None or is_loopback(client)):
        raise HttpError(403, "in development mode the server answers only this machine, at localhost")
