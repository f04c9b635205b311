"""A durable task's steps: their retries, timeouts and limits, and undoing them."""

import asyncio
import functools
import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict, TypeVar, cast

import msgspec

from oarlock.model import checks, codec
from oarlock.model.claims import Failure, Outcome
from oarlock.model.control_flow import Fail, RetryIn, Snooze, contents_of, pauses_of
from oarlock.model.conversion import annotations, converters
from oarlock.model.conversion.converters import Converter
from oarlock.model.errors import InvalidJob
from oarlock.model.limits import Bound, Limit
from oarlock.model.options import check_option, refuse_cost_templates
from oarlock.model.retry import Retry, load_retry
from oarlock.store.database.operation import Op, now
from oarlock.store.jobs import outcomes, undos
from oarlock.store.workflows import checkpoints
from oarlock.store.workflows.checkpoints import Checkpoint
from oarlock.tasks import step_errors
from oarlock.tasks.journal import Journal
from oarlock.tasks.plans import CallStep, Pause, Plan, RunOp
from oarlock.tasks.step_errors import SavedError
from oarlock.tasks.task import RetryRule, retry_predicate
from oarlock.telemetry import tracing
from oarlock.telemetry.failures import describe
from oarlock.telemetry.logs import log_fields

T = TypeVar("T")
log = logging.getLogger("oarlock")

# A step keeps its slot through a backoff of up to this many seconds. For a longer one the job suspends.
MAX_BACKOFF_IN_SLOT = 0.25
# In a replay, a step that its task once cancelled (say, for losing a race) waits this long to be cancelled
# again. It then raises TimeoutError, so that the replay need not wait out a whole `asyncio.timeout`.
WAIT_FOR_CANCELLATION = 1.0


class StepOptions(TypedDict, total=False):
    retry: Retry | None
    retry_on: RetryRule | None
    timeout: checks.Duration | None
    limits: Sequence[Limit] | None
    undo: Callable[[Any], Any] | None


class StepSettings(NamedTuple):
    retry: Retry | None = None
    retry_on: Callable[[BaseException], bool] | None = None
    timeout: float | None = None
    limits: tuple[Bound, ...] | None = None
    undo: Callable[[Any], Any] | None = None

    def overridden(self, options: Mapping[str, Any]) -> "StepSettings":
        given = {}
        for option, value in options.items():
            match checks.choice("an option of a step", option, StepOptions.__annotations__):
                case _ if value is None:
                    pass
                case "retry":
                    value = load_retry(check_option(option, value))
                case "retry_on":
                    value = retry_predicate(value)
                case "undo" if not _takes_one_argument(value):
                    raise checks.refuse(option, "a function that takes the step's result", value)
                case "timeout" | "limits":
                    value = check_option(option, value)
            given[option] = value
        settings = self._replace(**given)
        if any(bound.ordered for bound in settings.limits or ()):
            raise InvalidJob("a step cannot have an ordered limit: put it on the task, or spawn a child")
        refuse_cost_templates(settings.limits or ())
        if settings.retry_on and not settings.retry:
            raise InvalidJob("retry_on has no meaning for a step without retry")
        return settings


def _takes_one_argument(function: Any) -> bool:
    try:
        annotations.signature_of(function, follow_wrapped=False).bind(None)
    except ValueError:  # a built-in has no signature
        return True
    except TypeError:
        return False
    return True


class _Tries(msgspec.Struct):
    """The value of a "retrying" checkpoint."""

    attempts: int = 0
    due_at: float = 0.0
    error: str = ""


def step(
    journal: Journal,
    settings: StepSettings,
    name: str,
    function: Callable[..., T],
    args: Any,
    kwargs: dict[str, Any],
    tx: object,
) -> Plan[T]:
    if not callable(function):
        journal.refuse(f"step {name!r} needs a function, followed by its arguments")
    if tx is not None and (
        settings.retry or (settings.timeout and not inspect.iscoroutinefunction(function))
    ):
        journal.refuse(f"step {name!r} cannot be retried or abandoned in your transaction: leave out tx")
    if settings.limits or settings.undo or settings.retry:
        journal.check_may_wait()
    retried = tx is not None and isinstance(name, str) and name in journal.used_names
    if retried and not (yield RunOp(lambda: checkpoints.read(journal.claim, name), tx)):
        journal.used_names.discard(name)  # its last transaction was rolled back
    saved = yield from journal.begin(name, "step")
    try:
        if saved_form := journal.replayed_failure(name):
            yield from _replay_failure(journal, name, msgspec.convert(saved_form, SavedError))
        journal.replay(name)
        if saved and saved.kind == "step":
            return cast(T, (yield from _replay(journal, settings, name, function, saved)))
        call = functools.partial(function, *args, **kwargs)
        plan = _run_and_save(journal, settings, name, call, tx)
        # On SQLite the function's own first write takes the lock, and on PostgreSQL only the checkpoint does.
        if tx is not None and not journal.client._database.remote:
            plan = journal.transactions.taking_lock(plan)
        return cast(T, (yield from plan))
    except asyncio.CancelledError:
        # If the task itself cancelled the step, as `asyncio.timeout` does, it may go on to another branch.
        error = TimeoutError(f"step {name!r} was cancelled when it first ran")
        journal.note_failure(name, error, msgspec.structs.replace(step_errors.save(error), cancelled=True))
        raise


def _replay_failure(journal: Journal, name: str, saved: SavedError) -> Plan[None]:
    if saved.cancelled:
        yield Pause(WAIT_FOR_CANCELLATION)
    error = step_errors.rebuild(saved)
    journal.note_failure(name, error, saved)
    raise error


def _run_and_save(
    journal: Journal, settings: StepSettings, name: str, function: Callable[[], Any], tx: object
) -> Plan[Any]:
    yield from journal.do_new_work()
    try:
        result, raised = yield from _run(journal, settings, name, _call(name, function, settings), tx)
        if not raised:
            save = _save(journal, settings, name, _result_converter(function), result, tx)
            return (yield from (save if tx is None else journal.transactions.taking_lock(save)))
    except Exception as error:  # a task may go on from a result that was not saved, as from any failure
        raised = error
    journal.note_failure(name, raised, step_errors.save(raised))
    raise raised


def _save(
    journal: Journal, settings: StepSettings, name: str, converter: Converter, result: object, tx: object
) -> Plan[Any]:
    try:
        stored, value = converter.round_trip(result, journal.client._max_payload_bytes)
    except codec.Unstorable as error:
        lost = ", so the step will not be undone" if settings.undo else ""
        journal.refuse(f"the result of step {name!r} cannot be stored{lost}: {error}")
    journal.attempt._learn_secrets(stored, "steps", name)
    checkpoint = Checkpoint("step", stored, journal.next_position(), "pending" if settings.undo else None)
    save = functools.partial(checkpoints.save, journal.claim, name, checkpoint)
    yield from journal.write(save, tx, single=not settings.undo, shielded=bool(settings.undo))
    if tx is not None:
        journal.transactions.saved_in(tx, name)
    return value


def _replay(
    journal: Journal, settings: StepSettings, name: str, function: Callable[..., Any], saved: Checkpoint
) -> Plan[Any]:
    try:
        value = _result_converter(function).load(saved.value)
    except msgspec.DecodeError as error:
        journal.incompatible(f"the saved result of step {name!r} no longer fits its function: {error}")
    journal.attempt._learn_secrets(saved.value, "steps", name)
    yield from journal.release_limits(name)
    if journal.undo_of and settings.undo and saved.undo == "pending":
        call = _call(f"undo {name}", functools.partial(settings.undo, value), settings)
        own = StepSettings(settings.retry or Retry(), limits=settings.limits)
        journal.undos[name] = functools.partial(_run, journal, own, checkpoints.undo_name(name), call, None)
        if not unreached_undos(journal):
            yield from _undo_all(journal)  # here, as the task's `with` blocks are still open
    return value


def _call(name: str, function: Callable[[], Any], settings: StepSettings) -> CallStep:
    return CallStep(tracing.step(name, function), settings.timeout, inspect.iscoroutinefunction(function))


def _run(
    journal: Journal, settings: StepSettings, name: str, call: CallStep, tx: object
) -> Plan[tuple[Any, Exception | None]]:
    """Try a function as often as the settings allow. Gives its result, or else its last error."""
    saved, limits = journal.saved.pop(name, None), (name, settings.limits) if settings.limits else None
    tries = msgspec.json.decode(saved.value, type=_Tries) if saved else _Tries()
    if tries.due_at > journal.claim.claimed_at and (left := tries.due_at - (yield RunOp(now))) > 0:
        yield from journal.suspend(None, left, step_limits=limits)
    if limits and journal.holds_limits_of != name:
        yield from journal.suspend(None, None, step_limits=limits)
    began_at = journal.last_position
    while True:
        try:
            result = yield call
        except Exception as error:
            raised = error
        else:
            yield from journal.release_limits(name, tx)
            return result, None
        tries.attempts += 1
        if (delay := _backoff(journal, settings, raised, tries.attempts)) is None:
            break
        failure = describe(raised)
        tries.due_at, tries.error = (yield RunOp(now)) + delay, str(failure)
        retrying = Checkpoint("retrying", codec.encode(tries), journal.next_position())
        yield from journal.write(
            functools.partial(checkpoints.save, journal.claim, name, retrying), single=True
        )
        if limits or pauses_of(raised) or delay > MAX_BACKOFF_IN_SLOT:
            yield from journal.suspend(
                None, delay, step_limits=limits, failure=failure, pauses=pauses_of(raised)
            )
        log.warning("Retrying step %r after %s", name, failure, extra=log_fields(journal.claim))
        journal.redo_from(began_at)
        yield Pause(delay)
    if settings.retry and not (journal.attempt._interruption or _only_snoozes(raised)):
        journal.permanent(raised)  # the job's own policy must not multiply the step's
        yield from journal.write(lambda: checkpoints.forget(journal.claim, name))
        # The last try pauses as the others did, even if the task catches its error. In the task's own
        # transaction the pause would keep the limit locked.
        if (asked := pauses_of(raised)) and not (yield from journal.transactions.open()):
            yield RunOp(lambda: outcomes.pause(journal.claim, asked))
    # If the error pauses a limit, keep the step's place, or another job could start before the pause does.
    if tx is None and not (journal.attempt._interruption or pauses_of(raised)):
        yield from journal.release_limits(name)
    return None, raised


def _backoff(journal: Journal, settings: StepSettings, error: Exception, attempts: int) -> float | None:
    """None if the step is not to be tried again."""
    retry = settings.retry
    if not retry or attempts >= retry.attempts or journal.attempt._interruption or journal.would_recur(error):
        return None
    raised = contents_of(error)  # a group steers the step as its contents would
    if any(isinstance(each, Fail) for each in raised) or _only_snoozes(error):
        return None
    errors = error.split((Snooze, RetryIn))[1] if isinstance(error, ExceptionGroup) else error
    if errors and not isinstance(errors, RetryIn) and settings.retry_on and not settings.retry_on(errors):
        return None
    if asked := [each.seconds for each in raised if isinstance(each, Snooze | RetryIn)]:
        return max(asked)
    return retry._delay_after(attempts)


def _only_snoozes(error: BaseException) -> bool:
    return all(isinstance(each, Snooze) for each in contents_of(error))


def unreached_undos(journal: Journal) -> list[str]:
    """The steps that an undo job has to undo, and whose undo its replay has not come to."""
    return [
        name for name, saved in journal.saved.items() if saved.undo == "pending" and name not in journal.undos
    ]


def _undo_all(journal: Journal) -> Plan[None]:
    """Run the undos, the latest step's first. One that fails for good does not stop the others."""
    failed: dict[str, str] = {}
    for name in sorted(journal.undos, key=lambda name: journal.saved[name].position or 0, reverse=True):
        undo_name = checkpoints.undo_name(name)
        if not (saved := journal.saved.get(undo_name)) or saved.kind == "retrying":
            _, raised = yield from journal.undos[name]()
            if raised and _only_snoozes(raised):
                delay = max(each.seconds for each in contents_of(raised) if isinstance(each, Snooze))
                journal.end(Outcome(journal.claim, "snoozed", delay=delay, pauses=pauses_of(raised)))
            value = codec.encode({"error": str(describe(raised))} if raised else None)
            saved = Checkpoint("failed" if raised else "step", value, journal.next_position())
            yield from journal.write(functools.partial(_save_undo, journal, name, saved))
        if saved.kind == "failed":
            failed[name] = codec.peek(saved.value)["error"]
    if not failed:
        journal.end(Outcome(journal.claim, "completed"))
    causes = "; ".join(f"step {name!r} was not undone: {error}" for name, error in failed.items())
    forget = tuple(map(checkpoints.undo_name, failed))  # so that a retry of this job tries them again
    journal.end(
        Outcome(
            journal.claim,
            "failed",
            failure=Failure("UndoFailed", causes),
            reason="undo_failed",
            forget=forget,
        )
    )


def _save_undo(journal: Journal, name: str, saved: Checkpoint) -> Op[None]:
    yield from checkpoints.save(journal.claim, checkpoints.undo_name(name), saved)
    if saved.kind == "step" and journal.undo_of:
        yield from undos.mark_done(journal.undo_of, name)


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
