"""How jobs ended, for callers and parents that wait on their results."""

from collections.abc import Collection
from typing import NamedTuple

from oarlock.store.database.operation import Op, query


class Ended(NamedTuple):
    state: str
    result: str
    reason: str
    error: str | None


def endings_of(ids: Collection[int]) -> Op[dict[int, Ended | None]]:
    """How each job ended, or None if it has not. A job that does not exist is left out."""
    found = yield query("endings_of", ids=list(ids))
    return {job_id: None if ending[0] is None else Ended(*ending) for job_id, *ending in found}
