"""Every route, through QueueFlow's own Python client, which is strict about what it is sent."""

import json
import threading
import uuid
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest
from queueflow import models
from queueflow.exceptions import ApiException
from queueflow.facade import NonRetryableError, wf

from tests.support.helpers import eventually


@pytest.fixture
def qf(tenant):
    return tenant.official()


@contextmanager
def refused(status):
    with pytest.raises(ApiException) as caught:
        yield
    assert caught.value.status == status
    assert json.loads(caught.value.body).keys() == {"error", "timestamp"}


@contextmanager
def working(tenant, handlers, **options):
    stop = threading.Event()
    options = {"stop": stop, "poll_wait_secs": 1, "concurrency": 4} | options
    thread = threading.Thread(
        target=tenant.official().run_worker, args=(tenant.queue, handlers), kwargs=options
    )
    thread.start()
    try:
        yield
    finally:
        stop.set()
        tenant.create("wake the last poll")
        thread.join()


def events_in(text):
    blocks = [block.split("\n") for block in text.strip().split("\n\n") if not block.startswith(":")]
    assert {name for name, _ in blocks} == {"event: status"}
    return [json.loads(data.removeprefix("data: ")) for _, data in blocks]


def test_health_and_identity(qf, tenant):
    assert qf.health_api.get_health().status == "healthy"
    assert qf.health_api.get_ready().status == "ready"
    assert (qf.whoami().tenant, qf.whoami().access) == (tenant.name, "read_write")


def test_a_job_takes_the_protocols_defaults(qf, tenant):
    job = qf.create_job("echo", {"n": 1})
    assert uuid.UUID(job.id).version == 8
    assert (job.queue_name, job.status, job.payload, job.tenant_id) == (
        "default",
        "pending",
        {"n": 1},
        tenant.name,
    )
    assert (job.retry_count, job.delivery_count, job.result, job.started_at) == (0, 0, None, None)
    assert job.config.to_dict() == {
        "priority": 0,
        "max_retries": 3,
        "timeout_secs": 300,
        "retry_backoff": "exponential",
        "retry_delay_secs": 60,
        "retry_max_delay_secs": 3600,
        "jitter_factor": 0.1,
    }


def test_every_option_comes_back(qf, tenant):
    later = datetime(2099, 1, 2, 3, 4, 5, tzinfo=UTC)
    config = {"priority": -5, "max_retries": 0, "retry_backoff": "linear", "retry_delay_secs": 0}
    config |= {"retry_max_delay_secs": 7, "jitter_factor": 0}
    job = qf.create_job(
        "echo", queue=tenant.queue, timeout=9, run_at=later, idempotency_key=" once ", **config
    )
    assert job.config.to_dict() == config | {"timeout_secs": 9}
    assert (job.status, job.scheduled_at, job.idempotency_key) == ("pending", later, "once")
    assert qf.create_job("another", idempotency_key="once").id == job.id
    assert tenant.lease() == []


def test_batches_lists_and_bulk_cancel(qf, tenant):
    config = models.JobConfigRequest(queue=tenant.queue)
    new = [
        models.CreateJobRequest(task_name=f"task{n % 2}", payload={"n": n}, config=config) for n in range(5)
    ]
    batch = qf.jobs.create_batch_jobs(models.CreateBatchJobsRequest(jobs=new))
    assert batch.count == 5
    assert [qf.jobs.get_job(each).payload["n"] for each in batch.job_ids] == list(range(5))

    first = qf.jobs.list_jobs(limit=2, include_total=True)
    assert ([job.id for job in first.jobs], first.total, first.has_more) == (batch.job_ids[:2:-1], 5, True)
    rest = qf.jobs.list_jobs(cursor=first.next_cursor, offset=99)
    assert ([job.id for job in rest.jobs], rest.has_more, rest.next_cursor) == (
        batch.job_ids[2::-1],
        False,
        None,
    )
    oldest = qf.jobs.list_jobs(order_by="created_at ASC", offset=1, task_name="task0", status="pending")
    assert [job.payload["n"] for job in oldest.jobs] == [2, 4]
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    assert len(qf.jobs.list_jobs(created_before=tomorrow, limit=10**6).jobs) == 5
    assert qf.jobs.list_jobs(created_after=tomorrow).jobs == []

    assert qf.cancel_jobs(task_name="task0", limit=2) == 2
    assert [job.payload["n"] for job in qf.jobs.list_jobs(status="cancelled").jobs] == [2, 0]
    with refused(400):
        qf.cancel_jobs(status="completed")
    qf.jobs.cancel_job(batch.job_ids[1])
    assert qf.jobs.get_job(batch.job_ids[1]).error_message == "cancelled by user"
    with refused(409):
        qf.jobs.cancel_job(batch.job_ids[1])
    with refused(404):
        qf.jobs.get_job(str(uuid.uuid4()))


def test_the_worker_loop_completes_retries_and_fails(qf, tenant):
    def flaky(job):
        if job.retry_count < 2:
            raise RuntimeError(f"try {job.retry_count}")
        return {"deliveries": job.delivery_count}

    def hopeless(job):
        raise NonRetryableError("bad input")

    options = {"queue": tenant.queue, "retry_delay_secs": 0}
    jobs = [qf.create_job(task, **options) for task in ("flaky", "hopeless", "unknown")]
    jobs.append(qf.create_job("flaky", max_retries=1, **options))
    with working(tenant, {"flaky": flaky, "hopeless": hopeless}):
        ended = [qf.wait_for_job(job.id, interval=0.02) for job in jobs]
    assert [(job.status, job.retry_count, job.error_message) for job in ended] == [
        ("completed", 2, "try 1"),
        ("failed", 0, "bad input"),
        ("failed", 0, "no worker handler for task 'unknown'"),
        ("failed", 1, "try 1"),
    ]
    assert ended[0].result == {"deliveries": 3}
    reasons = {
        letter.job_id: letter.reason for letter in qf.dlq.list_dead_letters(task_name="flaky").dead_letters
    }
    assert reasons == {jobs[3].id: "max_attempts_exceeded"}
    stats = qf.system.get_stats()
    assert (stats.jobs_created, stats.jobs_completed, stats.jobs_retried) == (5, 1, 3)
    assert stats.jobs_failed == stats.jobs_dead_lettered >= 3


def test_the_worker_loop_learns_of_a_cancellation(qf, tenant):
    noticed = threading.Event()

    def patient(job, context):
        qf.jobs.cancel_job(job.id)
        eventually(lambda: context.cancelled)
        noticed.set()

    job = qf.create_job("patient", queue=tenant.queue)
    with working(tenant, {"patient": patient}, lease_secs=2):
        assert noticed.wait(30)
    assert qf.jobs.get_job(job.id).status == "cancelled"


def test_a_jobs_event_stream_ends_with_the_job(qf, tenant):
    job = qf.create_job("echo", queue=tenant.queue)
    stream = qf.jobs.stream_job_events_without_preload_content(job.id)
    with working(tenant, {"echo": lambda job: {"ok": True}}):
        events = [models.Job.from_dict(event) for event in events_in(stream.read().decode())]
    assert (events[0].status, events[-1].status, events[-1].result) == ("pending", "completed", {"ok": True})
    assert [event["status"] for event in events_in(qf.jobs.stream_job_events(job.id))] == ["completed"]


def test_dead_letters_are_replayed_once(qf, tenant):
    jobs = [tenant.dead_letter(priority=4, max_retries=7) for _ in range(3)]
    letters = qf.dlq.list_dead_letters(order_by="created_at ASC", replayed=False).dead_letters
    assert [(letter.job_id, letter.reason) for letter in letters] == [(job, "non_retryable") for job in jobs]

    again = qf.replay_dead_letter(letters[0].id)
    assert (again.status, again.retry_count, again.config.priority, again.config.max_retries) == (
        "pending",
        0,
        4,
        7,
    )
    assert again.metadata == {"replayed_from_job": jobs[0], "replayed_from_dead_letter": letters[0].id}
    letter = qf.dlq.get_dead_letter(letters[0].id)
    assert (letter.replay_job_id, letter.error_message) == (again.id, "no good")
    assert letter.replayed_at >= letter.created_at
    with refused(409):
        qf.replay_dead_letter(letter.id)

    assert [each.dead_letter_id for each in qf.replay_dead_letters(queue=tenant.queue)] == [
        each.id for each in letters[1:]
    ]
    assert qf.replay_dead_letters() == []
    assert qf.dlq.list_dead_letters(replayed=True, include_total=True).total == 3
    assert len(tenant.lease(max_jobs=10)) == 3


def test_queues_are_counted_paused_and_resumed(qf, tenant):
    queue = f"{tenant.queue}/é%41"
    lease = models.LeaseJobsRequest(max_jobs=1)
    for run_at in (None, None, datetime(2099, 1, 1, tzinfo=UTC)):
        qf.create_job("echo", queue=queue, run_at=run_at)
    assert len(qf.worker.lease_jobs(queue, lease).jobs) == 1
    qf.jobs.cancel_job(qf.create_job("echo", queue="emptied").id)

    paused = qf.pause_queue(queue)
    assert (paused.queue, paused.paused, paused.pending, paused.running) == (queue, True, 1, 1)
    assert qf.worker.lease_jobs(queue, lease).jobs == []
    assert [(q.queue, q.pending, q.scheduled, q.running, q.paused) for q in qf.queues()] == [
        ("emptied", 0, 0, 0, False),
        (queue, 1, 1, 1, True),
    ]
    assert not qf.resume_queue(queue).paused
    assert len(qf.worker.lease_jobs(queue, lease).jobs) == 1
    with refused(400):
        qf.pause_queue("two words")


def test_the_server_fires_schedules(qf, tenant):
    cron_id = qf.create_cron("tick", "* * * * * *", "tock", {"n": 1}, queue=tenant.queue)
    job = tenant.lease_one()["job"]
    qf.cron.pause_cron(cron_id)
    due = datetime.fromisoformat(job["metadata"].pop("cron_due_at"))
    assert (job["payload"], job["metadata"]) == ({"n": 1}, {"cron_id": cron_id, "cron_name": "tick"})
    assert job["idempotency_key"] == f"cron:{cron_id}:{due.timestamp():.0f}"

    cron = qf.cron.get_cron(cron_id)
    assert (cron.enabled, cron.queue_name, cron.payload, cron.config.max_retries) == (
        False,
        tenant.queue,
        {"n": 1},
        3,
    )
    assert cron.next_run_at > due <= cron.last_enqueued_at
    qf.cron.resume_cron(cron_id)
    assert [(each.id, each.enabled) for each in qf.cron.list_crons().crons] == [(cron_id, True)]
    with refused(409):
        qf.create_cron("tick", "0 0 * * *", "tock")
    with refused(400):
        qf.create_cron("never", "0 0 30 2 *", "tock")
    qf.cron.delete_cron(cron_id)
    with refused(404):
        qf.cron.get_cron(cron_id)


def test_weekdays_are_standard_crons(qf):
    days = [qf.cron.get_cron(qf.create_cron(f"day{n}", f"0 0 * * {n}", "t")).next_run_at for n in (0, 1, 7)]
    assert [f"{day:%a}" for day in days] == ["Sun", "Mon", "Sun"]


def test_a_workflow_with_a_condition_a_fan_out_and_a_child(qf, tenant):
    queue = tenant.queue
    inner = wf("inner").step("peek", "peek", queue=queue).context(own=1)
    flow = (
        wf("order")
        .context(customer="ada")
        .metadata(team="shop")
        .timeout_secs(600)
        .step("list", "list", queue=queue, config=models.JobConfig(max_retries=1))
        .step(
            "double", "double", after=["list"], queue=queue, fan_out={"path": "list.numbers", "item_key": "n"}
        )
        .step("gift", "list", after=["list"], queue=queue, when={"not": {"path": "customer", "value": "ada"}})
        .sub_workflow("child", inner, after=["double", "gift"], payload={"given": 2})
    )
    created = qf.create_workflow(flow)
    assert (created.status, created.metadata) == ("running", {"team": "shop"})
    assert created.deadline_at - created.started_at == timedelta(seconds=600)
    assert (created.steps[0].config.max_retries, created.steps[0].config.jitter_factor) == (1, 0)
    assert (created.steps[3].task_name, created.steps[3].workflow.steps[0].name) == ("", "peek")

    handlers = {
        "list": lambda job: {"numbers": [1, 2, 3], "step": job.workflow_step_id, "of": job.workflow_id},
        "double": lambda job: {"n": 2 * job.payload["n"], "at": job.metadata["fan_out_index"]},
        "peek": lambda job: {"saw": sorted(job.payload["_context"])},
    }
    stream = qf.workflows.stream_workflow_events_without_preload_content(created.id)
    with working(tenant, handlers):
        events = [models.WorkflowEvent.from_dict(event) for event in events_in(stream.read().decode())]
    assert (events[0].status, events[-1].status) == ("running", "completed")

    context = qf.wait_for_workflow(created.id).context
    assert context["list"] == {"numbers": [1, 2, 3], "step": "list", "of": created.id}
    assert context["double"] == {"results": [{"n": 2, "at": 0}, {"n": 4, "at": 1}, {"n": 6, "at": 2}]}
    assert context["child"]["peek"] == {"saw": ["_parent", "given", "own"]}
    _, double, gift, child = qf.workflow_steps(created.id)
    assert (double.fan_out.total, double.fan_out.completed) == (3, 3)
    assert qf.jobs.get_job(double.job_id).payload["_index"] == 0
    assert (gift.status, gift.error) == ("skipped", "condition not met")
    nested = qf.workflows.get_workflow(child.child_workflow_id)
    assert (nested.parent_workflow_id, nested.parent_step_name) == (created.id, "child")

    assert "list --> double" in qf.workflows.get_workflow_diagram(created.id).diagram
    assert [each.name for each in qf.workflows.list_workflows(status="completed").workflows] == [
        "inner",
        "order",
    ]
    assert {job.task_name for job in qf.jobs.list_jobs(status="completed").jobs} == handlers.keys()
    assert [each.queue for each in qf.queues()] == [queue]
    assert qf.system.get_stats().workflows_completed == 2


def test_a_workflow_moves_on_within_the_report_and_can_be_retried_and_cancelled(qf, tenant):
    flow = wf("chain").step("a", "a", queue=tenant.queue).step("b", "b", after=["a"], queue=tenant.queue)
    workflow_id = qf.create_workflow(flow).id
    with refused(409):
        qf.retry_workflow(workflow_id)
    tenant.report(tenant.lease()[0], "complete", result={"n": 1})
    [second] = tenant.lease()
    assert second["job"]["payload"] == {"_context": {"a": {"n": 1}}}
    tenant.report(second, "fail", error="out of stock", retryable=False)

    failed = qf.workflows.get_workflow(workflow_id)
    assert (failed.status, failed.error_message) == ("failed", "step 'b' failed: out of stock")
    assert [letter.task_name for letter in qf.dlq.list_dead_letters().dead_letters] == ["b"]
    retried = qf.retry_workflow(workflow_id)
    assert (retried.status, retried.retry_count, retried.error_message) == ("running", 1, None)
    qf.workflows.cancel_workflow(workflow_id)
    assert [step.status for step in qf.workflow_steps(workflow_id)] == ["completed", "cancelled"]
    assert tenant.lease() == []
    with refused(409):
        qf.workflows.cancel_workflow(workflow_id)
