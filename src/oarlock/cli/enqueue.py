"""`oarlock enqueue`."""

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

import msgspec
import typer

from oarlock.app import App
from oarlock.cli.common import DatabaseOption, JsonOption, print_json
from oarlock.cli.job_options import job_options, with_shared_flags
from oarlock.client.job import Job
from oarlock.model.call import Call
from oarlock.model.codec import DEFAULT_MAX_BYTES
from oarlock.model.errors import InvalidJob
from oarlock.model.json_options import from_plain
from oarlock.model.options import check_option
from oarlock.model.unset import given
from oarlock.worker.loading import load_app

AppOption = Annotated[
    str | None, typer.Option(metavar="MODULE:APP", help="Check against this app, and use its declarations.")
]
Arguments = Annotated[str, typer.Argument(help="A JSON object, or - to read one from standard input.")]

_BAD_JSON = (msgspec.DecodeError, UnicodeError, RecursionError)
# Escapes and indentation can make JSON as it is written several times as long as it is when stored.
_WRITTEN_PER_STORED_BYTE = 8


@with_shared_flags(job_options)
def enqueue(
    options: dict[str, Any],
    task: Annotated[str | None, typer.Argument(help="The task's name.")] = None,
    args: Arguments = "{}",
    lines: Annotated[
        typer.FileBinaryRead | None,
        typer.Option(
            metavar="FILE",
            help='Enqueue a job for each line, all or none: {"task": ..., "args": ..., "key": ...}. '
            "The command line gives the defaults. - is standard input.",
        ),
    ] = None,
    database: DatabaseOption = None,
    app: AppOption = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for the job, and print its result.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Enqueue a job, or one for each line of a file, and print the ids."""
    producer = open_producer(app, database)
    if lines is not None:
        defaults = options | given(task=task, args=parse_arguments(args, producer))
        jobs = producer.enqueue_many(_calls(producer, lines, defaults))
        return print_jobs(jobs, wait=wait, as_json=as_json)
    if task is None:
        raise InvalidJob("give a task's name, or --lines")
    job = producer.enqueue(task, parse_arguments(args, producer), **options)
    return print_json(_summary(job, wait)) if as_json else print_jobs([job], wait=wait, as_json=False)


def open_producer(app: str | None, database: str | None) -> App:
    producer = load_app(app) if app else App(database)
    if app and database:
        producer._point_at(database)
    return producer


def print_jobs(jobs: Sequence[Job[Any]], *, wait: bool, as_json: bool) -> None:
    if as_json:
        print_json([_summary(job, wait) for job in jobs])
    else:
        for job in jobs:
            print_json(job.result() if wait else job.id)


def parse_arguments(text: str, producer: App | None = None) -> dict[str, Any]:
    try:
        source = _read(sys.stdin.buffer.read, producer).decode("utf-8-sig") if text == "-" else text
        return msgspec.json.decode(source, type=dict[str, Any])
    except _BAD_JSON as error:
        raise InvalidJob(
            f"""the arguments must be a JSON object in UTF-8, such as '{{"n": 1}}': {error}"""
        ) from None


def _read(read: Callable[[int], bytes], producer: App | None) -> bytes:
    most = _WRITTEN_PER_STORED_BYTE * (producer._max_payload_bytes if producer else DEFAULT_MAX_BYTES)
    if len(data := read(most + 1)) > most:
        raise InvalidJob(f"the input for one job is over the limit of {most:,} bytes")
    return data


def _summary(job: Job[Any], wait: bool) -> dict[str, Any]:
    return {"id": job.id, "created": job.created} | ({"result": job.result()} if wait else {})


def _calls(producer: App, lines: typer.FileBinaryRead, defaults: dict[str, Any]) -> Iterator[Call[Any]]:
    for number in itertools.count(1):
        try:
            if not (line := _read(lines.readline, producer)):
                return
            if text := line.decode("utf-8-sig").strip():
                fields = defaults | from_plain(msgspec.json.decode(text, type=dict[str, Any]))
                task, args = fields.pop("task", None), fields.pop("args")
                for option in fields:
                    check_option(option, None)
                yield producer.bind(task, args, **fields)
        except _BAD_JSON as error:
            raise InvalidJob(f"line {number} is not a JSON object in UTF-8: {error}") from None
        except InvalidJob as error:
            raise InvalidJob(f"line {number}: {error}") from None
