"""Rules that are written once in Python and once in SQL give the same answers."""

from typing import get_args

import pytest

from oarlock import Fail, Workflow
from oarlock.model.graphs import WORKFLOW_TASK
from oarlock.model.limits import DEAD_LETTER_LABEL
from oarlock.store.reports import job_search
from oarlock.store.reports.job_search import Search
from oarlock.store.reports.workflow_reads import Status
from tests.support.helpers import drain, sql


def found(app, **filters):
    return app._database.run(job_search.find(Search(**filters), 100, seconds=60)).ids


@pytest.fixture
def refuse(app):
    @app.task(name="refuse")
    def refuse(message: str = "no") -> None:
        raise Fail(message)

    return refuse


def test_a_status_filter_finds_the_workflows_that_show_that_status(app, refuse):
    app.task(name="succeed")(lambda: None)

    def start(*tasks, **options):
        flow = Workflow("flow")
        for task in tasks:
            flow.add(task, app.bind(task), on_failure="continue")
        return app.start(flow, **options).id

    expected = {
        "created": start("succeed", delay=3600),
        "running": start("unknown"),
        "completed": start("succeed"),
        "failed": start("refuse"),
        "partially_failed": start("refuse", "succeed"),
        "cancelled": start("unknown"),
    }
    app.workflows.cancel(expected["cancelled"])
    drain(app)
    for status in get_args(Status):
        listed = app.workflows.list(status=status)
        assert [(flow.id, flow.status) for flow in listed] == [(expected[status], status)]


def test_the_search_for_workflows_skips_a_job_that_only_has_their_task(app):
    flow = Workflow("flow")
    flow.add("step", app.bind("unknown"))
    workflow = app.start(flow)
    other = app.enqueue("unknown", labels=["workflow"])
    sql(app, "update {job} set task = :task where id = :id", task=WORKFLOW_TASK, id=other.id)
    assert found(app, workflows=True) == [workflow.id]


def test_the_error_filter_matches_the_type_that_a_job_shows(app, refuse):
    jobs = [refuse.enqueue(message) for message in ("", "a: b", "two\nlines")]
    drain(app)
    [error_type] = {job.info().errors[-1].type for job in jobs}
    assert found(app, state="failed", error=error_type) == [job.id for job in reversed(jobs)]


def test_a_dead_letter_copy_is_recognised_by_the_search_and_the_counts(app, refuse):
    refuse.using(dead_letter="dead").enqueue()
    drain(app)
    [copy] = app.jobs.list(label=DEAD_LETTER_LABEL)
    assert found(app, state="dead_letter") == [copy.id]
    [queue] = [queue for queue in app.queues.list() if queue.name == "dead"]
    assert (queue.ready, queue.oldest_ready_age) == (1, None)
