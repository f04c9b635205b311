"""The log kept outside Oarlock: a file for each process, and one unbuffered write for each record.

Every call that a producer offers carries a tag of its own, and the jobs it leads to are its parts.
"""

import os
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Literal

import msgspec

from tests.chaos.plan import run_folder

# The message of an error that a task raises on purpose, before the number of its claim.
REFUSAL = "refused under claim "

Fate = Literal["acknowledged", "rolled back", "unknown"]


class Guard(msgspec.Struct, frozen=True):
    """A limit or a key, as the producer understands it. A rate is for one second."""

    name: str
    concurrency: int | None = None
    rate: int | None = None
    ordered: bool = False
    # If above 1, it stands for this many limits, among which the tags are dealt.
    spread: int = 1
    # The tags are dealt among these too.
    costs: tuple[int, ...] = (1,)

    def cost_of(self, tag: int) -> int:
        return self.costs[tag % len(self.costs)]

    def of(self, tag: int) -> "Guard":
        return (
            self
            if self.spread == 1
            else msgspec.structs.replace(self, name=f"{self.name}/{tag % self.spread}", spread=1)
        )


class Record(msgspec.Struct, tag=True, array_like=True, gc=False):
    pass


class Offered(Record):
    """One call that enqueues, all or none. `ids` is empty unless it was acknowledged.

    It is noted first with no answer, in case the producer is killed, and again if there is one.
    """

    kind: str
    first_tag: int
    count: int
    fate: Fate
    ids: list[int]
    guards: list[Guard]
    asked_at: float
    answered_at: float

    @property
    def tags(self) -> range:
        return range(self.first_tag, self.first_tag + self.count)


class Cancelled(Record):
    """`answer` is None if there was none."""

    tag: int
    answer: bool | None


class Paused(Record):
    """The jobs under `guard` were paused from no later than `since` to no earlier than `until`."""

    guard: Guard
    since: float
    until: float


class Began(Record):
    job: int
    claim: int
    tag: int
    part: str
    claimed_at: float
    at: float


class Ended(Record):
    """Written before the outcome is reported."""

    job: int
    claim: int
    at: float


class Wrote(Record):
    """Oarlock accepted progress, a heartbeat or a step, which was sent no earlier than `asked_at`."""

    job: int
    claim: int
    asked_at: float


class Saw(Record):
    """A job was told that one part of its workflow had this result."""

    tag: int
    part: str
    result: int


class Stepped(Record):
    """A step that has an undo was saved. Its function had run from `began` to `ended`, under `guard`."""

    tag: int
    step: int
    guard: Guard
    began: float
    ended: float


class Undid(Record):
    tag: int
    step: int
    at: float


class Streamed(Record):
    """Oarlock accepted this value for the job's stream."""

    job: int
    value: tuple[int, int]


class Followed(Record):
    """All that a reader got, who followed the stream until the job had ended."""

    job: int
    values: list[tuple[int, int]]


class Ticked(Record):
    schedule: str
    due_at: int
    job: int


class Misanswered(Record):
    """A server gave an answer that no outage explains."""

    text: str


AnyRecord = (
    Offered
    | Cancelled
    | Paused
    | Began
    | Ended
    | Wrote
    | Saw
    | Stepped
    | Undid
    | Streamed
    | Followed
    | Ticked
    | Misanswered
)

_encode = msgspec.json.Encoder().encode


@cache
def _file() -> int:
    path = run_folder() / f"{os.getpid()}-{time.time_ns()}.records"
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)


def note(record: AnyRecord) -> None:
    os.write(_file(), _encode(record) + b"\n")


def read(folder: Path) -> Iterator[AnyRecord]:
    decoder = msgspec.json.Decoder(AnyRecord)
    for path in folder.glob("*.records"):
        # A kill can cut the last write short. What it was about to announce did not happen.
        whole_lines, _, _ = path.read_bytes().rpartition(b"\n")
        yield from decoder.decode_lines(whole_lines)
