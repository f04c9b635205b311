"""`app.encryption`: moving stored data to the current key."""

import asyncio
from collections.abc import Iterator

import msgspec

from oarlock.client.client import Manager
from oarlock.model.checks import MAX_ID
from oarlock.store.jobs import reencryption


class Rotation(msgspec.Struct, frozen=True):
    """`left` counts what keeps an old key: jobs that were running, and data whose key this app lacks."""

    jobs: int
    schedules: int
    left: int


class Encryption(Manager):
    def rotate(self) -> Rotation:
        """Re-encrypt with the first key whatever uses an older one. Keep old keys until `left` is 0."""
        run = self._database.run
        ids = run(reencryption.schedules_with_old_keys())
        schedules = sum(
            run(reencryption.reencrypt_schedules(ids[start : start + reencryption.BATCH]))
            for start in range(0, len(ids), reencryption.BATCH)
        )
        jobs = sum(run(reencryption.reencrypt_jobs(table, batch)) for table, batch in self._old_jobs())
        # Counted afresh, as a job may have been enqueued, retried or started meanwhile.
        left = {job_id for _, batch in self._old_jobs() for job_id in batch}
        return Rotation(jobs, schedules, len(left) + len(run(reencryption.schedules_with_old_keys())))

    async def arotate(self) -> Rotation:
        return await asyncio.to_thread(self.rotate)

    def _old_jobs(self) -> Iterator[tuple[str, list[int]]]:
        for table in "job", "history":  # in this order, so that a job that ends meanwhile is not missed
            after: int | None = -MAX_ID
            while after is not None:
                ids, after = self._database.run(reencryption.next_jobs(table, after))
                if ids:
                    yield table, ids
