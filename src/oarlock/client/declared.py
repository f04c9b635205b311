"""Applying published declarations to calls that were made without their tasks' code."""

import math
import time
from typing import TypeVar

from oarlock.model.call import Call
from oarlock.model.declarations.versions import Versions
from oarlock.store.database.operation import Op, query
from oarlock.store.flow import declarations

R = TypeVar("R")

# Seconds for which a client uses its copy before it checks the table for changes.
MAX_AGE = 0.25


class Declared:
    """A client's copy of the published declarations."""

    def __init__(self) -> None:
        self.tasks: dict[str, Versions] = {}
        # The last row of `declarations_summed`, which changes whenever the declarations do.
        self._sum: object = None
        self._read_at = -math.inf

    @property
    def is_stale(self) -> bool:
        return time.monotonic() - self._read_at > MAX_AGE

    def refresh(self, *, before_writing: bool = False) -> Op[None]:
        if self.is_stale:
            [summed] = yield query(
                "declarations_summed_for_writer" if before_writing else "declarations_summed"
            )
            if tuple(summed) != self._sum:
                found = (yield from declarations.by_task()) if summed[0] else {}
                self.tasks, self._sum = {task: Versions(rows) for task, rows in found.items()}, tuple(summed)
            self._read_at = time.monotonic()

    def apply(self, call: Call[R]) -> Call[R]:
        if call._given is None or not (versions := self.tasks.get(call._spec.task)):
            return call
        return Call(versions.settings(call._args, call._given).spec(call._spec.task), call._args)

    def applied(self, call: Call[R]) -> Op[Call[R]]:
        """`apply`, in an operation that goes on to write."""
        if call._given is not None:
            yield from self.refresh(before_writing=True)
        return self.apply(call)
