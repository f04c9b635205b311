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


class Suspended(BaseException):
    """Unwinds a task once a durable call has set `Attempt._outcome`. Catching it changes nothing."""
