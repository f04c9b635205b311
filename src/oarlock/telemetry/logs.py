"""Log output for Oarlock's own processes: readable lines, or one JSON object a line."""

import json
import logging
import re
import sys
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Literal

from oarlock.model.attempt import running_job, scrubbed
from oarlock.model.claims import Claim

LogFormat = Literal["text", "json"]

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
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


def log_fields(claim: Claim) -> dict[str, object]:
    return {"job_id": claim.id, "task": claim.task, "attempt": claim.attempt}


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


job_log = logging.getLogger("oarlock.job")
job_log.addFilter(_hide_secrets)


def _job_fields(record: logging.LogRecord) -> dict[str, Any]:
    if hasattr(record, "job_id"):
        return {name: getattr(record, name, None) for name in ("job_id", "task", "attempt")}
    job = running_job.get()
    return log_fields(job._claim) if job else {}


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
        job = "[{task} #{job_id}, attempt {attempt}] ".format_map(fields) if fields else ""
        message = printable(job + scrubbed(record.getMessage()))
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
            "message": scrubbed(record.getMessage()).encode(errors="backslashreplace").decode(),
            **_job_fields(record),
        }
        if traceback := _traceback(self, record):
            entry["traceback"] = printable(traceback, keep="\n")
        return json.dumps(entry, default=str)
