"""A job's stream: values that its task appends, and that readers get in order. And tokens for reading one."""

import hmac
import re
from typing import NamedTuple

from oarlock.model.claims import Claim
from oarlock.model.errors import JobNotFound
from oarlock.store.database.operation import Op, cipher_of, notify, now, query
from oarlock.store.jobs import outcomes, remote_leases

PAGE = 200
_TOKEN = re.compile(r"([0-9]{1,19})\.([0-9]{1,12})\.[0-9a-f]{32}")


class Page(NamedTuple):
    # The offset, run and JSON of each value.
    values: list[tuple[int, int, str]]
    # Whether the job has ended, and no value follows these.
    is_last: bool


def append(claim: Claim, value: str, checkpoint_position: int, redone_from: int | None) -> Op[None]:
    """The value begins a new `run` if the last one was written at or after the position `redone_from`.

    The job's lock makes writers take turns, so offsets become visible in order and a reader skips none.
    """
    job = yield from outcomes.lock_claimed(claim)
    yield query(
        "append_to_stream",
        id=job.id,
        value=(yield from cipher_of(job.meta)).encrypt_value(value),
        checkpoint_position=checkpoint_position,
        redone_from=redone_from,
    )
    yield from notify("ended")  # the topic that readers of a job's outcome wait on


def read(job_id: int, after: int) -> Op[Page]:
    # The job is read first: if it had ended by then, the values that are read next are all there will be.
    for _, meta, has_ended in (yield query("meta_of", ids=[job_id])):
        cipher = yield from cipher_of(meta)
        found = yield query("stream_values", id=job_id, after=after, count=PAGE)
        values = [(offset, run, cipher.decrypt_value(value)) for offset, run, value in found]
        return Page(values, bool(has_ended) and len(values) < PAGE)
    raise JobNotFound(job_id)


def length(job_id: int) -> Op[int]:
    [(_, last_offset)] = yield query("stream_lengths", ids=[(job_id,)])
    return int(last_offset or 0)


def issue_token(job_id: int, seconds: float) -> Op[str]:
    if not (yield query("existing_jobs", ids=[job_id])):
        raise JobNotFound(job_id)
    return (yield from _token(job_id, int((yield from now()) + seconds)))


def check_token(token: str) -> Op[tuple[int, float] | None]:
    """The job that the token lets its bearer read, and for how many more seconds."""
    if (parts := _TOKEN.fullmatch(token)) and hmac.compare_digest(
        token, (yield from _token(int(parts[1]), int(parts[2])))
    ):
        seconds = int(parts[2]) - (yield from now())
        return (int(parts[1]), seconds) if seconds > 0 else None
    return None


def _token(job_id: int, expires_at: int) -> Op[str]:
    key, claims = (yield from remote_leases.secret("watch tokens")), f"{job_id}.{expires_at}"
    return f"{claims}.{hmac.digest(key.encode(), claims.encode(), 'sha256').hex()[:32]}"
