from oarlock import Retry
from tests.server.dashboard.support import drain, words
from tests.support.helpers import sql


def test_a_job_that_only_has_a_workflow_s_task_can_be_opened_and_deleted(site, app):
    job = app.enqueue("impostor", {"steps": [{"spec": {"task": []}}], "password": "hunter2"})
    sql(app, "update {job} set task = 'oarlock.workflow' where id = :id", id=job.id)
    assert site.job_ids() == [job.id]
    assert "hunter2" not in "".join(map(site.get, ["/", "/jobs", "/workflows", f"/jobs/{job.id}"]))
    assert "No live worker" in site.why(job)
    site.post(f"/jobs/{job.id}/delete")
    assert app.jobs.list() == []


def test_a_dead_letter_copy_does_not_hide_a_stuck_queue(site, app):
    app.task(name="fail", retry=Retry(attempts=1), dead_letter="mixed")(lambda: 1 / 0)
    app.enqueue("fail")
    drain(app)
    assert "mixed dead letters" in words(site.get("/queues"))
    app.enqueue("ordinary", queue="mixed")
    assert "mixed no worker" in words(site.get("/queues"))
