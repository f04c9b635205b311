"""One engine behind both doors, and what the server offers beyond the protocol."""

import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime
from zoneinfo import ZoneInfo

import psycopg
import pytest

from oarlock import Retry
from oarlock.server.api.ids import parse_id, to_uuid
from tests.server.api.support import CREDENTIALS, Served, Tenant
from tests.support.helpers import eventually


def test_a_job_enqueued_in_a_transaction_is_leased_once_it_commits(tenant):
    app, url = tenant.served.app, tenant.served.project.url
    connect = sqlite3.connect if url.startswith("sqlite") else psycopg.connect
    with closing(connect(url.removeprefix("sqlite:///"))) as connection:
        app.enqueue("charge", {"cents": 4}, queue=tenant.queue, tx=connection)
        connection.rollback()
        job = app.enqueue("charge", {"cents": 5}, queue=tenant.queue, tx=connection)
        connection.commit()
    leased = tenant.lease_one(max_jobs=2)
    assert (leased["job"]["id"], leased["job"]["payload"]) == (to_uuid(job.id), {"cents": 5})
    assert leased["job"]["config"]["max_retries"] == Retry().attempts - 1
    tenant.report(leased, "complete", result={"paid": True})
    assert job.result(timeout=30) == {"paid": True}
    assert tenant.served.admin.get(f"/jobs/{job.id}")["result"] == {"paid": True}


@pytest.mark.slow
def test_python_workers_run_what_is_created_over_http(project):
    project.write("""
        @app.task(name="add")
        def add(a: int, b: int) -> int:
            return a + b

        @app.task(name="approve")
        def approve() -> dict:
            return {"by": oarlock.current().wait_for("approved")}
    """)
    project.worker()
    tenant = Tenant(Served(project, *CREDENTIALS))
    assert tenant.official().system.list_tasks().tasks == ["add", "approve"]
    job_id = tenant.create("add", {"a": 1, "b": 2})
    assert tenant.get(f"/jobs/{job_id}/result")["result"] == {"value": 3}

    step = {
        "name": "sum",
        "task_name": "add",
        "payload": {"a": 10},
        "fan_out": {"path": "numbers", "item_key": "b"},
    }
    workflow_id = tenant.post("/workflows", 201, name="sums", steps=[step], context={"numbers": [1, 2]})[
        "workflow_id"
    ]
    assert tenant.official().wait_for_workflow(workflow_id, interval=0.02).context["sum"] == {
        "results": [11, 12]
    }

    job_id = tenant.create("approve")
    eventually(lambda: tenant.job(job_id)["state"] == "blocked")
    assert tenant.get(f"/jobs/{job_id}/result", wait_secs=0)["status"] == "pending"
    tenant.post(f"/jobs/{job_id}/signal", 204, name="approved", value="ada")
    assert tenant.get(f"/jobs/{job_id}/result")["result"] == {"by": "ada"}
    tenant.post(f"/jobs/{job_id}/signal", 409, name="approved")


def test_a_queues_defaults_come_before_the_protocols(tenant):
    tenant.served.app.queues.configure(tenant.queue, retry=Retry(attempts=9, delay=5), timeout=20, priority=3)
    config = eventually(
        lambda: (c := tenant.job(tenant.create(max_retries=1))["config"])["timeout_secs"] == 20 and c
    )
    assert (config["priority"], config["max_retries"], config["retry_delay_secs"]) == (3, 1, 5)


def test_keys_debounce_and_throttle(tenant):
    def create(n, **config):
        return tenant.post(
            "/jobs", 201, task_name="t", payload={"ns": [n]}, config={"queue": tenant.queue} | config
        )

    first = create(1, key="unique")
    assert (first["created"], create(2, key="unique")) == (
        True,
        {"job_id": first["job_id"], "created": False},
    )
    assert (
        create(1, key="often", throttle_secs=600)["job_id"]
        == create(2, key="often", throttle_secs=600)["job_id"]
    )
    for n in range(3):
        create(n, key="quiet", debounce_secs=600, append="ns")
    [job] = tenant.get("/jobs", key="quiet")["jobs"]
    assert (job["payload"], job["state"]) == ({"ns": [0, 1, 2]}, "scheduled")


def test_limits_hold_for_remote_workers(tenant):
    ids = [tenant.create(limits=[{"name": "printer", "concurrency": 1}]) for _ in range(2)]
    [leased] = tenant.lease(max_jobs=2)
    assert tenant.lease() == []
    assert tenant.job(ids[1])["blocked_on"] == "limit:printer"
    tenant.report(leased, "complete")
    assert tenant.lease_one()["job"]["id"] == ids[1]


def test_a_lease_can_choose_by_task_and_label(tenant):
    plain, gpu, other = tenant.create("a"), tenant.create("a", labels=["gpu"]), tenant.create("b")
    assert [job["id"] for job in tenant.get("/jobs", label="gpu")["jobs"]] == [gpu]
    for wanted, choice in [
        (other, {"task_names": ["b"]}),
        (plain, {"exclude_labels": ["gpu"]}),
        (gpu, {"labels": ["gpu"]}),
    ]:
        assert [each["job"]["id"] for each in tenant.lease(max_jobs=9, **choice)] == [wanted]


def test_progress_is_saved_and_streamed(tenant):
    job_id = tenant.create()
    url = f"{tenant.base}/api/v1/jobs/{job_id}/events?progress=true"
    with tenant.served.http.stream("GET", url, headers=tenant.headers) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        events = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: "))
        assert next(events)["status"] == "pending"
        leased = tenant.lease_one()
        assert next(events)["status"] == "running"
        tenant.report(leased, "heartbeat", 200, extend_secs=30, progress={"done": 0.5})
        assert next(events)["progress"] == {"done": 0.5}
        tenant.report(leased, "complete")
        assert [event["status"] for event in events] == ["completed"]


def test_schedules_take_zones_and_rrules_and_can_be_triggered(tenant):
    rule = "RRULE:FREQ=WEEKLY;BYDAY=TU;BYHOUR=9;BYMINUTE=0;BYSECOND=0"
    new = {
        "name": "weekly",
        "cron_expr": rule,
        "timezone": "Asia/Tokyo",
        "task_name": "t",
        "queue": tenant.queue,
    }
    cron_id = tenant.post("/cron", 201, **new)["cron_id"]
    next_run = datetime.fromisoformat(tenant.get(f"/cron/{cron_id}")["next_run_at"])
    assert f"{next_run.astimezone(ZoneInfo('Asia/Tokyo')):%a %H:%M}" == "Tue 09:00"
    assert tenant.post(f"/cron/{cron_id}/trigger", 201)["job_id"] == tenant.lease_one()["job"]["id"]


def test_each_job_of_a_wide_fan_out_is_sent_the_context(tenant):
    context = {"items": list(range(4)), "bulk": "x" * 100_000}
    step = {"name": "each", "task_name": "t", "queue": tenant.queue, "fan_out": {"path": "items"}}
    tenant.post("/workflows", 201, name="wide", steps=[step], context=context)
    jobs = [each["job"] for each in tenant.lease(max_jobs=4)]
    assert "_context" not in tenant.info(jobs[0]["id"]).args
    assert [job["payload"] for job in jobs] == [
        {"_context": context, "item": n, "_index": n} for n in range(4)
    ]
    assert tenant.job(jobs[0]["id"])["payload"] == jobs[0]["payload"]


def test_concurrent_requests_get_their_own_jobs_and_one_per_idempotency_key(tenant):
    def create(n):
        headers = {"Idempotency-Key": "same"} if n % 2 else {}
        body = {"task_name": "t", "payload": {"n": n}}
        return tenant.request("POST", "/jobs", headers, json=body).json()["job_id"]

    with ThreadPoolExecutor(8) as pool:
        ids = list(pool.map(create, range(40)))
    assert len(set(ids[1::2])) == 1
    assert [tenant.info(job_id).args["n"] for job_id in ids[::2]] == list(range(0, 40, 2))


def test_ids_survive_the_trip_through_a_uuid():
    for number in (1, 2**48 - 1, 2**48, 2**63 - 1):
        assert parse_id(to_uuid(number).upper()) == parse_id(str(number)) == number
    assert parse_id(str(2**63)) is None
