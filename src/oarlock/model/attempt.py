"""The state of a running attempt that the worker, durable calls and telemetry all read."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Literal

from oarlock.model import codec
from oarlock.model.claims import Claim, Failure, Outcome
from oarlock.model.secrets import redaction
from oarlock.model.signature import Signature

# The job was cancelled; it ran out of time; or the worker must give it up.
Interruption = Literal["cancel", "timeout", "release"]

# The outcome of every attempt that called `complete(tx=...)`. If that transaction committed, the claim
# is stale and this failure is discarded.
UNCOMMITTED = Failure("Uncommitted", "complete(tx=...) was called, but that transaction did not commit")


class TimedTry:
    """One try of a step that has a timeout. A sync function's thread runs on after that timeout."""

    def __init__(self) -> None:
        self.is_overdue = False
        # Each kills a program that the try has started.
        self._kills: list[Callable[[], object]] = []

    def on_timeout(self, kill: Callable[[], object]) -> None:
        self._kills.append(kill)
        if self.is_overdue:
            kill()

    def give_up(self) -> None:
        self.is_overdue = True
        for kill in self._kills:
            kill()


timed_try: ContextVar[TimedTry | None] = ContextVar("oarlock_try", default=None)


def in_overdue_try() -> bool:
    return bool((current := timed_try.get()) and current.is_overdue)


class Attempt:
    """The base of `RunningJob`. Defaults are class attributes, so that starting a job sets few."""

    _claim: Claim
    _signature: Signature
    _interruption: Interruption | None = None
    _interrupted_at = 0.0
    # Whether the task saw the interruption, and so may have returned with its work undone.
    _noticed = False
    # Set by a durable call that ends the attempt. It overrides whatever the task returns or raises.
    _outcome: Outcome | None = None
    # Where the task was when it was interrupted, as a traceback.
    _hung_at: str | None = None
    # The `psutil.Process` of each program that it has started.
    _subprocesses: tuple[Any, ...] = ()
    # The asyncio task that runs the attempt or awaits its isolated process, or else the thread that runs it.
    _handle: asyncio.Task[Any] | None = None
    _thread: int | None = None
    # Secret values found in the results of steps, signals and children.
    _learnt_secrets: tuple[Any, ...] = ()
    _scrubber: redaction.Scrubber | None = None

    @property
    def cancelled(self) -> bool:
        """Whether to stop: the job was cancelled, it or this step timed out, or its worker gave it up."""
        self._noticed = self._interruption is not None
        return self._noticed or in_overdue_try()

    @property
    def _database_url(self) -> str:
        raise NotImplementedError

    def _interrupted_outcome(self) -> Outcome:
        if self._interruption == "timeout":
            failure = Failure(
                "TimeoutError", f"the attempt exceeded {self._claim.timeout:g} s", self._hung_at
            )
            return Outcome(self._claim, "error", failure=failure)
        return Outcome(self._claim, "released")  # the store ends a released job that was being cancelled

    def _secrets(self) -> list[Any]:
        """The values of the secret arguments, both as stored and as the task receives them."""
        names = redaction.names_of(self._claim.meta, self._signature.secret)
        if found := redaction.values_of(self._claim.args, names):
            # Set before `load`: a validator that logs would otherwise call `_secrets` again, without end.
            self._scrubber = self._scrubber or redaction.Scrubber(found)
            with suppress(Exception):  # arguments that cannot be decoded never reach the task
                found += redaction.decoded_values_of(self._signature.load(self._claim.args), names)
        return [*found, *self._learnt_secrets]

    def _learn_secrets(self, stored: str, *place: str, names: set[str] | None = None) -> None:
        """Note the secrets in a durable call's result, so that later errors and children hide them too."""
        names = names or redaction.names_of(self._claim.meta, self._signature.secret)
        if names and (found := redaction.values_in(codec.peek(stored), names, *place)):
            self._learnt_secrets, self._scrubber = (*self._learnt_secrets, *found), None


running_job: ContextVar[Attempt | None] = ContextVar("oarlock_job", default=None)
running_batch: ContextVar[tuple[Attempt, ...]] = ContextVar("oarlock_batch", default=())


def scrubbed(text: str) -> str:
    """The text without the secret arguments of the job or batch that is running in this context."""
    job = running_job.get() or next(iter(running_batch.get()), None)
    if job is None:
        return text
    if job._scrubber is None:
        job._scrubber = redaction.Scrubber(job._secrets())
    return job._scrubber(text)
