"""Turning an exception into a `Failure`: text of bounded length, free of secrets and control characters."""

import itertools
import sys
import traceback

from oarlock.model.attempt import scrubbed
from oarlock.model.claims import MAX_MESSAGE, MAX_TRACEBACK, Failure
from oarlock.model.control_flow import Fail, RetryIn, Snooze, contents_of
from oarlock.telemetry.logs import printable

_RUN_STEPS = ("oarlock.tasks.", "oarlock.store.database.runner")


def describe(error: BaseException) -> Failure:
    frames = error.__traceback__
    while frames and frames.tb_next and _leads_to_user_code(frames.tb_frame.f_globals):
        frames = frames.tb_next
    try:
        text = "".join(traceback.format_exception(type(error), error, frames))
    except BaseException:
        text = "".join(traceback.format_tb(frames))
    # "unhandled errors in a TaskGroup" says nothing,
    # so a group is named after its `Fail`, or after its errors if they are of one kind.
    raised = contents_of(error)
    errors = [each for each in raised if not isinstance(each, Snooze | RetryIn)]
    errors = [each for each in errors if isinstance(each, Fail)] or errors
    errors = errors or [each for each in raised if isinstance(each, RetryIn)] or raised
    named = errors[0] if all(isinstance(each, Fail | type(errors[0])) for each in errors) else error
    kind, message = type(named), message_of(named)
    if isinstance(named, BaseExceptionGroup):
        listed = "; ".join(f"{type(each).__name__}: {message_of(each)}" for each in errors)
        message = storable(listed, MAX_MESSAGE)
    qualified = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    return Failure(
        storable(kind.__name__, 200),
        message,
        storable(text, MAX_TRACEBACK),
        storable(qualified, 400),
    )


def _leads_to_user_code(module: dict[str, object]) -> bool:
    """The frames above a task, and those between a durable call and its step's function."""
    return "HIDDEN_FROM_TRACEBACKS" in module or str(module.get("__name__")).startswith(_RUN_STEPS)


def stack_of(thread: int) -> str | None:
    """Where a thread is in its task, as a traceback."""
    frames = itertools.takewhile(
        lambda each: "HIDDEN_FROM_TRACEBACKS" not in each[0].f_globals,
        traceback.walk_stack(frame) if (frame := sys._current_frames().get(thread)) else (),
    )
    lines = traceback.StackSummary.extract(frames).format()[::-1]
    return (
        storable("".join(["Traceback (most recent call last):\n", *lines]), MAX_TRACEBACK) if lines else None
    )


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
