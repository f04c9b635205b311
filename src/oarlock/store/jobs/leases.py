"""Leases: how a holder of jobs shows that it is alive, and what happens when it stops."""

from collections import deque
from collections.abc import Collection, Sequence
from typing import Literal

import msgspec

from oarlock.model.claims import Claim, Failure, Outcome
from oarlock.store.database import hints
from oarlock.store.database.operation import Op, column, notify, now, query
from oarlock.store.jobs.outcomes import BUSY, settle

MAX_RENEWAL_INTERVAL = 1.0

_LAPSED = Failure("LeaseLapsed", "its worker stopped renewing its lease")


class About(msgspec.Struct, frozen=True):
    """What a worker says of itself."""

    host: str
    pid: int
    queues: list[str] | None
    tasks: list[str]
    concurrency: int
    # A digest of each task's signature, and the ids of its encryption keys.
    signatures: dict[str, str] = {}
    key_ids: list[str] = []


def open_lease(kind: Literal["worker", "remote"], period: float, about: About | None = None) -> Op[int]:
    text = about and msgspec.json.encode(about).decode()
    return int((yield query("open_lease", kind=kind, period=period, about=text))[0][0])


def renew(ids: Collection[int]) -> Op[tuple[float, set[int]]]:
    """Gives the time, and the leases that still exist."""
    alive = yield from column("renew_leases", ids=list(ids))
    return (yield from now()), set(alive)


def held_by(lease: int) -> Op[list[Claim]]:
    return [
        Claim(i, number, attempt, 0, 0, 0)
        for i, number, attempt in (yield query("claims_of_lease", lease=lease))
    ]


def close(lease: int, known: Sequence[Outcome] = (), death: Failure | None = None) -> Op[None]:
    """Give a lease up, saving `known`. Its other jobs count a crash if `death` is set, or are released."""
    yield query("close_lease", id=lease)
    outcomes = {(outcome.claim.id, outcome.claim.number): outcome for outcome in known}
    rest = "crashed" if death else "released"
    held = [
        outcomes.get((claim.id, claim.number)) or Outcome(claim, rest, failure=death)  # type: ignore[arg-type]
        for claim in (yield from held_by(lease))
    ]
    if BUSY in (yield from settle(held)):
        yield from hints.leave(("lease", str(lease)))


def recover(subjects: set[str], *, remote: bool = False) -> Op[set[str]]:
    """Put back the jobs of leases that were reaped. Gives those with a job still locked."""
    again = set()
    for subject in subjects:
        # A remote worker's crashes cannot be isolated, so each one spends an attempt instead.
        kind: Literal["error", "crashed"] = "error" if remote else "crashed"
        outcomes = [Outcome(claim, kind, failure=_LAPSED) for claim in (yield from held_by(int(subject)))]
        if outcomes and BUSY in (yield from settle(outcomes)):
            again.add(subject)
    return again


class Reaper:
    """Takes a lease away once it has gone a full period unrenewed while the database was writable.

    During an outage nobody can renew, so time counts only between this process's own prompt writes.
    """

    def __init__(self, interval: float = MAX_RENEWAL_INTERVAL) -> None:
        """`interval` is how often this process means to write. A gap of twice that is an outage."""
        self._longest_gap = 2 * interval
        self._writable: deque[tuple[float, float]] = deque(maxlen=1000)

    def saw_writable(self, moment: float) -> None:
        if self._writable and 0 <= moment - self._writable[-1][1] <= self._longest_gap:
            self._writable[-1] = (self._writable[-1][0], moment)
        else:
            self._writable.append((moment, moment))

    def reap(self) -> Op[list[int]]:
        reaped = {}
        for lease, kind, period, renewed_at in (yield query("overdue_leases")):
            watched = sum(max(0.0, end - max(start, renewed_at)) for start, end in self._writable)
            # A remote lease is a deadline that its holder chose, and may be hours long.
            if (kind == "remote" or watched >= period) and (
                yield query("reap_lease", id=lease, renewed_at=renewed_at)
            ):
                yield from hints.leave(("remote_lease" if kind == "remote" else "lease", str(lease)))
                reaped[lease] = kind
        if reaped:
            yield from notify("work")
        # Every remote lease ends this way, so only the others are worth a warning.
        return [lease for lease, kind in reaped.items() if kind != "remote"]
