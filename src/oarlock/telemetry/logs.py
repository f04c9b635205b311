"""Log output for Oarlock's own processes: readable lines, or one JSON object a line."""

import json
import logging
import re
import sys
from collections.abc import MutableMapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec

from oarlock.model.attempt import running_job, scrubbed
from oarlock.model.claims import Claim

LogFormat = Literal["text", "json"]

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_JOB_PREFIX = "[{task} #{job_id}, attempt {attempt}] "
_NOT_EXTRA = {*vars(logging.makeLogRecord({})), "message", "asctime", "traceback", "_bare_message"}
_COLOURS = {"DEBUG": 90, "INFO": 32, "WARNING": 33, "ERROR": 31, "CRITICAL": 31}

# How this process logs, if Oarlock set that up. The processes it starts do the same.
configured: tuple[LogFormat, str] | None = None


def printable(text: str, keep: str = "") -> str:
    """Text with its control characters escaped, so that it cannot forge a line or drive a terminal."""
    return _CONTROL.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)


def configure_logging(log_format: LogFormat, level: str) -> None:
    """Configure the root logger. The text format keeps the application's handlers, and JSON replaces them."""
    global configured
    configured = log_format, level
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if log_format == "json" else _Text(colour=sys.stderr.isatty()))
    logging.basicConfig(handlers=[handler], level=level.upper(), force=log_format == "json")
    logging.getLogger("oarlock").setLevel(level.upper())
    logging.captureWarnings(True)
    keep_enabled()


class _AlwaysEnabled(logging.Logger):
    disabled = property(lambda self: False, lambda self, value: None)


def keep_enabled() -> None:
    """`dictConfig` disables every logger that exists, by default, and a worker would fail jobs in silence."""
    for logger in (_log, job_log):
        if type(logger) is logging.Logger:
            logger.__class__ = _AlwaysEnabled


class JobLogger(logging.LoggerAdapter[logging.Logger]):
    """Adds a job's fields to a call's own `extra`, which the base class would drop."""

    def process(self, msg: Any, kwargs: MutableMapping[str, Any]) -> tuple[Any, MutableMapping[str, Any]]:
        return msg, {**kwargs, "extra": {**(self.extra or {}), **(kwargs.get("extra") or {})}}


def log_fields(claim: Claim) -> dict[str, object]:
    return {
        "job_id": claim.id,
        "task": claim.task,
        "attempt": claim.attempt,
        "queue": claim.queue,
        "tenant": claim.tenant or None,
    }


def _hide_secrets(record: logging.LogRecord) -> bool:
    """Scrub the record itself, because the application's own formatters would not call `scrubbed`."""
    with suppress(TypeError, ValueError):  # the handler reports a message that cannot be formatted
        if (message := scrubbed(given := record.getMessage())) != given:
            record.msg, record.args = message, ()
    if record.exc_info:
        given = logging.Formatter().formatException(record.exc_info)
        if (traceback := scrubbed(given)) != given:
            record.exc_info, record.exc_text = None, traceback
    return True


def _name_the_job(record: logging.LogRecord) -> bool:
    """Put the job and its traceback where any formatter prints them, not only Oarlock's."""
    if hasattr(record, "job_id") and hasattr(record, "attempt"):
        record._bare_message = record.getMessage()
        record.msg, record.args = printable(_JOB_PREFIX.format_map(vars(record)) + record.getMessage()), ()
        if traceback := getattr(record, "traceback", None):
            record.exc_text = traceback.rstrip()
    return True


_log = logging.getLogger("oarlock")
_log.addFilter(_name_the_job)
job_log = logging.getLogger("oarlock.job")
job_log.addFilter(_hide_secrets)


def _job_fields(record: logging.LogRecord) -> dict[str, Any]:
    if all(hasattr(record, name) for name in ("job_id", "task", "attempt")):
        return {name: getattr(record, name) for name in ("job_id", "task", "attempt")}
    job = running_job.get()
    return log_fields(job._claim) if job else {}


def _message(record: logging.LogRecord) -> str:
    return scrubbed(getattr(record, "_bare_message", None) or record.getMessage())


def _extra_value(value: object) -> Any:
    """As JSON where it has a form there, or else as text. Either way it is free of the job's secrets."""
    try:
        text = msgspec.json.encode(value, enc_hook=str).decode()
    except (TypeError, ValueError, RecursionError):
        return scrubbed(repr(value))
    return json.loads(text) if (clean := scrubbed(text)) == text else clean.strip('"')


def _traceback(formatter: logging.Formatter, record: logging.LogRecord) -> str | None:
    if record.exc_info:
        return scrubbed(formatter.formatException(record.exc_info))
    return record.exc_text or getattr(record, "traceback", None)


class _Text(logging.Formatter):
    def __init__(self, *, colour: bool) -> None:
        super().__init__()
        self._colour = colour

    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname:<7}"
        if self._colour:
            level = f"\x1b[{_COLOURS.get(record.levelname, 0)}m{level}\x1b[0m"
        fields = _job_fields(record)
        message = printable((_JOB_PREFIX.format_map(fields) if fields else "") + _message(record))
        lines = [f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {level} {message}"]
        if traceback := _traceback(self, record):
            lines += ["    " + printable(line) for line in traceback.rstrip().split("\n")]
        return "\n".join(lines)


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": _message(record).encode(errors="backslashreplace").decode(),
            **_job_fields(record),
        }
        for name, value in vars(record).items():
            if name not in _NOT_EXTRA:
                key = f"extra_{name}" if name in ("time", "level", "logger", "pid") else name
                entry[key] = _extra_value(value)
        if traceback := _traceback(self, record):
            entry["traceback"] = printable(traceback, keep="\n")
        return json.dumps(entry, default=str)
