"""Turning an exception into a `Failure`: text of bounded length, free of secrets and control characters."""

import traceback

from oarlock.model.attempt import scrubbed
from oarlock.model.claims import MAX_MESSAGE, MAX_TRACEBACK, Failure
from oarlock.telemetry.logs import printable


def describe(error: BaseException) -> Failure:
    frames = error.__traceback__
    while frames and frames.tb_next and "HIDDEN_FROM_TRACEBACKS" in frames.tb_frame.f_globals:
        frames = frames.tb_next
    try:
        text = "".join(traceback.format_exception(type(error), error, frames))
    except BaseException:
        text = "".join(traceback.format_tb(frames))
    return Failure(storable(type(error).__name__, 200), message_of(error), storable(text, MAX_TRACEBACK))


def message_of(error: BaseException) -> str:
    try:
        return storable(str(error), MAX_MESSAGE)
    except BaseException:
        return "(its __str__ raised)"


def storable(text: str, limit: int) -> str:
    """The text without secrets, cut in the middle to `limit`, and with control characters escaped."""
    text = scrubbed(text)  # before cutting, as half of a secret would not be recognised
    if len(text) > limit:
        text = f"{text[: limit // 2]} [... {len(text) - limit:,} characters cut ...] {text[-limit // 2 :]}"
    return printable(text, keep="\n\t")
