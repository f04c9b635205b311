"""The exceptions that steer a job when they leave its task."""

from datetime import timedelta

from oarlock.model import checks
from oarlock.model.errors import InvalidJob
from oarlock.model.limits import Pause


class Fail(Exception):
    """Raise in a task to fail its job for good, whatever attempts remain."""


class Snooze(Exception):
    """Raise in a task to run its job again after `seconds`, without spending an attempt.

    A `limit`, `queue` or `tenant` is paused for as long. True stands for the job's own queue or tenant.
    """

    _pause: Pause | None = None  # for one that a replay rebuilds, without `__init__`

    def __init__(
        self,
        seconds: float | timedelta,
        *,
        limit: str | None = None,
        queue: str | bool = False,
        tenant: str | bool = False,
    ) -> None:
        super().__init__(seconds)
        self.seconds = checks.duration("Snooze", seconds)
        self._pause = checked_pause(self.seconds, limit, queue, tenant)


class RetryIn(Exception):
    """Raise in a task to spend an attempt, as any error does, and try again after `seconds`.

    It can pause what `Snooze` can.
    """

    _pause: Pause | None = None

    def __init__(
        self,
        seconds: float | timedelta,
        message: str = "",
        *,
        limit: str | None = None,
        queue: str | bool = False,
        tenant: str | bool = False,
    ) -> None:
        super().__init__(seconds, message)
        self.seconds = checks.duration("RetryIn", seconds)
        self.message = message
        self._pause = checked_pause(self.seconds, limit, queue, tenant)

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


def checked_pause(seconds: float, limit: str | None, queue: str | bool, tenant: str | bool) -> Pause | None:
    if limit is not None and queue:
        raise InvalidJob("pause either a limit or a queue")
    for option, value in ("limit", limit), ("queue", queue), ("tenant", tenant):
        if value is not None and (option == "limit" or not isinstance(value, bool)):
            checks.name(f"the {option} to pause", value)
    return Pause(seconds, limit, queue or False, tenant or False) if limit or queue or tenant else None


def pauses_of(error: BaseException) -> tuple[Pause, ...]:
    raised = contents_of(error)
    return tuple(each._pause for each in raised if isinstance(each, Snooze | RetryIn) and each._pause)
