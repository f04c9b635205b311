"""Recording a change that someone has made through the dashboard or the HTTP API."""

import logging

from oarlock.background import suppress_and_log
from oarlock.store.access import audit
from oarlock.store.access.audit import Actor
from oarlock.store.database.database import BACKGROUND_TIMEOUT, Database
from oarlock.store.database.operation import Op
from oarlock.telemetry.logs import printable

log = logging.getLogger("oarlock")

# A job's id, and what was done to it. Only for changes that do not go through `bulk.acting_as`.
OnJob = tuple[int, str]


def record_change(database: Database, actor: Actor, summary: str, on_job: OnJob | None = None) -> None:
    """Write to the audit log. Errors are only logged, as the change itself has already succeeded."""

    def record() -> Op[None]:
        yield from audit.record(actor, printable(summary))
        if on_job:
            yield from audit.record_on_jobs(actor, on_job[1], [on_job[0]])

    log.info("By %s: %s", printable(actor.name), printable(summary))
    with suppress_and_log("recording a change"):
        database.run(record(), timeout=BACKGROUND_TIMEOUT)
