"""One attempt's durable calls: what is replayed from its checkpoints, what is saved, and when it suspends.

Each call is written once for sync and async tasks, as a `Plan`: a generator that yields `RunOp` and
`CallStep` requests, which `DurableRunner` executes.
"""

import functools
import inspect
import typing
from collections.abc import Callable, Generator, Iterable
from datetime import datetime
from typing import Any, Concatenate, NamedTuple, NoReturn, ParamSpec, TypeVar

import msgspec

from oarlock.client import enqueue
from oarlock.client.client import Client
from oarlock.client.job import Job
from oarlock.model import annotations, checks, codec, converters
from oarlock.model.attempt import Attempt
from oarlock.model.call import Call
from oarlock.model.claims import Failure, Outcome
from oarlock.model.control_flow import Suspended, contents_of
from oarlock.model.converters import Converter
from oarlock.model.errors import InvalidJob, JobCancelled, JobFailed, JobNotFound
from oarlock.store.database.operation import Op, now
from oarlock.store.jobs import outcomes
from oarlock.store.workflows import checkpoints, suspensions
from oarlock.store.workflows.checkpoints import Checkpoint
from oarlock.telemetry import tracing

P = ParamSpec("P")
T = TypeVar("T")

# Only a child wakes its parent when it ends, so `gather` polls any other job at this interval.
GATHER_POLL_SECONDS = 2.0
_CALL_OF_CHECKPOINT = {"waiting": "wait_for", "signalled": "wait_for", "timed_out": "wait_for"}


class RunOp(NamedTuple):
    """Run a store operation. `make` is called again for each retry during an outage."""

    make: Callable[[], Op[Any]]
    tx: object = None
    single: bool = False


class CallStep(NamedTuple):
    """Call a step's function."""

    function: Callable[[], Any]


Plan = Generator[RunOp | CallStep, Any, T]


def _one_at_a_time(
    wait: Callable[Concatenate["Journal", P], Plan[T]],
) -> Callable[Concatenate["Journal", P], Plan[T]]:
    """A suspended job waits for one thing. Of two waits at once, the second's timer would be lost."""

    def guarded(journal: "Journal", /, *args: P.args, **kwargs: P.kwargs) -> Plan[T]:
        if journal.waiting:
            failure = Failure("InvalidJob", "a task can be in only one sleep, wait_for or gather at a time")
            journal.attempt._outcome = Outcome(journal._claim, "failed", failure=failure, reason="permanent")
            raise Suspended
        journal.waiting = True
        try:
            return (yield from wait(journal, *args, **kwargs))
        finally:
            journal.waiting = False

    return guarded


class Journal:
    def __init__(self, attempt: Attempt, client: Client, *, may_wait: bool) -> None:
        self.attempt = attempt
        self.client = client
        self._claim = attempt._claim
        self._may_wait = may_wait
        # A job's first claim has nothing to replay.
        self._saved: dict[str, Checkpoint] | None = {} if self._claim.number == 1 else None
        self._used_names: set[str] = set()
        self._permanent_errors: list[BaseException] = []
        self.waiting = False

    def would_recur(self, error: BaseException) -> bool:
        """Whether another attempt would only replay this error."""
        return any(leaf is each for leaf in contents_of(error) for each in self._permanent_errors)

    def refuse(self, message: str) -> NoReturn:
        raise self._permanent(InvalidJob(message))

    def step(
        self, name: str, function: Callable[..., T], args: Any, kwargs: dict[str, Any], tx: object
    ) -> Plan[T]:
        if not callable(function):
            self.refuse(f"step {name!r} needs a function, followed by its arguments")
        retried = tx is not None and isinstance(name, str) and name in self._used_names
        if retried and not (yield RunOp(lambda: checkpoints.read(self._claim.id, name), tx)):
            self._used_names.discard(name)  # its last transaction was rolled back
        saved = yield from self._replay(name, "step")
        converter = _result_converter(function)
        if saved:
            try:
                return typing.cast(T, converter.load(saved.value))
            except msgspec.DecodeError as error:
                self._incompatible(f"the saved result of step {name!r} no longer fits its function: {error}")
        try:
            result = yield CallStep(tracing.step(name, functools.partial(function, *args, **kwargs)))
        except Exception:
            self._used_names.discard(name)  # nothing was saved, so the task may try it again
            raise
        try:
            stored, value = converter.round_trip(result, self.client._max_payload_bytes)
        except codec.Unstorable as error:
            self.refuse(f"the result of step {name!r} cannot be stored: {error}")
        save = functools.partial(checkpoints.save, self._claim, name, Checkpoint("step", stored))
        yield RunOp(save, tx, single=True)
        return typing.cast(T, value)

    @_one_at_a_time
    def sleep(self, name: str, duration: checks.Duration | datetime) -> Plan[None]:
        self._check_may_wait()
        if isinstance(duration, datetime):
            seconds, until = 0.0, self._checked(checks.timestamp, "a sleep's end", duration)
        else:
            seconds, until = self._checked(checks.duration, "a sleep", duration), None
        saved = yield from self._replay(name, "sleep")
        saved = saved or (yield RunOp(lambda: checkpoints.begin_sleep(self._claim, name, seconds, until)))
        if (end := float(saved.value)) > self._claim.claimed_at and (left := end - (yield RunOp(now))) > 0:
            self._suspend(None, left)

    @_one_at_a_time
    def wait_for(self, name: str, signal: str | None, timeout: checks.Duration | None) -> Plan[Any]:
        self._check_may_wait()
        signal = self._checked(checks.name, "a signal's name", name if signal is None else signal)
        seconds = None if timeout is None else self._checked(checks.duration, "timeout", timeout)
        saved = yield from self._replay(name, "wait_for")
        if saved is None or saved.kind == "waiting":
            saved = yield RunOp(lambda: checkpoints.take_signal(self._claim, name, signal, seconds))
        if saved.kind == "timed_out":
            raise self._permanent(TimeoutError(f"signal {signal!r} did not come in time"))
        value = codec.peek(saved.value)
        if saved.kind == "waiting":
            left = None if value is None else max(value - (yield RunOp(now)), 0.0)
            self._suspend(suspensions.SIGNAL + signal, left)
        return value

    def spawn(self, name: str, call: Call[T]) -> Plan[Job[T]]:
        if not isinstance(call, Call):
            self.refuse(f"what {name!r} spawns must be made by task.bind(...) or workflow.bind()")
        saved = yield from self._replay(name, "spawn")
        [call] = tracing.continuing([call], tracing.current())
        saved = saved or (yield RunOp(lambda: enqueue.spawn(self.client, self._claim, name, call)))
        child_id, created = codec.peek(saved.value)
        return Job(self.client, child_id, created, call._load_result)

    @_one_at_a_time
    def gather(self, given: Iterable[Job[Any]], return_exceptions: bool) -> Plan[list[Any]]:
        self._check_still_running()
        self._check_may_wait()
        jobs = list(given) if isinstance(given, Iterable) else None
        if jobs is None or not all(isinstance(job, Job) and job.id != self._claim.id for job in jobs):
            self.refuse("gather takes a list of other jobs, such as those that spawn gave")
        endings, unannounced = yield RunOp(lambda: checkpoints.gather(self._claim, [job.id for job in jobs]))
        if endings is None:
            self._suspend(suspensions.CHILDREN, GATHER_POLL_SECONDS if unannounced else None)
        results = []
        for job in jobs:
            try:
                if job.id not in endings:
                    raise JobNotFound(job.id)
                results.append(job._value(endings[job.id]))
            except (JobFailed, JobCancelled, JobNotFound) as error:
                results.append(self._permanent(error))
                if not return_exceptions:
                    raise
            except codec.Unstorable as error:
                self._incompatible(f"the result of job {job.id} cannot be used: {error}")
        return results

    def _check_still_running(self) -> None:
        if self.attempt._outcome:
            raise Suspended
        if self.attempt.cancelled:
            raise outcomes.claim_lost(self._claim)

    def _check_may_wait(self) -> None:
        if not self._may_wait:
            self.refuse("a batch task cannot wait: that would unwind the other jobs of its batch too")

    def _replay(self, name: str, call: str) -> Plan[Checkpoint | None]:
        self._check_still_running()
        name = self._checked(checks.name, "a step's name", name)
        if name in self._used_names:
            self.refuse(f"two durable calls are named {name!r}: in a loop, put the index in the name")
        self._used_names.add(name)
        if self._saved is None:
            self._saved = yield RunOp(lambda: checkpoints.load(self._claim.id))
        saved = self._saved.get(name)
        if saved and (earlier := _CALL_OF_CHECKPOINT.get(saved.kind, saved.kind)) != call:
            self._incompatible(f"{name!r} was saved by {earlier}(), but now names a call of {call}()")
        return saved

    def _checked(self, check: Callable[[str, Any], T], what: str, value: object) -> T:
        try:
            return check(what, value)
        except InvalidJob as error:
            self._permanent(error)
            raise

    def _permanent(self, error: Exception) -> Exception:
        self._permanent_errors.append(error)
        return error

    def _suspend(self, blocked_on: str | None, delay: float | None) -> NoReturn:
        self.attempt._outcome = self.attempt._outcome or Outcome(
            self._claim, "suspended", reason=blocked_on, delay=delay
        )
        raise Suspended

    def _incompatible(self, message: str) -> NoReturn:
        failure = Failure("Incompatible", message)
        self.attempt._outcome = Outcome(self._claim, "failed", failure=failure, reason="incompatible")
        raise Suspended from None


def _result_converter(function: Callable[..., Any]) -> Converter:
    """For the function's return annotation, or for plain JSON values if it has none that is usable."""
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    try:
        return _converter(annotations.resolve(function.__annotations__["return"], function))
    except (AttributeError, KeyError, NameError, TypeError):
        return converters.PLAIN


_converter = functools.lru_cache(maxsize=1024)(Converter)
