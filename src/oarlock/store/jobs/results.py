"""How jobs ended, for callers and parents that wait on their results."""

from collections.abc import Collection
from typing import NamedTuple

from oarlock.model.secrets.encryption import Keyring
from oarlock.store.database.operation import Op, dialect, query


class Ended(NamedTuple):
    state: str
    result: str
    reason: str
    error: str | None
    # Set in place of `result` if that is encrypted with a key that this process lacks.
    missing_key: str | None = None


def endings_of(ids: Collection[int]) -> Op[dict[int, Ended | None]]:
    """How each job ended, or None if it has not. A job that does not exist is left out."""
    found = yield query("endings_of", ids=list(ids))
    keyring = (yield from dialect()).keyring
    return {job_id: None if ending[0] is None else ended(keyring, *ending) for job_id, *ending in found}


def ended(
    keyring: Keyring, state: str, result: str, reason: str, error: str | None, meta: str | None
) -> Ended:
    cipher = keyring.cipher(meta, for_display=True)
    missing_key = None if cipher.has_key or result in (None, "null") else cipher.key_id
    return Ended(state, cipher.decrypt_value(result), reason, cipher.decrypt_text(error), missing_key)
