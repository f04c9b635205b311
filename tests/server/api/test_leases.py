"""Leases, tokens and long polls."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from oarlock import Retry
from oarlock.server.api.ids import parse_id, to_uuid
from tests.server.api.support import CREDENTIALS, WORKER_TOKEN, Served, Tenant
from tests.support.helpers import eventually


def open_poll(tenant, queue=None):
    """A long poll on a socket of its own, which has been sent and not yet answered."""
    body = json.dumps({"wait_secs": 30})
    poll = socket.create_connection(("127.0.0.1", tenant.served.port), timeout=60)
    poll.sendall(
        f"POST /api/v1/queues/{queue or tenant.queue}/lease HTTP/1.1\r\n"
        "Host: localhost\r\nConnection: close\r\n"
        f"Authorization: Bearer {WORKER_TOKEN}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    return poll


def jobs_from(poll):
    with poll, poll.makefile("rb") as answer:
        return json.loads(answer.read().partition(b"\r\n\r\n")[2])["jobs"]


def test_jobs_come_by_priority_and_then_in_order(tenant):
    ids = [tenant.create(priority=priority) for priority in (0, 5, 0, 9)]
    assert [each["job"]["id"] for each in tenant.lease(max_jobs=10**9)] == [ids[3], ids[1], ids[0], ids[2]]


def test_a_lease_is_filled_from_plain_and_grouped_jobs_alike(tenant):
    ids = {
        tenant.create(),
        tenant.create(group="a"),
        tenant.create(group="b", priority=3),
        tenant.create(priority=-1),
    }
    assert {each["job"]["id"] for each in tenant.lease(max_jobs=4)} == ids


def test_what_each_report_answers_in_each_state(tenant):
    job_id, neighbour = tenant.create(retry_delay_secs=600), tenant.create()
    leased, beside = tenant.lease(max_jobs=2)
    reports = {"complete": {}, "fail": {"error": "boom"}, "heartbeat": {"extend_secs": 30}}
    for wrong in ("", "1", job_id, beside["lease_token"], "1." + "0" * 32, "é"):
        for action, body in reports.items():
            tenant.report(leased, action, 409, lease_token=wrong, **body)
    assert tenant.report(leased, "heartbeat", 200, extend_secs=30) == {"status": "running"}

    tenant.report(leased, "fail", error="boom")
    job = tenant.job(job_id)
    assert (job["status"], job["retry_count"], job["next_retry_at"]) == ("retrying", 1, job["scheduled_at"])
    assert [job["id"] for job in tenant.get("/jobs", status="retrying")["jobs"]] == [job_id]
    assert tenant.report(leased, "heartbeat", 200, extend_secs=30) == {"status": "retrying"}
    tenant.report(leased, "fail", 409, error="boom")
    tenant.report(leased, "complete", 409)

    tenant.post(f"/jobs/{neighbour}/cancel", 204)
    assert tenant.report(beside, "heartbeat", 200, extend_secs=30) == {"status": "cancelled"}
    tenant.report(beside, "complete", result={"late": True})
    tenant.report(beside, "fail", lease_token="any", error="late")
    assert tenant.info(neighbour).state == "cancelled"
    tenant.worker.post(f"/jobs/{to_uuid(2**62)}/complete", 404, lease_token="any")


@pytest.mark.slow
def test_a_heartbeat_extends_only_its_own_job_and_a_lapsed_token_is_refused(tenant):
    kept, dropped = (tenant.create(retry_delay_secs=0) for _ in range(2))
    first, second = tenant.lease(max_jobs=2, lease_secs=4)
    assert tenant.report(first, "heartbeat", 200, extend_secs=600) == {"status": "running"}

    again = tenant.lease_one()
    assert (again["job"]["id"], again["job"]["retry_count"], again["job"]["delivery_count"]) == (
        dropped,
        1,
        2,
    )
    tenant.report(second, "heartbeat", 409, extend_secs=30)
    tenant.report(second, "complete", 409)
    tenant.report(again, "complete")
    tenant.report(first, "complete")
    assert (tenant.info(kept).attempts, tenant.info(kept).result) == (1, {})
    assert "stopped renewing" not in tenant.served.process.log


def test_long_polls_are_woken_and_each_job_goes_to_one(tenant):
    polls = [open_poll(tenant) for _ in range(20)]
    calls = [tenant.served.app.bind("echo", queue=tenant.queue) for _ in polls]
    ids = [job.id for job in tenant.served.app.enqueue_many(calls)]
    assert sorted(parse_id(jobs_from(poll)[0]["job"]["id"]) for poll in polls) == ids


def test_a_poll_that_hangs_up_takes_no_job_with_it(tenant):
    poll = open_poll(tenant)
    assert tenant.lease() == []
    poll.close()
    assert tenant.lease(wait_secs=1) == []
    job_id = tenant.create()
    leased = tenant.lease_one()["job"]
    assert (leased["id"], leased["delivery_count"]) == (job_id, 1)


def test_a_poll_waits_for_a_delayed_job_and_gets_no_expired_one(tenant):
    tenant.served.app.queues.pause(tenant.queue)
    expired = tenant.create(expires_secs=0.001)
    delayed = tenant.create(delay_secs=0.3)
    tenant.served.app.queues.resume(tenant.queue)
    assert tenant.lease_one(max_jobs=2)["job"]["id"] == delayed
    assert eventually(lambda: tenant.job(expired).get("reason")) == "expired"


def test_a_paused_tenants_backlog_hides_nobody_elses_job(tenant, other):
    other.post(f"/queues/{tenant.queue}/pause", 200)
    other.post("/jobs/batch", 201, jobs=[{"task_name": "echo", "config": {"queue": tenant.queue}}] * 10)
    first, second = tenant.create(), tenant.create()
    assert [[each["job"]["id"] for each in tenant.lease()] for _ in range(3)] == [[first], [second], []]
    assert tenant.job(second)["delivery_count"] == 1


def test_many_jobs_settle_in_one_request_and_none_spoils_another(tenant):
    ids = [tenant.create(retry_delay_secs=600) for _ in range(6)]
    held = [
        {"job_id": each["job"]["id"], "lease_token": each["lease_token"]} for each in tenant.lease(max_jobs=6)
    ]
    reports = [
        held[0] | {"result": [1]},
        held[0] | {"result": "second"},
        held[1] | {"error": "nul \x00", "traceback": "at line 1"},
        held[2] | {"error": "never", "retryable": False},
        held[3] | {"snooze_secs": 600},
        held[4] | {"lease_token": "wrong"},
        held[5] | {"result": "x" * 1_100_000},
        held[5] | {"job_id": "nonsense"},
    ]
    results = tenant.worker.post("/jobs/settle", 200, jobs=reports)["results"]
    assert [(result["code"], result.get("status")) for result in results] == [
        *[(204, "completed")] * 2,
        *[(204, "retrying"), (204, "failed"), (204, "pending")],
        *[(409, "running"), (400, None), (404, None)],
    ]
    assert tenant.job(ids[0])["result"] == {"value": [1]}
    [error] = tenant.info(ids[1]).errors
    assert (error.message, error.traceback) == ("nul \\x00", "at line 1")


@pytest.mark.slow
def test_workers_on_two_servers_share_jobs_and_tokens(project):
    one, two = (Tenant(Served(project, *CREDENTIALS), "acme") for _ in range(2))
    two.queue = one.queue
    jobs = project.app.enqueue_many(project.app.bind("echo", {"n": n}, queue=one.queue) for n in range(120))

    def work(pair):
        done = []
        while leased := pair[0].lease(max_jobs=5):
            for each in leased:
                pair[1].report(each, "complete", result=each["job"]["payload"])
                done.append(each["job"]["payload"]["n"])
        return done

    with ThreadPoolExecutor(4) as pool:
        done = [n for part in pool.map(work, [(one, two), (two, one)] * 2) for n in part]
    assert sorted(done) == list(range(120))
    assert jobs[-1].result(timeout=0) == {"n": 119}

    # A server that dies takes no lease with it, and the other reaps what it handed out.
    job = project.app.enqueue("echo", queue=one.queue, retry=Retry(delay=0))
    one.lease_one(lease_secs=1)
    one.served.process.close()
    assert parse_id(two.lease_one()["job"]["id"]) == job.id


@pytest.mark.slow
def test_idle_polls_hold_no_connections_and_a_stop_answers_them(make_project, postgres_url):
    served = Served(make_project(postgres_url), *CREDENTIALS, "--max-db-connections", 4)
    tenant = Tenant(served)
    polls = [open_poll(tenant, f"queue{n}") for n in range(100)]
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: tenant.create(), range(40)))) == 40
    with psycopg.connect(postgres_url) as connection:
        ours = "datname = current_database() and application_name = 'oarlock'"
        assert connection.execute(f"select count(*) from pg_stat_activity where {ours}").fetchone()[0] <= 4
    served.process.popen.terminate()
    assert [jobs_from(poll) for poll in polls] == [[]] * 100
    assert served.process.wait() == 0
