"""graphile-worker's crontab format: `minute hour day month weekday task ?options {payload}`."""

import os
import re
from typing import Any
from urllib.parse import parse_qsl

import json5

from oarlock.client.schedules import define
from oarlock.model import checks
from oarlock.model.errors import ConfigurationError
from oarlock.model.limits import Limit
from oarlock.model.recurrence.cron import read_fields
from oarlock.model.recurrence.definition import Definition
from oarlock.model.recurrence.interval import parse_period
from oarlock.model.retry import Retry
from oarlock.tasks.registry import Registry

MAX_FILE_CHARACTERS = 1024 * 1024
MAX_LINE_CHARACTERS = 16_384
OPTIONS = ("id", "fill", "max", "queue", "jobKey", "jobKeyMode", "priority")

_COMMAND = re.compile(r"(?P<task>[^\W\d][\w.:/-]*)(?:\s+\?(?P<options>\S*))?(?:\s+(?P<payload>\{.*))?")


def read_crontab(path: str | os.PathLike[str]) -> str:
    try:
        with open(os.fspath(path), encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_CHARACTERS + 1)
    except OSError as error:
        raise ConfigurationError(f"cannot read the crontab {path}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigurationError(f"the crontab {path} is not UTF-8: save it in that encoding") from None
    if len(text) > MAX_FILE_CHARACTERS:
        raise ConfigurationError(
            f"the crontab {path} is over the limit of {MAX_FILE_CHARACTERS:,} characters"
        )
    return text


def parse_crontab(registry: Registry, text: str) -> list[Definition]:
    """Raises ConfigurationError, with the number of the first bad line."""
    found: dict[tuple[str, str], Definition] = {}
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        try:
            definition = _parse_line(registry, line)
            key = (definition.tenant, definition.name)
            if key in found or key in registry._schedules:
                raise ValueError(f"another schedule is named {definition.name!r}: give this one an ?id=")
        except ValueError as error:
            raise ConfigurationError(f"line {number} of the crontab: {error}") from None
        found[key] = definition
    return list(found.values())


def _parse_line(registry: Registry, line: str) -> Definition:
    if len(line) > MAX_LINE_CHARACTERS:
        raise ValueError(f"it is longer than the limit of {MAX_LINE_CHARACTERS:,} characters")
    *fields, rest = line.split(None, 5)
    if len(fields) < 5 or not (command := _COMMAND.fullmatch(rest)):
        raise ValueError(
            f"expected 'minute hour day month weekday task ?options {{payload}}', not {line!r:.80}"
        )
    options = _options(command["options"] or "")
    call = registry._client.bind(command["task"], _arguments(registry, command), **_job_options(options))
    catch_up = parse_period(options["fill"]) if "fill" in options else 0
    name = options.get("id", command["task"])
    return define(name, _standard_rule(fields), call, {"catch_up": catch_up or "none"}, cron_argument=True)


def _standard_rule(fields: list[str]) -> str:
    """The fields as standard cron.

    graphile-worker matches either day field when both exclude some value. Cron does so only when neither
    starts with `*`, so `*/2` is respelled as a range.
    """
    minute, hour, day, month, weekday = fields
    days = read_fields([minute, hour, day, "*", weekday])
    every_day = days.days >= set(range(1, 32))
    every_weekday = {0 if each == 7 else each for each in days.weekdays} >= set(range(7))
    day = "*" if every_day else day.replace("*", "1-31")
    weekday = "*" if every_weekday else weekday.replace("*", "0-6")
    return " ".join([minute, hour, day, month, weekday])


def _options(query: str) -> dict[str, str]:
    options = {}
    for name, value in parse_qsl(query, keep_blank_values=True):
        if name in options:
            raise ValueError(f"the option {name} is given twice")
        options[checks.choice("an option", name, OPTIONS)] = value
    return options


def serial_queue(name: str) -> dict[str, Any]:
    """graphile-worker runs the jobs of a named queue one at a time."""
    return {"queue": name, "limits": [Limit(f"queue:{name}", concurrency=1)]}


def _job_options(options: dict[str, str]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    if "queue" in options:
        given |= serial_queue(options["queue"])
    if "max" in options:
        given["retry"] = Retry(attempts=_integer("max", options))
    if "priority" in options:
        given["priority"] = -_integer("priority", options)  # in graphile-worker, lower runs first
    if "jobKey" in options:
        mode = checks.choice(
            "jobKeyMode", options.get("jobKeyMode", "replace"), ("replace", "preserve_run_at")
        )
        given |= {"key": options["jobKey"], "on_conflict": mode}
    elif "jobKeyMode" in options:
        raise ValueError("jobKeyMode has no meaning without jobKey")
    return given


def _integer(name: str, options: dict[str, str]) -> int:
    try:
        return int(options[name])
    except ValueError:
        raise checks.refuse(name, "a whole number", options[name]) from None


def _arguments(registry: Registry, command: re.Match[str]) -> dict[str, Any]:
    try:
        arguments: dict[str, Any] = json5.loads(command["payload"] or "{}")
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"the payload is not a JSON5 object: {str(error).removeprefix('<string>:1 ')}"
        ) from None
    if (task := registry._tasks.get(command["task"])) and "_cron" in task._signature.parameters:
        # A placeholder that passes the task's argument checks. `Definition.jobs` sets the real value.
        arguments["_cron"] = {"ts": "1970-01-01T00:00:00.000Z", "backfilled": False}
    return arguments
