"""The task's own transactions, given as `step(..., tx=)`.

Such a transaction locks the job until it ends. So the attempt's later writes must be made in it, and the
attempt's outcome cannot be saved while it is open.
"""

import asyncio
import gc
import logging
import time
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from oarlock.model.claims import Claim, Failure, Outcome
from oarlock.store.database import callers
from oarlock.store.workflows import checkpoints
from oarlock.tasks.plans import Branch, CallStep, Pause, Plan, RunOp, current_branch
from oarlock.telemetry.logs import log_fields

T = TypeVar("T")
log = logging.getLogger("oarlock")

# A write that takes longer than this is itself waiting for a lock, perhaps that of the waiting step.
WAIT_FOR_WRITES = 5.0
POLL_INTERVAL = 0.005


@dataclass(eq=False)
class Transaction:
    # None once it is known to have ended.
    tx: object
    # The steps that were saved in it, in order.
    steps: list[str]
    branch: Branch
    is_committed: bool = False


# A branch that starts inside a transaction inherits it. One that runs beside it must not use its connection.
_of_branch: ContextVar[Transaction | None] = ContextVar("oarlock_tx", default=None)
# Lets a step's function write, as with `progress`, without waiting for its own step.
_taking_lock: ContextVar[object] = ContextVar("oarlock_locking", default=None)


class StepTransactions:
    def __init__(self, claim: Claim) -> None:
        self._claim = claim
        self._unended: list[Transaction] = []
        # The transaction that was open when the job suspended, and so holds the wait's own checkpoint.
        self._waited_in: Transaction | None = None
        # One token for each step whose transaction is taking the lock, and for each write that has none.
        self._locking: set[object] = set()
        self._writing: set[object] = set()

    def __bool__(self) -> bool:
        return bool(self._unended or self._waited_in)

    def taking_lock(self, plan: Plan[T]) -> Plan[T]:
        """Run the part of a step in which its transaction locks the job, apart from `writing`.

        A concurrent write that missed the transaction would wait for a lock that outlasts the attempt.
        """
        if _taking_lock.get() in self._locking:
            return (yield from plan)
        self._locking.add(token := object())
        _taking_lock.set(token)
        try:
            deadline = time.monotonic() + WAIT_FOR_WRITES
            while self._writing and time.monotonic() < deadline:
                yield Pause(POLL_INTERVAL)
            return (yield from plan)
        finally:
            self._locking.discard(token)

    def writing(self, request: RunOp) -> Plan[Any]:
        """Run a write that was given no `tx`: in the open transaction, if there is one."""
        while True:
            self._writing.add(token := object())
            try:
                must_wait = bool(self._locking) and _taking_lock.get() not in self._locking
                # A branch that has the lock never waits, as the step in `_locking` may be waiting for it.
                if (last := (yield from self.open())) or not must_wait:
                    return (yield request._replace(tx=last and last.tx))
            finally:
                self._writing.discard(token)
            yield Pause(POLL_INTERVAL)

    def saved_in(self, tx: object, step: str) -> None:
        known = next((each for each in self._unended if each.tx is tx), None)
        if known is None:
            self._unended.append(known := Transaction(tx, [], current_branch()))
        elif _has_finished(known.branch):
            known.branch = current_branch()
        known.steps.append(step)
        _of_branch.set(known)

    def open(self, unless: object = None) -> Plan[Transaction | None]:
        """The open transaction of this branch, or of a finished one, such as `asyncio.gather` leaves."""
        inherited = _of_branch.get()
        for each in self._unended[::-1]:
            is_ours = each is inherited or _has_finished(each.branch)
            if is_ours and each.tx is not unless and (yield from self._is_open(each)):
                return each
        return None

    def note_wait(self) -> Plan[None]:
        self._waited_in = (yield from self.open()) or self._waited_in

    def conclude(self, outcome: Outcome) -> Plan[Outcome]:
        """Call once middleware and dependencies have exited. A job must not go on without a step's writes."""
        left_open = None
        for each in self._unended[:]:
            if (yield from self._is_open(each)):
                left_open, each.tx = each.steps[-1], None
        if left_open:
            log.error(
                "The task left the transaction of step %r open, and its job is locked until that ends",
                left_open,
                extra=log_fields(self._claim),
            )
            # An abandoned session is in a reference cycle, and rolls back only when it is collected. This is
            # a request of its own because the runner's previous one refers to the session.
            yield CallStep(gc.collect)
        if outcome.kind == "suspended" and (waited_in := self._waited_in) and not waited_in.is_committed:
            message = (
                f"a wait unwound the task before the transaction of step {waited_in.steps[-1]!r} committed: "
                "end that transaction before the wait, or commit it in middleware or a dependency"
            )
        elif left_open and outcome.kind in ("completed", "suspended"):
            message = f"the task left the transaction of step {left_open!r} open: commit it, or roll it back"
        else:
            return outcome
        return Outcome(self._claim, "failed", failure=Failure("InvalidJob", message), reason="permanent")

    def _is_open(self, transaction: Transaction) -> Plan[bool]:
        """True if a step's checkpoint is visible in the transaction and not outside it.

        Earlier steps are tried too, as rolling back to a savepoint may have removed the last ones.
        """
        for step in transaction.steps[::-1]:
            read = partial(checkpoints.read, self._claim, step)
            if (yield RunOp(read)):
                transaction.is_committed = step == transaction.steps[-1]
                break
            try:
                if not callers.in_transaction(transaction.tx):
                    break
                if (yield RunOp(read, transaction.tx)):
                    del transaction.steps[transaction.steps.index(step) + 1 :]
                    return True
            except Exception:  # the connection has been closed, or its transaction has failed
                break
        transaction.tx = None
        self._unended = [each for each in self._unended if each is not transaction]
        return False


def _has_finished(branch: Branch) -> bool:
    return branch.done() if isinstance(branch, asyncio.Task) else not branch.is_alive()
