"""The database's clock is ten minutes from that of the producer and the workers."""

import pytest

from tests.support.helpers import advance_clock, eventually

LEASE = 2


@pytest.mark.parametrize("skew", [-600, 600])
@pytest.mark.slow
def test_delays_expiry_and_leases_follow_the_database(project, skew):
    project.write("""
        app.task(name="quick")(lambda: None)
        app.task(name="held")(lambda: (note("start"), gate("finish")) and None)
    """)
    app = project.app
    advance_clock(app, skew)
    worker = project.worker("--lease", LEASE, "--processes", 2)
    held, later = app.enqueue("held"), app.enqueue("quick", delay=300)
    app.enqueue("quick", expires=300).result(30)
    soon = app.enqueue("quick", delay=0.5)
    soon.result(30)
    assert (soon.info().started_at - soon.info().created_at).total_seconds() >= 0.499

    [start] = project.await_notes("start")
    outlasted = start["at"] + skew + 1.5 * LEASE
    eventually(lambda: any(each.seen_at.timestamp() > outlasted for each in app.workers.list()))
    project.open_gate("finish")
    held.result(30)
    assert (len(project.notes("start")), later.info().state) == (1, "scheduled")
    assert "stopped renewing" not in worker.log
