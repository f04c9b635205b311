"""Whatever is sent, the answer is a 4xx that names the cause, and nothing is written."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.server.api.support import ADMIN_TOKEN, CREDENTIALS, Served, Tenant

JSON = {"Content-Type": "application/json"}
STEP = {"name": "a", "task_name": "t"}


def job(**config):
    return {"task_name": "t", "config": config}


def flow(*steps):
    return {"name": "w", "steps": steps}


def nested(depth):
    return b'{"task_name": "t", "payload": {"a": ' + b"[" * depth + b"]" * depth + b"}}"


def inner_workflows(depth):
    return flow({"name": "a", "workflow": inner_workflows(depth - 1)} if depth else STEP)


BAD_BODIES = [
    ("/jobs", b"", "data"),
    ("/jobs", b"{", "truncated"),
    ("/jobs", b"[]", "Expected `object`"),
    ("/jobs", b'{"task_name": "\xff"}', "bad body"),
    ("/jobs", b'{"task_name": "t", "payload": {"a": NaN}}', "malformed"),
    ("/jobs", b'{"task_name": "t", "payload": {"a": 1e999}}', "out of range"),
    ("/jobs", b'{"task_name": "t", "payload": {"a": "\\ud800 and more"}}', "surrogate"),
    ("/jobs", nested(110), "nested more than 100"),
    ("/jobs", nested(500_000), "nested more than 128"),
    ("/jobs", {}, "task_name"),
    ("/jobs", {"task_name": " "}, "blank"),
    ("/jobs", {"task_name": "a\x00b"}, "control characters"),
    ("/jobs", {"task_name": "t", "payload": [1]}, "$.payload"),
    ("/jobs", {"task_name": "t", "payload": {"a": "x" * 1_100_000}}, "limit of 1,048,576"),
    ("/jobs", {"task_name": "t", "run_at": "2030-01-01T00:00:00"}, "time zone"),
    ("/jobs", {"task_name": "t", "run_at": "9999-12-31T23:59:59-23:00"}, "9998"),
    ("/jobs", job(priority=2**31), "$.config.priority"),
    ("/jobs", job(priority="5"), "$.config.priority"),
    ("/jobs", job(max_retries=1001), "$.config.max_retries"),
    ("/jobs", job(timeout=0), "$.config.timeout"),
    ("/jobs", job(retries=1), "unknown field `retries`"),
    ("/jobs", job(debounce_secs=1), "without key"),
    ("/jobs", job(key="k", debounce_secs=1, append="missing"), "to be a list"),
    ("/jobs", job(limits=[{"name": "l"}]), "limits nothing"),
    ("/jobs/batch", {"jobs": []}, "from 1 to 1000"),
    ("/jobs/batch", {"jobs": [job()] * 1001}, "from 1 to 1000"),
    ("/jobs/batch", {"jobs": [job(), {"task_name": "\n"}]}, "$.jobs[1]"),
    ("/jobs/cancel", {"queue": "\x00"}, "control characters"),
    ("/jobs/cancel", {"created_after": "2030-01-01T00:00:00"}, "time zone"),
    ("/cron", {"name": "c", "task_name": "t", "cron_expr": "61 * * * *"}, "minute"),
    ("/cron", {"name": "c", "task_name": "t", "cron_expr": "@daily", "timezone": "../Mars"}, "Mars"),
    ("/workflows", flow(), "steps"),
    ("/workflows", flow(STEP, STEP), "two steps"),
    ("/workflows", flow(STEP | {"depends_on": ["a"]}), "cycle"),
    ("/workflows", flow(STEP | {"depends_on": ["b"]}), "no step"),
    ("/workflows", flow({"name": "a"}), "task_name or a workflow"),
    ("/workflows", flow(STEP | {"queue": "a b"}), "whitespace"),
    ("/workflows", flow(STEP | {"when": {"all": []}}), "not empty"),
    ("/workflows", flow({"name": "a", "workflow": flow(STEP), "fan_out": {"path": "p"}}), "both"),
    ("/workflows", inner_workflows(9), "nested"),
]
BAD_QUERIES = [
    ("limit=many", "limit"),
    ("cursor=%00", "cursor"),
    ("status=asleep", "status"),
    ("queue=%00", "control characters"),
    ("created_after=yesterday", "created_after"),
    ("created_after=2030-01-01T00:00:00", "time zone"),
]


def test_bad_bodies_and_queries(tenant):
    for path, body, cause in BAD_BODIES:
        content = body if isinstance(body, bytes) else json.dumps(body)
        answer = tenant.request("POST", path, JSON, content=content)
        assert (answer.status_code, cause in answer.json()["error"]) == (400, True), (cause, answer.text)
    for query, cause in BAD_QUERIES:
        answer = tenant.request("GET", f"/jobs?{query}")
        assert (answer.status_code, cause in answer.json()["error"]) == (400, True), (query, answer.text)
    assert set(tenant.get("/stats").values()) == {0}
    assert tenant.get("/jobs", offset=10**30, created_after="0001-01-01T00:00:00+23:00")["jobs"] == []
    assert "Content-Type" in tenant.request("POST", "/jobs", data={"task_name": "t"}).json()["error"]
    for method, path, status in [("GET", "/nothing", 404), ("PUT", "/jobs", 405), ("GET", "/jobs/1e99", 404)]:
        answer = tenant.request(method, path)
        assert (answer.status_code, answer.json().keys()) == (status, {"error", "timestamp"})


def test_awkward_but_valid_input_arrives_unchanged(tenant):
    payload = {"nul": "\x00", "'; --": '\\"[{' * 200, "big": 2**70, "float": 1.0, "é😀": [None], "": {}}
    body = json.dumps({"task_name": "<b>'é\"", "payload": payload, "config": {"queue": tenant.queue}})
    assert tenant.request("POST", "/jobs", JSON, content=body.encode("utf-8-sig")).status_code == 201
    leased = tenant.lease_one()["job"]
    assert (leased["task_name"], json.dumps(leased["payload"])) == ("<b>'é\"", json.dumps(payload))
    tenant.post("/workflows", 201, **inner_workflows(8))


@pytest.mark.parametrize("chunked", [False, True])
def test_a_large_body_is_refused_before_it_has_all_been_sent(tenant, chunked):
    framing = "Transfer-Encoding: chunked" if chunked else f"Content-Length: {10**10}"
    head = f"POST /api/v1/jobs HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {tenant.token}\r\n"
    size = 2 * 1024 * 1024 + 1
    with socket.create_connection(("127.0.0.1", tenant.served.port), timeout=60) as connection:
        connection.sendall(f"{head}{framing}\r\n\r\n".encode() + (b"%x\r\n" % size + b" " * size) * chunked)
        with connection.makefile("rb") as answer:
            assert answer.readline().startswith(b"HTTP/1.1 413")


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_schemathesis_finds_no_500(project):
    served = Served(project, *CREDENTIALS)
    tenant, admin = Tenant(served), served.admin
    ids = {
        "dlq": tenant.info(tenant.dead_letter()).id,
        "jobs": tenant.create(),
        "cron": admin.post("/cron", 201, name="c", cron_expr="@yearly", task_name="t")["cron_id"],
        "job-sets": admin.post("/job-sets", 201)["job_set_id"],
        "workflows": admin.post("/workflows", 201, **flow(STEP))["workflow_id"],
    }
    # Or the routes that take an id would never get past their 404.
    (project.folder / "schemathesis.toml").write_text(
        "".join(
            f'[[operations]]\ninclude-path-regex = "/{part}/"\nparameters = {{ "path.id" = "{known}" }}\n'
            for part, known in ids.items()
        )
    )
    command = [
        *(Path(sys.executable).with_name("schemathesis"), "run", f"{served.base}/openapi.json"),
        *("--url", served.base, "--header", f"Authorization: Bearer {ADMIN_TOKEN}"),
        *("--checks", "not_a_server_error,response_schema_conformance", "--phases", "fuzzing"),
        *("--seed", "1", "--max-examples", "10", "--generation-database", "none"),
        *("--suppress-health-check", "all"),
        # These answer only when something happens.
        *("--exclude-path-regex", "/(lease|events|result|stream)$"),
    ]
    done = subprocess.run(command, cwd=project.folder, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr
    assert "Tested: 57" in done.stdout
    assert "Traceback" not in served.process.log
