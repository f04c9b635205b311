"""Job options: checked where they are given, merged, and turned into the Spec that is stored."""

import difflib
import re
import string
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, Literal, TypedDict, get_args

import msgspec

from oarlock.model import checks, codec
from oarlock.model.checks import Duration
from oarlock.model.errors import InvalidJob
from oarlock.model.limits import Bound, Flow, Limit, checked_cost, dump_flow
from oarlock.model.records import Spec
from oarlock.model.retry import Retry, dump_retry

Executor = Literal["process"]
OnConflict = Literal["skip", "replace", "preserve_run_at"]
KeyWhile = Literal["unfinished", "waiting"]

MAX_LIMITS = 16
MAX_LABELS = 32
MAX_SECRETS = 100
MAX_WEIGHT = 1000


class Options(TypedDict, total=False):
    """What `@app.task`, `using` and `app.enqueue` accept. None in `using` clears a declared option."""

    queue: str | None
    priority: int | None
    delay: Duration | None
    run_at: datetime | None
    retry: Retry | None
    timeout: Duration | None
    expires: Duration | datetime | None
    executor: Executor | None
    key: str | None
    on_conflict: OnConflict | None
    key_while: KeyWhile | None
    append: str | None
    debounce: Duration | None
    max_wait: Duration | None
    throttle: Duration | None
    idempotency_key: str | None
    limits: Sequence[Limit] | None
    group: str | None
    weight: int | None
    tenant: str | None
    labels: Sequence[str] | None
    dead_letter: str | None
    retention: Duration | None
    secret: Sequence[str] | None
    encrypt: bool | None
    job_set: int | None


def _retry(option: str, value: object) -> str:
    if not isinstance(value, Retry):
        raise checks.refuse(option, "a Retry, such as Retry(attempts=3)", value)
    return dump_retry(value)


def _expires(option: str, value: object) -> float | datetime:
    if isinstance(value, datetime):
        checks.timestamp(option, value)
        return value
    return checks.positive_duration(option, value)


def _items(option: str, value: object, most: int) -> list[Any]:
    if not isinstance(value, list) and (
        isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable)
    ):
        raise checks.refuse(option, "a list", value)
    items = list(value)
    if len(items) > most:
        raise InvalidJob(f"{option} has {len(items)} entries, over the limit of {most}")
    return items


def _limits(option: str, value: object) -> tuple[Bound, ...]:
    """A cost that is a template stays one in its Bound, until `SpecTemplate` fills it in."""
    limits = _items(option, value, MAX_LIMITS)
    if not all(isinstance(limit, Limit) for limit in limits):
        raise checks.refuse(option, "a list of Limit", value)
    return _bounds(*limits)


@lru_cache(maxsize=4096)
def _bounds(*limits: Limit) -> tuple[Bound, ...]:
    if len({limit.name for limit in limits}) < len(limits):
        raise InvalidJob("two limits have the same name: give one Limit both bounds")
    if sum(limit.ordered for limit in limits) > 1:
        raise InvalidJob("a job can have only one ordered limit")
    return tuple(Bound(**vars(limit)) for limit in limits)


def _labels(option: str, value: object) -> tuple[str, ...]:
    return tuple(checks.name("a label", label) for label in _items(option, value, MAX_LABELS))


def _secret(option: str, value: object) -> tuple[str, ...]:
    return tuple(checks.name("a secret argument's name", name) for name in _items(option, value, MAX_SECRETS))


_CHECKS: dict[str, Callable[[str, object], Any]] = {
    "queue": checks.name,
    "priority": lambda option, value: checks.integer(option, value, -checks.MAX_INTEGER - 1),
    "delay": checks.duration,
    "run_at": checks.timestamp,
    "retry": _retry,
    "timeout": checks.positive_duration,
    "expires": _expires,
    "executor": lambda option, value: checks.choice(option, value, get_args(Executor)),
    "key": checks.key,
    "on_conflict": lambda option, value: checks.choice(option, value, get_args(OnConflict)),
    "key_while": lambda option, value: checks.choice(option, value, get_args(KeyWhile)),
    "append": checks.name,
    "debounce": checks.positive_duration,
    "max_wait": checks.positive_duration,
    "throttle": checks.positive_duration,
    "idempotency_key": checks.key,
    "limits": _limits,
    "group": checks.name,
    "weight": lambda option, value: checks.integer(option, value, 1, MAX_WEIGHT),
    "tenant": checks.name,
    "labels": _labels,
    "dead_letter": checks.name,
    "retention": checks.duration,
    "secret": _secret,
    "encrypt": checks.boolean,
    "job_set": lambda option, value: checks.integer(option, value, 1, checks.MAX_ID),
}

_NEEDS = {
    "on_conflict": "key",
    "key_while": "key",
    "append": "key",
    "debounce": "key",
    "throttle": "key",
    "max_wait": "debounce",
    "weight": "group",
}
_EXCLUSIVE = [
    ("delay", "run_at"),
    ("debounce", "delay"),
    ("debounce", "run_at"),
    ("debounce", "throttle"),
    ("debounce", "on_conflict"),
]
_FIELD = re.compile(r"([^\W\d]\w*)(?:\.\w+|\[[^\]]+\])*")
_OF_FLOW = {"limits": (), "group": "", "weight": 1, "labels": ()}
_OF_META = ("executor", "secret", "encrypt", "job_set")
_TEMPLATED = ("key", "idempotency_key", "group", "tenant", "labels", "limits")


def check_option(option: str, value: object) -> Any:
    """One option's value as it is stored."""
    if option not in _CHECKS:
        guesses = difflib.get_close_matches(option, _CHECKS, n=1)
        raise InvalidJob(f"unknown option {option!r}" + "".join(f"; did you mean {g!r}?" for g in guesses))
    return None if value is None else _CHECKS[option](option, value)


class Settings:
    """Checked options. Those named in `templates` are still to be filled in from the arguments."""

    def __init__(self, values: dict[str, Any] | None = None, templates: Iterable[str] = ()) -> None:
        self.values = values or {}
        self.templates = frozenset(templates)

    def overridden(self, options: Mapping[str, object]) -> "Settings":
        given = {option: check_option(option, value) for option, value in options.items()}
        values = self.values | given
        if given.get("delay") is not None or given.get("run_at") is not None:
            values |= {"delay": given.get("delay"), "run_at": given.get("run_at")}
        if None in values.values():
            for option, needed in _NEEDS.items():
                if needed in given and given[needed] is None and option not in given:
                    values[option] = given[option] = None
            values = {option: value for option, value in values.items() if value is not None}
        _check_combination(values)
        return Settings(values, self.templates and self.templates - given.keys())

    def as_templates(self, accepts: Callable[[str], bool]) -> "Settings":
        """The same settings, with braces standing for the arguments that `accepts` knows."""
        templates = set()
        for option in _TEMPLATED:
            for text in _texts(self.values.get(option, ())):
                if "{" in text or "}" in text:
                    _check_template(option, text, accepts)
                    templates.add(option)
        return Settings(self.values, templates)

    def spec(self, task: str) -> Spec:
        """The Spec as it stands, with any templates not filled in."""
        values = dict(self.values)
        if not values.keys().isdisjoint(_OF_FLOW):
            if "limits" in values and "limits" not in self.templates:
                refuse_cost_templates(values["limits"])
            parts = [values.pop(option, default) for option, default in _OF_FLOW.items()]
            values["flow"], values["line"] = _stored_flow(values.get("tenant", ""), *parts)
        if isinstance(values.get("expires"), datetime):
            values["expires_at"] = values.pop("expires").timestamp()
        if not values.keys().isdisjoint(_OF_META):
            values["parent_id"] = values.get("job_set")
            meta = {option: value for option in _OF_META if (value := values.pop(option, ())) != ()}
            values["meta"] = codec.encode(meta) if meta else None
        if "debounce" in values:
            values |= {"on_conflict": "replace", "delay": values.pop("debounce")}
        return Spec(task=task, **values)


class SpecTemplate:
    """Makes each job's Spec from its arguments, redoing only the fields that depend on them."""

    def __init__(self, settings: Settings, task: str) -> None:
        self._values = settings.values
        self._spec = settings.spec(task)
        self._keys = [option for option in ("key", "idempotency_key") if option in settings.templates]
        self._of_flow = sorted(settings.templates.difference(self._keys))
        self._texts = [(option, text) for option in self._of_flow for text in _texts(self._values[option])]
        self._with_flow = lru_cache(maxsize=4096)(self._spec_with_flow)

    def fill(self, arguments: Mapping[str, Any]) -> Spec:
        spec = self._spec
        if self._texts:
            spec = self._with_flow(*[_fill(option, text, arguments) for option, text in self._texts])
        for option in self._keys:
            key = checks.key(option, _fill(option, self._values[option], arguments))
            spec = msgspec.structs.replace(spec, **{option: key})
        return spec

    def _spec_with_flow(self, *texts: str) -> Spec:
        filled, values = iter(texts), dict(self._values)
        for option in self._of_flow:
            if option == "limits":
                values[option] = tuple(_filled_bound(bound, filled) for bound in values[option])
            else:
                names = tuple(checks.name(option, next(filled)) for _ in _texts(values[option]))
                values[option] = names if option == "labels" else names[0]
        return Settings(values).spec(self._spec.task)


def refuse_cost_templates(bounds: Iterable[Bound]) -> None:
    for bound in bounds:
        if not isinstance(bound.cost, int):
            raise InvalidJob(
                f"Limit({bound.name!r}) has a template for its cost, which only @app.task fills in: "
                "give a number"
            )


def _filled_bound(bound: Bound, texts: Iterator[str]) -> Bound:
    name, cost = checks.name("limits", next(texts)), bound.cost
    if not isinstance(cost, int):
        text = next(texts)
        try:
            cost = float(text)
        except ValueError:
            raise checks.refuse(f"Limit({name!r}) cost", "a number", text) from None
    return msgspec.structs.replace(
        bound, name=name, cost=checked_cost(name, cost, bound.concurrency, bound.rate)
    )


@lru_cache(maxsize=4096)
def _stored_flow(
    tenant: str, limits: tuple[Bound, ...], group: str, weight: int, labels: tuple[str, ...]
) -> tuple[str | None, str | None]:
    """A Spec's `flow` and `line`."""
    flow = Flow(
        tuple(sorted(limits, key=lambda bound: bound.name)), group, weight, labels=tuple(sorted(set(labels)))
    )
    return dump_flow(flow), next((bound.identity(tenant) for bound in limits if bound.ordered), None)


@lru_cache(maxsize=256)
def _check_names(*options: str) -> None:
    for option, needed in _NEEDS.items():
        if option in options and needed not in options:
            raise InvalidJob(f"{option} has no meaning without {needed}")
    for one, other in _EXCLUSIVE:
        if one in options and other in options:
            raise InvalidJob(f"{one} and {other} cannot be combined")


def _check_combination(values: Mapping[str, Any]) -> None:
    _check_names(*values)
    replaces = "debounce" in values or values.get("on_conflict", "skip") != "skip"
    if "append" in values and not replaces:
        raise InvalidJob("append needs debounce, or on_conflict='replace' or 'preserve_run_at'")
    if "key_while" in values and replaces:
        raise InvalidJob("key_while applies only to on_conflict='skip'")
    if "max_wait" in values and values["max_wait"] < values["debounce"]:
        raise InvalidJob("max_wait cannot be shorter than debounce")
    if "dead_letter" in values and values["dead_letter"] == values.get("queue", "default"):
        raise InvalidJob("dead_letter cannot be the job's own queue")
    expires = values.get("expires")
    start, end = (values.get("delay", values.get("debounce")), expires)
    if isinstance(expires, datetime):
        start, end = values.get("run_at"), expires.timestamp()
    if start is not None and end is not None and end <= start:
        raise InvalidJob("the job expires before it is due")


def _texts(value: str | tuple[str | Bound, ...]) -> list[str]:
    if isinstance(value, str):
        return [value]
    parts = [(item,) if isinstance(item, str) else (item.name, item.cost) for item in value]
    return [text for part in parts for text in part if isinstance(text, str)]


def _check_template(option: str, template: str, accepts: Callable[[str], bool]) -> None:
    try:
        fields = [parts[1:] for parts in string.Formatter().parse(template)]
    except ValueError as error:
        raise InvalidJob(f"the {option} template {template!r} is malformed: {error}") from None
    for field, format_spec, conversion in fields:
        if field is None:
            continue
        named = _FIELD.fullmatch(field)
        if not named or not accepts(named[1]):
            raise InvalidJob(
                f"the {option} template {template!r} names no parameter of the task: {{{field}}}"
            )
        if conversion not in (None, "r", "s", "a"):
            raise InvalidJob(f"the {option} template {template!r} has an unknown conversion !{conversion}")
        _check_template(option, format_spec or "", accepts)


def _fill(option: str, template: str, arguments: Mapping[str, Any]) -> str:
    try:
        return template.format_map(arguments)
    except (LookupError, AttributeError, TypeError, ValueError) as error:
        raise InvalidJob(f"the {option} template {template!r} cannot be filled in: {error!r}") from None
