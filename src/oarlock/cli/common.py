"""The options that commands share, and how they print."""

import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any

import msgspec
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from oarlock.model.errors import InvalidJob
from oarlock.model.recurrence.interval import parse_period
from oarlock.telemetry.logs import printable


def not_blank(url: str | None) -> str | None:
    # `--database "$UNSET"` gives a blank. Treated as no flag, it would select the default database instead.
    if url is not None and not url.strip():
        raise typer.BadParameter("it is empty")
    return url


DatabaseOption = Annotated[
    str | None,
    typer.Option(
        "--database",
        metavar="URL",
        callback=not_blank,
        help="Defaults to $OARLOCK_DATABASE_URL, then $DATABASE_URL, then sqlite:///oarlock.db.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]

STATE_COLOURS = {
    "scheduled": "blue",
    "ready": "cyan",
    "blocked": "magenta",
    "running": "yellow",
    "completed": "green",
    "failed": "red",
    "cancelled": "bright_black",
}


def command_group(help: str) -> typer.Typer:
    return typer.Typer(help=help, no_args_is_help=True, rich_markup_mode=None)


def parse_duration(text: str | float) -> float:
    """Seconds, or a length of time such as `5m`, `1.5h`, `250ms` or `1d2h`."""
    with suppress(ValueError):
        return float(text)
    try:
        if scaled := re.fullmatch(r"\s*(\d*\.?\d+)\s*([a-z]+)\s*", str(text).lower()):
            return float(scaled[1]) * (0.001 if scaled[2] == "ms" else parse_period(f"1{scaled[2]}"))
        return parse_period(str(text))
    except ValueError:
        raise typer.BadParameter(f"{text!r:.40} is no length of time: write it like 90, 5m or 1d2h") from None


def duration_option(help: str) -> Any:
    return typer.Option(parser=parse_duration, metavar="DURATION", help=help)


ForOption = Annotated[
    float | None, typer.Option("--for", parser=parse_duration, metavar="DURATION", help="How long it lasts.")
]
UntilOption = Annotated[
    str | None, typer.Option(metavar="TIME", help="When it ends, in ISO 8601 with an offset.")
]


def pause_end(duration: float | None, until: str | None) -> tuple[dict[str, Any], str]:
    """--for and --until as keywords for a `pause` method, and as the end of a printed sentence."""
    words = f" until {until}" if until else f" for {duration:,g} s" if duration else ""
    return {"duration": duration, "until": parse_time("--until", until)}, words


def parse_time(option: str, text: str | None, *, needs_zone: bool = True) -> datetime | None:
    try:
        moment = None if text is None else datetime.fromisoformat(text)
    except ValueError:
        raise InvalidJob(
            f"{option} must be an ISO 8601 time, such as 2030-01-31T09:00:00Z, not {text!r}"
        ) from None
    if needs_zone and moment and moment.tzinfo is None:
        raise InvalidJob(
            f"{option} needs a time zone, as in {moment.isoformat()}Z or {moment.isoformat()}+01:00"
        )
    return moment


def comma_list(values: Iterable[str] | None) -> list[str]:
    """The values of an option that may be repeated, or separated by commas."""
    return [item.strip() for value in values or () for item in value.split(",") if item.strip()]


def print_json(value: object) -> None:
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def cell(value: object) -> Text:
    """A table cell. Users' text is escaped, so that it cannot act as Rich markup or terminal codes."""
    match value:
        case Text():
            return value
        case None:
            return Text("")
        case datetime():
            return Text(value.astimezone().strftime("%Y-%m-%d %H:%M:%S"))
        case int() if not isinstance(value, bool):
            return Text(str(value), justify="right")
    return Text(printable(str(value)))


def console() -> Console:
    return Console(width=None if sys.stdout.isatty() else 1000, highlight=False)


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]], empty: str) -> None:
    if not rows:
        print(empty)
        return
    table = Table(*headings, box=None, pad_edge=False, header_style="bold")
    for row in rows:
        table.add_row(*map(cell, row))
    console().print(table)


def print_fields(fields: Iterable[tuple[str, object]]) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    for name, value in fields:
        if value not in (None, ""):
            table.add_row(name, cell(str(value) if isinstance(value, int) else value))
    console().print(table)
