"""Keeping secret arguments out of what people read. The stored arguments are not changed."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec

from oarlock.model import codec
from oarlock.model.graphs import WORKFLOW_TASK, load_graph
from oarlock.model.records import JobInfo

HIDDEN = "[secret]"
# A shorter secret occurs in most texts by chance, and hiding those matches would reveal it.
MIN_SECRET_LENGTH = 3
# The characters that a Scrubber may search to show one job. Each string costs SEARCH_COST extra.
SEARCH_BUDGET = 20_000_000
SEARCH_COST = 64

# Types that a stored string can be decoded to, and that print differently from that string.
_DECODED_TYPES = (bytes, bytearray, memoryview, datetime, date, time, timedelta, UUID, Decimal)

# The names of secret arguments, by task.
Marks = Mapping[str, Collection[str]]


def hide(job: JobInfo, marks: Marks) -> JobInfo:
    """The job with its secret arguments hidden, there and wherever else it repeats them."""
    args, found = _split(job.task, job.args, job.meta, marks)
    if not found:
        return job
    scrub = Scrubber(found).within
    # Job lists show `key` and `last_error`, so scrub them before the budget can run out.
    key, last_error = scrub(job.key), scrub(job.last_error)
    if job.task == WORKFLOW_TASK and isinstance(args, dict):  # it keeps its shape, which pages rely on
        args = {
            name: [scrub(step) for step in value] if name == "steps" else scrub(value)
            for name, value in args.items()
        }
    else:
        args = scrub(args)
    errors = [
        msgspec.structs.replace(error, message=scrub(error.message), traceback=scrub(error.traceback))
        for error in job.errors
    ]
    echoes = {name: scrub(getattr(job, name)) for name in ("progress", "result")}
    return msgspec.structs.replace(job, key=key, last_error=last_error, args=args, errors=errors, **echoes)


def hide_arguments(task: str, args: Any, marks: Marks, meta: Mapping[str, Any] | None = None) -> Any:
    """Hide the secrets in arguments that belong to no job yet, such as a schedule's."""
    return _split(task, args, meta, marks)[0]


def scrubber_of(job: JobInfo, marks: Marks) -> "Scrubber":
    """A Scrubber for other text that may repeat the job's secrets."""
    return Scrubber(_split(job.task, job.args, job.meta, marks)[1])


def names_of(meta: str | None, declared: Iterable[str]) -> set[str]:
    """The secret arguments of a job with this stored meta."""
    return {*declared, *(_marked(codec.peek(meta)) if meta and '"secret"' in meta else ())}


def values_of(args: str, names: Collection[str]) -> list[Any]:
    """The secrets in stored arguments."""
    return _hide_arguments(codec.peek(args), names)[1] if names else []


def decoded_values_of(arguments: Mapping[str, Any], names: Collection[str]) -> Any:
    """The secrets in arguments as a task receives them."""
    return msgspec.to_builtins(
        [value for name, value in arguments.items() if name in names],
        builtin_types=_DECODED_TYPES,
        enc_hook=lambda value: value.model_dump() if hasattr(value, "model_dump") else str(value),
    )


class Scrubber:
    """Replaces the strings and numbers in some JSON values, as they are or as Python and JSON quote them."""

    def __init__(self, secrets: Iterable[Any]) -> None:
        self._budget = SEARCH_BUDGET
        self._known = {
            spelling
            for text in _texts(list(secrets))
            if len(text) >= MIN_SECRET_LENGTH
            for spelling in (
                text,
                repr(text)[1:-1],
                ascii(text)[1:-1],
                repr(text.encode())[2:-1],
                *_in_json(text),
            )
        }
        # The longest first, as one secret may be part of another.
        self._spellings = sorted(self._known, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        present = [spelling for spelling in self._spellings if spelling in text]
        return re.sub("|".join(map(re.escape, [HIDDEN, *present])), HIDDEN, text) if present else text

    def within(self, value: Any) -> Any:
        """A JSON value, scrubbed; or hidden whole, if the search would overdraw the budget."""
        if not self._spellings:
            return value
        searched = sum(
            len(leaf) + SEARCH_COST for leaf in _leaves([value], keys=True) if isinstance(leaf, str)
        )
        if (cost := searched * len(self._spellings)) > self._budget:
            return HIDDEN
        self._budget -= cost
        try:
            return self._walk(value)
        except RecursionError:
            return HIDDEN

    def _walk(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self(key): self._walk(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._walk(item) for item in value]
        if isinstance(value, str):
            return self(value)
        return HIDDEN if type(value) in (int, float) and str(value) in self._known else value


def _in_json(text: str) -> tuple[str, str]:
    return json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1]


def _leaves(values: list[Any], *, keys: bool = False) -> Iterator[Any]:
    while values:
        value = values.pop()
        if isinstance(value, dict):
            values += [*value, *value.values()] if keys else value.values()
        elif isinstance(value, list | tuple):
            values += value
        elif value is not None and not isinstance(value, bool):
            yield value


def _texts(values: list[Any]) -> Iterator[str]:
    for value in _leaves(values):
        yield str(value)
        if isinstance(value, bytes | bytearray | memoryview):
            yield from (repr(bytes(value))[2:-1], bytes(value).decode(errors="replace"))
        elif isinstance(value, _DECODED_TYPES):
            yield repr(value)


def _marked(meta: Any) -> list[str]:
    names = meta.get("secret") if isinstance(meta, Mapping) else None
    return [name for name in names if isinstance(name, str)] if isinstance(names, list | tuple) else []


def _names(task: str, meta: Any, marks: Marks) -> set[str]:
    return {*marks.get(task, ()), *_marked(meta)}


def _split(task: str, args: Any, meta: Any, marks: Marks) -> tuple[Any, list[Any]]:
    """The arguments without their secrets, and the secrets."""
    if task != WORKFLOW_TASK:
        return _hide_arguments(args, _names(task, meta, marks))
    found: list[Any] = []
    try:
        load_graph(msgspec.json.encode(args))  # SQL can give any job a workflow's task
        return _hide_in_graph(args, marks, found), found
    except (msgspec.DecodeError, RecursionError):
        return HIDDEN, [args]


def _hide_arguments(args: Any, names: Collection[str]) -> tuple[Any, list[Any]]:
    if not isinstance(args, dict):  # unparsable text: a secret could be anywhere in it
        return (HIDDEN, [args]) if names else (args, [])
    found = [value for name, value in args.items() if name in names]
    return {name: HIDDEN if name in names else value for name, value in args.items()}, found


def _hide_in_graph(graph: dict[str, Any], marks: Marks, found: list[Any]) -> dict[str, Any]:
    """A workflow's arguments are its graph, which holds those of every step."""
    steps = [dict(step) for step in graph["steps"]]
    for step in steps:
        names = _names(step["spec"]["task"], codec.peek(step["spec"].get("meta")), marks)
        if "args" in step:
            step["args"], secrets = _hide_arguments(step["args"], names)
            found += secrets
        if (fan_out := step.get("fan_out")) and fan_out["item"] in names and fan_out.get("items"):
            found.append(fan_out["items"])
            step["fan_out"] = fan_out | {"items": [HIDDEN] * len(fan_out["items"])}
        if step.get("workflow"):
            step["workflow"] = _hide_in_graph(step["workflow"], marks, found)
    return graph | {"steps": steps}
