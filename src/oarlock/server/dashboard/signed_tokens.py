"""Signed cookies and CSRF tokens."""

import hmac
import secrets
import time
from collections.abc import Callable
from typing import Any

import jwt

from oarlock.server.dashboard.http import Request, Response, Viewer
from oarlock.server.errors import HttpError

BROWSER_COOKIE = "oarlock_browser"


class TokenSigner:
    def __init__(self, read_secret: Callable[[], str]) -> None:
        self._read_secret = read_secret
        self._secret = b""

    def set_signed_cookie(
        self, request: Request, response: Response, name: str, claims: dict[str, Any], max_age: int
    ) -> None:
        token = jwt.encode(claims | {"exp": int(time.time()) + max_age}, self._sign(name))
        set_cookie(request, response, name, token, max_age)

    def read_signed_cookie(self, request: Request, name: str) -> dict[str, Any] | None:
        if not (token := request.cookie(name)):
            return None
        try:
            return jwt.decode(token, self._sign(name), ["HS256"])
        except (jwt.PyJWTError, RecursionError):
            return None

    def form_token(self, request: Request, response: Response, viewer: Viewer | None) -> str:
        if not (browser := request.cookie(BROWSER_COOKIE)):
            browser = secrets.token_urlsafe(18)
            set_cookie(request, response, BROWSER_COOKIE, browser)
        return self._sign(f"form {browser} {viewer!a}")

    @property
    def has_secret(self) -> bool:
        """Whether the secret has been read, so that signing needs no database."""
        return bool(self._secret)

    def check_form(self, request: Request, viewer: Viewer | None) -> None:
        expected = self._sign(f"form {request.cookie(BROWSER_COOKIE)} {viewer!a}")
        if not hmac.compare_digest(request.form.get("csrf", "").encode(), expected.encode()):
            raise HttpError(403, "the form is not from this session, so nothing was changed: reload its page")

    def _sign(self, text: str) -> str:
        self._secret = self._secret or self._read_secret().encode()
        return hmac.new(self._secret, text.encode(), "sha256").hexdigest()


def set_cookie(
    request: Request, response: Response, name: str, value: str, max_age: int | None = None
) -> None:
    cookie = f"{name}={value}; Path={request.base or '/'}; HttpOnly; SameSite=Lax"
    if max_age is not None:
        cookie += f"; Max-Age={max_age}"
    if "https" in (request.scheme, request.headers.get("x-forwarded-proto")):
        cookie += "; Secure"
    response.cookies.append(cookie)
