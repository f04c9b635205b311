import pytest

from oarlock import Retry
from oarlock.store.jobs import leases
from oarlock.store.reports import doctor, queue_reads
from tests.support.helpers import advance_clock, drain
from tests.telemetry.support import scrape


@pytest.mark.parametrize("tenant", [None, "acme"])
def test_a_copy_is_late_only_for_a_worker_that_names_its_queue(app, tenant):
    def dead():
        """As counted for everyone, for its own tenant, and with a budget that is soon spent."""
        counts = [app._database.run(queue_reads.queues(*how)) for how in [(), (tenant or "",), (None, 1)]]
        [found] = {
            (queue.oldest_ready_age and queue.oldest_ready_age > 3000, *queue.unserved_tasks)
            for queues in counts
            for queue in queues
            if queue.name == "dead"
        }
        return found

    app.task(name="fail", retry=Retry(attempts=1), dead_letter="dead")(lambda: 1 / 0)
    app.enqueue("fail", tenant=tenant)
    drain(app)
    advance_clock(app, 3600)
    samples = scrape(app)
    assert samples["oarlock_jobs", "dead", "ready"] == 1
    assert samples["oarlock_oldest_ready_job_age_seconds", "dead"] == 0
    assert dead() == (None,)
    assert "no live worker" not in str(app._database.run(doctor.examine_workers()))

    app.enqueue("other", queue="dead", tenant=tenant)
    assert dead() == (False, "other")
    assert "no live worker" in str(app._database.run(doctor.examine_workers()))

    about = leases.About(host="box", pid=1, queues=["dead"], tasks=["other"], concurrency=1)
    app._database.run(leases.open_lease("worker", 600, about))
    assert dead() == (True, "fail")
