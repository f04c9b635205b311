"""Pauses, limits, erasure and editing schedules over HTTP."""

from contextlib import closing

import pytest

import oarlock
from oarlock import App, Fail
from oarlock.server.api.ids import to_uuid
from tests.server.api.support import CREDENTIALS, Served, Tenant
from tests.support.helpers import drain


def patch(api, cron_id, status=200, **body):
    response = api.request("PATCH", f"/cron/{cron_id}", json=body)
    assert response.status_code == status, response.text
    return response.json()


def test_a_timed_pause_shows_on_the_queue_and_its_jobs(tenant, other):
    job_id = tenant.create()
    until = tenant.post(f"/queues/{tenant.queue}/pause", 200, duration_secs=600)["paused_until"]
    assert tenant.job(job_id)["blocked_until"] == until
    pause = {"queue": tenant.queue, "tenant": tenant.name, "until": until, "by_tenant": True}
    assert (tenant.get("/pauses"), other.get("/pauses")) == ({"pauses": [pause]}, {"pauses": []})
    assert not tenant.post(f"/queues/{tenant.queue}/resume", 200)["paused"]
    assert tenant.lease_one()["job"]["id"] == job_id


def test_a_tenant_cannot_lift_or_shorten_an_operators_pause(served, tenant, other):
    tenant.create()
    served.app.queues.configure(other.queue, priority=1)
    served.admin.request("POST", f"/queues/{tenant.queue}/pause", {"Oarlock-Tenant": tenant.name})
    assert tenant.post(f"/queues/{tenant.queue}/resume", 200)["paused"]
    assert served.admin.post("/tenants/pause", 200, tenant=tenant.name)["changed"]
    assert not tenant.post("/tenants/pause", 200, duration_secs=1)["changed"]
    assert not tenant.post("/tenants/resume", 200)["changed"]
    other.post("/tenants/resume", 403, tenant=tenant.name)
    assert [each["until"] for each in tenant.get("/pauses")["pauses"]] == [None, None]
    assert [each["queue"] for each in tenant.get("/queues")["queues"]] == [tenant.queue]
    assert served.admin.post("/tenants/resume", 200, tenant=tenant.name)["changed"]
    served.admin.post("/tenants/pause", 400)


def test_the_admin_sets_and_pauses_a_limit_and_hears_of_one_that_no_job_uses(served, tenant, other):
    limit = {"name": tenant.queue, "rate": 100, "per_secs": 600, "cost": 30}
    job_id, admin, own = (
        tenant.create(limits=[limit]),
        served.admin,
        {"name": tenant.queue, "tenant": tenant.name},
    )
    assert tenant.job(job_id)["limits"] == [limit]
    assert "name that too" in admin.post("/limits/pause", 200, name=tenant.queue, duration_secs=5)["warning"]
    assert admin.post("/limits/pause", 200, duration_secs=600, **own)["warning"] is None
    admin.post("/limits/set", 400, rate=50, **own)
    admin.post("/limits/set", 200, rate=50, per_secs=60, **own)
    [listed] = tenant.get("/limits")["limits"]
    assert (listed["rate"], listed["paused_until"]) == (50, tenant.job(job_id)["blocked_until"])
    assert (other.get("/limits"), tenant.lease()) == ({"limits": []}, [])
    for action in ("resume", "reset"):
        assert [admin.post(f"/limits/{action}", 200, **own)["changed"] for _ in range(2)] == [True, False]
    assert tenant.lease_one()["job"]["id"] == job_id


def test_erasing_a_tenant_has_a_dry_run(served, tenant, other):
    job_id, kept = tenant.create(), other.create()
    served.admin.post("/tenants/erase", 400, tenant=tenant.name)
    for dry_run, status in (True, 200), (False, 404):
        assert served.admin.post("/tenants/erase", 200, tenant=tenant.name, dry_run=dry_run)["jobs"] == {
            "ready": 1
        }
        tenant.get(f"/jobs/{job_id}", status)
    other.job(kept)


def test_a_schedule_is_previewed_edited_and_has_its_jobs_listed(served, tenant):
    preview = tenant.get("/cron/preview", cron_expr="30 3 * * *", timezone="Asia/Tokyo", count=2)
    assert [at[10:] for at in preview["next_run_times"]] == ["T03:30:00+09:00"] * 2
    new = {"name": "s", "cron_expr": "@yearly", "task_name": "t", "queue": tenant.queue, "jitter_secs": 9}
    cron_id = tenant.post("/cron", 201, until="2099-01-01T00:00:00Z", **new)["cron_id"]
    edited = patch(tenant, cron_id, cron_expr="30 3 * * *")
    assert (edited["description"], edited["jitter_secs"]) == (preview["description"], 9)
    assert (edited["until"], patch(tenant, cron_id, until=None)["until"]) == ("2099-01-01T00:00:00Z", None)
    patch(tenant, cron_id, 400, payload={"n": 1})
    patch(served.admin, cron_id, task_name="u", payload={"n": 1}, queue=tenant.queue)
    tenant.post(f"/cron/{cron_id}/trigger", 201)
    tenant.create()
    [job] = tenant.get("/jobs", cron_id=cron_id)["jobs"]
    assert (job["task_name"], job["payload"], job["tenant_id"]) == ("u", {"n": 1}, tenant.name)
    tenant.get("/jobs", 400, cron_id="nonsense")
    tenant.request("DELETE", f"/cron/{cron_id}")


@pytest.mark.slow
def test_a_tenants_schedule_has_a_least_interval(make_project, sqlite_url):
    served = Served(make_project(sqlite_url), *CREDENTIALS, "--min-schedule-interval", "3600,gold=60")
    tenant, new = Tenant(served), {"name": "s", "task_name": "t"}
    assert (
        "shortest interval allowed is 3,600 s"
        in tenant.post("/cron", 400, cron_expr="0,5 3 * * *", **new)["error"]
    )
    Tenant(served, "gold").post("/cron", 201, cron_expr="0,5 3 * * *", **new)
    cron_id = tenant.post("/cron", 201, cron_expr="@yearly", **new)["cron_id"]
    patch(tenant, cron_id, 400, cron_expr="0,5 3 * * *")
    patch(served.admin, cron_id, cron_expr="0,5 3 * * *")


def test_a_durable_jobs_undo_checkpoints_and_declaration(served, tenant):
    with closing(App(served.project.url)) as owner:

        def refund(_):
            raise Fail("desk closed")

        @owner.task(name=tenant.queue, queue=tenant.queue, tenant=tenant.name)
        def trip(nights: int):
            oarlock.current().using(undo=refund).step("hotel", int, nights)
            raise Fail("no car")

        owner.declarations.publish()
        job_id = to_uuid(trip.enqueue(2).id)
        drain(owner, queues=[tenant.queue])
    undo = tenant.job(tenant.job(job_id)["undo_job_id"])
    assert (undo["undo_of"], undo["reason"]) == (job_id, "undo_failed")
    [saved] = tenant.get(f"/jobs/{job_id}/checkpoints")["checkpoints"]
    assert (saved["name"], saved["value"], saved["undo"]) == ("hotel", 2, "pending")
    [declared] = [
        each for each in tenant.get("/declarations")["declarations"] if each["task"] == tenant.queue
    ]
    assert (declared["schema"]["required"], declared["options"]) == (["nights"], {})
