"""Recording failures, retries, cancellations and the ends of workflows, for metrics and subscribers.

Each is counted in the transaction that causes it, and sent to this process's subscribers once that commits.
Completed attempts are far more common, and are counted in memory by whoever saves them.
"""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple, Protocol

from oarlock.model.claims import Failure
from oarlock.store.database.operation import EVENTS, Op, Query, query


class Subject(Protocol):
    """The job that an event is about. `finalize.Locked` is one."""

    @property
    def id(self) -> int: ...
    @property
    def attempts(self) -> int: ...
    @property
    def task(self) -> str: ...
    @property
    def queue(self) -> str: ...
    @property
    def tenant(self) -> str: ...


class Change(NamedTuple):
    # One of rollups.OUTCOMES.
    outcome: str
    job: Subject
    reason: str | None = None
    failure: Failure | None = None
    delay: float | None = None


def record(events: list[Change]) -> Op[None]:
    if events:
        yield from leave_tally(Counter((each.job.tenant, each.job.queue, each.outcome) for each in events))
        yield Query(EVENTS, {"events": events})


def leave_tally(counts: Mapping[tuple[str, str, str], int]) -> Op[None]:
    """Count outcomes, by tenant, queue and outcome, if and when this transaction commits."""
    if counts:
        yield query("leave_tally", counts=[(*key, count) for key, count in counts.items()])
