"""Turning exceptions into HTTP statuses and the protocol's error body."""

import logging
import math
from datetime import UTC, datetime
from typing import Any

import msgspec
from litestar import Request, Response
from litestar.exceptions import HTTPException

from oarlock.background import log_retried_error
from oarlock.model.errors import DatabaseUnavailable, InvalidJob, JobNotFound, SchemaError
from oarlock.model.secrets.encryption import MissingKey
from oarlock.store.schedules.schedules import ScheduleExists, ScheduleNotFound
from oarlock.telemetry.logs import printable

log = logging.getLogger("oarlock")


class Error(msgspec.Struct):
    error: str
    timestamp: datetime


class HttpError(Exception):
    def __init__(self, status: int, message: str, *, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
        if retry_after is not None:
            self.headers["Retry-After"] = str(max(1, math.ceil(retry_after)))


def respond(request: Request[Any, Any, Any], error: Exception) -> Response[Error]:
    http_error = as_http_error(error, request.method, request.scope["path"])
    body = Error(printable(str(http_error)), datetime.now(UTC))
    return Response(
        body, status_code=http_error.status, headers=http_error.headers, media_type="application/json"
    )


def as_http_error(error: Exception, method: str, path: str) -> HttpError:
    match error:
        case HttpError():
            return error
        case InvalidJob():
            return HttpError(400, str(error))
        case JobNotFound():
            return HttpError(404, "no such job")
        case ScheduleNotFound():
            return HttpError(404, "no such schedule")
        case ScheduleExists():
            return HttpError(409, str(error))
        case MissingKey():
            return HttpError(409, "that needs an encryption key which this server does not have")
        case DatabaseUnavailable() | SchemaError():
            # The cause names hosts and files, so it goes only to the log.
            log_retried_error("answering a request", error)
            return HttpError(503, "the database is unavailable", retry_after=1)
        case HTTPException(extra=[*causes]) if causes:
            return HttpError(400, "; ".join(f"{cause.get('key')}: {cause['message']}" for cause in causes))
        case HTTPException():
            http_error = HttpError(error.status_code, error.detail)
            http_error.headers |= error.headers or {}
            return http_error
    log.error("Unexpected error in %s %s", method, path, exc_info=error)
    return HttpError(500, "an unexpected error, which the server has logged")
