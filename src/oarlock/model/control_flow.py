"""The exceptions that steer a job when they leave its task."""

from datetime import timedelta

from oarlock.model import checks


class Fail(Exception):
    """Raise in a task to fail its job for good, whatever attempts remain."""


class Snooze(Exception):
    """Raise in a task to run its job again after `seconds`, without spending an attempt."""

    def __init__(self, seconds: float | timedelta) -> None:
        super().__init__(seconds)
        self.seconds = checks.duration("Snooze", seconds)


class RetryIn(Exception):
    """Raise in a task to spend an attempt, as any error does, and try again after `seconds`."""

    def __init__(self, seconds: float | timedelta, message: str = "") -> None:
        super().__init__(seconds, message)
        self.seconds = checks.duration("RetryIn", seconds)
        self.message = message

    def __str__(self) -> str:
        cause = self.__cause__ or self.__context__
        return self.message or (f"{type(cause).__name__}: {cause}" if cause else f"{self.seconds:g} s")


class Suspended(BaseException):
    """Unwinds a task once a durable call has set `Attempt._outcome`. Catching it changes nothing."""


def contents_of(error: BaseException) -> list[BaseException]:
    """The exceptions inside a group, such as `asyncio.TaskGroup` raises, or else the error itself."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for member in error.exceptions for leaf in contents_of(member)]
    return [error]
