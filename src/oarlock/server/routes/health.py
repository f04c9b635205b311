"""The routes that need no token."""

import asyncio
from datetime import UTC, datetime
from importlib.metadata import version

import msgspec
from litestar import Router, get

from oarlock.errors import DatabaseUnavailable
from oarlock.server.requests import ApiRequest
from oarlock.store.operation import now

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


async def _probe(request: ApiRequest) -> None:
    try:
        await asyncio.wait_for(request.service.run(now()), PROBE_TIMEOUT)
    except TimeoutError:
        raise DatabaseUnavailable(f"the database did not answer within {PROBE_TIMEOUT:g} s") from None


router = Router("/", tags=["Health"], route_handlers=[get_health, get_ready])
