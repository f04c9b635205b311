"""One attempt's checkpoints: what is replayed, what is still to be saved, and when the attempt suspends.

`steps` and `waits` have the durable calls themselves.
"""

import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, TypeVar

import msgspec

from oarlock.client.client import Client
from oarlock.model import checks, codec, job_meta, limits
from oarlock.model.attempt import Attempt, in_overdue_try
from oarlock.model.claims import Failure, Outcome
from oarlock.model.control_flow import Suspended, contents_of
from oarlock.model.errors import InvalidJob
from oarlock.model.limits import Bound
from oarlock.store.database.operation import Op
from oarlock.store.jobs import outcomes
from oarlock.store.jobs.results import Ended
from oarlock.store.workflows import checkpoints, streams
from oarlock.store.workflows.checkpoints import Checkpoint
from oarlock.tasks.plans import Branch, Pause, Plan, RunOp, current_branch
from oarlock.tasks.step_transactions import StepTransactions

T = TypeVar("T")

# In an undo job, a branch of the task that has nothing more to replay waits this long for concurrent ones to
# reach the steps that are to be undone. Unwinding at once would end them too.
WAIT_FOR_OTHER_BRANCHES = 30.0

_CALL_OF_KIND = {"retrying": "step"} | dict.fromkeys(("waiting", "signalled", "timed_out"), "wait_for")


class _Record(msgspec.Struct, omit_defaults=True):
    """The value of a "failed" checkpoint."""

    error: Any
    # Only a concurrent branch has made a durable call since, so the task may not have caught the error.
    provisional: bool = False


@dataclass
class _Failure:
    step: str
    name: str
    error: BaseException
    saved_form: object
    branch: Branch
    is_saved: bool = False


class Journal:
    def __init__(self, attempt: Attempt, client: Client, *, may_wait: bool) -> None:
        self.attempt = attempt
        self.client = client
        self.claim = attempt._claim
        self.may_wait = may_wait
        notes = job_meta.read(self.claim.meta)
        # In an undo job, the job whose run this attempt replays.
        self.undo_of: int | None = notes.get("undo_of")
        # The step whose limits this attempt was claimed under, until that step has run.
        self.holds_limits_of: str | None = notes.get("step_limits", {}).get("step")
        self.is_loaded = self.claim.number == 1 and not self.undo_of
        self.saved: dict[str, Checkpoint] = {}
        self.endings: dict[int, Ended] = {}
        self.used_names: set[str] = set()
        self.waiting = False
        self.transactions = StepTransactions(self.claim)
        # The secret names that each spawned child declares, by its id.
        self.secrets_of_children: dict[int, set[str]] = {}
        # For an undo job: the undo of each step that has been replayed, by the step's name.
        self.undos: dict[str, Callable[[], Plan[Any]]] = {}
        self.last_position = self._last_loaded = self._replayed_to = 0
        # The position from which work is being done again, until the stream's readers have been told.
        self._redone_from: int | None = None
        self._unreplayed_without_position: set[str] = set()
        self._has_done_new_work = False
        self._failure_counts: Counter[str] = Counter()
        self._failures: list[_Failure] = []
        self._unsaved_patches: list[tuple[str, Checkpoint]] = []
        self._permanent_errors: list[BaseException] = []

    # Replaying

    def load(self) -> Plan[None]:
        if not self.is_loaded:
            saved, endings = yield RunOp(lambda: checkpoints.load(self.claim, self.undo_of or self.claim.id))
            if not self.is_loaded:  # a concurrent branch may have come first
                self.saved, self.endings, self.is_loaded = saved, endings, True
                self.last_position = self._last_loaded = max(
                    (c.position or 0 for c in saved.values()), default=0
                )
                self._unreplayed_without_position = {name for name, c in saved.items() if c.position is None}
                done = [c.position or 0 for c in saved.values() if c.kind != "retrying"]
                # A job that suspended at a step, to retry it or for its limits, redoes only that step.
                resumes_at_step = len(done) < len(saved) or bool(self.holds_limits_of)
                self.redo_from(max(done, default=0) + resumes_at_step)

    def enter(self) -> Plan[None]:
        """Begin any durable call."""
        self.check_still_running()
        yield from self.load()
        if not self.undo_of and (self._failures or self._unsaved_patches):
            yield from self._save_what_was_passed()

    def begin(self, name: str, call: str) -> Plan[Checkpoint | None]:
        """Begin a durable call that has a name, and give its checkpoint if it has one."""
        name = self.checked(checks.name, "a step's name", name)
        if name in self.used_names:
            self.refuse(f"two durable calls are named {name!r}: in a loop, put the index in the name")
        self.used_names.add(name)
        yield from self.enter()
        saved = self.saved.get(name)
        if saved and (earlier := _CALL_OF_KIND.get(saved.kind, saved.kind)) != call:
            self.incompatible(f"{name!r} was saved by {earlier}(), but now names a call of {call}()")
        return saved

    def replay(self, name: str) -> Checkpoint | None:
        if saved := self.saved.get(name):
            self._replayed_to = max(self._replayed_to, saved.position or 0)
            self._unreplayed_without_position.discard(name)
        return saved

    @property
    def was_further(self) -> bool:
        """Whether an earlier attempt got past this point of the task."""
        awaits_limits = self.holds_limits_of is not None and self.holds_limits_of not in self.used_names
        return (
            self._replayed_to < self._last_loaded or bool(self._unreplayed_without_position) or awaits_limits
        )

    @property
    def is_replaying(self) -> bool:
        return bool(self.undo_of) or (self.was_further and not self._has_done_new_work)

    def patched(self, name: str) -> Plan[bool]:
        self.check_still_running()
        yield from self.load()
        name = checkpoints.patch_name(self.checked(checks.name, "a patch's name", name))
        if name not in self.saved:
            value = codec.encode(not self.was_further)
            self.saved[name] = Checkpoint(
                "patch", value, self._replayed_to if self.was_further else self.last_position
            )
            self._unsaved_patches.append((name, self.saved[name]))  # it matters only once the task goes on
        self.replay(name)
        return self.saved[name].value == "true"

    def do_new_work(self) -> Plan[int]:
        """Call where a replay ends. Gives the position for a new checkpoint."""
        if self.undo_of:
            deadline = time.monotonic() + WAIT_FOR_OTHER_BRANCHES
            while time.monotonic() < deadline:
                yield Pause(0.02)
                self.check_still_running()
            raise Suspended
        return self.next_position()

    def next_position(self, *, is_new_work: bool = True) -> int:
        self._has_done_new_work |= is_new_work
        self.last_position += 1
        return self.last_position

    # Failures that the task goes on from

    def replayed_failure(self, name: str) -> Any:
        """What was saved of the call's next failure, if an earlier attempt went on from one."""
        saved = self.replay(checkpoints.failure_name(name, self._failure_counts[name] + 1))
        return saved and msgspec.json.decode(saved.value, type=_Record).error

    def note_failure(self, name: str, error: BaseException, saved_form: object) -> None:
        """Have the next durable call save the failure. If none follows, the next attempt runs the call."""
        self._failure_counts[name] += 1
        self.used_names.discard(name)  # the task may try it again
        stored_name = checkpoints.failure_name(name, self._failure_counts[name])
        saved = self.saved.get(stored_name)
        if saved and not msgspec.json.decode(saved.value, type=_Record).provisional:
            self.permanent(error)
        else:
            self._failures.append(
                _Failure(name, stored_name, error, saved_form, current_branch(), bool(saved))
            )

    def _save_what_was_passed(self) -> Plan[None]:
        """Save the failures and `patched` answers that the task has gone on from, for replays to repeat."""
        named, self._unsaved_patches = self._unsaved_patches, []
        branch, handled, passed = current_branch(), sys.exception(), []
        is_main = branch is self.attempt._handle or getattr(branch, "ident", 0) == self.attempt._thread
        for failure in list(self._failures):
            is_certain = (
                is_main or branch == failure.branch or bool(handled and failure.error in contents_of(handled))
            )
            if is_certain or not failure.is_saved:
                value = codec.encode(_Record(failure.saved_form, provisional=not is_certain))
                named.append((failure.name, Checkpoint("failed", value, self.next_position())))
                failure.is_saved = True
            if is_certain:
                self._failures.remove(failure)
                self.permanent(failure.error)
                passed.append(failure.step)
        if named:
            yield from self.write(lambda: checkpoints.save_all(self.claim, named))
        for step in passed:
            yield from self.release_limits(step)

    def to_forget(self) -> tuple[str, ...]:
        """The failures that were saved in case the task went on from them, when it has not."""
        return tuple(failure.name for failure in self._failures if failure.is_saved)

    def would_recur(self, error: BaseException) -> bool:
        """Whether another attempt would only replay this error."""
        return any(leaf is each for leaf in (error, *contents_of(error)) for each in self._permanent_errors)

    def permanent(self, error: BaseException) -> Any:
        """Mark the error for `would_recur`, so that it fails the job with no retry. Returns the error."""
        self._permanent_errors.append(error)
        return error

    # Writing

    def write(self, make: Callable[[], Op[T]], tx: object = None, **how: bool) -> Plan[T]:
        """Run an operation that locks the job. If a step's transaction still has that lock, run it there."""
        if in_overdue_try():  # or its values would mix with those of the next try in the job's stream
            raise TimeoutError("this step has timed out, and its task has gone on without it")
        request = RunOp(make, tx, **how)
        if tx is not None and (last := (yield from self.transactions.open(unless=tx))):
            self.refuse(
                f"the transaction of step {last.steps[-1]!r} is still open: end it first, or pass it here too"
            )
        result: T = (yield from self.transactions.writing(request)) if tx is None else (yield request)
        return result

    def redo_from(self, position: int) -> None:
        if self._redone_from is None:
            self._redone_from = position

    def append_to_stream(self, value: str) -> Plan[None]:
        append = partial(streams.append, self.claim, value, self.last_position, self._redone_from)
        yield from self.write(append, repeatable=False)
        self._redone_from = None

    def release_limits(self, step: str, tx: object = None) -> Plan[None]:
        if self.holds_limits_of == step:
            self.holds_limits_of = None
            yield from self.write(lambda: outcomes.release_step_limits(self.claim), tx, shielded=True)

    # Ending the attempt

    def check_still_running(self) -> None:
        if self.attempt._outcome:
            raise Suspended
        if self.attempt.cancelled:
            raise outcomes.claim_lost(self.claim)

    def check_may_wait(self) -> None:
        if not self.may_wait:
            self.refuse("a batch task cannot wait: that would unwind the other jobs of its batch too")

    def checked(self, check: Callable[[str, Any], T], what: str, value: object) -> T:
        try:
            return check(what, value)
        except InvalidJob as error:
            self.permanent(error)
            raise

    def refuse(self, message: str) -> NoReturn:
        raise self.permanent(InvalidJob(message))

    def suspend(
        self,
        blocked_on: str | None,
        delay: float | None,
        *,
        step_limits: tuple[str, tuple[Bound, ...]] | None = None,
        failure: Failure | None = None,
        pauses: tuple[limits.Pause, ...] = (),
    ) -> Plan[Any]:
        yield from self.transactions.note_wait()
        outcome = Outcome(
            self.claim, "suspended", reason=blocked_on, delay=delay, failure=failure, step_limits=step_limits
        )
        earlier = self.attempt._outcome = self.attempt._outcome or outcome
        earlier.pauses += pauses
        # Of concurrent branches, the one that can go on first decides when the job wakes.
        if earlier is not outcome and earlier.kind == "suspended" and not blocked_on:
            wakes_in = earlier.delay if earlier.delay is not None else float("inf") if earlier.reason else 0.0
            if (delay or 0.0) < wakes_in:
                earlier.delay, earlier.step_limits = delay or 0.0, step_limits
            earlier.failure = earlier.failure or failure
        raise Suspended

    def conclude(self, outcome: Outcome) -> Plan[Outcome]:
        # The errors' tracebacks keep the task's local variables alive, and so any session that it left open.
        self._failures, self._permanent_errors = [], []
        return self.transactions.conclude(outcome)

    def end(self, outcome: Outcome) -> NoReturn:
        self.attempt._outcome = outcome
        raise Suspended from None

    def incompatible(self, message: str) -> NoReturn:
        self.end(
            Outcome(self.claim, "failed", failure=Failure("Incompatible", message), reason="incompatible")
        )
