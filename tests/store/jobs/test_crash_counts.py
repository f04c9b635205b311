"""Which crashes count against a job."""

import pytest

from oarlock.model.claims import Failure, Outcome, Scope
from oarlock.store.fetching.claimer import Claimer
from oarlock.store.jobs import leases
from oarlock.store.jobs.outcomes import settle


@pytest.mark.parametrize(("reason", "survived"), [("alone", 2), (None, 19)])
def test_only_its_own_process_dying_fails_a_job_soon(app, reason, survived):
    job, database = app.enqueue("task"), app._database
    lease, claimer = database.run(leases.open_lease("remote", 3600)), Claimer(database, Scope())
    for _ in range(survived + 1):
        [claim] = claimer.claim(lease, 1)
        database.run(settle([Outcome(claim, "crashed", failure=Failure("ProcessDied", ""), reason=reason)]))
    info = job.info()
    assert (info.state, info.reason, info.crashes, info.attempts) == ("failed", "crashed", survived + 1, 0)
