"""Pauses, costs, lists of delays, declarations and encryption over HTTP."""

from contextlib import closing

import pytest

from oarlock import App, Limit, Retry
from tests.server.api.support import CREDENTIALS, Served, Tenant
from tests.support.helpers import dump, eventually


def settle(tenant, leased, **body):
    job = {"job_id": leased["job"]["id"], "lease_token": leased["lease_token"], **body}
    return tenant.worker.post("/jobs/settle", 200, jobs=[job])["results"][0]


def test_a_remote_worker_pauses_a_limit_as_it_retries(tenant):
    config = {"limits": [{"name": "api", "concurrency": 1}], "retry_delays_secs": [5, 300]}
    first, second = tenant.create(**config), tenant.create(**config)
    leased = tenant.lease_one()
    assert leased["job"]["config"]["retry_delays_secs"] == [5, 300]
    assert settle(tenant, leased, pause={"limit": "api"})["code"] == 400
    assert settle(tenant, leased, error="429", retry_in_secs=600, pause={"limit": "api"})["code"] == 204
    assert tenant.lease() == []
    retried = tenant.info(first)
    assert (retried.attempts, retried.retry.delay, retried.retry.later_delays) == (1, 5, (300,))
    assert abs((tenant.info(second).blocked_until - retried.run_at).total_seconds()) < 30


def test_a_remote_worker_reports_what_it_used(tenant):
    limit = {"name": "tpm", "rate": 100, "per_secs": 600}
    tenant.post("/jobs", 400, task_name="echo", config={"limits": [limit | {"cost": 101}]})
    _, second = (tenant.create(limits=[limit | {"cost": 70}]) for _ in range(2))
    leased = tenant.lease_one(max_jobs=2)
    assert settle(tenant, leased, costs={"tpm": 30})["code"] == 204
    assert tenant.lease_one()["job"]["id"] == second


def test_published_declarations_apply_and_the_request_wins(served, tenant):
    with closing(App(served.project.url)) as owner:
        limits = [Limit("psp:{n}", concurrency=1, shared=True)]

        @owner.task(name=tenant.queue, queue=tenant.queue, retry=Retry(2, 7), limits=limits, tenant="other")
        def charge(n: int): ...

        owner.declarations.publish()
    bad = {"task_name": tenant.queue, "payload": {"n": "1"}}
    eventually(lambda: tenant.request("POST", "/jobs", json=bad).status_code == 400)
    job = tenant.info(tenant.post("/jobs", 201, task_name=tenant.queue, payload={"n": 1})["job_id"])
    assert (job.queue, job.retry, job.timeout, job.tenant) == (tenant.queue, Retry(2, 7), None, tenant.name)
    assert job.limits == [Limit("psp:1", concurrency=1, shared=True)]
    changed = tenant.info(tenant.create(tenant.queue, {"n": 1}, max_retries=4, timeout=9))
    assert (changed.retry, changed.timeout) == (Retry(5, 7), 9)


@pytest.mark.slow
def test_a_server_with_the_key_encrypts_for_its_clients_and_workers(project):
    tenant = Tenant(Served(project, *CREDENTIALS, env={"OARLOCK_ENCRYPTION_KEYS": "k" * 32}))
    job_id = tenant.create(payload={"card": "t0psecret"}, encrypt=True, retry_delay_secs=0)
    tenant.report(tenant.lease_one(), "fail", error="t0psecret failed")
    leased = tenant.lease_one()
    assert (leased["job"]["payload"], leased["job"]["error_message"]) == (
        {"card": "t0psecret"},
        "t0psecret failed",
    )
    tenant.report(leased, "complete", result={"echo": "t0psecret"})
    assert tenant.job(job_id)["result"] == {"echo": "t0psecret"}
    assert "t0psecret" not in dump(project.app)
