"""The handle on a job that enqueueing returns."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, Protocol, TypeVar, cast

from oarlock.client import bulk
from oarlock.client.stream_reader import StreamReader
from oarlock.model import checks, codec
from oarlock.model.attempt import running_job
from oarlock.model.claims import Claim
from oarlock.model.errors import DatabaseUnavailable, JobCancelled, JobFailed, JobNotFound
from oarlock.model.records import CheckpointInfo, JobInfo, StreamEntry
from oarlock.model.secrets.encryption import MissingKey
from oarlock.store.database.database import Database
from oarlock.store.database.deadline import Deadline, look_within, to_thread
from oarlock.store.database.operation import Op
from oarlock.store.jobs import results
from oarlock.store.jobs.result_waiters import Waiters
from oarlock.store.jobs.results import Ended
from oarlock.store.jobs.selection import Selection
from oarlock.store.reports import job_reads, job_search
from oarlock.store.workflows import streams, wait_graph

R = TypeVar("R", covariant=True)

# A PostgreSQL connection measures its timeout in steps of 0.1 s, and so may raise DatabaseUnavailable
# this long before the caller's deadline. `Job._waiting` reports that as a TimeoutError.
LAST_MOMENT = 0.1


class HasDatabase(Protocol):
    """A `Client`. A handle asks it for `_database` on each call, as a Sandbox or Django may change that."""

    @property
    def _database(self) -> Database: ...


class Job(Generic[R]):
    """`created` is False if a key matched a job that already existed."""

    __slots__ = ("_client", "_load_result", "created", "id")

    def __init__(
        self, app: HasDatabase, id: int, created: bool, load_result: Callable[[str], Any] = codec.peek
    ) -> None:
        self._client = app
        self._load_result = load_result
        self.id = id
        self.created = created

    def __repr__(self) -> str:
        return f"<Job {self.id}>"

    def info(self) -> JobInfo:
        return self._client._database.run(read_job(self.id))

    async def ainfo(self) -> JobInfo:
        return await self._client._database.arun(read_job(self.id))

    def result(self, timeout: checks.Duration | None = None) -> R:
        """Wait for the job to end. Raises JobFailed, JobCancelled, JobNotFound or TimeoutError.

        In a task, a wait with no timeout raises InvalidJob if the job needs that task's own key or limit.
        """
        database = self._client._database
        with self._waiting(timeout) as left:
            if (ended := database.run(self._first_look(timeout), timeout=look_within(left()))) is None:
                with database.per_process(Waiters).watching(self.id) as future:
                    ended = future.result(left())
        return self._value(ended)

    async def aresult(self, timeout: checks.Duration | None = None) -> R:
        database = self._client._database
        with self._waiting(timeout) as left:
            if (ended := await database.arun(self._first_look(timeout), timeout=look_within(left()))) is None:
                with database.per_process(Waiters).watching(self.id) as future:
                    ended = await asyncio.wait_for(asyncio.wrap_future(future), left())
        return self._value(ended)

    def cancel(self) -> bool:
        """True means that the job will end as cancelled; False, that it had already ended."""
        return self._changed(bulk.cancel(self._client._database, {"ids": [self.id]}))

    async def acancel(self) -> bool:
        return await to_thread(self.cancel)

    def retry(self, *, from_step: str | None = None) -> bool:
        """Run a failed or cancelled job again, or a scheduled one now. False in any other state, or if
        `app.jobs.retry_obstacles` has a reason for it.

        With `from_step`, that step and those after it run again, even if they had been saved.
        """
        if from_step is None:
            return self._changed(bulk.retry(self._client._database, {"ids": [self.id]}))
        return self._changed(bulk.rerun(self._client._database, self.id, checks.name("from_step", from_step)))

    async def aretry(self, *, from_step: str | None = None) -> bool:
        return await to_thread(self.retry, from_step=from_step)

    def checkpoints(self) -> list[CheckpointInfo]:
        """What a durable task has saved, in the order in which it was saved."""
        return self._client._database.run(job_reads.checkpoints(self.id))

    async def acheckpoints(self) -> list[CheckpointInfo]:
        return await self._client._database.arun(job_reads.checkpoints(self.id))

    def stream(self, after: int = 0, *, timeout: checks.Duration | None = None) -> Iterator[Any]:
        """The values that the task writes, past the first `after`, until the job ends.

        Raises TimeoutError if no value comes for `timeout`. Call `result()` to learn how the job ended.
        """
        return (entry.value for entry in self.stream_entries(after, timeout=timeout))

    async def astream(self, after: int = 0, *, timeout: checks.Duration | None = None) -> AsyncIterator[Any]:
        async for entry in self.astream_entries(after, timeout=timeout):
            yield entry.value

    def stream_entries(
        self, after: int = 0, *, timeout: checks.Duration | None = None
    ) -> Iterator[StreamEntry]:
        """As `stream`, with each value's offset, and the run of the task that wrote it."""
        return self._stream_reader(after, timeout).entries()

    def astream_entries(
        self, after: int = 0, *, timeout: checks.Duration | None = None
    ) -> AsyncIterator[StreamEntry]:
        return self._stream_reader(after, timeout).aentries()

    def token(self, expires: checks.Duration = 3600) -> str:
        """A token with which a browser can read this job's stream, progress and result from the server."""
        return self._client._database.run(
            streams.issue_token(self.id, checks.positive_duration("expires", expires))
        )

    async def atoken(self, expires: checks.Duration = 3600) -> str:
        return await to_thread(self.token, expires)

    def _changed(self, count: int) -> bool:
        if not count:
            self._client._database.run(self._ending())  # raises JobNotFound
        return bool(count)

    def _first_look(self, timeout: object) -> Op[Ended | None]:
        return self._ending_unless_stuck(self._blocked_claim(timeout))

    def _blocked_claim(self, timeout: object) -> Claim | None:
        """The claim of the task that is about to wait for this job with no timeout, if there is one."""
        # Read before the operation starts, as that may be driven on another thread.
        attempt = running_job.get() if timeout is None else None
        return attempt._claim if attempt and attempt._database_url == self._client._database.url else None

    def _ending_unless_stuck(self, claim: Claim | None) -> Op[Ended | None]:
        ended = yield from self._ending()
        if ended is None:
            yield from wait_graph.refuse_endless_wait(claim, self.id)
        return ended

    def _stream_reader(self, after: int, timeout: checks.Duration | None) -> StreamReader:
        return StreamReader(
            self._client._database, self.id, after, _seconds(timeout), self._blocked_claim(timeout)
        )

    def _ending(self) -> Op[Ended | None]:
        found = yield from results.endings_of([self.id])
        if self.id not in found:
            raise JobNotFound(self.id)
        return found[self.id]

    def _value(self, ended: Ended) -> R:
        if ended.state == "failed":
            raise JobFailed(self.id, ended.reason, ended.error)
        if ended.state == "cancelled":
            raise JobCancelled(self.id, ended.reason)
        if ended.missing_key:
            raise MissingKey(ended.missing_key)
        return cast(R, self._load_result(ended.result))

    @contextmanager
    def _waiting(self, timeout: checks.Duration | None) -> Iterator[Callable[[], float | None]]:
        """Gives the seconds that are left. Once there are none, a silent database is a TimeoutError too."""
        if timeout is None:
            yield lambda: None
            return
        deadline = Deadline(checks.duration("timeout", timeout))
        overdue = TimeoutError(f"job {self.id} did not end within {deadline.seconds:g} s")
        try:
            yield deadline.left
        except TimeoutError:
            raise overdue from None
        except DatabaseUnavailable as error:
            if deadline.left() > LAST_MOMENT:
                raise
            raise overdue from error


def read_job(job_id: int) -> Op[JobInfo]:
    for info in (yield from job_search.newest(Selection({"ids": [job_id]}), 1)):
        return info
    raise JobNotFound(job_id)


def _seconds(timeout: checks.Duration | None) -> float | None:
    return None if timeout is None else checks.duration("timeout", timeout)
