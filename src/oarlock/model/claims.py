"""The records that pass between a worker and the store."""

from typing import Literal, NamedTuple

import msgspec

# Larger arguments are fetched apart from the claim, so that no batch is unbounded.
INLINE_ARGUMENT_BYTES = 16384
# A job that has crashed this often runs alone, and is failed after so many crashes alone.
CRASHES_BEFORE_ISOLATION = 2
MAX_LONE_CRASHES = 3
# The last resort, for a job that takes its whole machine down or cannot be run apart.
MAX_CRASHES = 20
# How many characters of an error are stored.
MAX_MESSAGE = 2_000
MAX_TRACEBACK = 16_000


class Claim(msgspec.Struct, array_like=True, gc=False, eq=False):
    """A job held under a lease. `number` only grows, and fences every write about the job."""

    id: int
    number: int
    attempt: int
    rank: int
    run_at: float
    stream: int
    tenant: str = ""
    timeout: float | None = None
    expires_at: float | None = None
    crashes: int = 0
    # Whether its ending concerns a key, an ordered line, another job or an open transaction.
    linked: bool = False
    parent_id: int | None = None
    meta: str | None = None
    queue: str = ""
    task: str = ""
    args: str = ""
    # The database's time at the claim.
    claimed_at: float = 0.0
    # On the monotonic clock. A later start could exceed a rate limit.
    start_by: float | None = None
    in_lane: bool = False


class Stretch(NamedTuple):
    """The lanes for one claim of a lap: those after a position up to `began`, and then from the first."""

    after_turn: float
    after_id: str
    began: float
    breadth: int
    share: int
    patience: float


class Passed(NamedTuple):
    """What came of a stretch."""

    moment: float
    claims: list[Claim]
    lanes: int
    last: tuple[float, str]
    # Those that gave no job, unless their limit was locked or one started within the last `patience` seconds.
    set_aside: list[str]


class Stream(msgspec.Struct):
    """The ready jobs of one task, queue and priority, and the position from which to read them."""

    queue: str
    task: str
    rank: int
    run_at: float
    id: int
    # Whether it stands for all lower priorities too: there may be as many as there are jobs.
    open_ended: bool = False


class Survey(NamedTuple):
    now: float
    next_due: float | None
    next_hint: float | None
    has_lanes: bool
    streams: list[Stream]


class Scope(NamedTuple):
    """Which jobs a claimer may take. None means any."""

    queues: frozenset[str] | None = None
    tasks: frozenset[str] | None = None
    except_queues: frozenset[str] = frozenset()
    labels: frozenset[str] = frozenset()
    except_labels: frozenset[str] = frozenset()

    def serves(self, queue: str) -> bool:
        return (self.queues is None or queue in self.queues) and queue not in self.except_queues

    def knows(self, task: str) -> bool:
        return self.tasks is None or task in self.tasks


class Failure(msgspec.Struct, frozen=True):
    """An error, as text that is safe to store."""

    type: str
    message: str
    traceback: str | None = None

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


class Outcome(msgspec.Struct, gc=False):
    """How an attempt ended.

    completed   with `result`
    error       retry by the job's policy
    failed      for good, because of `reason`
    snoozed     come back after `delay`
    suspended   wait for what `reason` names if anything, else for `delay`; keep the key
    released    never finished, through no fault of its own
    crashed     its process died; `reason` is "alone" if it had that process to itself
    """

    claim: Claim
    kind: Literal["completed", "error", "failed", "snoozed", "suspended", "released", "crashed"]
    result: str = "null"
    failure: Failure | None = None
    reason: str | None = None
    delay: float | None = None
    # How long the attempt ran.
    seconds: float = 0.0
