"""`oarlock enqueue`."""

import sys
from typing import Annotated, Any

import msgspec
import typer

from oarlock.cli.common import DatabaseOption, JsonOption, open_app, parse_time, print_json
from oarlock.errors import InvalidJob
from oarlock.loading import load_app
from oarlock.retry import Retry


def enqueue(
    task: Annotated[str, typer.Argument(help="The task's name.")],
    args: Annotated[str, typer.Argument(help="A JSON object, or - to read one from standard input.")] = "{}",
    database: DatabaseOption = None,
    app: Annotated[
        str | None,
        typer.Option(metavar="MODULE:APP", help="Check against this app, and use its declarations."),
    ] = None,
    queue: str | None = None,
    priority: Annotated[int | None, typer.Option(help="Higher runs first.")] = None,
    delay: Annotated[float | None, typer.Option(help="Seconds.")] = None,
    run_at: Annotated[str | None, typer.Option(help="An ISO 8601 time with its offset.")] = None,
    attempts: Annotated[int | None, typer.Option(help="At most this many, the first included.")] = None,
    timeout: Annotated[float | None, typer.Option(help="Seconds for one attempt.")] = None,
    expires: Annotated[float | None, typer.Option(help="Seconds until it may no longer start.")] = None,
    tenant: str | None = None,
    retention: Annotated[float | None, typer.Option(help="Seconds to keep it once it has completed.")] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for the job, and print its result.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Enqueue a job, and print its id."""
    producer = load_app(app) if app else open_app(database)
    if app and database:
        producer._point_at(database)
    options: dict[str, Any] = {
        "queue": queue,
        "priority": priority,
        "delay": delay,
        "run_at": parse_time("--run-at", run_at),
        "retry": None if attempts is None else Retry(attempts),
        "timeout": timeout,
        "expires": expires,
        "tenant": tenant,
        "retention": retention,
    }
    given = {option: value for option, value in options.items() if value is not None}
    job = producer.enqueue(task, parse_arguments(args), **given)
    if as_json:
        print_json({"id": job.id, "created": job.created} | ({"result": job.result()} if wait else {}))
    elif wait:
        print_json(job.result())
    else:
        print(job.id)


def parse_arguments(text: str) -> dict[str, Any]:
    try:
        source = sys.stdin.buffer.read().decode("utf-8-sig") if text == "-" else text
        return msgspec.json.decode(source, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidJob(
            f"""the arguments must be a JSON object in UTF-8, such as '{{"n": 1}}': {error}"""
        ) from None
