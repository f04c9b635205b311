"""Hints: durable notes that something others may wait for has changed.

A hint commits with the change it describes, and is acted on afterwards, in `reconcile`. So of two
transactions that each miss the other's change, the later one's hint still sees both, and neither
has to wait for the other.
"""

from oarlock.model.limits import SEPARATOR
from oarlock.store.database.operation import Op, query

# A kind, which picks the handler, and a subject.
Hint = tuple[str, str]


def leave(*hints: Hint, delay: float = 0.0) -> Op[None]:
    yield from leave_timed(dict.fromkeys(hints, delay))


def leave_timed(delays: dict[Hint, float]) -> Op[None]:
    if delays:
        yield query(
            "leave_hints", hints=[(kind, subject, delay) for (kind, subject), delay in delays.items()]
        )


def about_key(tenant: str, key: str) -> Hint:
    return "key", f"{tenant}{SEPARATOR}{key}"
