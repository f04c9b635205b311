"""Authenticating and authorising API requests, and decoding their bodies."""

import asyncio
import codecs
from collections.abc import Callable, Sized
from functools import cache
from itertools import accumulate
from typing import Any, cast

import msgspec
from litestar import Request
from litestar.exceptions import HTTPException
from litestar.handlers import BaseRouteHandler
from litestar.types import Scope

from oarlock.client import bulk
from oarlock.model import checks, codec
from oarlock.server.api.service import Service
from oarlock.server.auth import Principal, bearer_token, require_local
from oarlock.server.changes import OnJob, record_change
from oarlock.server.errors import HttpError
from oarlock.store.database.operation import T
from oarlock.telemetry import tracing

# Room for the deepest payload inside the deepest sub-workflow.
MAX_NESTING = codec.MAX_DEPTH + 28

_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_BRACKETS_AS_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


class ApiRequest(Request[Principal, None, Any]):
    """`user` is set by `tenants_only` or `workers_only`."""

    __slots__ = ("service",)

    def __init__(self, scope: Scope, *args: Any, **kwargs: Any) -> None:
        super().__init__(scope, *args, **kwargs)
        self.service: Service = self.app.state["service"]

    async def json(self) -> Any:
        """Decoded straight to the handler's type, and strictly: Litestar would take "5" for 5."""
        media_type = self.content_type[0].lower()
        if media_type and media_type != "application/json" and not media_type.endswith("+json"):
            raise HttpError(415, "the body must be sent with Content-Type: application/json")
        body = (await self.body()).removeprefix(codecs.BOM_UTF8)
        if _too_deep(body):
            raise HttpError(400, f"the body is nested more than {MAX_NESTING} deep")
        try:
            return _decoder(self.route_handler).decode(body)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise HttpError(400, f"bad body: {error!s:.500}") from None

    async def body(self) -> bytes:
        try:
            return await super().body()
        except HTTPException as error:
            if error.status_code != 413:
                raise
        raise HttpError(413, f"the body is over the limit of {self.service.settings.max_body_bytes:,} bytes")

    async def wait_for(self, future: asyncio.Future[Any], timeout: float | None) -> None:
        """Wait for `future`, the timeout, a disconnect or the server's stop. Then cancel `future`."""
        hang_up = asyncio.create_task(self._hang_up())
        hang_up.add_done_callback(lambda _: future.cancel())
        try:
            await self.service.hold(future, timeout)
        finally:
            hang_up.cancel()

    async def _hang_up(self) -> None:
        while (await self.receive())["type"] != "http.disconnect":
            pass

    async def change(self, summary: str, make: Callable[[], T], on_job: OnJob | None = None) -> T:
        """Call `make` on a thread, and add `summary` to the audit log unless it returns False or 0.

        If `make` returns a count, that replaces "{}" in `summary`.
        """

        def make_and_record() -> T:
            with bulk.acting_as(self.user.actor):
                result = make()
            if result not in (False, 0):
                text = summary.replace("{}", f"{result:,}") if type(result) is int else summary
                record_change(self.service.database, self.user.actor, text, on_job)
            return result

        return await self.service.call(make_and_record)

    def check_batch(self, name: str, items: Sized) -> None:
        most = self.service.settings.max_batch
        if not 1 <= len(items) <= most:
            raise HttpError(400, f"{name} must have from 1 to {most} entries, not {len(items)}")

    def check_owner(self, tenant: str | None, what: str) -> None:
        if not self.user.sees(tenant):
            raise HttpError(403, f"this {what} belongs to another tenant")


@cache
def _decoder(handler: BaseRouteHandler) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(handler.parsed_fn_signature.parameters["data"].annotation)


def _too_deep(body: bytes) -> bool:
    if body.count(b"[") + body.count(b"{") <= MAX_NESTING:
        return False
    outside_strings = b"".join(body.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])
    steps = outside_strings.translate(_BRACKETS_AS_STEPS, _NOT_BRACKETS)
    return max(accumulate(memoryview(steps).cast("b")), default=0) > MAX_NESTING


def authenticate(request: ApiRequest) -> Principal:
    if request.service.settings.dev:
        require_local(request.headers.get("host"), request.client.host if request.client else None)
    if not (token := bearer_token(request.headers)):
        raise HttpError(401, "send a token in the header Authorization: Bearer TOKEN")
    return request.service.credentials.identify(token)


# `tenants_only` and `workers_only` are `before_request` hooks, so they run before the body is parsed.
# Litestar's guards would do that too, but copy the handler on each call.
async def tenants_only(received: Request[Any, Any, Any]) -> None:
    request = cast(ApiRequest, received)
    principal = authenticate(request)
    if not principal.reads:
        raise HttpError(403, "the worker token may only lease jobs and report on them")
    if not principal.writes and request.method != "GET":
        raise HttpError(403, "this token is read-only")
    request.service.request_rates.spend(principal.tenant)
    if (tenant := request.headers.get("oarlock-tenant")) is not None:
        if not principal.sees_all or principal.tenant:
            raise HttpError(403, "only the admin and the read-only token may act for a tenant")
        principal = principal._replace(tenant=checks.name("Oarlock-Tenant", tenant), sees_all=False)
    request.scope["user"] = principal
    tracing.receive(request.headers)


async def admin_only(request: Request[Any, Any, Any]) -> None:
    await tenants_only(request)
    if request.user.actor.tenant is not None:
        raise HttpError(403, "this route needs the admin token")


async def workers_only(request: Request[Any, Any, Any]) -> None:
    principal = authenticate(cast(ApiRequest, request))
    if not principal.works:
        raise HttpError(403, "this route needs the worker token")
    request.scope["user"] = principal
