"""Errors as the protocol sends them."""

import logging
import math
from datetime import UTC, datetime
from typing import Any

import msgspec
from litestar import Request, Response
from litestar.exceptions import HTTPException

from oarlock.background import log_retried_error
from oarlock.model.errors import DatabaseUnavailable, InvalidJob, JobNotFound, SchemaError
from oarlock.store.schedules.schedules import ScheduleExists, ScheduleNotFound
from oarlock.telemetry.logs import printable

log = logging.getLogger("oarlock")


class Error(msgspec.Struct):
    error: str
    timestamp: datetime


class Refusal(Exception):
    def __init__(self, status: int, message: str, *, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
        if retry_after is not None:
            self.headers["Retry-After"] = str(max(1, math.ceil(retry_after)))


def respond(request: Request[Any, Any, Any], error: Exception) -> Response[Error]:
    refusal = as_refusal(error, request.method, request.scope["path"])
    body = Error(printable(str(refusal)), datetime.now(UTC))
    return Response(body, status_code=refusal.status, headers=refusal.headers, media_type="application/json")


def as_refusal(error: Exception, method: str, path: str) -> Refusal:
    match error:
        case Refusal():
            return error
        case InvalidJob():
            return Refusal(400, str(error))
        case JobNotFound():
            return Refusal(404, "no such job")
        case ScheduleNotFound():
            return Refusal(404, "no such schedule")
        case ScheduleExists():
            return Refusal(409, str(error))
        case DatabaseUnavailable() | SchemaError():
            log_retried_error(
                "answering a request", error
            )  # the cause names hosts and files, so it stays in the log
            return Refusal(503, "the database is unavailable", retry_after=1)
        case HTTPException(extra=[*causes]) if causes:
            return Refusal(400, "; ".join(f"{cause.get('key')}: {cause['message']}" for cause in causes))
        case HTTPException():
            refusal = Refusal(error.status_code, error.detail)
            refusal.headers |= error.headers or {}
            return refusal
    log.error("Unexpected error in %s %s", method, path, exc_info=error)
    return Refusal(500, "an unexpected error, which the server has logged")
