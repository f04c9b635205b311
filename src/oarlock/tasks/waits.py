"""The durable calls that wait, or start what is waited for: `sleep`, `wait_for`, `spawn` and `gather`."""

from collections.abc import Callable, Iterable
from datetime import datetime
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

from oarlock.client import enqueue
from oarlock.client.job import Job
from oarlock.model import checks, codec
from oarlock.model.call import Call
from oarlock.model.claims import Failure, Outcome
from oarlock.model.errors import InvalidJob, JobCancelled, JobFailed, JobNotFound
from oarlock.model.secrets import passing_on, redaction
from oarlock.store.database.operation import now
from oarlock.store.jobs import results
from oarlock.store.jobs.results import Ended
from oarlock.store.workflows import checkpoints, suspensions
from oarlock.tasks.journal import Journal
from oarlock.tasks.plans import Plan, RunOp
from oarlock.telemetry import tracing

P = ParamSpec("P")
T = TypeVar("T")

# Only a child wakes its parent when it ends, so `gather` polls any other job at this interval.
GATHER_POLL_SECONDS = 2.0


def _one_at_a_time(
    wait: Callable[Concatenate[Journal, P], Plan[T]],
) -> Callable[Concatenate[Journal, P], Plan[T]]:
    """A suspended job waits for one thing. Of two waits at once, the second's timer would be lost."""

    def guarded(journal: Journal, /, *args: P.args, **kwargs: P.kwargs) -> Plan[T]:
        journal.check_may_wait()
        if journal.waiting and not journal.undo_of:
            failure = Failure("InvalidJob", "a task can be in only one sleep, wait_for or gather at a time")
            journal.end(Outcome(journal.claim, "failed", failure=failure, reason="permanent"))
        journal.waiting = True
        try:
            return (yield from wait(journal, *args, **kwargs))
        finally:
            journal.waiting = False

    return guarded


@_one_at_a_time
def sleep(journal: Journal, name: str, duration: checks.Duration | datetime) -> Plan[None]:
    if isinstance(duration, datetime):
        seconds, until = 0.0, journal.checked(checks.timestamp, "a sleep's end", duration)
    else:
        seconds, until = journal.checked(checks.duration, "a sleep", duration), None
    yield from journal.begin(name, "sleep")
    if not (saved := journal.replay(name)):
        position = yield from journal.do_new_work()
        saved = yield from journal.write(
            lambda: checkpoints.begin_sleep(journal.claim, name, seconds, until, position)
        )
    end = float(saved.value)
    if not journal.undo_of and end > journal.claim.claimed_at and (left := end - (yield RunOp(now))) > 0:
        yield from journal.suspend(None, left)


@_one_at_a_time
def wait_for(journal: Journal, name: str, signal: str | None, timeout: checks.Duration | None) -> Plan[Any]:
    signal = journal.checked(checks.name, "a signal's name", name if signal is None else signal)
    seconds = None if timeout is None else journal.checked(checks.duration, "timeout", timeout)
    yield from journal.begin(name, "wait_for")
    if not (saved := journal.replay(name)) or saved.kind == "waiting":
        position = yield from journal.do_new_work()
        saved = yield from journal.write(
            lambda: checkpoints.take_signal(journal.claim, name, signal, seconds, position)
        )
    if saved.kind == "timed_out":
        raise journal.permanent(TimeoutError(f"signal {signal!r} did not come in time"))
    value = codec.peek(saved.value)
    if saved.kind == "waiting":
        left = None if value is None else max(value - (yield RunOp(now)), 0.0)
        yield from journal.suspend(suspensions.SIGNAL + signal, left)
    journal.attempt._learn_secrets(saved.value, "steps", name)
    return value


def spawn(journal: Journal, name: str, call: Call[T]) -> Plan[Job[T]]:
    if type(call) is not Call:
        journal.refuse(f"what {name!r} spawns must be made by task.bind(...) or workflow.bind()")
    yield from journal.begin(name, "spawn")
    if not (saved := journal.replay(name)):
        position = yield from journal.do_new_work()
        trace, secrets = tracing.current(), journal.attempt._secrets()

        def inherit(declared: Call[Any]) -> Call[Any]:
            return passing_on.to_child(tracing.continuing([declared], trace)[0], secrets)

        try:
            saved = yield from journal.write(
                partial(enqueue.spawn, journal.client, journal.claim, name, call, inherit, position)
            )
        except InvalidJob as error:
            raise journal.permanent(error) from None
    child_id, created = codec.peek(saved.value)
    if names := redaction.names_of(call._spec.meta, ()):
        journal.secrets_of_children[child_id] = names
    return Job(journal.client, child_id, created, call._load_result)


@_one_at_a_time
def gather(journal: Journal, given: Iterable[Job[Any]], return_exceptions: bool) -> Plan[list[Any]]:
    jobs = list(given) if isinstance(given, Iterable) else None
    if jobs is None or not all(isinstance(job, Job) and job.id != journal.claim.id for job in jobs):
        journal.refuse("gather takes a list of other jobs, such as those that spawn gave")
    yield from journal.enter()
    name = checkpoints.gather_name([job.id for job in jobs])
    endings = yield from _endings(journal, name, [job.id for job in jobs])
    values, errors = [], []
    for job in jobs:
        try:
            if not (ending := endings[job.id]):
                raise JobNotFound(job.id)
            if ending.state == "completed" and (names := journal.secrets_of_children.get(job.id)):
                journal.attempt._learn_secrets(ending.result or "null", "result", names=names)
            values.append(job._value(ending))
        except (JobFailed, JobCancelled, JobNotFound) as error:
            values.append(journal.permanent(error))
            errors.append(error)
        except codec.Unstorable as error:
            journal.incompatible(f"the result of job {job.id} cannot be used: {error}")
    if errors:
        # A child can be retried, and a task that has gone on from its failure must still see that.
        journal.note_failure(name, errors[0], [(error.job_id, endings[error.job_id]) for error in errors])
        if not return_exceptions:
            raise errors[0]
    return values


def _endings(journal: Journal, name: str, ids: list[int]) -> Plan[dict[int, Ended | None]]:
    """None for a job that does not exist. Suspends until all have ended."""
    journal.replay(name)
    known: dict[int, Ended | None] = {i: journal.endings[i] for i in ids if i in journal.endings}
    known |= {i: ending and Ended(*ending) for i, ending in journal.replayed_failure(name) or ()}
    if unknown := [i for i in ids if i not in known]:
        if journal.undo_of:
            found = yield RunOp(lambda: results.endings_of(unknown))
            if not all(found.values()):
                yield from journal.do_new_work()
        else:
            position = journal.next_position(is_new_work=False)
            found, unannounced = yield from journal.write(
                lambda: checkpoints.gather(journal.claim, unknown, name, position)
            )
            if found is None:
                yield from journal.suspend(suspensions.CHILDREN, GATHER_POLL_SECONDS if unannounced else None)
        known |= {i: (found or {}).get(i) for i in unknown}
    return known
