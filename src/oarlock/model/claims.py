"""The records that pass between a worker and the store."""

from collections.abc import Collection
from typing import Literal, NamedTuple

import msgspec

from oarlock.model.limits import Bound, Pause

# Larger arguments are fetched apart from the claim, so that no batch is unbounded.
INLINE_ARGUMENT_BYTES = 16384
# After CRASHES_BEFORE_ISOLATION crashes a job runs in a process of its own. MAX_LONE_CRASHES there fail it.
CRASHES_BEFORE_ISOLATION = 2
MAX_LONE_CRASHES = 3
# The last resort, for a job that takes its whole machine down or cannot be run apart.
MAX_CRASHES = 20
# How many characters of an error are stored.
MAX_MESSAGE = 2_000
MAX_TRACEBACK = 16_000
# The rank of the lowest priority.
LOWEST_RANK = 2**31


class Claim(msgspec.Struct, array_like=True, gc=False, eq=False):
    """A job held under a lease. `number` only grows, and fences every write about the job."""

    id: int
    number: int
    attempt: int
    rank: int
    run_at: float
    # The index of the stream or lane that it came from, among those of its claim.
    source: int
    tenant: str = ""
    timeout: float | None = None
    expires_at: float | None = None
    crashes: int = 0
    # Must be completed by `settle`, not `complete`: its retention is 0, or another transaction had it locked.
    needs_settling: bool = False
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


class Stream(msgspec.Struct, array_like=True, gc=False):
    """The ready jobs or open lanes of one queue and task, from a position up to `last_rank`.

    For lanes, `run_at` is compared with when their markers were opened.
    """

    queue: str
    task: str
    rank: int
    run_at: float
    id: int
    last_rank: int
    # The most rows to read when it is merged with other streams.
    depth: int = 0


class Scan(NamedTuple):
    """What there is to do: when a scheduled job and a hint are next due, and the head of each stream."""

    now: float
    next_due: float | None
    next_hint: float | None
    limit_hints_due: bool
    other_hints_due: bool
    plain: list[Stream]
    lanes: list[Stream]


class PlainClaims(NamedTuple):
    now: float
    claims: list[Claim]
    has_more: bool
    # Whether any tenant is paused, in which case the claims may include its jobs.
    tenants_paused: bool


class LabelFilter(msgspec.Struct, frozen=True):
    required: list[str]
    excluded: list[str]
    # Ends the ids of lanes whose jobs this filter has turned down.
    # Empty if it excludes only dead-letter copies.
    mark: str
    # The ids of the encryption keys that the worker has.
    keys: list[str] = []

    def accepts(self, labels: Collection[str]) -> bool:
        return all(each in labels for each in self.required) and not any(
            each in labels for each in self.excluded
        )


class LaneRequest(msgspec.Struct):
    lease: int
    wanted: int
    # How many of the jobs may have a start deadline sooner than `ample_slack`.
    prompt: int
    # How many lanes to look at.
    breadth: int
    # No job of a worse rank may be taken, because jobs of this rank are waiting elsewhere.
    rank_limit: int
    # The group whose turn it was, and how many more jobs it may have in that turn.
    after_group: str
    credit: int
    # Seconds that a job under a rate has to start in: when the rate is nearly used up, and when it is not.
    least_slack: float
    ample_slack: float
    inline_bytes: int = INLINE_ARGUMENT_BYTES


class LaneReport(msgspec.Struct):
    """What a claim from lanes learnt besides its jobs."""

    # For each stream that has an open lane: its index, and the rank and opening time of the first.
    heads: list[tuple[int, int, float]]
    # For each lane that it locked: the task, how long its jobs may take to start if they are under a rate,
    # and how many jobs its limits had room for.
    lanes: list[tuple[str, float | None, int]] = []
    # The next request's `after_group` and `credit`, if the turn has moved.
    group: str | None = None
    credit: int = 0
    has_more: bool = False
    # The task and new rank of lanes whose next job has another priority.
    reranked: list[tuple[str, int]] = []
    # Where it met jobs with the wrong labels: lane, rank, due time and id.
    refused: list[tuple[str, int, float, int]] = []
    # When the first timer that it set is due.
    wake_at: float | None = None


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
    # With its module, for OpenTelemetry. It is not stored.
    qualified_type: str | None = None

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


class Misfit(msgspec.Struct):
    """Why a job's arguments, which do not fit the task here, may fit another version of it."""

    # The digest of the signature that they do not fit.
    signature: str
    has_new_argument: bool
    # For how long the job may be left for a worker that has another version.
    deploy_window: float = 0.0


class Outcome(msgspec.Struct, gc=False):
    """How an attempt ended.

    completed   with `result`
    error       retry by the job's policy, or after `delay` if it has one
    failed      for good, because of `reason`
    snoozed     come back after `delay`
    suspended   wait for what `reason` names if anything, else for `delay`; keep the key
    released    never finished, through no fault of its own; `reason` is UNSTARTED if it never began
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
    # For a suspension: the step that is next, and the limits that it must start under.
    step_limits: tuple[str, tuple[Bound, ...]] | None = None
    # Checkpoints to delete, so that the next attempt runs their steps again.
    forget: tuple[str, ...] = ()
    # For an error: the arguments of the next attempt, if only a part of the work is left.
    args: str | None = None
    pauses: tuple[Pause, ...] = ()
    # What the attempt really used of its limits, by name.
    costs: tuple[tuple[str, int], ...] = ()
    misfit: Misfit | None = None


UNSTARTED = "unstarted"


def unstarted(claim: Claim) -> Outcome:
    """The outcome of a job that is handed back before it began, which gives its rate limits' places back."""
    return Outcome(claim, "released", reason=UNSTARTED)
