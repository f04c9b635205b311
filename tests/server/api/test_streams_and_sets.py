"""Streams as server-sent events, tokens for one job, checkpoints and job sets, over HTTP."""

import asyncio
import json
from contextlib import closing

import pytest

import oarlock
from oarlock import App, Fail, Retry
from oarlock.server.api.ids import to_uuid
from oarlock.store.workflows import streams
from tests.support.helpers import drain, eventually


@pytest.fixture
def talk(served, tenant):
    """A task of the tenant's that writes some words, stumbling once at "um", and waits to be told to end."""
    with closing(App(served.project.url)) as app:

        def say(words):
            job = oarlock.current()
            for word in words:
                job.stream.write(word)
                assert word != "um" or job.attempt > 1
            return len(words)

        @app.task(name="talk", queue=tenant.queue, tenant=tenant.name, retry=Retry(delay=0))
        def talk(words: list[str]):
            job = oarlock.current()
            job.step("say", say, words)
            job.progress("said")
            if not (last := job.wait_for("last")):
                raise Fail("speechless")
            job.stream.write(last)
            return "bye"

        talk.drain = lambda: drain(app, queues=[tenant.queue])
        yield talk


def events(api, path, **headers):
    with api._http.stream("GET", f"{api.base}/api/v1{path}", headers=api.headers | headers) as response:
        assert (response.status_code, response.headers["content-type"][:17]) == (200, "text/event-stream")
        fields = {}
        for line in response.iter_lines():
            if line:
                fields.update([line.split(": ", 1)])
            elif "event" in fields:
                yield fields["event"], fields.get("id"), json.loads(fields["data"])
                fields = {}


END = ("end", None, {"status": "completed", "progress": "said", "result": "bye"})


def test_a_reader_follows_a_job_and_resumes_from_its_last_event(tenant, talk):
    job = talk.enqueue(["a\n\ndata: b", "um"])
    path = f"/jobs/{to_uuid(job.id)}"
    talk.drain()
    live = events(tenant, f"{path}/stream")
    said = [
        ("value", "1", "a\n\ndata: b"),
        ("value", "2", "um"),
        ("restart", None, {"run": 2}),
        ("value", "3", "a\n\ndata: b"),
        ("value", "4", "um"),
    ]
    progress, last = ("progress", None, "said"), ("value", "5", "end")
    assert [next(live) for _ in range(6)] == [*said, progress]
    tenant.post(f"{path}/signal", 204, name="last", value="end")
    talk.drain()
    assert list(live) == [last, END]
    resumed = events(tenant, f"{path}/stream?after=1", **{"Last-Event-ID": "2"})
    assert list(resumed) == [*said[2:], last, progress, END]
    assert list(events(tenant, f"{path}/stream?after=99")) == [progress, END]
    assert tenant.request("GET", f"{path}/stream", headers={"Last-Event-ID": "x"}).status_code == 400


def test_a_stream_longer_than_a_page_arrives_whole(served, tenant, talk):
    words = [str(n) for n in range(streams.PAGE + 1)]
    job = talk.enqueue(words)
    served.app.signal(job.id, "last", "end")
    talk.drain()
    read = events(tenant, f"/jobs/{to_uuid(job.id)}/stream")
    assert [data for kind, _, data in read if kind == "value"] == [*words, "end"]


def test_a_token_reads_one_jobs_output_and_nothing_else(served, tenant, other, talk):
    job, browser = talk.enqueue(["hi"]), served.api(None)
    path = f"/jobs/{to_uuid(job.id)}"
    served.app.signal(job.id, "last", "end")
    talk.drain()
    for token in (job.token(60), asyncio.run(job.atoken()), tenant.post(f"{path}/token", 201)["token"]):
        assert browser.get(f"/watch/{token}") == END[2]
    assert next(events(browser, f"/watch/{token}/stream", **{"Last-Event-ID": "1"})) == ("value", "2", "end")
    served.api(token).get(path, 401)
    job_id, expires_at, signature = token.split(".")
    for changed in (
        f"{int(job_id) + 1}.{expires_at}.{signature}",
        f"{job_id}.9{expires_at}.{signature}",
        "x",
    ):
        browser.get(f"/watch/{changed}", 401)
        browser.get(f"/watch/{changed}/stream", 401)
    other.post(f"{path}/token", 403)
    other.get(f"{path}/stream", 403)
    other.get(f"{path}/checkpoints", 403)


def test_a_stream_stops_when_its_token_expires(served, talk):
    token, browser = talk.enqueue([]).token(1), served.api(None)
    assert "event:" not in browser.request("GET", f"/watch/{token}/stream").text
    eventually(lambda: browser.request("GET", f"/watch/{token}").status_code == 401)


def test_checkpoints_are_listed_and_a_job_is_rerun_from_one(served, tenant, talk):
    job = talk.enqueue(["hi"])
    path = f"/jobs/{to_uuid(job.id)}"
    served.app.signal(job.id, "last", None)
    talk.drain()
    saved = tenant.get(f"{path}/checkpoints")["checkpoints"]
    assert [(each["name"], each["value"]) for each in saved] == [("say", 1), ("last", None)]
    tenant.post(f"{path}/retry", 400, from_step="typo")
    tenant.post(f"{path}/retry", 204, from_step="last")
    tenant.post(f"{path}/retry", 409)
    served.app.signal(job.id, "last", "end")
    talk.drain()
    assert list(job.stream()) == ["hi", "end"]


def test_a_job_set_is_filled_and_drained_over_http_by_its_tenant_alone(tenant, other):
    callback = {"task_name": "report", "payload": {"n": 1}, "config": {"queue": tenant.queue}}
    set_id = tenant.post("/job-sets", 201, name="rows", on_success=callback)["job_set_id"]
    path = f"/job-sets/{set_id}"
    member = tenant.create(job_set=set_id)
    other.get(path, 403)
    other.post(f"{path}/close", 403)
    other.post("/jobs", 403, task_name="echo", config={"job_set": set_id})
    tenant.post("/jobs", 400, task_name="echo", config={"job_set": "rows"})
    tenant.get(f"/job-sets/{member}", 404)
    tenant.post(f"{path}/close", 204)
    leased = tenant.lease_one()
    assert [tenant.get(path)[field] for field in ("status", "total", "running")] == ["closed", 1, 1]
    tenant.report(leased, "complete")
    report = tenant.lease_one()["job"]
    assert (report["task_name"], report["payload"], tenant.get(path)["status"]) == (
        "report",
        {"n": 1},
        "completed",
    )
    tenant.post(f"{path}/cancel", 409)
    tenant.post("/jobs", 400, task_name="echo", config={"job_set": set_id})
