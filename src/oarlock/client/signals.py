"""Sending a signal to a job."""

from oarlock.model import checks, codec
from oarlock.model.errors import InvalidJob
from oarlock.store.database.operation import Op
from oarlock.store.jobs.selection import MAX_ID
from oarlock.store.workflows import suspensions


def send(job_id: int, name: str, value: object, max_bytes: int) -> Op[bool]:
    job_id, name = checks.integer("a job id", job_id, 1, MAX_ID), checks.name("a signal's name", name)
    try:
        return suspensions.send_signal(job_id, name, codec.dump(value, max_bytes))
    except codec.Unstorable as error:
        raise InvalidJob(f"the value of signal {name!r} cannot be stored: {error}") from None
