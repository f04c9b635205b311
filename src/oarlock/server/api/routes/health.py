"""The routes for probes, which need no token, and for Prometheus."""

import asyncio
from datetime import UTC, datetime
from importlib.metadata import version

import msgspec
from litestar import Response, Router, get

from oarlock.model.errors import DatabaseUnavailable
from oarlock.server.api.requests import ApiRequest, authenticate
from oarlock.server.errors import HttpError
from oarlock.store.database.operation import now

VERSION = version("oarlock")
PROBE_TIMEOUT = 3.0


class Health(msgspec.Struct):
    status: str
    timestamp: datetime
    version: str


class Readiness(msgspec.Struct):
    status: str


@get("/health")
async def get_health(request: ApiRequest) -> Health:
    """200 while the database answers, and else 503."""
    await _probe(request)
    return Health("healthy", datetime.now(UTC), VERSION)


@get("/ready")
async def get_ready(request: ApiRequest) -> Readiness:
    """200 while the database answers, and else 503."""
    await _probe(request)
    return Readiness("ready")


@get("/metrics", include_in_schema=False)
async def get_metrics(request: ApiRequest) -> Response[bytes]:
    principal = authenticate(request)
    if not principal.sees_all or principal.tenant:
        raise HttpError(403, "the metrics cover every tenant, and need the admin or the read-only token")
    exporter = request.service.exporter
    return Response(await asyncio.to_thread(exporter.render), media_type=exporter.media_type)


async def _probe(request: ApiRequest) -> None:
    try:
        await asyncio.wait_for(request.service.run(now()), PROBE_TIMEOUT)
    except TimeoutError:
        raise DatabaseUnavailable(f"the database did not answer within {PROBE_TIMEOUT:g} s") from None


router = Router("/", tags=["Health"], route_handlers=[get_health, get_ready, get_metrics])
