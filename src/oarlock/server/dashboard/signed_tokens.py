"""Signed cookies, and the tokens that show a form to be one of ours."""

import hmac
import secrets
import time
from collections.abc import Callable
from typing import Any

import jwt

from oarlock.server.api.problems import Refusal
from oarlock.server.dashboard.web import Request, Response, Viewer

BROWSER_COOKIE = "oarlock_browser"


class Seals:
    def __init__(self, read_secret: Callable[[], str]) -> None:
        self._read_secret = read_secret
        self._secret = b""

    def seal(
        self, request: Request, response: Response, name: str, claims: dict[str, Any], life: int
    ) -> None:
        sealed = jwt.encode(claims | {"exp": int(time.time()) + life}, self._sign(name))
        set_cookie(request, response, name, sealed, life)

    def unseal(self, request: Request, name: str) -> dict[str, Any] | None:
        if not (sealed := request.cookie(name)):
            return None
        try:
            return jwt.decode(sealed, self._sign(name), ["HS256"])
        except (jwt.PyJWTError, RecursionError):
            return None

    def form_token(self, request: Request, response: Response, viewer: Viewer | None) -> str:
        if not (browser := request.cookie(BROWSER_COOKIE)):
            browser = secrets.token_urlsafe(18)
            set_cookie(request, response, BROWSER_COOKIE, browser)
        return self._sign(f"form {browser} {viewer!a}")

    def check_form(self, request: Request, viewer: Viewer | None) -> None:
        expected = self._sign(f"form {request.cookie(BROWSER_COOKIE)} {viewer!a}")
        if not hmac.compare_digest(request.form.get("csrf", "").encode(), expected.encode()):
            raise Refusal(403, "the form is not from this session: go back, reload the page and try again")

    def _sign(self, text: str) -> str:
        self._secret = self._secret or self._read_secret().encode()
        return hmac.new(self._secret, text.encode(), "sha256").hexdigest()


def set_cookie(request: Request, response: Response, name: str, value: str, life: int | None = None) -> None:
    cookie = f"{name}={value}; Path={request.base or '/'}; HttpOnly; SameSite=Lax"
    if life is not None:
        cookie += f"; Max-Age={life}"
    if "https" in (request.scheme, request.headers.get("x-forwarded-proto")):
        cookie += "; Secure"
    response.cookies.append(cookie)
