"""The flags for a job's options, and `with_shared_flags`, which adds a set of flags to a command."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Annotated, Any

import typer

from oarlock.cli.common import comma_list, duration_option, parse_duration, parse_time
from oarlock.model.errors import InvalidJob
from oarlock.model.limits import Limit
from oarlock.model.retry import Retry
from oarlock.model.unset import given

Command = Callable[..., None]

_BOUND = re.compile(r",(?:(concurrency|rate|cost)=(\d{1,10})|(per|on_failure)=([\w.]+)|(ordered|shared))$")


def with_shared_flags(flags: Callable[..., object]) -> Callable[[Command], Command]:
    """Give a command the parameters of `flags`, whose result it receives as its first parameter."""
    options = inspect.signature(flags).parameters

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_flags(**values: Any) -> None:
            command(flags(**{name: values.pop(name) for name in options}), **values)

        _, *own = inspect.signature(command).parameters.values()
        parameters = [*own, *options.values()]
        vars(with_flags)["__signature__"] = inspect.Signature(parameters)
        with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return with_flags

    return decorate


def job_options(
    queue: str | None = None,
    priority: Annotated[int | None, typer.Option(help="Higher runs first.")] = None,
    delay: Annotated[float | None, duration_option("How long until it is due.")] = None,
    run_at: Annotated[str | None, typer.Option(help="An ISO 8601 time with its offset.")] = None,
    attempts: Annotated[int | None, typer.Option(help="At most this many, the first included.")] = None,
    retry_delays: Annotated[
        list[str] | None,
        typer.Option(metavar="DURATION,...", help="The waits between attempts. The last repeats."),
    ] = None,
    timeout: Annotated[float | None, duration_option("Time for one attempt.")] = None,
    expires: Annotated[float | None, duration_option("Time until it may no longer start.")] = None,
    key: Annotated[str | None, typer.Option(help="Only one unfinished job may have it.")] = None,
    on_conflict: Annotated[str | None, typer.Option(help="skip, replace or preserve_run_at.")] = None,
    key_while: Annotated[str | None, typer.Option(help="unfinished or waiting.")] = None,
    append: Annotated[str | None, typer.Option(help="A list argument that a replacement adds to.")] = None,
    debounce: Annotated[
        float | None, duration_option("How long the key must be quiet before it runs.")
    ] = None,
    max_wait: Annotated[float | None, duration_option("The longest that --debounce waits.")] = None,
    throttle: Annotated[float | None, duration_option("Time between accepted jobs of the key.")] = None,
    idempotency_key: Annotated[str | None, typer.Option(help="A repeat answers with the first job.")] = None,
    limit: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME,BOUND,...",
            help="Bounds: concurrency=N, rate=N, per=DURATION, cost=N, ordered, on_failure=continue, shared.",
        ),
    ] = None,
    group: Annotated[str | None, typer.Option(help="Groups in a queue take turns.")] = None,
    weight: Annotated[int | None, typer.Option(help="How many jobs the group gets in a turn.")] = None,
    tenant: str | None = None,
    labels: Annotated[list[str] | None, typer.Option(help="Separated by commas.")] = None,
    dead_letter: Annotated[str | None, typer.Option(help="A queue that gets a copy if it fails.")] = None,
    retention: Annotated[float | None, duration_option("How long to keep it once it has completed.")] = None,
    job_set: Annotated[int | None, typer.Option(metavar="ID", help="The job set that it joins.")] = None,
    encrypt: Annotated[bool | None, typer.Option(help="With the first of $OARLOCK_ENCRYPTION_KEYS.")] = None,
) -> dict[str, Any]:
    options = given(**locals())  # each flag is the option of the same name, unless converted below
    for flag in ("attempts", "retry_delays", "limit", "labels"):
        options.pop(flag, None)
    retry = given(
        attempts=attempts, delay=[parse_duration(each) for each in comma_list(retry_delays)] or None
    )
    return options | given(
        run_at=parse_time("--run-at", run_at),
        retry=Retry(**retry) if retry else None,
        limits=[_parse_limit(text) for text in limit] if limit else None,
        labels=comma_list(labels) or None,
    )


def _parse_limit(text: str) -> Limit:
    """Parse NAME,BOUND,... from the right, so that the name may hold commas."""
    name = text
    bounds: dict[str, Any] = {}
    while found := _BOUND.search(name):
        counted, count, field, value, flag = found.groups()
        value = int(count) if counted else parse_duration(value) if field == "per" else value or True
        bounds[counted or field or flag] = value
        name = name[: found.start()]
    if not bounds or re.search(r",\s*(concurrency|rate|per|cost|on_failure)=", name):
        raise InvalidJob(f"--limit must be a name and its bounds, such as mail,rate=5,per=60, not {text!r}")
    return Limit(name, **bounds)
