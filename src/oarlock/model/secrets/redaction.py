"""Keeping secret arguments out of what people read. The stored arguments are not changed."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any, TypeVar
from uuid import UUID

import msgspec

from oarlock.model import codec
from oarlock.model.graphs import JOB_SET_TASK, WORKFLOW_TASK, load_graph
from oarlock.model.records import JobInfo

T = TypeVar("T")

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


def hide(job: JobInfo, marks: Marks, secrets: "Secrets") -> JobInfo:
    """The job with its secrets hidden, where they are declared and wherever else it repeats them."""
    if not (secrets.names or secrets.values):
        return job
    scrub, args = secrets.scrubber.within, _split(job.task, job.args, job.meta, marks)[0]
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
    echoes = {name: secrets.shown(getattr(job, name), name) for name in ("progress", "result")}
    return msgspec.structs.replace(job, key=key, last_error=last_error, args=args, errors=errors, **echoes)


class Secrets:
    """The secrets of one job: the names that it declares, and the values that are known to be secret."""

    def __init__(self, job: JobInfo, marks: Marks) -> None:
        self.names = _names(job.task, job.meta, marks)
        self.values = _split(job.task, job.args, job.meta, marks)[1]
        self.learn(job.result, "result")

    def learn(self, value: Any, *place: str) -> None:
        """Take note of the secrets in a value at a place such as ("steps", NAME). Call it before `shown`."""
        _hide_paths(value, place, self.names, self.values)

    @cached_property
    def scrubber(self) -> "Scrubber":
        return Scrubber(self.values)

    def shown(self, value: Any, *place: str) -> Any:
        return self.scrubber.within(_hide_paths(value, place, self.names, []))


def hide_arguments(task: str, args: Any, marks: Marks, meta: Mapping[str, Any] | None = None) -> Any:
    """Hide the secrets in arguments that belong to no job yet, such as a schedule's."""
    return _split(task, args, meta, marks)[0]


def names_of(meta: str | None, declared: Iterable[str]) -> set[str]:
    """The secret arguments of a job with this stored meta."""
    return {*declared, *(_marked(codec.peek(meta)) if meta and '"secret"' in meta else ())}


def values_of(args: str, names: Collection[str]) -> list[Any]:
    """The secrets in stored arguments."""
    return _hide_arguments(codec.peek(args), names)[1] if names else []


def decoded_values_of(arguments: Mapping[str, Any], names: Collection[str]) -> Any:
    """The secrets in arguments as a task receives them."""
    roots = {root_of(name) for name in names}
    plain = msgspec.to_builtins(
        {name: value for name, value in arguments.items() if name in roots or name in names},
        builtin_types=_DECODED_TYPES,
        enc_hook=lambda value: value.model_dump() if hasattr(value, "model_dump") else str(value),
    )
    return _hide_arguments(plain, names)[1]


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
    if task == JOB_SET_TASK and isinstance(args, dict):
        shown, secrets = dict(args), []
        for name, call in args.items():
            if isinstance(call, dict) and isinstance(spec := call.get("spec"), dict):
                hidden, more = _split(
                    str(spec.get("task")), call.get("args"), codec.peek(spec.get("meta")), marks
                )
                shown[name] = call | {"args": hidden}
                secrets += more
        return shown, secrets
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
    found: list[Any] = []
    return _hide_paths(args, (), names, found), found


def _hide_paths(value: Any, path: tuple[str, ...], names: Collection[str], found: list[Any]) -> Any:
    """Hide each field whose dotted path ends in one of `names`, and add it to `found`. Lists add no part."""
    if not names or value is None:
        return value
    if any((tail := ".".join(path[start:])) in names or f"*.{tail}" in names for start in range(len(path))):
        found.append(value)
        return HIDDEN
    if isinstance(value, dict) and len(path) < codec.MAX_DEPTH:
        return {name: _hide_paths(item, (*path, str(name)), names, found) for name, item in value.items()}
    return (
        [_hide_paths(item, path, names, found) for item in value]
        if isinstance(value, list | tuple)
        else value
    )


def root_of(name: str) -> str | None:
    """The parameter that a secret's name begins with, or None for a result, a step or any field."""
    root = name.partition(".")[0]
    return None if root in ("result", "steps", "progress", "stream", "*") else root


def _hide_in_graph(graph: dict[str, Any], marks: Marks, found: list[Any]) -> dict[str, Any]:
    """A workflow's arguments are its graph, which holds those of every step."""
    steps = [dict(step) for step in graph["steps"]]
    for step in steps:
        names = _names(step["spec"]["task"], codec.peek(step["spec"].get("meta")), marks)
        if "args" in step:
            step["args"], secrets = _hide_arguments(step["args"], names)
            found += secrets
        if (
            (fan_out := step.get("fan_out"))
            and any(root_of(name) == fan_out["item"] for name in names)
            and fan_out.get("items")
        ):
            found.append(fan_out["items"])
            step["fan_out"] = fan_out | {"items": [HIDDEN] * len(fan_out["items"])}
        if undo := step.get("undo"):
            undo_args, secrets = _split(
                undo["spec"]["task"], undo.get("args", {}), codec.peek(undo["spec"].get("meta")), marks
            )
            step["undo"] = undo | {"args": undo_args}
            found += secrets
        if step.get("workflow"):
            step["workflow"] = _hide_in_graph(step["workflow"], marks, found)
    return graph | {"steps": steps}


def values_in(value: Any, names: Collection[str], *place: str) -> list[Any]:
    """The secrets in a JSON value at a place such as ("steps", NAME)."""
    found: list[Any] = []
    _hide_paths(value, place, names, found)
    return found


def names_by_step(graph: Any, marks: Marks) -> dict[str, set[str]]:
    """The secret names of each step of a workflow that has any."""
    with suppress(msgspec.DecodeError, RecursionError):  # SQL can give any job a workflow's task
        steps = load_graph(msgspec.json.encode(graph)).steps
        return {
            n.name: found for n in steps if (found := _names(n.spec.task, codec.peek(n.spec.meta), marks))
        }
    return {}
