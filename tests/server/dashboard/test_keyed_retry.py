"""Retrying a job whose key has passed to another."""

from tests.support.helpers import drain


def test_a_retry_yields_to_the_job_that_waits_on_its_key(app, site):
    ran = []
    task = app.task(name="t", key="k")(lambda n: ran.append(n))
    first = task.enqueue(1)
    first.cancel()
    second = task.enqueue(2)
    site.post(f"/jobs/{first.id}/retry")
    drain(app)
    assert (ran, first.info().reason, second.info().state) == ([2], "requested", "completed")
