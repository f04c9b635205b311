"""`app.job_sets`: jobs that are counted together, with callbacks for when all have ended or succeeded."""

from typing import Any

import msgspec

from oarlock.client import bulk
from oarlock.client.client import Manager
from oarlock.client.job import HasDatabase, Job
from oarlock.client.schedules import Target, bound
from oarlock.model import checks
from oarlock.model.errors import InvalidJob
from oarlock.model.options import Settings
from oarlock.model.records import JobSetCounts
from oarlock.store.database.deadline import to_thread
from oarlock.store.database.operation import Op
from oarlock.store.workflows import job_sets
from oarlock.store.workflows.job_sets import Callback, Definition


class JobSet:
    """Add a job with `task.using(job_set=job_set.id)`. `id` is also that of the set's own job."""

    def __init__(self, app: HasDatabase, id: int) -> None:
        self._client = app
        self.id = id

    def __repr__(self) -> str:
        return f"<JobSet {self.id}>"

    def close(self, *, tx: object = None) -> bool:
        """Let the set end once its last job has. Until then it takes more. False if it was closed already."""
        return self._client._database.run(job_sets.close(self.id), tx=tx)

    async def aclose(self, *, tx: object = None) -> bool:
        return await self._client._database.arun(job_sets.close(self.id), tx=tx)

    def counts(self) -> JobSetCounts:
        return self._client._database.run(job_sets.counts(self.id))

    async def acounts(self) -> JobSetCounts:
        return await self._client._database.arun(job_sets.counts(self.id))

    def cancel(self) -> bool:
        """Cancel the set and its unfinished members. No callback runs. False if it had ended."""
        self._client._database.run(job_sets.tenant_of(self.id))  # raises JobNotFound unless it is a set
        return bulk.cancel(self._client._database, {"ids": [self.id]}) > 0

    async def acancel(self) -> bool:
        return await to_thread(self.cancel)

    @property
    def job(self) -> Job[None]:
        """Its `result()` waits for the set to end, and a durable task can `gather` it."""
        return Job(self._client, self.id, created=False)


class JobSets(Manager):
    def create(
        self,
        name: str | None = None,
        *,
        on_end: Target | None = None,
        on_success: Target | None = None,
        tenant: str | None = None,
        retention: checks.Duration | None = None,
        tx: object = None,
    ) -> JobSet:
        """`on_end` is enqueued once all members have ended, and `on_success` once all have completed."""
        return JobSet(
            self._client, self._database.run(self._create(name, on_end, on_success, tenant, retention), tx=tx)
        )

    async def acreate(
        self,
        name: str | None = None,
        *,
        on_end: Target | None = None,
        on_success: Target | None = None,
        tenant: str | None = None,
        retention: checks.Duration | None = None,
        tx: object = None,
    ) -> JobSet:
        op = self._create(name, on_end, on_success, tenant, retention)
        return JobSet(self._client, await self._database.arun(op, tx=tx))

    def handle(self, set_id: int) -> JobSet:
        """The handle on a set whose id you kept."""
        return JobSet(self._client, checks.integer("a job set's id", set_id, 1, checks.MAX_ID))

    def _create(
        self, name: str | None, on_end: Any, on_success: Any, tenant: str | None, retention: Any
    ) -> Op[int]:
        values = Settings().overridden({"tenant": tenant, "retention": retention}).values
        spec = msgspec.structs.replace(job_sets.SPEC, **values)
        name = None if name is None else checks.name("a job set's name", name)
        callbacks = [(yield from self._callback(on_end)), (yield from self._callback(on_success))]
        if any(each and '"encrypt":true' in (each.spec.meta or "") for each in callbacks):
            spec = spec.with_meta(encrypt=True)  # the set's arguments contain the callbacks' arguments
        return (yield from job_sets.create(spec, Definition(name, *callbacks)))

    def _callback(self, target: Target | None) -> Op[Callback | None]:
        if target is None:
            return None
        call = yield from self._client._declared.applied(bound(target, "a job set's callback"))
        if call._spec.parent_id:
            raise InvalidJob("a job set's callback cannot join a job set")
        return Callback(call._spec, msgspec.Raw(call._args))
